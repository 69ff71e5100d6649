//! Keeping this process's mappings of a heap in step with what it uses.
//!
//! Pieces stay mapped after use, since the next message will likely lie there. They are unmapped when
//! the heap has shrunk, in a forked child, and under `ulimit -v` as soon as they add up.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::FromBytes;

use super::layout::Block;
use super::state::Heap;
use crate::error::{Error, Result};
use crate::shm::fields::Shared;
use crate::sys::sparse::{self, PIECE, SparseMapping};

/// This much is not worth unmapping.
const SLACK: u64 = 16 << 20;

/// Bytes of the heap that stay mapped while this lives. So does everything else, so keep it briefly.
pub(crate) struct Borrowed<'a> {
    heap: &'a Heap,
    pub(crate) address: usize,
    len: usize,
    newly_mapped: u64,
}

impl Borrowed<'_> {
    /// The structure that they start with.
    #[inline]
    pub(crate) fn get<T: Shared>(&self) -> Result<&T> {
        if self.len < size_of::<T>() || !self.address.is_multiple_of(align_of::<T>()) {
            return Err(Error::Corrupt("a block is too small for its kind"));
        }
        // SAFETY: it is mapped and aligned, and any bytes are a valid `Shared` value.
        Ok(unsafe { &*(self.address as *const T) })
    }
}

impl Drop for Borrowed<'_> {
    #[inline]
    fn drop(&mut self) {
        self.heap.mapping.borrowers.leave();
        if self.newly_mapped != 0 && sparse::note_unused(self.newly_mapped) {
            self.heap.unmap_unused();
        }
    }
}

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
        let local_holds = self.local_holds.lock();
        // SAFETY: `map` is only called by a borrower or through a hold, and no new hold is made while
        // this lock is held.
        if unsafe { self.mapping.unmap_unused(local_holds.extents()) } {
            sparse::note_unmapped();
        }
    }

    /// Maps bytes of a block that this process holds, in place of unused ones if need be.
    #[cold]
    pub(super) fn map_making_room(&self, bytes: Range<u64>) -> Result<usize> {
        self.mapping.map(bytes.clone()).or_else(|_| {
            self.unmap_unused();
            self.mapping.map(bytes)
        })
    }

    /// Maps `bytes` for a moment, for a caller that keeps them by other means than a hold.
    #[inline]
    pub(crate) fn borrow(&self, bytes: Range<u64>) -> Result<Borrowed<'_>> {
        let attempt = || {
            self.mapping.begin_borrow();
            let mut borrowed = Borrowed { heap: self, address: 0, len: 0, newly_mapped: 0 };
            if !self.mapping.is_mapped(&bytes) {
                self.mapping.map(bytes.clone())?;
                borrowed.newly_mapped = bytes.end.saturating_sub(bytes.start).max(PIECE);
            }
            borrowed.address = self.mapping.address_of(bytes.start);
            borrowed.len = bytes.end.saturating_sub(bytes.start) as usize;
            Ok(borrowed)
        };
        attempt().or_else(|_: Error| {
            self.unmap_unused();
            attempt()
        })
    }

    /// The same for the structure that starts `skip` bytes into a block.
    #[inline]
    pub(crate) fn borrow_in<T>(&self, block: &Block, skip: u64) -> Result<Borrowed<'_>> {
        let start = self.offset_in::<T>(block, skip)?;
        self.borrow(start..start + size_of::<T>() as u64)
    }

    /// A copy of the value that starts `skip` bytes into a block.
    #[inline]
    pub(crate) fn read_in<T: FromBytes>(&self, block: &Block, skip: u64) -> Result<T> {
        let borrowed = self.borrow_in::<T>(block, skip)?;
        // SAFETY: it is mapped and this large, and any bytes are a `T`.
        Ok(unsafe { (borrowed.address as *const T).read_unaligned() })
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
            self.invalidate_registrations(punches);
        }
    }

    #[cold]
    fn invalidate_registrations(&self, punches: u32) {
        self.for_each_mapping(SparseMapping::invalidate_registrations);
        self.punches_at_invalidation.store(punches, Release);
    }
}
