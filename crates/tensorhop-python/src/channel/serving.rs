//! One server of a service. Its loop is in Python.

use std::cell::RefCell;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhop::raw;

use crate::arrays::policy::SendPolicy;
use crate::codec::decode;
use crate::codec::sending::send;
use crate::runtime::call::Call;

#[pyclass(module = "tensorhop._native")]
pub struct Server {
    pub inner: Option<raw::Server>,
    pub policy: SendPolicy,
}

impl Server {
    fn inner(&mut self) -> PyResult<&mut raw::Server> {
        self.inner.as_mut().ok_or_else(|| PyValueError::new_err("this server has left"))
    }
}

#[pymethods]
impl Server {
    /// Delivers the last batch, starts the next, and returns its size: 0 after a shutdown.
    #[pyo3(signature = (most = 1, max_wait = 0.0))]
    fn take(&mut self, py: Python<'_>, most: usize, max_wait: f64) -> PyResult<usize> {
        let (server, max_wait) =
            (self.inner()?, Duration::try_from_secs_f64(max_wait).unwrap_or(Duration::MAX));
        Call::new(py).run(|deadline| server.take(most, max_wait, deadline))
    }

    /// A request of the batch. An error after which another try might work is marked, as by `receive`.
    #[pyo3(signature = (index = 0))]
    fn open<'py>(&mut self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let (call, server) = (Call::new(py), self.inner()?);
        let contents = call.run(|deadline| server.open(index, deadline));
        let request = contents.and_then(|it| decode::build(&call, it));
        let request = request.map_err(|error| call.mark_if_passing(error))?;
        call.check(server.close(index)).map(|()| request)
    }

    /// Gives a call of the batch its reply, or with `has_failed` an account of its failure.
    #[pyo3(signature = (index, obj, has_failed = false))]
    fn answer(&mut self, index: usize, obj: &Bound<'_, PyAny>, has_failed: bool) -> PyResult<()> {
        let (policy, server) = (self.policy, RefCell::new(self.inner()?));
        // SAFETY: see `send`.
        send(&Call::new(obj.py()), obj, policy, |draft, deadline| unsafe {
            server.borrow_mut().answer(index, draft, has_failed, deadline)
        })
    }

    fn deliver(&mut self, py: Python<'_>) -> PyResult<()> {
        let server = self.inner()?;
        Call::new(py).run(|deadline| server.deliver(deadline))
    }

    /// Stops serving. The calls that it has not delivered are dealt with as if it had died.
    fn leave(&mut self) {
        self.inner = None;
    }
}
