//! Telling a signal handler's exception from one of the code that the handler interrupted.
//!
//! Python marks neither, but the handler has a frame in the traceback. No Python code runs to find it,
//! so no further handler can.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};

/// A handler is given a number and the frame that it interrupts, whatever wraps it.
fn has_a_handlers_arguments(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (interrupted, mut values) = (frame.getattr("f_back")?, Vec::new());
    // The arguments come first, in order. Those of `*args` are in a tuple.
    for value in frame.getattr("f_locals")?.call_method0("values")?.try_iter()? {
        match value?.cast_into::<PyTuple>() {
            Ok(tuple) => values.extend(tuple),
            Err(other) => values.push(other.into_inner()),
        }
    }
    let fits =
        |pair: &[Bound<'_, PyAny>]| pair[0].is_instance_of::<PyInt>() && pair[1].is(&interrupted);
    Ok(!interrupted.is_none() && values.windows(2).any(fits))
}

/// The code of each handler that is installed, for one that has deleted its arguments.
fn installed_code(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let signal = py.import("_signal")?;
    let code_of = |number: i32| signal.call_method1("getsignal", (number,))?.getattr("__code__");
    Ok((1..signal.getattr("NSIG")?.extract()?).filter_map(|number| code_of(number).ok()).collect())
}

fn is_a_handlers(frame: &Bound<'_, PyAny>, handlers: &[Bound<'_, PyAny>]) -> PyResult<bool> {
    let code = frame.getattr("f_code")?;
    Ok(handlers.iter().any(|it| it.is(&code)) || has_a_handlers_arguments(frame)?)
}

/// Whether the main thread is in a handler that has interrupted a call of the function with this name.
#[cold]
pub fn has_interrupted(py: Python<'_>, function: &str) -> PyResult<bool> {
    let main = py.import("threading")?.call_method0("main_thread")?.getattr("ident")?;
    let mut frame =
        py.import("sys")?.call_method0("_current_frames")?.call_method1("get", (main,))?;
    let mut inner = Vec::new();
    while !frame.is_none() && frame.getattr("f_code")?.getattr("co_name")?.ne(function)? {
        let outer = frame.getattr("f_back")?;
        inner.push(std::mem::replace(&mut frame, outer));
    }
    let handlers = installed_code(py)?;
    Ok(!frame.is_none() && inner.iter().any(|it| is_a_handlers(it, &handlers).unwrap_or(false)))
}

#[cold]
pub fn is_from_a_handler(py: Python<'_>, error: &PyErr) -> bool {
    let search = || -> PyResult<bool> {
        let (handlers, mut next) = (installed_code(py)?, error.traceback(py).map(Bound::into_any));
        while let Some(entry) = next.filter(|entry| !entry.is_none()) {
            if is_a_handlers(&entry.getattr("tb_frame")?, &handlers)? {
                return Ok(true);
            }
            next = Some(entry.getattr("tb_next")?);
        }
        Ok(false)
    };
    search().unwrap_or(false)
}

/// Whether a signal caused this exception, and not the code that raised it.
#[pyfunction]
pub fn is_interruption(error: Bound<'_, PyAny>) -> bool {
    let py = error.py();
    error.is_instance_of::<PyKeyboardInterrupt>()
        || is_from_a_handler(py, &PyErr::from_value(error))
}
