//! Keeps a daemon thread's end from aborting the process.
//!
//! While Python before 3.14 exits, it ends any other thread that wants the GIL with `pthread_exit`.
//! That unwinds the stack, which aborts if this module has called the Python code that was running, such
//! as a `__reduce__`. So a thread that has used this module sleeps for good instead, as in later Pythons.
//! A `longjmp` on the thread, as after an error in libjpeg, makes glibc forget that handler.

use std::ffi::{c_int, c_void};

/// Room for a `struct _pthread_cleanup_buffer`.
type Buffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(at: *mut Buffer, run: extern "C" fn(*mut c_void), with: *mut c_void);
    fn _pthread_cleanup_pop(at: *mut Buffer, execute: c_int);
}

extern "C" fn sleep_if_python_is_exiting(_: *mut c_void) {
    // SAFETY: it needs no GIL.
    if unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
        loop {
            // SAFETY: it has no preconditions.
            unsafe { libc::pause() };
        }
    }
}

/// glibc runs a handler whose buffer is not on the thread's stack before it unwinds any frame.
struct Handler(*mut Buffer);

impl Handler {
    fn push() -> Self {
        let buffer = Box::into_raw(Box::default());
        // SAFETY: the buffer lasts until it is popped.
        unsafe { _pthread_cleanup_push(buffer, sleep_if_python_is_exiting, std::ptr::null_mut()) };
        Self(buffer)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: this thread pushed it and is ending, so no later handler is left.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Call this before running Python code that may take long enough to lose the GIL.
#[inline]
pub fn guard_thread() {
    thread_local!(static HANDLER: Handler = Handler::push());
    let _ = HANDLER.try_with(|_| ());
}
