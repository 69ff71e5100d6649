//! Telling a clean exit from a kill.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::heap::joined;

/// Notes that this process is ending on purpose, so that the locks it has stay taken. `exit` does
/// this by itself, and `_exit` does not.
pub fn mark_exiting() {
    joined::all().iter().for_each(|heap| heap.mark_exiting());
}

pub(in crate::heap) fn watch() {
    extern "C" fn at_exit() {
        mark_exiting();
    }
    static IS_WATCHED: AtomicBool = AtomicBool::new(false);
    // Set only afterwards, or a fork in between would leave its child without the handler.
    if !IS_WATCHED.load(Relaxed) {
        // SAFETY: the handler is a plain function, and running it twice does no harm.
        unsafe { libc::atexit(at_exit) };
        IS_WATCHED.store(true, Relaxed);
    }
}
