//! NumPy's arrays, read through the buffer protocol and built through NumPy's C API.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyCapsule, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use tensorhop::raw::{Dims, TypeTag, View};
use tensorhop::{DType, Device, Tensor};

use super::array::{Array, layout_of};
use super::type_tags::{OWN_BLOCK_BYTES, needs_own_memory, note_built};
use crate::runtime::cached::{Cached, intern};
use crate::runtime::call::Call;

type Object = *mut ffi::PyObject;

/// The two functions that make an array on foreign memory. Calling `numpy.ndarray` instead costs as
/// much as the rest of a small `get`.
struct Api {
    /// Takes a class, a dtype, whose reference it keeps, the dimensions, shape, strides, data and flags.
    new_from_descr: unsafe extern "C" fn(
        Object,
        Object,
        c_int,
        *const i64,
        *const i64,
        *mut c_void,
        c_int,
        Object,
    ) -> Object,
    /// Keeps the reference to the base, even if it fails.
    set_base_object: unsafe extern "C" fn(Object, Object) -> c_int,
}

impl Api {
    const WRITEABLE: c_int = 0x400;

    /// `None` unless the table is that of NumPy 1 or 2, which never move an entry.
    fn find(table: &Bound<'_, PyCapsule>) -> PyResult<Option<Self>> {
        let table = table.pointer_checked(None)?.cast::<*const c_void>();
        // SAFETY: the adapter passes NumPy's table, whose first entry gives its ABI in every version.
        // The other places and the signatures are those of `__multiarray_api.h`.
        unsafe {
            let abi = table.cast::<unsafe extern "C" fn() -> c_uint>().read()();
            Ok(matches!(abi >> 24, 1 | 2).then(|| Self {
                new_from_descr: table.add(94).cast().read(),
                set_base_object: table.add(282).cast().read(),
            }))
        }
    }

    /// An array of `class` over a CPU tensor that has elements, each of them a `dtype`.
    fn build<'py>(
        &self,
        class: &Bound<'py, PyAny>,
        dtype: &Py<PyAny>,
        tensor: Tensor,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, base) = (class.py(), Bound::new(class.py(), Array(tensor))?);
        let tensor = &base.get().0;
        let item = tensor.dtype().size() as i64;
        let strides: Dims = tensor.strides().iter().map(|step| step.wrapping_mul(item)).collect();
        // SAFETY: the layout was checked against the memory, which the base keeps.
        unsafe {
            let array = (self.new_from_descr)(
                class.as_ptr(),
                dtype.clone_ref(py).into_ptr(),
                strides.len() as c_int,
                tensor.shape().as_ptr(),
                strides.as_ptr(),
                tensor.as_ptr().cast(),
                if tensor.is_read_only() { 0 } else { Self::WRITEABLE },
                std::ptr::null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            match (self.set_base_object)(array.as_ptr(), base.into_ptr()) {
                0 => Ok(array),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }
}

/// Pickles as the reduction that it holds.
#[pyclass(frozen, module = "tensorhop._native")]
struct Reduced(Py<PyAny>);

#[pymethods]
impl Reduced {
    fn __reduce_ex__(&self, _protocol: u8) -> &Py<PyAny> {
        &self.0
    }
}

/// The fast path for NumPy.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Buffers {
    framework: u8,
    /// `numpy.ndarray`.
    class: Py<PyAny>,
    /// The dtypes that say nothing more than DLPack's do.
    dtypes: Vec<(Py<PyAny>, DType)>,
    /// The `str` of each of those.
    names: Vec<Py<PyAny>>,
    /// `numpy.array`.
    copy: Py<PyAny>,
    api: Option<Api>,
}

#[pymethods]
impl Buffers {
    #[new]
    fn new(
        py: Python<'_>,
        framework: u8,
        class: Py<PyAny>,
        copy: Py<PyAny>,
        dtypes: Vec<(Py<PyAny>, (u8, u8, u16))>,
        api: &Bound<'_, PyCapsule>,
    ) -> PyResult<Self> {
        let names =
            dtypes.iter().map(|(dtype, _)| dtype.getattr(py, "str")).collect::<PyResult<_>>()?;
        let checked = |(dtype, (code, bits, lanes))| {
            DType::from_dlpack(code, bits, lanes).map(|ours| (dtype, ours))
        };
        let dtypes = Call::new(py).check(dtypes.into_iter().map(checked).collect())?;
        Ok(Self { framework, class, dtypes, names, copy, api: Api::find(api)? })
    }

    /// The array over a tensor of no framework.
    #[pyo3(name = "build")]
    fn build_from<'py>(&self, array: &Bound<'py, Array>) -> PyResult<Bound<'py, PyAny>> {
        self.build(array.py(), array.get().0.clone())
    }
}

