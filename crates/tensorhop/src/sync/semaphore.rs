//! A count that processes can wait on. Nobody owns a part of it, so a death leaves it as it is.
//!
//! A death between a release and its wake-up, or of a waiter that was just woken, delays the other
//! waiters by one sleep.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::bare::Bare;
use super::sleeping;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::kind::Kind;
use crate::heap::members::status::Operation;
use crate::heap::{Hold, registry};
use crate::shm::fields::{Shared, U32};
use crate::shm::signal::Signal;
use crate::sys::fault_point;

const SEMAPHORE: Kind = Kind::new(17, 0);

/// The view of a semaphore's block, which is bare.
#[repr(C)]
struct Count {
    /// Adding releases the caller's writes, and subtracting acquires them.
    value: U32,
    was_raised: Signal,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Count {}

/// `multiprocessing.Semaphore`, on the heap.
pub struct Semaphore {
    count: Bare<Count>,
}

impl Semaphore {
    pub fn create(value: u32, deadline: &Deadline<'_>) -> Result<Self> {
        let semaphore =
            Self::attach(registry::home_to_share()?.allocate_bare(SEMAPHORE, deadline)?)?;
        semaphore.count.value.init(value);
        Ok(semaphore)
    }

    pub fn attach(hold: Hold) -> Result<Self> {
        Ok(Self { count: Bare::new(hold, SEMAPHORE)? })
    }

    #[inline]
    pub fn hold(&self) -> &Hold {
        self.count.hold()
    }

    pub fn value(&self) -> u32 {
        self.count.value.get()
    }

    /// Subtracts one, unless it is 0.
    #[inline]
    pub fn try_acquire(&self) -> bool {
        self.count.value.0.fetch_update(Acquire, Relaxed, |value| value.checked_sub(1)).is_ok()
    }

    /// Subtracts one, as soon as it can. False on timeout.
    pub fn acquire(&self, deadline: &Deadline<'_>) -> Result<bool> {
        let attempt = || Ok(self.try_acquire().then_some(()));
        let was_raised = &self.count.was_raised;
        Ok(self.try_acquire()
            || sleeping::until(self.hold(), Operation::Semaphore, was_raised, deadline, attempt)?
                .is_some())
    }

    /// Adds one. False if it has reached `limit`.
    #[inline]
    pub fn release(&self, limit: u32) -> bool {
        let Count { value, was_raised } = &*self.count;
        if value.0.fetch_update(SeqCst, Relaxed, |now| (now < limit).then(|| now + 1)).is_err() {
            return false;
        }
        fault_point();
        was_raised.notify_listener();
        true
    }
}
