//! What this process shows to `tensorhop top`.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorhop::raw::{self, Operation, ShownWait};

use super::base::Channel;

/// A context manager that shows a wait which happens outside the library.
#[pyclass(module = "tensorhop._native")]
pub struct Wait(Option<ShownWait<Arc<raw::Heap>>>);

#[pymethods]
impl Wait {
    /// `target` is a channel, or the number that the operation takes. A process with no heap shows nothing.
    #[new]
    fn new(operation: &str, target: &Bound<'_, PyAny>) -> PyResult<Self> {
        let found = Operation::ALL.iter().find(|(_, name)| *name == operation);
        let (operation, _) = *found.ok_or_else(|| PyValueError::new_err("unknown operation"))?;
        Ok(Self(match target.cast::<Channel>() {
            Ok(channel) => Some(raw::show_wait_on(Channel::held(channel)?.hold(), operation)),
            Err(_) => {
                let target = target.extract()?;
                raw::existing_home().map(|heap| ShownWait::new(heap, operation, target))
            }
        }))
    }

    /// Ends one that got nothing, so that it counts as the same wait if it is begun again at once.
    fn time_out(&mut self) {
        if let Some(shown) = self.0.take() {
            shown.time_out();
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &mut self,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _trace: &Bound<'_, PyAny>,
    ) {
        self.0 = None;
    }
}

#[pyfunction]
pub fn set_name(name: &str) {
    raw::set_name(name);
}
