//! The shared libraries of this process.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};

/// The paths of those that are loaded, oldest first.
pub fn loaded() -> Vec<CString> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid entry, and `to` is the vector below.
        unsafe { (*to.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::new();
    // SAFETY: see `note`.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}
