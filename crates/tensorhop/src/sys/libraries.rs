//! The shared libraries of this process.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::iter::successors;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_64_with_seed;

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

/// The start of the loader's record of a library, as `link.h` has it.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: usize,
    dynamic_section: usize,
    next: *const LinkMap,
}

/// A number that changes whenever a library is loaded or unloaded. It takes no lock, and so is `None`
/// unless this thread is the only one.
pub(crate) fn fingerprint() -> Option<u64> {
    static PROGRAM: AtomicPtr<LinkMap> = AtomicPtr::new(std::ptr::null_mut());
    // A folder has two links, and one for each folder in it.
    rustix::fs::stat(c"/proc/self/task").ok().filter(|threads| threads.st_nlink == 3)?;
    // SAFETY: the program's own record is the first and is never freed, and no other thread is there to
    // change the list.
    unsafe {
        if PROGRAM.load(Relaxed).is_null() {
            let program = NonNull::new(libc::dlopen(std::ptr::null(), libc::RTLD_LAZY))?;
            libc::dlinfo(program.as_ptr(), libc::RTLD_DI_LINKMAP, PROGRAM.as_ptr().cast());
        }
        let records = successors(Some(PROGRAM.load(Relaxed).as_ref()?), |it| it.next.as_ref());
        let words = records.flat_map(|it| [it.address, it.name, it.dynamic_section]);
        Some(words.fold(0, |seed, word| xxh3_64_with_seed(&word.to_ne_bytes(), seed)))
    }
}
