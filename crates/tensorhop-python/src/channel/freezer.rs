//! Making a frozen container.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorhop::Device;
use tensorhop::raw::{self, Draft, StoredKey};

use super::frozen::stand_in;
use crate::arrays::array::Array;
use crate::arrays::policy::SendPolicy;
use crate::codec::decode::unpickle;
use crate::codec::encode::Encoded;
use crate::codec::keys::Key;
use crate::runtime::call::Call;
use crate::torch::guard::Guard;

#[pyclass(module = "tensorhop._native")]
pub struct Freezer {
    inner: Option<raw::Freezer>,
    /// How many keys have a stand-in.
    others: usize,
}

fn ended() -> PyErr {
    PyValueError::new_err("the container is finished")
}

impl Freezer {
    fn push(&mut self, key: Option<&StoredKey<'_>>, item: &Bound<'_, PyAny>) -> PyResult<()> {
        let (call, freezer) = (Call::new(item.py()), self.inner.as_mut().ok_or_else(ended)?);
        loop {
            let mut encoded = Encoded::new(&call, item, SendPolicy::SNAPSHOT)?;
            if encoded.views.iter().any(|view| view.device != Device::Cpu) {
                encoded = Encoded::pickled(&call, item, SendPolicy::SNAPSHOT, "dumps_from_device")?;
            }
            let Encoded { views, owners, body, torch, .. } = &encoded;
            let guard = Guard::new(&call, views, owners, torch.exchange);
            // SAFETY: the sources are the guard, which keeps the views readable.
            let pushed = guard.run(&mut None, |sources, deadline| unsafe {
                freezer.push(key, &Draft { views, body, sources }, deadline)
            })?;
            if pushed.is_some() {
                return Ok(());
            }
        }
    }
}

#[pymethods]
impl Freezer {
    #[new]
    fn new(py: Python<'_>, is_map: bool) -> PyResult<Self> {
        Ok(Self { inner: Some(Call::new(py).check(raw::Freezer::new(is_map))?), others: 0 })
    }

    fn add(&mut self, item: &Bound<'_, PyAny>) -> PyResult<()> {
        self.push(None, item)
    }

    fn add_entry(&mut self, entry: (Bound<'_, PyAny>, Bound<'_, PyAny>)) -> PyResult<()> {
        let ((key, item), py) = (&entry, entry.0.py());
        let (bytes, is_exact, others) = match Key::of_any(key)? {
            Some(key) => (key.bytes, key.is_exact, self.others),
            None => (key.hash().map(|_| stand_in(self.others))?, false, self.others + 1),
        };
        let dumps = || {
            PyResult::Ok(
                py.import("pickle")?.call_method1("dumps", (key, 5))?.cast_into::<PyBytes>()?,
            )
        };
        let pickle = (!is_exact).then(dumps).transpose()?;
        if let Some(pickle) = pickle.as_ref().filter(|_| others != self.others) {
            let copy = unpickle(py, pickle.as_bytes())?;
            if copy.hash()? != key.hash()? || !copy.eq(key)? {
                return Err(PyValueError::new_err(format!(
                    "the key {key:?} does not equal a copy of itself, so nobody could find it: use \
                     text, a number or a tuple in its place"
                )));
            }
        }
        self.push(
            Some(&StoredKey { key: &bytes, pickle: pickle.as_ref().map(|it| it.as_bytes()) }),
            item,
        )?;
        self.others = others;
        Ok(())
    }

    /// The container's segments.
    fn finish(&mut self, py: Python<'_>) -> PyResult<Vec<Array>> {
        let freezer = self.inner.take().ok_or_else(ended)?;
        let frozen = Call::new(py).run(|deadline| freezer.finish(deadline))?;
        Ok(frozen.segments().iter().cloned().map(Array).collect())
    }

    /// Frees what it has so far, which a traceback would otherwise keep.
    fn abandon(&mut self) {
        self.inner = None;
    }
}
