//! Reading and making PyTorch's tensors: through DLPack's C exchange API, which it has since 2.10, or
//! else through its Python methods.

use std::mem::MaybeUninit;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use tensorhop::raw::dlpack::{self, DLPackExchangeAPI};
use tensorhop::raw::{Dims, Layout, Stream, TypeTag, View};
use tensorhop::{DType, Device, Tensor};

use crate::arrays::array::capsule_of;
use crate::runtime::cached::intern;

/// See `tensorhop._torch.adapter`.
#[derive(FromPyObject)]
pub struct Calls {
    /// Each `torch.dtype`, with DLPack's code, bits and lanes for it.
    dtypes: Vec<(Py<PyAny>, (u8, u8, u16))>,
    from_dlpack: Py<PyAny>,
    /// From a device's index to the handle of its current stream.
    current_stream: Py<PyAny>,
}

pub enum Access {
    /// The address of a static table.
    Table(usize),
    Calls(Calls),
}

/// # Safety
/// `address` must be that of an [`Access::Table`].
unsafe fn table_at(address: usize) -> &'static DLPackExchangeAPI {
    // SAFETY: DLPack requires the table to live as long as the process.
    unsafe { &*(address as *const DLPackExchangeAPI) }
}

impl Access {
    /// The table is used if it is given, and of the major version that is known here.
    pub fn new(table: Option<Bound<'_, PyCapsule>>, calls: Calls) -> PyResult<Self> {
        let Some(table) = table else { return Ok(Self::Calls(calls)) };
        let address = table.pointer_checked(Some(c"dlpack_exchange_api"))?.as_ptr() as usize;
        // SAFETY: every version starts with that header.
        let is_known = unsafe { table_at(address) }.header.version.major == 1;
        Ok(if is_known { Self::Table(address) } else { Self::Calls(calls) })
    }

    /// `None` for a `torch.Tensor` that is not strided memory on the CPU or a CUDA device.
    #[inline]
    pub fn view(&self, tensor: &Bound<'_, PyAny>, type_tag: TypeTag) -> PyResult<Option<View>> {
        match self {
            // SAFETY: it is this variant's.
            Self::Table(address) => view_by_table(unsafe { table_at(*address) }, tensor, type_tag),
            Self::Calls(calls) => match calls.view(tensor, type_tag) {
                // A nested tensor has no shape, for one.
                Err(error) if error.is_instance_of::<PyException>(tensor.py()) => Ok(None),
                other => other,
            },
        }
    }

    /// A `torch.Tensor` on a new storage, which is fixed.
    #[inline]
    pub fn build<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        let address = match self {
            Self::Table(address) => *address,
            Self::Calls(calls) => {
                return calls.from_dlpack.bind(py).call1((capsule_of(py, tensor, false)?,));
            }
        };
        let mut built = std::ptr::null_mut();
        // SAFETY: the call takes the export over, and gives a new reference if it succeeds.
        unsafe {
            let build = table_at(address).managed_tensor_to_py_object_no_sync;
            let export = dlpack::export_versioned(tensor);
            // PyTorch has no read-only tensors, and a version that heeds the flag could only refuse.
            (*export).flags.remove(dlpack::DlpackFlags::READ_ONLY);
            if build.expect("DLPack requires it")(export, &mut built) != 0 {
                return Err(PyErr::fetch(py));
            }
            Ok(Bound::from_owned_ptr(py, built.cast()))
        }
    }
}

#[inline]
fn view_by_table(
    api: &DLPackExchangeAPI,
    tensor: &Bound<'_, PyAny>,
    type_tag: TypeTag,
) -> PyResult<Option<View>> {
    let (Some(describe), Some(current_stream)) =
        (api.dltensor_from_py_object_no_sync, api.current_work_stream)
    else {
        return Ok(None);
    };
    let mut described = MaybeUninit::uninit();
    // SAFETY: the object is of the table's type, the GIL is held, and the result is read before any
    // Python code runs.
    unsafe {
        if describe(tensor.as_ptr().cast(), described.as_mut_ptr()) != 0 {
            PyErr::take(tensor.py());
            return Ok(None);
        }
        let described = described.assume_init_ref();
        let Ok(mut view) = dlpack::describe(described, type_tag) else { return Ok(None) };
        if view.device != Device::Cpu {
            let (device, mut stream) = (described.device, std::ptr::null_mut());
            if current_stream(device.device_type, device.device_id, &mut stream) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            view.stream = Stream::of_primary(stream as usize);
        }
        Ok(Some(view))
    }
}

fn numbers(tuple: Bound<'_, PyAny>) -> PyResult<Dims> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|number| number.extract::<i64>()).collect()
}

impl Calls {
    /// Python code may run between these calls, and change the tensor. The caller checks that the
    /// view lies in the storage that it keeps.
    fn view(&self, tensor: &Bound<'_, PyAny>, type_tag: TypeTag) -> PyResult<Option<View>> {
        let py = tensor.py();
        let wanted = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, (code, bits, lanes))) = self.dtypes.iter().find(|known| known.0.is(&wanted))
        else {
            return Ok(None);
        };
        let (device, stream) = if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            (Device::Cpu, Stream::default())
        } else if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            let index: u32 = tensor.call_method0(intern!(py, "get_device"))?.extract()?;
            let handle = self.current_stream.bind(py).call1((index,))?.extract()?;
            (Device::Cuda(index), Stream::of_primary(handle))
        } else {
            return Ok(None);
        };
        let shape = numbers(tensor.getattr(intern!(py, "shape"))?)?;
        let strides = numbers(tensor.call_method0(intern!(py, "stride"))?)?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let view = DType::from_dlpack(code, bits, lanes).and_then(|dtype| {
            let layout = Layout::new(&shape, &strides, dtype.size())?;
            Ok(View { address, dtype, layout, device, stream, type_tag, by_value: false })
        });
        Ok(view.ok())
    }
}
