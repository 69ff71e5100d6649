//! DLPack, the C structures through which frameworks exchange tensors.
#![allow(unsafe_code)]

pub use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLPackVersion};
pub use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLPackExchangeAPI, DLTensor};

use super::dtype::DType;
use super::handle::Tensor;
use super::layout::{Layout, MAX_DIMENSIONS};
use super::memory::Device;
use super::view::{TypeTag, View};
use crate::error::{Error, Result};

const CPU: u32 = 1;
const CUDA: u32 = 2;
const CUDA_HOST: u32 = 3;
const CUDA_MANAGED: u32 = 13;

/// DLPack's type and index of a device.
pub fn device_code(device: Device) -> (u32, i32) {
    match device {
        Device::Cpu => (CPU, 0),
        Device::Cuda(index) => (CUDA, index as i32),
    }
}

/// Describes a framework's tensor, on its device's default stream.
///
/// # Safety
/// Its `shape`, and its `strides` unless null, must point to `ndim` numbers.
pub unsafe fn describe(tensor: &DLTensor, type_tag: TypeTag) -> Result<View> {
    let device = match tensor.device.device_type.0 {
        CPU | CUDA_HOST => Device::Cpu,
        CUDA | CUDA_MANAGED => Device::Cuda(tensor.device.device_id as u32),
        other => {
            return Err(Error::Invalid(format!(
                "DLPack device type {other} is not supported: move the tensor to the CPU"
            )));
        }
    };
    let dtype = DType::from_dlpack(tensor.dtype.code.0, tensor.dtype.bits, tensor.dtype.lanes)?;
    let count = tensor.ndim.max(0) as usize;
    let numbers = |at: *mut i64| match count {
        // With no dimensions the pointers may be null.
        0 => &[][..],
        // SAFETY: the caller's.
        _ => unsafe { std::slice::from_raw_parts(at, count) },
    };
    let layout = if tensor.strides.is_null() || count > MAX_DIMENSIONS {
        Layout::contiguous(numbers(tensor.shape), dtype.size())?
    } else {
        Layout::new(numbers(tensor.shape), numbers(tensor.strides), dtype.size())?
    };
    let address = tensor.data as usize + tensor.byte_offset as usize;
    Ok(View::new(address, dtype, layout, device, type_tag))
}

/// A managed tensor, followed by what its pointers point into.
#[repr(C)]
struct Export<M> {
    managed: M,
    tensor: Tensor,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `export` made this pointer from a box, and DLPack calls a deleter once.
    let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(export)));
}

fn export<M>(tensor: Tensor, wrap: impl FnOnce(DLTensor) -> M) -> *mut M {
    let export = Box::into_raw(Box::<Export<M>>::new_uninit()).cast::<Export<M>>();
    // SAFETY: both fields of a new allocation are written, the second before it is pointed into.
    unsafe {
        (&raw mut (*export).tensor).write(tensor);
        let tensor = &(*export).tensor;
        let ((kind, index), (code, bits, lanes)) =
            (device_code(tensor.device()), tensor.dtype.to_dlpack());
        (&raw mut (*export).managed).write(wrap(DLTensor {
            data: tensor.as_ptr().cast(),
            device: DLDevice { device_type: DLDeviceType(kind), device_id: index },
            ndim: tensor.shape().len() as i32,
            dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
            shape: tensor.shape().as_ptr().cast_mut(),
            strides: tensor.strides().as_ptr().cast_mut(),
            byte_offset: 0,
        }));
    }
    export.cast()
}

/// Hands a tensor over. It lives until the result's deleter is called.
pub fn export_versioned(tensor: Tensor) -> *mut DLManagedTensorVersioned {
    let mut flags = DlpackFlags::empty();
    flags.set(DlpackFlags::READ_ONLY, tensor.is_read_only());
    export(tensor, |dl_tensor| DLManagedTensorVersioned {
        version: DLPackVersion { major: 1, minor: 0 },
        manager_ctx: std::ptr::null_mut(),
        deleter: Some(delete),
        flags,
        dl_tensor,
    })
}

/// The same, for a consumer from before DLPack 1.0, which cannot be told that it must not write.
pub fn export_legacy(tensor: Tensor) -> *mut DLManagedTensor {
    export(tensor, |dl_tensor| DLManagedTensor {
        dl_tensor,
        manager_ctx: std::ptr::null_mut(),
        deleter: Some(delete),
    })
}
