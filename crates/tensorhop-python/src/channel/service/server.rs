//! A server's steps. Its loop is in Python.

use std::cell::RefCell;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhop::raw;

use super::pending::pipe_bytes;
use crate::arrays::policy::SendPolicy;
use crate::codec::decode;
use crate::codec::sending::send;
use crate::runtime::call::Call;
use crate::runtime::meter::{Meter, Side};

#[pyclass(module = "tensorhop._native")]
pub struct Server {
    inner: Option<raw::Server>,
    policy: SendPolicy,
    meter: Option<Meter>,
    /// Of its last reply.
    pipe_bytes: u64,
}

impl Server {
    pub(super) fn new(server: raw::Server, policy: SendPolicy, meter: Option<Meter>) -> Self {
        Self { inner: Some(server), policy, meter, pipe_bytes: 0 }
    }

    fn call<'py>(&self, py: Python<'py>, side: fn(Meter) -> &'static Side) -> Call<'py> {
        let mut call = Call::new(py);
        call.meter = self.meter.map(side);
        call
    }

    fn inner(&mut self) -> PyResult<&mut raw::Server> {
        self.inner.as_mut().ok_or_else(|| PyValueError::new_err("this server has left"))
    }
}

#[pymethods]
impl Server {
    /// Delivers the last batch, starts the next, and returns its size: 0 after a shutdown.
    #[pyo3(signature = (most = 1, max_wait = 0.0))]
    fn take(&mut self, py: Python<'_>, most: usize, max_wait: f64) -> PyResult<usize> {
        let call = self.call(py, Meter::receiving);
        let (server, max_wait) =
            (self.inner()?, Duration::try_from_secs_f64(max_wait).unwrap_or(Duration::MAX));
        call.run(|deadline| server.take(most, max_wait, deadline))
    }

    /// A request of the batch. An error after which another try might work is marked, as by `receive`.
    #[pyo3(signature = (index = 0))]
    fn open<'py>(&mut self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let (call, server) = (self.call(py, Meter::receiving), self.inner()?);
        let request = decode::open(&call, |deadline| server.open(index, deadline));
        let request = request.map_err(|error| call.mark_if_passing(error))?;
        call.check(server.close(index)).map(|()| request)
    }

    /// Gives a call of the batch its reply, or with `has_failed` an account of its failure.
    #[pyo3(signature = (index, obj, has_failed = false))]
    fn answer(&mut self, index: usize, obj: &Bound<'_, PyAny>, has_failed: bool) -> PyResult<()> {
        raw::suit_openmp_to_crowding();
        let call = self.call(obj.py(), Meter::sending);
        let (policy, server) = (self.policy, RefCell::new(self.inner()?));
        self.pipe_bytes = send(&call, obj, policy, |draft, deadline| {
            // SAFETY: see `send`.
            unsafe { server.borrow_mut().answer(index, draft, has_failed, deadline)? };
            Ok(pipe_bytes(draft))
        })?;
        Ok(())
    }

    fn deliver(&mut self, py: Python<'_>) -> PyResult<()> {
        let server = self.inner()?;
        Call::new(py).run(|deadline| server.deliver(deadline))
    }

    /// The same for a batch of one, after which it waits for its caller as the writer of a pipe would.
    fn deliver_and_wait(&mut self, py: Python<'_>) -> PyResult<()> {
        let call = self.call(py, Meter::sending);
        let (bytes, server) = (std::mem::take(&mut self.pipe_bytes), self.inner()?);
        call.run(|deadline| server.deliver_and_wait(bytes, deadline))
    }

    /// Stops serving. The calls that it has not delivered are dealt with as if it had died.
    fn leave(&mut self) {
        self.inner = None;
    }
}
