//! Whether the program has changed how `multiprocessing` pickles, which it may do at any time.
//!
//! Nothing announces such a change. So Python lists the entries of dictionaries that decide it, and
//! each message looks at those that bear on it.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;

use crate::runtime::call::hooks;

/// A dictionary, a key, and its usual value, or `None` if it usually has none.
type Entry = (Py<PyDict>, Py<PyAny>, Option<Py<PyAny>>);

/// By the subject's address. The subjects are kept alive.
static ENTRIES: Mutex<Option<FxHashMap<usize, &'static [Entry]>>> = Mutex::new(None);

/// `subject` is `None` for plain containers, `object` for any pickle, or the type of a tensor.
#[pyfunction]
#[inline]
pub fn pickles_as_usual(subject: &Bound<'_, PyAny>) -> PyResult<bool> {
    // It is locked only with the GIL held, and never around Python code.
    let known = || ENTRIES.lock().unwrap_or_else(PoisonError::into_inner);
    let (py, address) = (subject.py(), subject.as_ptr() as usize);
    let found = known().as_ref().and_then(|known| known.get(&address).copied());
    let entries = match found {
        Some(entries) => entries,
        None => {
            let listed: Vec<Entry> =
                hooks(py)?.call_method1("usual_entries", (subject,))?.extract()?;
            std::mem::forget(subject.clone());
            let entries = &*listed.leak();
            known().get_or_insert_default().insert(address, entries);
            entries
        }
    };
    for (table, key, usual) in entries {
        let now = table.bind(py).get_item(key)?;
        if now.as_ref().map(Bound::as_ptr) != usual.as_ref().map(Py::as_ptr) {
            return Ok(false);
        }
    }
    Ok(true)
}
