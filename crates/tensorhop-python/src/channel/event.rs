//! The drop-in's event. It has no messages and no name, but its handle travels as a channel's does.

use pyo3::prelude::*;

use super::base::{Channel, Unused, kind};
use crate::runtime::call::Call;

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Event;

#[pymethods]
impl Event {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: Unused<'_>, _kwargs: Option<Unused<'_>>) -> PyClassInitializer<Self> {
        Channel::unbound(None).add_subclass(Self)
    }

    fn is_set(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(kind!(Channel::held(this.as_super())?, Event).is_set())
    }

    fn set(this: &Bound<'_, Self>) -> PyResult<()> {
        Channel::held(this.as_super()).map(|inner| kind!(inner, Event).set())
    }

    fn clear(this: &Bound<'_, Self>) -> PyResult<()> {
        Channel::held(this.as_super()).map(|inner| kind!(inner, Event).clear())
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<bool> {
        let inner = Channel::held(this.as_super())?;
        Call::timed(this.py(), true, timeout)?.run(|deadline| kind!(inner, Event).wait(deadline))
    }
}
