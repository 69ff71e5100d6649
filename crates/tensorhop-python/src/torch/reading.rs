//! The torch storages that sends are reading while other threads run.
//!
//! Keeping a storage is not enough to keep its memory, because sharing it moves it and frees what it
//! had. So a send lists its storages here before it lets go of the GIL, and whoever moves one leaves
//! the old memory here until its readers are done.

use std::collections::hash_map::Entry;
use std::sync::Mutex;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tensorhop::raw::lock;

#[derive(Default)]
struct Readers {
    count: usize,
    old_memory: Vec<Py<PyAny>>,
}

/// By the address of the storage's Python object, of which each storage has only one. It is locked
/// only with the GIL held, and never around Python code.
static LISTED: Mutex<FxHashMap<usize, Readers>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Keeps objects, and the memory that any storages among them have now. It may be dropped on any
/// thread.
pub struct Reading(Vec<Py<PyAny>>);

impl Reading {
    pub fn new<'a, 'py: 'a>(owners: impl IntoIterator<Item = &'a Bound<'py, PyAny>>) -> Self {
        let owners: Vec<_> = owners.into_iter().map(|owner| owner.clone().unbind()).collect();
        let mut listed = lock(&LISTED);
        owners
            .iter()
            .for_each(|owner| listed.entry(owner.as_ptr() as usize).or_default().count += 1);
        Self(owners)
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        // With the GIL, so that the memory goes now and not at the program's next call.
        Python::try_attach(|_| {
            let (mut listed, mut old_memory) = (lock(&LISTED), Vec::new());
            for owner in &self.0 {
                if let Entry::Occupied(mut readers) = listed.entry(owner.as_ptr() as usize) {
                    readers.get_mut().count -= 1;
                    if readers.get().count == 0 {
                        old_memory.append(&mut readers.remove().old_memory);
                    }
                }
            }
            drop(listed);
            self.0.clear();
        });
    }
}

pub fn is_being_read(storage: &Bound<'_, PyAny>) -> bool {
    lock(&LISTED).contains_key(&(storage.as_ptr() as usize))
}

/// Keeps `old`, which has the memory that `storage` has just left, while anybody is reading that.
#[pyfunction]
pub fn keep_for_readers(storage: &Bound<'_, PyAny>, old: &Bound<'_, PyAny>) {
    if let Some(readers) = lock(&LISTED).get_mut(&(storage.as_ptr() as usize)) {
        readers.old_memory.push(old.clone().unbind());
    }
}

/// For a forked child, which has none of the threads that were reading.
#[pyfunction]
pub fn forget_readers() {
    let _freed_outside_the_lock = std::mem::take(&mut *lock(&LISTED));
}
