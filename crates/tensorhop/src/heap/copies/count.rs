//! The number of mappings that received tensors take. Past its limit, they are copied out instead.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A process may have 65,530 mappings by default, and most of those are the program's.
pub(crate) const MAX_MAPPINGS: usize = 1024;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Counts one mapping while it lives.
pub(super) struct Counted(());

pub(super) fn mappings() -> usize {
    MAPPINGS.load(Relaxed)
}

impl Counted {
    pub(super) fn new() -> Self {
        MAPPINGS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}
