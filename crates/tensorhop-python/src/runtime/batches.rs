//! For `tensorhop run --report`: a `__next__` that times a loader's own.
//!
//! A wrapper in Python, or one of PyO3's, would add 3% or more to the quickest loops. So this is a bare
//! C method. It holds nothing while the loader runs, since Python ends a daemon thread at exit by
//! unwinding its stack.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyType;
use tensorhop::raw::lock;

use super::meter::Meter;

type Method = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;

// As PyO3 declares it, it must not unwind.
unsafe extern "C-unwind" {
    fn PyObject_CallFunctionObjArgs(callable: *mut PyObject, ...) -> *mut PyObject;
}

#[derive(Clone, Copy)]
struct Epoch {
    meter: Meter,
    has_begun: bool,
}

static STANDARD: AtomicPtr<PyObject> = AtomicPtr::new(null_mut());
/// By the address of the iterator. The lock is taken only with the GIL, so no fork finds it held.
static EPOCHS: Mutex<BTreeMap<usize, Epoch>> = Mutex::new(BTreeMap::new());

/// The iterator with this `id` begins an epoch, or with no `meter` is no longer timed.
#[pyfunction]
pub fn time_epoch(iterator: usize, meter: Option<Meter>) {
    match meter {
        Some(meter) => lock(&EPOCHS).insert(iterator, Epoch { meter, has_begun: false }),
        None => lock(&EPOCHS).remove(&iterator),
    };
}

/// For a forked child, which must not use its parent's meters.
#[pyfunction]
pub fn forget_epochs() {
    lock(&EPOCHS).clear();
}

/// The method to give `owner` in place of `standard`. A process can have only one.
#[pyfunction]
pub fn timed_next<'py>(
    owner: &Bound<'py, PyType>,
    standard: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    STANDARD.store(standard.into_ptr(), Relaxed);
    // SAFETY: the two types differ only in whether a call may unwind, which C allows.
    let method = unsafe { std::mem::transmute::<Method, ffi::PyCFunction>(next) };
    let definition = Box::leak(Box::new(ffi::PyMethodDef {
        ml_name: c"__next__".as_ptr(),
        ml_meth: ffi::PyMethodDefPointer { PyCFunction: method },
        ml_flags: ffi::METH_NOARGS,
        ml_doc: std::ptr::null(),
    }));
    // SAFETY: the definition lasts for good, and the call returns a new reference or an error.
    unsafe {
        let made = ffi::PyDescr_NewMethod(owner.as_type_ptr(), definition);
        Bound::from_owned_ptr_or_err(owner.py(), made)
    }
}

unsafe extern "C-unwind" fn next(iterator: *mut PyObject, _: *mut PyObject) -> *mut PyObject {
    let epoch = (lock(&EPOCHS).get_mut(&iterator.addr()))
        .map(|epoch| std::mem::replace(epoch, Epoch { has_begun: true, ..*epoch }));
    let began = epoch.map(|epoch| (epoch, epoch.meter.receiving().begin_long_wait()));
    let end = null_mut::<PyObject>();
    // SAFETY: Python calls this with the GIL and a live iterator, and `STANDARD` is never released.
    let batch = unsafe { PyObject_CallFunctionObjArgs(STANDARD.load(Relaxed), iterator, end) };
    if let Some((Epoch { meter, has_begun }, began)) = began {
        // SAFETY: this thread has the GIL, and with no batch there is an exception.
        let is_over = batch.is_null()
            && unsafe { ffi::PyErr_ExceptionMatches(ffi::PyExc_StopIteration) } != 0;
        let side = if has_begun && !is_over { meter.receiving() } else { meter.sending() };
        meter.receiving().end_long_wait(began, side);
        meter.receiving().count(u64::from(!batch.is_null()));
    }
    batch
}
