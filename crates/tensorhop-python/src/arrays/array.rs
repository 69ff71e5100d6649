//! Tensors of no particular framework: a `View` on the way in, an `Array` on the way out.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;

use pyo3::exceptions::{PyAttributeError, PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyMemoryView, PyTuple};
use tensorhop::raw::dlpack::{self, DLManagedTensor, DLManagedTensorVersioned, DlpackFlags};
use tensorhop::raw::{self, Dims, Layout, Stream, TypeTag};
use tensorhop::{DType, Device, Tensor};

use super::type_tags::{BUFFER, needs_own_memory};
use crate::runtime::call::Call;

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

/// A view, and what keeps its memory allocated.
pub type Described<'py> = (raw::View, Bound<'py, PyAny>);

/// An adapter's description of a tensor.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct View {
    pub view: raw::View,
    /// Keeps the memory allocated.
    #[pyo3(get)]
    pub owner: Py<PyAny>,
}

#[pymethods]
impl View {
    /// `strides` count bytes. `device` is a CUDA index, -1 for the CPU, or None to ask the driver.
    /// `stream` is None if the owner does not say which one it works on.
    #[new]
    #[pyo3(signature = (owner, address, shape, strides, dtype, *, framework, device, stream = Some(0), read_only = false))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        owner: Bound<'_, PyAny>,
        address: usize,
        shape: Vec<i64>,
        strides: Option<Vec<i64>>,
        dtype: (u8, u8, u16),
        framework: u8,
        device: Option<i64>,
        stream: Option<usize>,
        read_only: bool,
    ) -> PyResult<Self> {
        let call = Call::new(owner.py());
        let dtype = call.check(DType::from_dlpack(dtype.0, dtype.1, dtype.2))?;
        let layout = match strides {
            Some(strides) => layout_of(&shape, &strides, dtype).ok_or_else(|| {
                PyValueError::new_err(format!(
                    "strides {strides:?} do not suit shape {shape:?}: send a contiguous copy"
                ))
            })?,
            None => call.check(Layout::contiguous(&shape, dtype.size()))?,
        };
        let (is_named, stream) = (stream.is_some(), stream.unwrap_or(0));
        let (device, stream) = match device {
            Some(index) => {
                (u32::try_from(index).map_or(Device::Cpu, Device::Cuda), Stream::of_primary(stream))
            }
            None if layout.is_empty() => {
                (Device::Cuda(call.check(tensorhop::cuda::current_device())?), Stream::default())
            }
            None => call
                .check(Stream::of_pointer(address, layout.extent(), stream))
                .map(|(index, stream)| (Device::Cuda(index), stream))?,
        };
        let mut view =
            raw::View::new(address, dtype, layout, device, TypeTag::new(framework, read_only));
        view.stream = if is_named { stream } else { stream.as_stand_in() };
        Ok(Self { view, owner: owner.unbind() })
    }

    /// The bytes of any object with a contiguous buffer. They arrive as a `memoryview`.
    #[staticmethod]
    fn of_bytes(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        describe_bytes(object).map(|(view, owner)| Self { view, owner: owner.unbind() })
    }

    /// The number of the framework that it arrives as.
    #[getter]
    fn framework(&self) -> u8 {
        self.view.type_tag.framework
    }

    /// If it is a segment of a frozen container, the same as an array that any framework takes.
    #[getter]
    fn segment(&self, py: Python<'_>) -> PyResult<Option<Array>> {
        let memory = self.view.shared_memory().filter(|_| self.view.is_frozen());
        Call::new(py).check(memory.map(|memory| raw::bytes_of(&memory).map(Array)).transpose())
    }

    /// From the result of `__dlpack__`, asked for on the default stream. The capsule is kept
    /// unconsumed, so its own destructor releases the tensor. DLPack does not say which stream the
    /// owner goes on with.
    #[staticmethod]
    fn from_dlpack(capsule: Bound<'_, PyCapsule>, framework: u8) -> PyResult<Self> {
        // SAFETY: a capsule of either name holds a valid tensor of that kind until it is consumed or
        // dropped, and all versions start with their number.
        let view = unsafe {
            if capsule.is_valid_checked(Some(VERSIONED)) {
                let managed = capsule.pointer_checked(Some(VERSIONED))?;
                let managed = managed.cast::<DLManagedTensorVersioned>().as_ptr();
                if (*managed).version.major != 1 {
                    return Err(PyBufferError::new_err(
                        "this array speaks a newer DLPack: upgrade tensorhop",
                    ));
                }
                let is_read_only = (*managed).flags.contains(DlpackFlags::READ_ONLY);
                dlpack::describe(&(*managed).dl_tensor, TypeTag::new(framework, is_read_only))
            } else {
                let managed = capsule.pointer_checked(Some(LEGACY))?.cast::<DLManagedTensor>();
                dlpack::describe(&managed.as_ref().dl_tensor, TypeTag::new(framework, false))
            }
        };
        let mut view = Call::new(capsule.py()).check(view)?;
        if view.device != Device::Cpu {
            view.stream = view.stream.as_stand_in();
        }
        Ok(Self { view, owner: capsule.into_any().unbind() })
    }
}

