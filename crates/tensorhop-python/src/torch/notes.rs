//! Which storage stands for each shared memory. The note is weak, since the storage owns the memory.

use std::sync::{Arc, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefReference};
use tensorhop::raw::Memory;

use crate::runtime::cached::intern;
use crate::runtime::deferred::{self, Deferred};

/// It goes with the memory, so often in a deleter that PyTorch calls.
struct Note {
    object: Deferred<PyWeakrefReference>,
    pointer: Option<Deferred<WeakPointer>>,
}

impl Drop for Note {
    fn drop(&mut self) {
        // The pointer keeps the storage's attributes, and one may be the memory that it has left.
        if let Some(pointer) = self.pointer.take() {
            drop(pointer);
            deferred::release_soon();
        }
    }
}

/// A weak pointer to the C++ storage. Before PyTorch 2.10, that owns a Python object which the
/// program has dropped, and any thread may be destroying it without the GIL. So a living Python
/// object proves nothing there.
///
/// PyTorch's `StorageWeakRef` would do, but it is Python, in which another thread may run.
#[pyclass(frozen, module = "tensorhop._native")]
struct WeakPointer {
    class: Py<PyType>,
    address: usize,
}

impl Drop for WeakPointer {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            let raised = PyErr::take(py);
            let _ = self.class.call_method1(py, intern!(py, "_free_weak_ref"), (self.address,));
            raised.into_iter().for_each(|error| error.restore(py));
        });
    }
}

/// `by_pointer` is for a PyTorch that needs a `WeakPointer`.
pub fn note(memory: &Memory, storage: &Bound<'_, PyAny>, by_pointer: bool) -> PyResult<()> {
    let py = storage.py();
    let point = || {
        let address = storage.call_method0(intern!(py, "_weak_ref"))?.extract()?;
        Bound::new(py, WeakPointer { class: storage.get_type().unbind(), address })
            .map(Deferred::new)
    };
    let object = Deferred::new(PyWeakrefReference::new(storage)?);
    let note = Arc::new(Note { object, pointer: by_pointer.then(point).transpose()? });
    let previous =
        memory.attachment.lock().unwrap_or_else(PoisonError::into_inner).replace(Box::new(note));
    drop(previous);
    deferred::release(py);
    Ok(())
}

/// The storage that was last noted, if it lives.
pub fn noted<'py>(py: Python<'py>, memory: &Memory) -> Option<Bound<'py, PyAny>> {
    let attachment = memory.attachment.lock().unwrap_or_else(PoisonError::into_inner);
    let note = Arc::clone(attachment.as_ref()?.downcast_ref::<Arc<Note>>()?);
    drop(attachment);
    let object = note.object.bind(py).upgrade()?;
    let Some(pointer) = &note.pointer else { return Some(object) };
    drop(object);
    let pointer = pointer.bind(py).get();
    let lock = intern!(py, "_new_with_weak_ptr");
    pointer.class.bind(py).call_method1(lock, (pointer.address,)).ok().filter(|it| !it.is_none())
}
