//! Children that end with their parent. The library's `sys/parent_death.rs` says how.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple, PyType};
use tensorhop::raw::parent_death as raw;

use super::cached::intern;
use super::call::Call;

/// Pass one in the child's target or arguments, and call `hold_for`.
///
/// `Process.start` drops those, which closes the parent's read end unless the pipe is shared.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct ParentPipe(Arc<raw::ParentPipe>);

#[pymethods]
impl ParentPipe {
    #[new]
    fn new(py: Python<'_>, may_share: bool) -> PyResult<Self> {
        Call::new(py).check(raw::ParentPipe::for_child(may_share)).map(Self)
    }

    #[getter]
    fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<impl IntoPyObject<'py>> {
        let (pipe, reduction) = (&this.get().0, this.py().import("multiprocessing.reduction")?);
        let duplicate = reduction.call_method1("DupFd", (pipe.read_end(),))?;
        Ok((this.get_type().getattr("_adopt")?, (duplicate, pipe.is_shared())))
    }

    #[staticmethod]
    fn _adopt(duplicate: &Bound<'_, PyAny>, is_shared: bool) -> PyResult<Self> {
        let number: u32 = duplicate.call_method0("detach")?.extract()?;
        // SAFETY: `detach` gives up a descriptor that was passed to this process.
        let pipe = raw::ParentPipe::adopt(unsafe { OwnedFd::from_raw_fd(number as _) }, is_shared);
        Call::new(duplicate.py()).check(pipe).map(|pipe| Self(Arc::new(pipe)))
    }

    /// In the parent: keep it open while `process` lives. A running child's always does.
    fn hold_for(&self, process: &Bound<'_, PyAny>) -> PyResult<()> {
        process.setattr(intern!(process.py(), "_tensorhop_tie"), Tie { _inner: self.0.tie() })
    }

    /// In the child: get this signal when the parent ends, or now if it has ended already.
    fn follow(&self, py: Python<'_>, signal: i32) -> PyResult<()> {
        Call::new(py).check(self.0.follow(signal))
    }
}

#[pyclass(frozen, module = "tensorhop._native")]
struct Tie {
    _inner: raw::Tie,
}

#[pymethods]
impl Tie {
    /// A spawned child gets its `Process` by pickle, and has no use for this.
    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (py.get_type::<PyBool>(), PyTuple::empty(py))
    }
}

#[pyfunction]
pub fn change_parent_death_signal(py: Python<'_>, signal: i32) -> PyResult<bool> {
    Call::new(py).check(raw::change_signal(signal))
}

#[pyfunction]
pub fn parent_has_ended() -> bool {
    raw::parent_has_ended()
}
