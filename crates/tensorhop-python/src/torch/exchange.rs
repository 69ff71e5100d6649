//! PyTorch's tensors and the storages that they lie in.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;
use tensorhop::raw::{self, Memory, TypeTag, dlpack};
use tensorhop::{DType, Device, Tensor};

use super::access::Access;
use super::notes;
use super::storage::{Growth, Offsets, Resizing, Storage};
use crate::arrays::array::{Array, Described};
use crate::arrays::type_tags::note_built;
use crate::runtime::cached::intern;
use crate::runtime::call::Call;

/// PyTorch's index of a device is a signed byte.
const MAX_GPUS: usize = 128;

/// The fast path for PyTorch.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Exchange {
    framework: u8,
    access: Access,
    /// False for a build that calls another maker's devices "cuda", as ROCm's does.
    serves_cuda: bool,
    /// False before PyTorch 2.10: see `notes::WeakPointer`.
    trusts_objects: bool,
    /// The adapter: see `tensorhop._torch.adapter`.
    adapter: Py<PyAny>,
    /// `int8` and `uint8`, as which DLPack also reports the narrower integers.
    byte_dtypes: [Py<PyAny>; 2],
    /// `torch.UntypedStorage`.
    storage_class: Py<PyType>,
    resizing: Resizing,
    offsets: Option<Offsets>,
    moving_lock: Py<PyAny>,
    /// PyTorch's own for the CPU and then for each GPU, or 0 until that device has been prepared.
    allocators: Box<[AtomicUsize]>,
    knows_pinning: AtomicBool,
}

#[pymethods]
impl Exchange {
    /// The rest is read from the adapter.
    #[new]
    fn new(framework: u8, adapter: Bound<'_, PyAny>) -> PyResult<Self> {
        let (torch, private) = (adapter.getattr("torch")?, adapter.getattr("private")?);
        let (table, calls) = (private.getattr("EXCHANGE_API")?, adapter.getattr("CALLS")?);
        Ok(Self {
            framework,
            access: Access::new(table.extract()?, calls.extract()?)?,
            serves_cuda: private.getattr("DEVICE_TYPES")?.contains("cuda")?,
            trusts_objects: private.getattr("OBJECTS_KEEP_ALIVE")?.extract()?,
            byte_dtypes: [torch.getattr("int8")?.unbind(), torch.getattr("uint8")?.unbind()],
            storage_class: torch.getattr("UntypedStorage")?.cast_into()?.unbind(),
            resizing: private.getattr("RESIZING")?.extract()?,
            offsets: private.getattr("OFFSETS")?.extract()?,
            moving_lock: adapter.getattr("moving")?.getattr("lock")?.unbind(),
            adapter: adapter.unbind(),
            allocators: (0..=MAX_GPUS).map(|_| 0.into()).collect(),
            knows_pinning: false.into(),
        })
    }

    /// The tensor over one of no framework.
    #[pyo3(name = "build")]
    fn build_from<'py>(&self, array: &Bound<'py, Array>) -> PyResult<Bound<'py, PyAny>> {
        self.build(&Call::new(array.py()), array.get().0.clone())
    }

    /// The same, on a storage of its own.
    #[pyo3(name = "wrap")]
    fn wrap_from<'py>(&self, array: &Bound<'py, Array>) -> PyResult<Bound<'py, PyAny>> {
        self.wrap(array.py(), array.get().0.clone())
    }

    /// Notes that `storage` now owns the shared memory at its address, so that a tensor which
    /// comes back is built on it.
    fn register_storage(&self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        let range = self.range_of(storage)?;
        let size = range.len();
        let Some(memory) = Memory::containing(range) else { return Ok(()) };
        if memory.size() == size as u64 && self.noted_storage(storage.py(), &memory)?.is_none() {
            return self.note_storage(&memory, storage);
        }
        // It overlapped others and was moved with them, and must not pass for a mere alias.
        note_built(&memory, self.framework);
        Ok(())
    }

    /// Lets `resize_` move a storage on a CUDA device, or with -1 the CPU.
    fn make_resizable(&self, storage: &Bound<'_, PyAny>, device: i64) -> PyResult<()> {
        let device = u32::try_from(device).map_or(Device::Cpu, Device::Cuda);
        let allocator = self.allocator(storage.py(), device)?;
        self.growth(storage).map(|growth| growth.allow(allocator))
    }

    /// Whether a storage is shared as PyTorch means it: see `is_only_alias`.
    fn is_shared(&self, storage: &Bound<'_, PyAny>) -> PyResult<bool> {
        let memory = Memory::containing(self.range_of(storage)?);
        Ok(memory.is_some_and(|memory| !is_only_alias(storage, &memory)))
    }
}

