//! What this process shows to `tensorhop top`.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorhop::raw::{self, ShownWait};

use super::base::Channel;
use crate::runtime::meter::{Side, Waiting};

/// What Python code can wait in.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Operation(raw::Operation);

#[pymethods]
impl Operation {
    #[classattr]
    const GET_ASYNC: Self = Self(raw::Operation::AwaitGet);
    #[classattr]
    const PUT_ASYNC: Self = Self(raw::Operation::AwaitPut);
    #[classattr]
    const RECV: Self = Self(raw::Operation::Recv);
    #[classattr]
    const SEND: Self = Self(raw::Operation::Send);
    #[classattr]
    const SELECT: Self = Self(raw::Operation::Select);
    #[classattr]
    const PROCESS: Self = Self(raw::Operation::Process);
}

/// A context manager that shows a wait which happens outside the library.
#[pyclass(module = "tensorhop._native")]
pub struct Wait(Option<ShownWait<Arc<raw::Heap>>>, Option<Waiting>);

#[pymethods]
impl Wait {
    /// `target` is a channel, or the number that the operation takes. A process with no heap shows nothing.
    #[new]
    fn new(operation: &Operation, target: &Bound<'_, PyAny>) -> PyResult<Self> {
        let operation = operation.0;
        Ok(match target.cast::<Channel>() {
            Ok(channel) => {
                let meter = match operation {
                    raw::Operation::AwaitPut => Channel::sends(channel)?,
                    _ => Channel::receipts(channel)?,
                };
                let shown = raw::show_wait_on(Channel::held(channel)?.hold(), operation);
                Self(Some(shown), meter.map(Side::begin_wait))
            }
            Err(_) => {
                let target = target.extract()?;
                Self(raw::existing_home().map(|heap| ShownWait::new(heap, operation, target)), None)
            }
        })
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
        self.1.take().map(Waiting::end);
    }
}

#[pyfunction]
pub fn set_name(name: &Bound<'_, PyAny>) -> PyResult<()> {
    name.str().map(|name| raw::set_name(&name.to_string_lossy()))
}
