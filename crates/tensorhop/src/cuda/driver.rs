//! The CUDA driver, loaded at run time. Names, types and constants follow `cuda.h` of CUDA 13.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use super::guard;
pub(super) use super::guard::NOT_INITIALIZED;
use crate::error::{Error, Result};
use crate::sys::fork::Gate;
use crate::sys::pinned::CUDA_DRIVER;

pub(super) const INVALID_VALUE: c_uint = 1;
const OUT_OF_MEMORY: c_uint = 2;
pub(super) const NO_DEVICE: c_uint = 100;
/// What a context answers after it was reset: INVALID_CONTEXT or CONTEXT_IS_DESTROYED.
pub(super) const DESTROYED: [c_uint; 2] = [201, 709];
pub(super) const NOT_READY: c_uint = 600;
/// The errors after which a context runs nothing more: damaged memory or links (214 to 226), a
/// kernel's faults (700 to 721), its end by an MPS server (810), and another device's failure (911).
pub(super) const FATAL: [c_uint; 15] =
    [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
const NOT_SUPPORTED: c_uint = 801;
/// How a platform that lacks a feature refuses it. The others are OPERATING_SYSTEM and NOT_PERMITTED.
pub(super) const REFUSALS: [c_uint; 4] = [INVALID_VALUE, 304, 800, NOT_SUPPORTED];
const CAPTURE_ERRORS: std::ops::RangeInclusive<c_uint> = 900..=908;

/// A context, a stream, an event, a module or a function.
pub(super) type Handle = usize;
pub(super) type Uuid = [u8; 16];

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct IpcHandle(pub(super) [u8; 64]);

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Location {
    kind: c_uint,
    id: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
    win32: usize,
    flags: [u8; 8],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: c_uint,
}

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(super) const POSIX_FD: c_uint = 1;

impl Properties {
    /// Ordinary memory on `device`, which can be exported as a descriptor.
    pub(super) fn exportable(device: c_int) -> Self {
        let location = Location { kind: 1, id: device };
        Self { kind: 1, handle_types: POSIX_FD, location, win32: 0, flags: [0; 8] }
    }
}

impl Access {
    pub(super) fn new(device: c_int, flags: c_uint) -> Self {
        Self { location: Location { kind: 1, id: device }, flags }
    }
}

/// Either half of `CUDA_MEMCPY2D`.
#[repr(C)]
pub(super) struct Plane {
    origin: [usize; 2],
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

impl Plane {
    pub(super) fn on_device(device: usize, pitch: usize) -> Self {
        Self { origin: [0; 2], memory_type: 2, host: 0, device, array: 0, pitch }
    }
}

#[repr(C)]
pub(super) struct Copy2d {
    pub(super) from: Plane,
    pub(super) to: Plane,
    pub(super) width: usize,
    pub(super) height: usize,
}

macro_rules! table {
    ($($name:ident($($argument:ty),*);)*) => {
        /// A function that this driver lacks is `None`.
        pub(super) struct Driver {
            $(pub(super) $name: Option<unsafe extern "C" fn($($argument),*) -> c_uint>,)*
            _library: Library,
        }

        fn resolve(library: Library) -> Driver {
            Driver {
                // SAFETY: the signature is the header's, and the library stays loaded.
                $($name: unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol),)*
                _library: library,
            }
        }
    };
}

table! {
    cuInit(c_uint);
    cuGetErrorName(c_uint, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetUuid_v2(*mut Uuid, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    cuDeviceGetMemPool(*mut Handle, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxGetId(Handle, *mut u64);
    cuCtxSynchronize();
    cuCtxRecordEvent(Handle, Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventQuery(Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuStreamIsCapturing(Handle, *mut c_uint);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWriteValue64_v2(Handle, usize, u64, c_uint);
    cuLaunchHostFunc(Handle, unsafe extern "C" fn(*mut c_void), *mut c_void);
    cuMemcpyDtoDAsync_v2(usize, usize, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    cuMemcpyHtoD_v2(usize, *const c_void, usize);
    cuMemcpyDtoH_v2(*mut c_void, usize, usize);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void,
        *mut *mut c_void
    );
    cuMemHostRegister_v2(usize, usize, c_uint);
    cuMemHostUnregister(usize);
    cuMemHostGetDevicePointer_v2(*mut usize, usize, c_uint);
    cuMemGetAllocationGranularity(*mut usize, *const Properties, c_uint);
    cuMemCreate(*mut u64, usize, *const Properties, u64);
    cuMemRetainAllocationHandle(*mut u64, usize);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_int, u64, c_uint, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, c_uint);
    cuMemAddressReserve(*mut usize, usize, usize, usize, u64);
    cuMemAddressFree(usize, usize);
    cuMemMap(usize, usize, usize, u64, u64);
    cuMemUnmap(usize, usize);
    cuMemSetAccess(usize, usize, *const Access, usize);
    cuPointerGetAttributes(c_uint, *const c_uint, *const *mut u64, usize);
    cuIpcGetMemHandle(*mut IpcHandle, usize);
    cuIpcOpenMemHandle_v2(*mut usize, IpcHandle, c_uint);
    cuIpcCloseMemHandle(usize);
}

/// The only way to the driver, so that no function of it runs in a badly forked child.
pub(super) fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
    guard::check()?;
    let loaded = DRIVER.get().unwrap_or_else(|| {
        let _gate = Gate::enter();
        // SAFETY: loading the driver initialises nothing but the library itself.
        let load = || unsafe { Library::new(CUDA_DRIVER) }.map(resolve).map_err(|e| e.to_string());
        DRIVER.get_or_init(load)
    });
    loaded.as_ref().map_err(|why| {
        Error::Cuda(format!(
            "CUDA is not available, because the NVIDIA driver ({CUDA_DRIVER}) could not be loaded: \
             {why}. Install the driver, give the container a GPU, or use CPU tensors."
        ))
    })
}

pub(super) fn missing(function: &str) -> Error {
    Error::Cuda(format!("the NVIDIA driver lacks {function}: upgrade it"))
}

pub(super) fn check_status(function: &str, status: c_uint) -> Result<()> {
    match status {
        0 => Ok(()),
        OUT_OF_MEMORY => Err(Error::OutOfMemory(format!(
            "CUDA is out of memory (in {function}): free some tensors, or give back a framework's \
             cached memory with torch.cuda.empty_cache()"
        ))),
        _ => {
            let mut name = c"an unknown error".as_ptr();
            let mut known = std::ptr::null();
            // SAFETY: on success, the driver points `known` at a static string.
            let name = unsafe {
                if driver()?.cuGetErrorName.is_some_and(|get| get(status, &mut known) == 0) {
                    name = known;
                }
                CStr::from_ptr(name).to_string_lossy()
            };
            let remedy = match status {
                NOT_SUPPORTED => "This GPU or platform lacks it: send CPU tensors.",
                _ if CAPTURE_ERRORS.contains(&status) => "Make this call outside a graph capture.",
                _ if FATAL.contains(&status) => {
                    "The GPU or a kernel has failed, as one does that writes to a value of a Store \
                     or a Latest: restart this process."
                }
                _ => "`tensorhop doctor` checks the driver.",
            };
            Err(Error::Cuda(format!("{function} failed with {name} ({status}). {remedy}")))
        }
    }
}

/// Calls a driver function and gives its status. It must stand in an `unsafe` block.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {
        match $crate::cuda::driver::driver().map(|driver| driver.$name) {
            Ok(Some(function)) => Ok(function($($argument),*)),
            Ok(None) => Err($crate::cuda::driver::missing(stringify!($name))),
            Err(error) => Err(error),
        }
    };
}

/// The same, with any status but success as an error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::driver::status!($name($($argument),*))
            .and_then(|status| $crate::cuda::driver::check_status(stringify!($name), status))
    };
}

/// The same for a feature that has a substitute: false if the driver lacks or refuses it.
macro_rules! attempt {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::driver::driver().and_then(|driver| {
            match driver.$name.map(|function| function($($argument),*)) {
                Some(status) if !$crate::cuda::driver::REFUSALS.contains(&status) => {
                    $crate::cuda::driver::check_status(stringify!($name), status).map(|()| true)
                }
                _ => Ok(false),
            }
        })
    };
}

pub(super) use {attempt, call, status};