/// Whether a storage merely lies in another's shared memory, as that of
/// `torch.from_numpy(shared.numpy())` does. PyTorch takes such a one for private, and moves it when
/// it is sent. Memory that the program asked for as another framework's array is not PyTorch's.
pub fn is_only_alias(storage: &Bound<'_, PyAny>, memory: &Memory) -> bool {
    memory.device() == Device::Cpu
        && memory.built_as.load(Relaxed) == 0
        && notes::noted(storage.py(), memory).is_some_and(|noted| !noted.is(storage))
}

pub fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl Exchange {
    pub fn note_storage(&self, memory: &Memory, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        notes::note(memory, storage, !self.trusts_objects)
    }

    fn noted_storage<'py>(
        &self,
        py: Python<'py>,
        memory: &Memory,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(storage) = notes::noted(py, memory) else { return Ok(None) };
        // A resize may have taken it elsewhere.
        let address: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok((address == memory.address()).then_some(storage))
    }

    pub fn adapter<'a, 'py>(&'a self, py: Python<'py>) -> &'a Bound<'py, PyAny> {
        self.adapter.bind(py)
    }

    /// The lock that whoever moves a storage holds.
    pub fn moving_lock<'a, 'py>(&'a self, py: Python<'py>) -> &'a Bound<'py, PyAny> {
        self.moving_lock.bind(py)
    }

    /// PyTorch's allocator for a device. The first call makes PyTorch ready for it.
    #[inline]
    pub fn allocator(&self, py: Python<'_>, device: Device) -> PyResult<usize> {
        let index = if let Device::Cuda(index) = device { index as usize + 1 } else { 0 };
        let known = &self.allocators[index.min(MAX_GPUS)];
        if known.load(Relaxed) == 0 {
            let storage = self.adapter(py).call_method1("prepare", dlpack::device_code(device))?;
            known.store(self.growth(&storage)?.allocator(), Relaxed);
        }
        Ok(known.load(Relaxed))
    }

    #[inline]
    pub fn is_storage(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: both are live objects, and the second is a type.
        unsafe {
            pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), self.storage_class.as_ptr().cast()) != 0
        }
    }

    fn growth(&self, storage: &Bound<'_, PyAny>) -> PyResult<Growth> {
        // SAFETY: it is a storage of this PyTorch.
        let growth = self.is_storage(storage).then(|| unsafe { self.resizing.of(storage) });
        growth.ok_or_else(|| PyTypeError::new_err("a torch.UntypedStorage is needed"))
    }

    /// The fields of a storage, if the offsets are known.
    #[inline]
    pub fn fields(&self, storage: &Bound<'_, PyAny>) -> Option<Storage> {
        // SAFETY: it is a storage of this PyTorch.
        self.offsets
            .filter(|_| self.is_storage(storage))
            .map(|at| unsafe { Storage::new(storage, at) })
    }

    /// The memory that a storage has now. No other thread runs meanwhile.
    #[inline]
    pub fn range_of(&self, storage: &Bound<'_, PyAny>) -> PyResult<Range<usize>> {
        if let Some(fields) = self.fields(storage) {
            return Ok(fields.range());
        }
        let address: usize = storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()?;
        let size: usize = storage.call_method0(intern!(storage.py(), "nbytes"))?.extract()?;
        Ok(address..address.saturating_add(size))
    }

    /// A view of a `torch.Tensor`, and the storage that it lies in. `None` for a tensor that is more
    /// than its elements.
    #[inline]
    pub fn describe<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Described<'py>>> {
        let py = tensor.py();
        // DLPack would drop these silently.
        if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            || tensor.getattr(intern!(py, "__dict__"))?.is_truthy()?
        {
            return Ok(None);
        }
        match self.describe_unless_rebound(tensor)? {
            Some(described) => Ok(Some(described)),
            // PyTorch makes this alias with the GIL held, and no other thread can reach it.
            None => self.describe_unless_rebound(&tensor.getattr(intern!(py, "data"))?),
        }
    }

    /// PyTorch lets go of the GIL in the simplest of calls, and another thread may then put the
    /// tensor on another storage. So the storage is kept before its address is read.
    #[inline]
    fn describe_unless_rebound<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Described<'py>>> {
        let py = tensor.py();
        let storage_now = || tensor.call_method0(intern!(py, "untyped_storage"));
        let kept = storage_now().and_then(|storage| Ok((self.range_of(&storage)?, storage)));
        let (range, storage) = match kept {
            // A sparse tensor has no storage, and some storages have no address.
            Err(error) if error.is_instance_of::<PyException>(py) => return Ok(None),
            other => other?,
        };
        if !self.serves_cuda && tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            return Ok(None);
        }
        let type_tag = TypeTag { framework: self.framework, flags: 0 };
        let Some(view) = self.access.view(tensor, type_tag)? else { return Ok(None) };
        // After its storage was shrunk, a tensor reaches past it. One without memory starts near 0.
        if !view.layout.is_empty() && (view.address < 1 << 16 || !contains(&range, &view.range())) {
            return Ok(None);
        }
        let is_more = match view.dtype {
            DType::I8 | DType::U8 => {
                let dtype = tensor.getattr(intern!(py, "dtype"))?;
                !self.byte_dtypes.iter().any(|plain| plain.is(&dtype))
            }
            dtype if dtype.to_dlpack().0 == DType::COMPLEX64.to_dlpack().0 => {
                tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
            }
            _ => false,
        };
        if is_more || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Ok(None);
        }
        let is_unchanged = match self.fields(&storage) {
            // SAFETY: only objects of exactly that type are given to this reader.
            Some(fields) => unsafe { fields.is_under(tensor) },
            None => storage_now()?.is(&storage),
        };
        Ok(is_unchanged.then_some((view, storage)))
    }

    /// A tensor on a storage of its own.
    #[inline]
    fn wrap<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        if tensor.parts().1.extent().start < 0 {
            return Err(PyValueError::new_err(
                "PyTorch cannot take negative strides: send a contiguous copy",
            ));
        }
        let allocator = self.allocator(py, tensor.device())?;
        // Until PyTorch has initialised CUDA, it takes all memory for pageable.
        if !self.knows_pinning.load(Relaxed) && tensor.parts().0.is_pinned() {
            self.adapter(py).call_method0("prepare_for_pinning")?;
            self.knows_pinning.store(true, Relaxed);
        }
        let built = self.access.build(py, tensor)?;
        match self.offsets {
            // SAFETY: PyTorch has just made the tensor, on a storage.
            Some(at) => unsafe { Storage::of(&built, at) }.growth().allow(allocator),
            None => {
                self.growth(&built.call_method0(intern!(py, "untyped_storage"))?)?.allow(allocator)
            }
        }
        Ok(built)
    }

    /// As in PyTorch, all the tensors on one shared memory have one storage, which covers it.
    #[inline]
    pub fn build<'py>(&self, call: &Call<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        let py = call.py;
        if !tensor.is_shared() {
            return self.wrap(py, tensor);
        }
        let (memory, item) = (Arc::clone(tensor.parts().0), tensor.dtype().size());
        let (offset, is_whole) =
            (tensor.as_ptr() as usize - memory.address(), tensor.parts().1.span() == memory.size());
        let built = self.wrap(py, tensor)?;
        let storage = match self.noted_storage(py, &memory)? {
            _ if offset % item != 0 => {
                // It needs a storage of its own, which must not pass for a mere alias.
                note_built(&memory, self.framework);
                return Ok(built);
            }
            Some(storage) => storage,
            None => {
                let whole = if is_whole {
                    built.clone()
                } else {
                    self.wrap(py, call.check(raw::bytes_of(&memory))?)?
                };
                let made = whole.call_method0(intern!(py, "untyped_storage"))?;
                // Another thread may have received the same memory meanwhile.
                if let Some(theirs) = self.noted_storage(py, &memory)? {
                    theirs
                } else {
                    self.note_storage(&memory, &made)?;
                    if is_whole {
                        return Ok(built);
                    }
                    made
                }
            }
        };
        self.adapter(py).call_method1(intern!(py, "rebase"), (built, storage, offset / item))
    }
}
