//! A flag that processes can wait on. It is one word and takes no lock, so no death can wedge it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::bare::Bare;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::kind::Kind;
use crate::heap::members::status::Operation;
use crate::heap::{Hold, registry};
use crate::shm::fields::{Shared, U64};
use crate::shm::signal::Signal;
use crate::waiting::{Target, Waiter};

const EVENT: Kind = Kind::new(14, 0);

/// The view of an event's block, which is bare.
#[repr(C)]
struct Flag {
    /// `sets << 1 | is_set`. Setting releases the setter's earlier writes, and every read acquires them.
    word: U64,
    was_set: Signal,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Flag {}

/// `multiprocessing.Event`, on the heap.
pub struct Event {
    flag: Bare<Flag>,
    waiter: Waiter,
}

impl Event {
    pub fn create(deadline: &Deadline<'_>) -> Result<Self> {
        Self::attach(registry::home_to_share()?.allocate_bare(EVENT, deadline)?)
    }

    pub fn attach(hold: Hold) -> Result<Self> {
        Ok(Self { flag: Bare::new(hold, EVENT)?, waiter: Waiter::default() })
    }

    pub fn hold(&self) -> &Hold {
        self.flag.hold()
    }

    pub fn is_set(&self) -> bool {
        self.flag.word.0.load(Acquire) & 1 == 1
    }

    /// Sets it, and wakes every waiter.
    pub fn set(&self) {
        let Flag { word, was_set } = &*self.flag;
        let _ = word.0.fetch_update(AcqRel, Acquire, |word| Some(word.wrapping_add(2) | 1));
        was_set.notify(u32::MAX);
    }

    pub fn clear(&self) {
        self.flag.word.0.fetch_and(!1, AcqRel);
    }

    /// Waits until it is set, or has been since the call. False on timeout.
    pub fn wait(&self, deadline: &Deadline<'_>) -> Result<bool> {
        let Flag { word, was_set } = &*self.flag;
        let before = word.0.load(Acquire) & !1;
        let target = Target::new(self.hold(), was_set, Operation::Event);
        let has_changed = || Ok((word.0.load(Acquire) != before).then_some(()));
        Ok(self.waiter.until(&target, deadline, has_changed)?.is_some())
    }
}
