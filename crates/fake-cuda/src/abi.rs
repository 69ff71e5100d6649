//! Error codes and pointer arguments of the C interface.

use std::ffi::{CStr, c_char};

pub type Code = i32;
pub type Result<T = ()> = std::result::Result<T, Code>;

macro_rules! errors {
    ($($name:ident = $code:literal,)*) => {
        $(pub const $name: Code = $code;)*

        /// The name of `code`, with a terminating NUL.
        pub fn error_name(code: Code) -> Option<&'static str> {
            match code {
                0 => Some("CUDA_SUCCESS\0"),
                $($name => Some(concat!("CUDA_ERROR_", stringify!($name), "\0")),)*
                _ => None,
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    TOO_MANY_PEERS = 711,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    UNKNOWN = 999,
}

pub fn ensure(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// A pointer argument. Only C callers make one, and they vouch that it is null or valid for what
/// NVIDIA's header says the function does with it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Ptr<T>(*mut T);

impl<T: Copy> Ptr<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn at(self, index: usize) -> Result<T> {
        ensure(!self.is_null(), INVALID_VALUE)?;
        // SAFETY: not null, so the C caller vouches for it.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn get(self) -> Result<T> {
        self.at(0)
    }

    pub fn set(self, value: T) -> Result {
        self.fill(&[value])
    }

    pub fn fill(self, values: &[T]) -> Result {
        ensure(!self.is_null(), INVALID_VALUE)?;
        // SAFETY: not null, so the C caller vouches for it. Bytes need no alignment.
        unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), size_of_val(values)) };
        Ok(())
    }
}

impl Ptr<u8> {
    pub fn text(self) -> Result<String> {
        ensure(!self.is_null(), INVALID_VALUE)?;
        // SAFETY: not null, so the C caller vouches that it is a string.
        Ok(unsafe { CStr::from_ptr(self.0.cast::<c_char>()) }.to_string_lossy().into_owned())
    }
}
