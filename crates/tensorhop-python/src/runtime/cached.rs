//! Python objects that are looked up once and kept, safely beside `fork`.
//!
//! PyO3's `PyOnceLock`, which its `intern!` also uses, lets go of the GIL and then marks the cell as
//! being filled. A child that another thread forks at that moment waits for that cell for ever. So
//! this module replaces both, and [`fill_pyo3s_own`] deals with those that PyO3 uses itself.

use std::sync::OnceLock;

use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PySequence};

/// Threads that race may each make a value, and the first is kept. It is stored in one step with
/// the GIL held, so no fork and no signal handler meets a cell that is half filled.
pub struct Cached<T = Py<PyAny>>(OnceLock<T>);

impl<T> Cached<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.0.get()
    }

    /// Keeps `value` unless the cell has one, and gives what it has.
    #[cold]
    pub fn keep(&self, _: Python<'_>, value: T) -> &T {
        let _ = self.0.set(value);
        self.get().expect("it was just set")
    }

    /// `make` may run any code.
    #[inline]
    pub fn get_or_make(&self, py: Python<'_>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
        self.get().map_or_else(|| Ok(self.keep(py, make()?)), Ok)
    }
}

impl Cached {
    #[inline]
    pub fn import<'py>(
        &self,
        py: Python<'py>,
        module: &str,
        name: &str,
    ) -> PyResult<&Bound<'py, PyAny>> {
        Ok(self.get_or_make(py, || Ok(py.import(module)?.getattr(name)?.unbind()))?.bind(py))
    }
}

/// The interned `str` of a literal.
macro_rules! intern {
    ($py:expr, $text:expr) => {{
        use pyo3::types::PyString;
        static TEXT: $crate::runtime::cached::Cached<pyo3::Py<PyString>> =
            $crate::runtime::cached::Cached::new();
        let py = $py;
        TEXT.get().unwrap_or_else(|| TEXT.keep(py, PyString::intern(py, $text).unbind())).bind(py)
    }};
}
pub(crate) use intern;

/// Fills, during the import, the cells that PyO3 would fill in the middle of some later call.
/// `tests/resilience/test_first_uses.py` looks in the library for cells that were missed.
pub fn fill_pyo3s_own(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    // Each exception that Python code raises is compared with this type.
    py.get_type::<PanicException>();
    py.get_type::<PySequence>();
    // What the janitor does to log.
    py.detach(|| Python::try_attach(|_| ()));
    // A NumPy boolean as an argument, and then an argument of the wrong type.
    let like_numpys = c"type('bool', (), {'__module__': 'numpy', '__bool__': lambda _: True})()";
    py.eval(like_numpys, Some(&PyDict::new(py)), None)?.extract::<bool>()?;
    let _ = wrap_pyfunction!(takes_a_number, module)?.call1((py.None(),));
    Ok(())
}

#[pyfunction]
fn takes_a_number(_number: u8) {}