/// A contiguous buffer as a row of bytes. Its owner is a `memoryview`, so nothing can resize it.
pub fn describe_bytes<'py>(object: &Bound<'py, PyAny>) -> PyResult<Described<'py>> {
    let owner = PyMemoryView::from(object)?;
    let mut buffer = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: a simple request fills in the address and the length, or fails. They stay valid after
    // the release, since the memoryview has an export of its own.
    let (address, len, is_read_only) = unsafe {
        if ffi::PyObject_GetBuffer(owner.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_SIMPLE) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let filled = buffer.assume_init_mut();
        let found = (filled.buf as usize, filled.len as i64, filled.readonly != 0);
        ffi::PyBuffer_Release(filled);
        found
    };
    let layout = Call::new(object.py()).check(Layout::contiguous(&[len], 1))?;
    let tag = TypeTag::new(BUFFER, is_read_only);
    Ok((raw::View::new(address, DType::U8, layout, Device::Cpu, tag), owner.into_any()))
}

/// `None` unless every stride is a whole number of elements.
pub fn layout_of(shape: &[i64], byte_strides: &[i64], dtype: DType) -> Option<Layout> {
    let item = dtype.size() as i64;
    let strides = byte_strides.iter().map(|stride| (stride % item == 0).then_some(stride / item));
    Layout::new(shape, &strides.collect::<Option<Dims>>()?, dtype.size()).ok()
}

/// A tensor in shared memory. Any framework takes it without a copy, through `from_dlpack` or
/// `__cuda_array_interface__`.
#[pyclass(frozen, weakref, module = "tensorhop._native")]
pub struct Array(pub Tensor);

/// A DLPack capsule, for a consumer that knows version 1.0 or for an older one.
pub fn capsule_of(
    py: Python<'_>,
    tensor: Tensor,
    is_versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let (managed, name) = if is_versioned {
        (dlpack::export_versioned(tensor).cast(), VERSIONED)
    } else {
        (dlpack::export_legacy(tensor).cast(), LEGACY)
    };
    // SAFETY: the export is new and valid, and the capsule's name says which kind it is.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed, name.as_ptr(), Some(drop_capsule));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Releases the tensor of a capsule that nobody consumed.
///
/// # Safety
/// `capsule` must be one that `capsule_of` made, and is being destroyed with the GIL held.
unsafe extern "C" fn drop_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule; under either first name it is still ours.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, LEGACY.as_ptr()) != 0 {
            let managed =
                ffi::PyCapsule_GetPointer(capsule, LEGACY.as_ptr()).cast::<DLManagedTensor>();
            (*managed).deleter.inspect(|delete| delete(managed));
        } else if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) != 0 {
            let managed = ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr())
                .cast::<DLManagedTensorVersioned>();
            (*managed).deleter.inspect(|delete| delete(managed));
        }
    }
}

#[pymethods]
impl Array {
    #[getter]
    pub fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// In bytes.
    #[getter]
    pub fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let item = self.0.dtype().size() as i64;
        PyTuple::new(py, self.0.strides().iter().map(|stride| stride.wrapping_mul(item)))
    }

    /// DLPack's code, bits and lanes.
    #[getter]
    fn _dtype(&self) -> (u8, u8, u16) {
        self.0.dtype().to_dlpack()
    }

    /// The first element's address, and the range of bytes around it.
    #[getter]
    fn _extent(&self) -> (usize, usize, usize) {
        let range = self.0.view().range();
        (self.0.as_ptr() as usize, range.start, range.end)
    }

    #[getter]
    fn _needs_own_memory(&self) -> bool {
        needs_own_memory(&self.0)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        dlpack::device_code(self.0.device())
    }

    /// No stream has to wait: a tensor is complete when it is received.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        #[allow(unused_variables)] stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__())
        {
            return Err(PyBufferError::new_err(
                "this array is exported only in place: copy it afterwards",
            ));
        }
        capsule_of(py, self.0.clone(), matches!(max_version, Some((1.., _))))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let kind = match (self.0.device(), self._dtype()) {
            (Device::Cuda(_), (code @ (0..=2 | 5 | 6), _, 1)) => {
                char::from(b"iuf  cb"[usize::from(code)])
            }
            _ => {
                return Err(PyAttributeError::new_err(
                    "this array is not on a CUDA device, or only DLPack can name its type",
                ));
            }
        };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("strides", self.strides(py)?)?;
        interface.set_item("typestr", format!("<{kind}{}", self.0.dtype().size()))?;
        // PyTorch refuses an interface that is read-only, so only the memory's owner can make it so.
        let is_read_only = self.0.is_shared() && self.0.is_read_only();
        interface.set_item("data", (self.0.as_ptr() as usize, is_read_only))?;
        Ok(interface)
    }

    /// The bytes that it reaches, for NumPy to build on.
    ///
    /// # Safety
    /// `buffer` must be writable, as the buffer protocol promises.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        buffer: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let array = this.get();
        if array.0.device() != Device::Cpu {
            return Err(PyBufferError::new_err("this array is on a CUDA device: use from_dlpack"));
        }
        let layout = array.0.parts().1;
        let start = match layout.is_empty() {
            true => std::ptr::dangling_mut::<u128>().cast(),
            false => array.0.as_ptr().wrapping_offset(layout.extent().start as isize).cast(),
        };
        // SAFETY: the range is the tensor's, and the buffer takes a reference to it.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(
                buffer,
                this.as_ptr(),
                start,
                layout.span() as isize,
                array.0.is_read_only().into(),
                flags,
            )
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
