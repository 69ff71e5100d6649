//! Telling the library of CUDA graph captures: see `tensorhop._patch.captures`.

use pyo3::prelude::*;
use tensorhop::raw;

/// Announces a capture for as long as it lives.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Capture(#[allow(dead_code)] raw::Capture);

#[pymethods]
impl Capture {
    #[new]
    fn new(py: Python<'_>) -> Self {
        Self(py.detach(raw::Capture::announce))
    }
}

#[pyfunction]
pub fn set_all_captures_announced(all: bool) {
    raw::set_all_captures_announced(all);
}
