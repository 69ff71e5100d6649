//! What the adapters tell the library of CUDA graph captures, and ask it about device memory.

use pyo3::prelude::*;
use tensorhop::raw;

use crate::runtime::call::Call;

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

/// See `raw::pool_allocation_id`.
#[pyfunction]
pub fn pool_allocation_id(py: Python<'_>, address: usize) -> PyResult<Option<u64>> {
    Call::new(py).check(raw::pool_allocation_id(address))
}

/// See `raw::is_read_only_on_device`.
#[pyfunction]
pub fn is_read_only_on_device(address: usize) -> bool {
    raw::is_read_only_on_device(address)
}

/// Takes dropped CUDA and pinned memory a step towards its release, as every `put` and `get` does.
#[pyfunction]
pub fn release_dropped(py: Python<'_>) {
    py.detach(raw::release_dropped);
}

/// See `raw::call_in_loans`.
#[pyfunction]
pub fn call_in_loans(py: Python<'_>) -> PyResult<()> {
    Call::new(py).run(raw::call_in_loans)
}