impl Buffers {
    /// `None` for a dtype that says more than DLPack's can.
    #[inline]
    fn dtype_of(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<DType>> {
        let py = array.py();
        let theirs = array.getattr(intern!(py, "dtype"))?;
        if let Some((_, dtype)) = self.dtypes.iter().find(|(known, _)| known.is(&theirs)) {
            return Ok(Some(*dtype));
        }
        // Unpickling makes a copy of even the plainest.
        let is_alike = |known: &Py<PyAny>| known.bind(py).get_type_ptr() == theirs.get_type_ptr();
        let Some((_, dtype)) = self.dtypes.iter().find(|(known, _)| is_alike(known)) else {
            return Ok(None);
        };
        let is_plain = theirs.getattr(intern!(py, "isnative"))?.is_truthy()?
            && theirs.getattr(intern!(py, "metadata"))?.is_none()
            && theirs.getattr(intern!(py, "names"))?.is_none();
        Ok(is_plain.then_some(*dtype))
    }

    /// A pickle reduction of an array that `view` describes, which needs only NumPy to load. It
    /// gives what NumPy's own does, in half the time, since it names the dtype by a string. `None`
    /// for a large one that must be copied first.
    pub fn reduce<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        view: &View,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        // Up to this size, NumPy's gives an array that owns its memory.
        const OWNING_BYTES: u64 = 1000;
        static PICKLE_BUFFER: Cached = Cached::new();
        let (py, layout) = (array.py(), &view.layout);
        let is_large = layout.bytes() >= OWN_BLOCK_BYTES as u64;
        if is_large && (!layout.is_contiguous() || view.type_tag.flags & TypeTag::READ_ONLY != 0) {
            return Ok(None);
        }
        if layout.is_empty() || !layout.is_contiguous() {
            return array.call_method0(intern!(py, "__reduce__")).map(Some);
        }
        let name = self.name_of(view);
        let data = match is_large {
            true => PICKLE_BUFFER.import(py, "pickle", "PickleBuffer")?.call1((array,))?,
            false => PyByteArray::from(&array.call_method0(intern!(py, "tobytes"))?)?.into_any(),
        };
        let over_bytes = (&self.class, (PyTuple::new(py, layout.shape())?, name, data));
        let reduced = match layout.span() > OWNING_BYTES {
            true => over_bytes.into_bound_py_any(py),
            false => (&self.copy, (Reduced(over_bytes.into_py_any(py)?),)).into_bound_py_any(py),
        };
        reduced.map(Some)
    }

    /// The `str` of the dtype of a view that `describe` has given.
    pub fn name_of(&self, view: &View) -> &Py<PyAny> {
        let known = self.dtypes.iter().position(|(_, ours)| *ours == view.dtype);
        &self.names[known.expect("the view is of this table")]
    }

    pub fn describe(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<View>> {
        let Some(dtype) = self.dtype_of(array)? else { return Ok(None) };
        let mut buffer = MaybeUninit::<ffi::Py_buffer>::uninit();
        // SAFETY: with STRIDES, a filled buffer has `ndim` sizes and strides until it is released.
        // The memory outlives that, since an array with other references cannot be resized.
        unsafe {
            if ffi::PyObject_GetBuffer(array.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_STRIDES) != 0
            {
                return Err(PyErr::fetch(array.py()));
            }
            let filled = buffer.assume_init_mut();
            let numbers = |at: *mut isize| match filled.ndim {
                0 => &[][..],
                count => std::slice::from_raw_parts(at.cast::<i64>(), count as usize),
            };
            let tag = TypeTag::new(self.framework, filled.readonly != 0);
            let view = layout_of(numbers(filled.shape), numbers(filled.strides), dtype)
                .map(|layout| View::new(filled.buf as usize, dtype, layout, Device::Cpu, tag));
            ffi::PyBuffer_Release(filled);
            Ok(view)
        }
    }

    pub fn build<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        let known = self.dtypes.iter().find(|(_, ours)| *ours == tensor.dtype());
        let (dtype, _) = known
            .ok_or_else(|| PyTypeError::new_err(format!("NumPy has no type for {tensor:?}")))?;
        let (memory, layout, ..) = tensor.parts();
        note_built(memory, self.framework);
        let (offset, is_copied) = (-layout.extent().start, needs_own_memory(&tensor));
        let (is_empty, class) = (layout.is_empty(), self.class.bind(py));
        let built = match &self.api {
            Some(api) if !is_empty && tensor.device() == Device::Cpu => {
                api.build(class, dtype, tensor)?
            }
            _ => {
                let array = Array(tensor);
                let (shape, strides) = (array.shape(py)?, array.strides(py)?);
                if is_copied && is_empty {
                    // It gets the strides that pickle gives. A copy's would be 0, which PyTorch cannot view.
                    return class.call1((shape, dtype, PyByteArray::new(py, &[])));
                }
                class.call1((shape, dtype, array, offset, strides))?
            }
        };
        if !is_copied {
            return Ok(built);
        }
        built.call_method1(intern!(py, "copy"), (intern!(py, "A"),))
    }
}
