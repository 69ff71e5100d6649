//! A lock that passes on when the process that took it is killed.
//!
//! One word says both that it is taken and by whom, so no death falls between the two. Anybody may
//! release it, and after that its last taker's death means nothing to it. A death between a release
//! and its wake-up delays a waiter by one sleep.
//!
//! A program written for POSIX semaphores may itself release a killed holder's lock, and do so after
//! the lock has passed on. That would let a third party in beside the new owner. So one *extra release*
//! is then expected: the first by a process that does not have the lock, which changes nothing.
//!
//! Nothing says what a release is meant for, so two cases are guessed. A new owner that would not have
//! waited for ever may be that recovery itself, so none is expected after its own release. While one
//! that would still has the lock, a release by another of its process's threads counts as the extra one.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use super::bare::Bare;
use super::sleeping::{self, Throttle};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::{HAS_TAKER, Kind};
use crate::heap::layout::Taken;
use crate::heap::members::status::Operation;
use crate::heap::{Hold, registry};
use crate::shm::fields::{Shared, U32};
use crate::shm::txn::Wait;
use crate::sys::fault_point;

const LOCK: Kind = Kind::new(16, HAS_TAKER);
/// About how long one attempt to inherit waits for the lock of the arena.
const FOR_A_RIVAL: Duration = Duration::from_millis(20);

/// The view of a lock's block, which is bare.
#[repr(C)]
struct State {
    /// Clearing `by` releases the holder's writes, and taking it acquires them.
    taken: Taken,
    /// While an extra release is expected, the owner word of the process that got it from the killed one.
    new_owner: U32,
    /// One of the constants below.
    extra_release: U32,
}

/// None is expected once the new owner has released.
const UNTIL_OWNER_RELEASES: u32 = 0;
/// One release is expected besides the new owner's.
const BESIDES_OWNERS_RELEASE: u32 = 1;
/// The new owner has released, and one more release is still expected.
const AFTER_OWNERS_RELEASE: u32 = 2;

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for State {}

/// How a lock came to its taker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acquired {
    Free,
    /// Its holder was killed, so what it guards may be half changed.
    FromTheKilled,
}

/// What came of a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Released {
    /// The lock is free now.
    Yes,
    /// It was the extra one, made for a killed holder.
    ForTheKilled,
    /// The lock was free already.
    NotTaken,
}

/// What `multiprocessing.Lock` and `RLock` are made of. It knows processes, not threads.
pub struct Lock {
    state: Bare<State>,
    looks: Throttle,
}

impl Lock {
    pub fn create(deadline: &Deadline<'_>) -> Result<Self> {
        Self::attach(registry::home_to_share()?.allocate_bare(LOCK, deadline)?)
    }

    pub fn attach(hold: Hold) -> Result<Self> {
        Ok(Self { state: Bare::new(hold, LOCK)?, looks: Throttle::default() })
    }

    #[inline]
    pub fn hold(&self) -> &Hold {
        self.state.hold()
    }

    /// Whether it could be taken now.
    pub fn is_free(&self) -> bool {
        let taken = &self.state.taken;
        self.hold().heap().pass_on_if_dead(taken);
        matches!(taken.by.get(), 0 | Taken::BY_THE_KILLED)
    }

    /// Takes it if it is free, or if its holder was killed and its arena's lock can soon be had.
    #[inline]
    pub fn try_acquire(&self) -> Option<Acquired> {
        let (by, me) = (&self.state.taken.by.0, self.hold().heap().member());
        match by.compare_exchange(0, me, Acquire, Relaxed) {
            Ok(_) => Some(Acquired::Free),
            Err(_) => self.try_inherit(),
        }
    }

    #[cold]
    fn try_inherit(&self) -> Option<Acquired> {
        let (State { taken, new_owner, extra_release }, heap) = (&*self.state, self.hold().heap());
        if self.looks.is_due() {
            heap.pass_on_if_dead(taken);
        }
        let is_left = || taken.by.get() == Taken::BY_THE_KILLED;
        if !is_left() {
            return None;
        }
        fault_point();
        // One at a time, since one that came too late would spoil the new owner's record.
        // A child that was not registered can never have the arena's lock, and goes on without.
        let alone = self.hold().begin(Wait::For(FOR_A_RIVAL));
        if matches!(alone, Err(Error::Stalled)) || !is_left() {
            return None;
        }
        fault_point();
        // First, so that no release finds the lock passed on and no extra one expected.
        let me = heap.member();
        extra_release.init(UNTIL_OWNER_RELEASES);
        new_owner.0.store(me, SeqCst);
        fault_point();
        if taken.by.0.compare_exchange(Taken::BY_THE_KILLED, me, SeqCst, SeqCst).is_err() {
            // The extra release came first. Until this store, another would be taken for it.
            new_owner.0.store(0, SeqCst);
            return None;
        }
        Some(Acquired::FromTheKilled)
    }

    /// Takes it. `None` on timeout.
    pub fn acquire(&self, deadline: &Deadline<'_>) -> Result<Option<Acquired>> {
        if let Some(acquired) = self.try_acquire() {
            return Ok(Some(acquired));
        }
        let released = &self.state.taken.released;
        sleeping::until(self.hold(), Operation::Lock, released, deadline, || Ok(self.try_acquire()))
    }

    /// For a new owner that would have waited for ever: the program must mean to release the lock.
    pub fn expect_release_for_the_killed(&self) {
        self.state.extra_release.init(BESIDES_OWNERS_RELEASE);
    }

    /// Releases it, whoever took it. While an extra release is expected, `is_new_owner` is asked whether
    /// this thread is the one that got it from the killed holder.
    #[inline]
    pub fn release(&self, is_new_owner: impl Fn() -> bool) -> Released {
        let State { taken, new_owner, .. } = &*self.state;
        loop {
            let by = taken.by.0.load(SeqCst);
            if new_owner.0.load(SeqCst) != 0 && self.is_extra_release(by, is_new_owner()) {
                return Released::ForTheKilled;
            }
            if by == 0 {
                return Released::NotTaken;
            }
            fault_point();
            if taken.by.0.compare_exchange(by, 0, SeqCst, Relaxed).is_ok() {
                fault_point();
                taken.released.notify_listener();
                return Released::Yes;
            }
        }
    }

    /// Whether this release is the extra one.
    #[cold]
    fn is_extra_release(&self, by: u32, is_new_owner: bool) -> bool {
        let (State { new_owner, extra_release, .. }, me) =
            (&*self.state, self.hold().heap().member());
        if by == me {
            match extra_release.get() {
                _ if new_owner.get() != me => {}
                BESIDES_OWNERS_RELEASE if !is_new_owner => return new_owner.0.swap(0, SeqCst) != 0,
                UNTIL_OWNER_RELEASES => new_owner.0.store(0, SeqCst),
                _ => extra_release.init(AFTER_OWNERS_RELEASE),
            }
            return false;
        }
        by != Taken::BY_THE_KILLED && new_owner.0.swap(0, SeqCst) != 0
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let heap = self.hold().heap();
        // Leaving a heap looks like being killed, so a process stays in one where it has a lock.
        if self.state.taken.by.get() == heap.member() {
            std::mem::forget(heap.clone());
        }
    }
}
