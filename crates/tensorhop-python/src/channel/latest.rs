//! The latest value.

use pyo3::prelude::*;
use tensorhop::raw::ChannelKind;

use super::base::{Channel, Unused, kind};
use crate::arrays::policy::SendPolicy;
use crate::codec::decode::decode;
use crate::codec::sending::send;
use crate::runtime::call::Call;

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Latest;

#[pymethods]
impl Latest {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: Unused<'_>, _kwargs: Option<Unused<'_>>) -> PyClassInitializer<Self> {
        Channel::unbound(Some(ChannelKind::Latest)).add_subclass(Self)
    }

    fn _version(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(kind!(Channel::opened(this.as_super())?, Latest).version())
    }

    /// Replace the value with a snapshot of `obj`, and return its version, counted from 1.
    ///
    /// Every tensor is copied, shared or not. It never waits for a reader, and its cost does not
    /// grow with their number.
    fn publish(this: &Bound<'_, Self>, obj: &Bound<'_, PyAny>) -> PyResult<u64> {
        let (call, inner) = (Call::new(this.py()), Channel::opened(this.as_super())?);
        let call = call.metered(Channel::sends(this.as_super())?);
        // SAFETY: see `send`.
        send(&call, obj, SendPolicy::SNAPSHOT, |draft, deadline| unsafe {
            kind!(inner, Latest).publish(draft, deadline)
        })
    }

    /// Wait for a version after `newer_than`, and return `(version, obj)`.
    ///
    /// The value stays as it is for as long as it is kept. Its arrays are read-only, and no other
    /// reader sees a write to a CPU tensor. Raises `queue.Empty` after `timeout` seconds.
    #[pyo3(signature = (newer_than = 0, timeout = None))]
    fn get<'py>(
        this: &Bound<'py, Self>,
        newer_than: i64,
        timeout: Option<f64>,
    ) -> PyResult<(u64, Bound<'py, PyAny>)> {
        let (call, inner) =
            (Call::timed(this.py(), true, timeout)?, Channel::opened(this.as_super())?);
        let call = call.metered(Channel::receipts(this.as_super())?);
        let (version, mut delivery) =
            call.run(|deadline| kind!(inner, Latest).get(newer_than.max(0) as u64, deadline))?;
        Ok((version, decode(&call, &mut delivery)?))
    }
}
