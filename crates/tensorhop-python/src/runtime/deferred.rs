//! References to Python objects that another library's deleter may drop.
//!
//! PyO3 goes by its own count of whether a thread has the GIL. That is wrong when PyTorch lets go of
//! the GIL to free a tensor that one of our calls has dropped, and a plain `Py` would then be freed
//! without it. Taking the GIL there could deadlock, so these wait for a later call.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use tensorhop::raw::{Chore, Guarded};

static DROPPED: Guarded<Vec<Py<PyAny>>> = Guarded::new(Vec::new());
/// Saves taking the lock. It changes only under it.
static HAS_DROPPED: AtomicBool = AtomicBool::new(false);

pub struct Deferred<T>(Option<Py<T>>);

impl<T> Deferred<T> {
    pub fn new(object: Bound<'_, T>) -> Self {
        Self(Some(object.unbind()))
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, T> {
        self.0.as_ref().expect("only `drop` takes it").bind(py)
    }
}

impl<T> Drop for Deferred<T> {
    fn drop(&mut self) {
        let mut dropped = DROPPED.lock();
        dropped.extend(self.0.take().map(Py::into_any));
        HAS_DROPPED.store(true, Relaxed);
    }
}

/// Has those that have been dropped released even if the program makes no further call.
pub fn release_soon() {
    static CHORE: Chore = Chore::new(|| {
        if HAS_DROPPED.load(Relaxed) {
            Python::try_attach(release);
        }
        false
    });
    CHORE.request();
}

/// Releases those that have been dropped, which may run any Python code.
#[inline]
pub fn release(py: Python<'_>) {
    if HAS_DROPPED.load(Relaxed) {
        let mut dropped = DROPPED.lock();
        HAS_DROPPED.store(false, Relaxed);
        let objects = std::mem::take(&mut *dropped);
        drop(dropped);
        objects.into_iter().for_each(|object| object.drop_ref(py));
    }
}
