//! The shared libraries of this process.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};

/// The paths of those whose file's name starts with `prefix`. It asks the kernel, and so takes no lock.
pub(super) fn mapped(prefix: &[u8]) -> BTreeSet<CString> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let paths = maps.split(|&it| it == b'\n').filter_map(|line| {
        let path = &line[line.iter().position(|&it| it == b'/')?..];
        path.rsplit(|&it| it == b'/').next()?.starts_with(prefix).then_some(path)
    });
    paths.filter_map(|path| CString::new(path).ok()).collect()
}

/// The paths of those that are loaded, oldest first. Only for a process with no other thread of Python's:
/// this takes a lock of the loader's, which threadpoolctl holds while it waits for the GIL.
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
