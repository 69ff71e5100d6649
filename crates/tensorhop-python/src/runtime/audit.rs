//! An audit hook that can be switched off.
//!
//! CPython can remove none, and calls each even for `id`. An idle one in Python would double the time
//! of `copy.deepcopy`. This one is in C, and returns at once.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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
static IS_ON: AtomicBool = AtomicBool::new(false);

unsafe extern "C" fn hook(event: *const c_char, args: *mut ffi::PyObject, _: *mut c_void) -> c_int {
    let Some(current) = CURRENT.get().filter(|_| IS_ON.load(Relaxed)) else { return 0 };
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
        match unsafe { PySys_AddAuditHook(hook, std::ptr::null_mut()) } {
            0 => Ok(PyList::new(py, [py.None()])?.unbind()),
            _ => Err(PyErr::fetch(py)),
        }
    };
    IS_ON.store(false, Relaxed);
    CURRENT.get_or_make(py, add)?.bind(py).set_item(0, function)?;
    IS_ON.store(!function.is_none(), Relaxed);
    Ok(())
}
