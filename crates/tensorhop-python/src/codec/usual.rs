//! Whether the program has changed how `multiprocessing` pickles, which it may do at any time.
//!
//! Nothing announces such a change. So Python lists the entries of dictionaries that decide it, and
//! each message looks at those that bear on it.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use rustc_hash::{FxBuildHasher, FxHashMap};
use tensorhop::raw::lock;

use crate::runtime::call::hooks;

/// A dictionary, a key, and its usual value, or `None` if it usually has none.
type Entry = (Py<PyDict>, Py<PyAny>, Option<Py<PyAny>>);

type Known = FxHashMap<usize, (Py<PyAny>, Arc<[Entry]>)>;

/// By the subject's address, with the subject. `None` once the program is exiting. It is locked
/// only with the GIL held, and never around Python code.
static KNOWN: Mutex<Option<Known>> = Mutex::new(Some(Known::with_hasher(FxBuildHasher)));

/// The entries lead to the program's globals, whose files are flushed only if those can be freed.
#[pyfunction]
pub fn forget_usual_entries() {
    let _dropped_unlocked = lock(&KNOWN).take();
}

/// `subject` is `None` for plain containers, `object` for any pickle, a standard module for those that it
/// makes, or the type of a tensor.
#[pyfunction]
#[inline]
pub fn pickles_as_usual(subject: &Bound<'_, PyAny>) -> PyResult<bool> {
    has_usual_entries(subject, subject)
}

/// For any class but a tensor's. Programs make those without end, so it borrows the entries of `type`,
/// and is not kept.
pub fn class_pickles_as_usual(class: &Bound<'_, PyType>) -> PyResult<bool> {
    has_usual_entries(&class.py().get_type::<PyType>(), class)
}

/// Looks at the entries of `subject`, with `in_its_place` wherever that is the key.
#[inline]
fn has_usual_entries(
    subject: &Bound<'_, PyAny>,
    in_its_place: &Bound<'_, PyAny>,
) -> PyResult<bool> {
    let (py, address) = (subject.py(), subject.as_ptr() as usize);
    let found = lock(&KNOWN).as_ref().and_then(|known| Some(known.get(&address)?.1.clone()));
    let entries = match found {
        Some(entries) => entries,
        None => {
            let listed = match hooks(py)?.call_method1("usual_entries", (subject,)) {
                // The package may have been cleared. The standard pickler is never wrong.
                Err(_) if lock(&KNOWN).is_none() => return Ok(false),
                listed => listed?,
            };
            let entries: Arc<[Entry]> = listed.extract::<Vec<Entry>>()?.into();
            let kept = (subject.clone().unbind(), entries.clone());
            let _dropped_unlocked = lock(&KNOWN).as_mut().map(|known| known.insert(address, kept));
            entries
        }
    };
    for (table, key, usual) in &*entries {
        let key = if key.is(subject) { in_its_place } else { key.bind(py) };
        let now = table.bind(py).get_item(key)?;
        if now.as_ref().map(Bound::as_ptr) != usual.as_ref().map(Py::as_ptr) {
            return Ok(false);
        }
    }
    Ok(true)
}
