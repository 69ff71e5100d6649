//! Calls that are under way, and what follows many of them.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tensorhop::raw::{self, Ending};

use crate::codec::decode::decode;
use crate::codec::delivery::Delivery;
use crate::runtime::call::{Call, hooks};

/// The reply that a call has ended in, or else its error.
#[inline]
pub fn result_of<'py>(
    call: &Call<'py>,
    pending: &raw::Pending,
    ending: Ending,
) -> PyResult<Bound<'py, PyAny>> {
    match ending {
        Ending::Replied(mut reply) => decode(call, &mut reply),
        Ending::Raised(mut account) => Err(PyErr::from_value(
            hooks(call.py)?.call_method1("remote_error", (decode(call, &mut account)?,))?,
        )),
        Ending::Died(pid) => call.check(Err(pending.death(pid))),
    }
}

#[pyclass(frozen, module = "tensorhop._native")]
pub struct Pending(pub Arc<raw::Pending>);

#[pymethods]
impl Pending {
    fn is_running(&self) -> bool {
        self.0.is_running()
    }

    /// No server starts it once this many seconds have passed.
    fn expire_in(&self, seconds: f64) {
        self.0.expire_in(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX));
    }

    /// Ends it unless a server has started it. Says whether none has.
    fn withdraw(&self) -> bool {
        self.0.withdraw()
    }

    /// Ends it, started or not. False if it has ended already.
    fn abandon(&self) -> bool {
        self.0.abandon()
    }

    /// For one that has ended: its reply, or else it raises its error.
    fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let call = Call::new(py);
        result_of(&call, &self.0, call.check(self.0.ending())?)
    }

    /// The same, unopened; or the pid of its server, if that has died.
    fn ending(&self, py: Python<'_>) -> PyResult<(Option<Delivery>, Option<u32>)> {
        Ok(match Call::new(py).check(self.0.ending())? {
            Ending::Replied(reply) | Ending::Raised(reply) => (Some(Delivery(reply)), None),
            Ending::Died(pid) => (None, Some(pid)),
        })
    }
}

/// Each call that it follows has a tag, which is any object.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Tracker(pub raw::Tracker<Py<PyAny>>);

#[pymethods]
impl Tracker {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.visit_tags(|tag| visit.call(tag))
    }

    fn __clear__(&self) {
        self.clear();
    }

    fn clear(&self) {
        self.0.clear();
    }

    fn fileno(&self) -> i32 {
        self.0.fd()
    }

    fn wake(&self) {
        self.0.wake();
    }

    fn __len__(&self) -> usize {
        self.0.count()
    }

    fn add(&self, call: &Pending, tag: Py<PyAny>) {
        self.0.add(&call.0, tag);
    }

    /// Its tag, or `None` if it was no longer followed.
    fn remove(&self, call: &Pending) -> Option<Py<PyAny>> {
        self.0.remove(&call.0)
    }

    fn withdraw_all(&self) -> Vec<Py<PyAny>> {
        self.0.withdraw_all()
    }

    /// The tags of the calls that have ended.
    fn ended(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        Call::new(py).run(|deadline| self.0.ended(deadline))
    }
}
