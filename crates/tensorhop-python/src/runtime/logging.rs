//! Passes the library's log, which has only the errors that no call can raise, to `logging`.

use log::{LevelFilter, Log, Metadata, Record};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tensorhop::raw;

use super::call::hooks;

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        Python::try_attach(|py| {
            let text = record.args().to_string();
            match hooks(py).and_then(|hooks| hooks.call_method1("log", (text,))) {
                // SAFETY: it only notes that the signal has arrived, so that it is raised again.
                Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => unsafe {
                    pyo3::ffi::PyErr_SetInterrupt()
                },
                Err(error) => error.write_unraisable(py, None),
                Ok(_) => {}
            }
        });
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Error);
    }
}

/// Logs the reports that are still waiting, and returns the latest.
#[pyfunction]
pub fn reports() -> Vec<String> {
    raw::reports()
}
