//! A message that has been taken, and can be opened any number of times.

use pyo3::prelude::*;
use tensorhop::raw;

use super::decode::decode;
use crate::runtime::call::Call;

#[pyclass(module = "tensorhop._native")]
pub struct Delivery(pub raw::Delivery);

#[pymethods]
impl Delivery {
    /// Its object. An error after which another try might work is marked, as by `receive`.
    fn open<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let call = Call::new(py);
        decode(&call, &mut self.0).map_err(|error| call.mark_if_passing(error))
    }
}
