//! An audit hook that can be switched off.
//!
//! CPython can remove none, and calls each even for `id`. An idle one in Python would double the time
//! of `copy.deepcopy`. This one is in C, and returns at once.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::cached::Cached;

type Hook = unsafe extern "C" fn(*const c_char, *mut ffi::PyObject, *mut c_void) -> c_int;

unsafe extern "C" {
    // Every CPython has it, though the limited API leaves it out.
    fn PySys_AddAuditHook(hook: Hook, data: *mut c_void) -> c_int;
}

/// Its one item is the function to call.
static CURRENT: Cached<Py<PyList>> = Cached::new();
/// The interpreter that the function belongs to, or null while there is none. A hook in C is called in
/// every interpreter, and the others have their own GIL and allocator.
static WATCHED: AtomicPtr<ffi::PyInterpreterState> = AtomicPtr::new(null_mut());

unsafe extern "C" fn hook(event: *const c_char, args: *mut ffi::PyObject, _: *mut c_void) -> c_int {
    let watched = WATCHED.load(Relaxed);
    // SAFETY: CPython calls this on a thread that is attached to an interpreter.
    let is_on = !watched.is_null() && watched == unsafe { ffi::PyInterpreterState_Get() };
    let Some(current) = CURRENT.get().filter(|_| is_on) else { return 0 };
    Python::attach(|py| {
        // SAFETY: CPython passes the event's name and a tuple.
        let (event, args) = unsafe { (CStr::from_ptr(event), Borrowed::from_ptr(py, args)) };
        let function = current.bind(py).get_item(0);
        let called = function.and_then(|it| it.call1((event.to_string_lossy(), args)));
        called.map_err(|error| error.restore(py)).map_or(-1, |_| 0)
    })
}

/// Has `function` called with each audit event and its arguments, until it is set to `None`.
#[pyfunction]
pub fn set_audit_hook(function: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = function.py();
    let add = || {
        // SAFETY: this library is never unloaded.
        match unsafe { PySys_AddAuditHook(hook, null_mut()) } {
            0 => Ok(PyList::new(py, [py.None()])?.unbind()),
            _ => Err(PyErr::fetch(py)),
        }
    };
    WATCHED.store(null_mut(), Relaxed);
    CURRENT.get_or_make(py, add)?.bind(py).set_item(0, function)?;
    if !function.is_none() {
        // SAFETY: this thread is attached.
        WATCHED.store(unsafe { ffi::PyInterpreterState_Get() }, Relaxed);
    }
    Ok(())
}
