//! Keeping this process's mappings of a heap in step with what it uses.
//!
//! Pieces stay mapped after use, since the next message will likely lie there. They are unmapped when
//! the heap has shrunk, in a forked child, and under `ulimit -v` as soon as they add up.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::state::Heap;
use crate::sys::sparse::SparseMapping;

/// This much is not worth unmapping.
const SLACK: u64 = 16 << 20;

impl Heap {
    /// The heap's own mapping, its views and the windows of its overlays.
    fn for_each_mapping(&self, mut visit: impl FnMut(&SparseMapping)) {
        visit(&self.mapping);
        self.views.lock().iter().flatten().for_each(&mut visit);
        self.overlays.lock().windows().for_each(visit);
    }

    /// Unmaps the pieces in which this process holds nothing.
    #[cold]
    pub(super) fn unmap_unused(&self) {
        self.unmap_unused_views();
        self.overlays.lock().unmap_unused();
        let holdings = self.holdings.lock();
        // SAFETY: `map` is only called through a hold, and no new one is made while this lock is held.
        unsafe { self.mapping.unmap_unused(holdings.extents()) };
    }

    /// The same, if a mapping has much more than `needed` bytes that it could do without.
    pub(super) fn unmap_beyond(&self, needed: u64) {
        let mut most = 0;
        self.for_each_mapping(|mapping| most = most.max(mapping.temporary_bytes()));
        if most > needed + SLACK {
            self.unmap_unused();
        }
    }

    /// The same, if the heap has given back enough for that since the last call.
    pub(super) fn unmap_if_shrunk(&self) {
        let punches = self.header().punches.get();
        if self.punches_at_unmap.swap(punches, Relaxed) != punches {
            self.unmap_beyond(self.committed());
        }
    }

    /// To be called before pages are taken out of the file.
    pub(super) fn note_punch(&self) {
        self.header().punches.0.fetch_add(1, Relaxed);
    }

    /// To be called before the program gets an address. It may have had that one before, and left it in
    /// a registration cache, which no hook tells when another process punches its pages out. The locks
    /// that a block passes through on its way here order that process's count before this call.
    #[inline]
    pub(super) fn invalidate_stale_registrations(&self) {
        let punches = self.header().punches.get();
        // Acquires the calls of the thread that did it first.
        if self.punches_at_invalidation.load(Acquire) != punches {
            self.for_each_mapping(SparseMapping::invalidate_registrations);
            self.punches_at_invalidation.store(punches, Release);
        }
    }
}
