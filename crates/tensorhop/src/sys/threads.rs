//! This library's own threads.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::fork;

/// The fork generation of the last process that has started one.
static SPAWNED_IN: AtomicU32 = AtomicU32::new(u32::MAX);

/// Whether this process has ever started one.
pub fn has_started_a_thread() -> bool {
    SPAWNED_IN.load(Relaxed) == fork::generation()
}

/// Starts a thread that takes no signals, so that they interrupt the program's own threads.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    SPAWNED_IN.store(fork::generation(), Relaxed);
    let c_name = CString::new(name)?;
    // SAFETY: both sets are plain data, initialised before use, and the mask is put back. The handle
    // keeps its thread's identity valid.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        // It names itself only once it runs, and a fork before then would take it for the program's.
        thread.map(|thread| _ = libc::pthread_setname_np(thread.as_pthread_t(), c_name.as_ptr()))
    }
}
