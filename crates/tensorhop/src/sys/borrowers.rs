//! The threads that use a mapping for a moment, with no lock. Unmapping steps back for them.

#[cfg(not(loom))]
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[cfg(loom)]
use loom::sync::atomic::AtomicU32;

const IS_UNMAPPING: u32 = 1 << 31;

/// Their number, and `IS_UNMAPPING`.
#[derive(Default)]
pub(crate) struct Borrowers(AtomicU32);

impl Borrowers {
    /// Keeps `unless_any` from doing anything, until `leave`. That must come soon. If it is at work
    /// already, this calls `wait`, which must take the lock that its caller has.
    #[inline]
    pub(crate) fn enter(&self, wait: impl FnOnce()) {
        // Acquires what an earlier unmapping left.
        if self.0.fetch_add(1, Acquire) & IS_UNMAPPING != 0 {
            wait();
        }
    }

    #[inline]
    pub(crate) fn leave(&self) {
        // Releases the borrower's reads to `unless_any`.
        self.0.fetch_sub(1, Release);
    }

    /// Calls `unmap` if nobody borrows, and says whether it did.
    pub(crate) fn unless_any(&self, unmap: impl FnOnce()) -> bool {
        let is_alone = self.0.compare_exchange(0, IS_UNMAPPING, Acquire, Relaxed).is_ok();
        if is_alone {
            unmap();
            self.0.fetch_sub(IS_UNMAPPING, Release);
        }
        is_alone
    }

    /// In a forked child, the threads that had borrowed are gone.
    pub(crate) fn forget(&self) {
        self.0.store(0, Relaxed);
    }
}
