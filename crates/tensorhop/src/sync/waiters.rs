//! The threads that wait on a condition or a barrier, each in a slot that names its process.
//!
//! A count of waiters would stay too high after a death. A slot shows whose it is, so a dead
//! waiter can be told from a slow one, and nobody has to wait for either.
//!
//! Slots are bare blocks, so a full heap is no obstacle. They form a list that only grows, to the
//! most threads that ever waited at once, and that takes no lock. The list's block keeps each slot
//! with a ticket that is never redeemed, so they go when it does. A death before a new slot is
//! linked wastes that slot until then.
//!
//! A thread takes a vacant slot, and then sets its [`Status`]. It clears the status before it vacates
//! the slot. To clear up after the dead, a process first takes their slot as its own, so that if it
//! dies too the next one does the same. Every access is sequentially consistent.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use super::sleeping::{self, Throttle};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::{HAS_TAKER, Kind};
use crate::heap::layout::{IS_MEMBER, Owned, Taken};
use crate::heap::members::status::Operation;
use crate::heap::{Heap, Hold};
use crate::link::ticket::{Keeper, Ticket};
use crate::shm::fields::{Shared, U32};
use crate::sys::fault_point;

const SLOT: Kind = Kind::new(18, HAS_TAKER);

/// The view of a condition's or a barrier's block, which is bare and owns tickets.
#[repr(C)]
pub(super) struct Head {
    slots: Owned,
    first: U32,
    /// The next waiter's turn.
    turns: U32,
    /// A barrier's phase.
    pub(super) phase: U32,
}

/// The view of a slot's block.
#[repr(C)]
pub(super) struct Slot {
    /// Its signal announces a change of status to the thread that waits here.
    taken: Taken,
    next: U32,
    status: U32,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Head {}
// SAFETY: the same.
unsafe impl Shared for Slot {}

/// When a thread began to wait, counted in waits. It has 30 bits, and wraps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Turn(u32);

impl Turn {
    /// Negative if it came before `other`.
    pub(super) fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 2) as i32 >> 2
    }
}

/// In a slot it is `turn << 2 | variant`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Idle,
    Waiting(Turn),
    /// With the turn that was next at the time, so all who then waited come before it.
    Woken(Turn),
    Refused,
}

impl Status {
    fn pack(self) -> u32 {
        match self {
            Self::Idle => 0,
            Self::Waiting(Turn(turn)) => turn << 2 | 1,
            Self::Woken(Turn(turn)) => turn << 2 | 2,
            Self::Refused => 3,
        }
    }

    pub(super) fn is_waiting(self) -> bool {
        matches!(self, Self::Waiting(_))
    }
}

impl Slot {
    pub(super) fn status(&self) -> Status {
        match self.status.0.load(SeqCst) {
            word if word & 3 == 1 => Status::Waiting(Turn(word >> 2)),
            word if word & 3 == 2 => Status::Woken(Turn(word >> 2)),
            0 => Status::Idle,
            _ => Status::Refused,
        }
    }

    /// Changes its status, if that is still `from`.
    pub(super) fn change(&self, from: Status, to: Status) -> bool {
        fault_point();
        self.status.0.compare_exchange(from.pack(), to.pack(), SeqCst, SeqCst).is_ok()
    }

    /// The same, and wakes its thread. A death in between delays that thread by one sleep.
    pub(super) fn wake(&self, from: Status, to: Status) -> bool {
        let has_changed = self.change(from, to);
        if has_changed {
            fault_point();
            self.taken.released.notify_listener();
        }
        has_changed
    }

    fn take(&self, from: u32, heap: &Heap) -> bool {
        let by = &self.taken.by.0;
        by.load(SeqCst) == from && by.compare_exchange(from, heap.member(), SeqCst, SeqCst).is_ok()
    }

    /// Gives up a slot that this process has.
    pub(super) fn vacate(&self) {
        fault_point();
        self.status.0.store(Status::Idle.pack(), SeqCst);
        fault_point();
        self.taken.by.0.store(0, SeqCst);
    }
}

/// How to tell whether a slot's process has died.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Look {
    /// By what the reaper has found so far.
    Cheap,
    /// With a system call.
    Sure,
}

/// The slot that a thread has. It means nothing in a forked child.
pub struct WaitSlot {
    index: u32,
    owner: u32,
}

pub(super) struct Waiters {
    pub(super) hold: Hold,
    pub(super) looks: Throttle,
}

impl Waiters {
    pub(super) fn attach(hold: Hold, kind: Kind) -> Result<Self> {
        hold.check_kind(kind).map(|()| Self { hold, looks: Throttle::default() })
    }

    pub(super) fn head(&self) -> &Head {
        self.hold.block().view()
    }

    pub(super) fn next_turn(&self) -> Turn {
        Turn(self.head().turns.0.load(SeqCst))
    }

    fn slot(&self, index: u32) -> Result<&Slot> {
        let block = self.hold.heap().block(index)?;
        block.is(SLOT).then(|| block.view()).ok_or_else(broken)
    }

    /// The shared slot behind `mine`, unless this process was forked since it was taken.
    pub(super) fn slot_of(&self, mine: &WaitSlot) -> Result<&Slot> {
        if mine.owner != self.hold.heap().member() {
            return Err(Error::Gone("a wait cannot go on in a child that was forked in it".into()));
        }
        self.slot(mine.index)
    }

    fn indexed(&self) -> Result<Vec<(u32, &Slot)>> {
        let (mut index, mut found) = (self.head().first.0.load(SeqCst), Vec::new());
        // A slot is counted before it is linked, so a longer list is a circle.
        let count = self.head().slots.count.0.load(SeqCst) as usize;
        while index != 0 {
            if found.len() == count {
                return Err(broken());
            }
            let slot = self.slot(index)?;
            found.push((index, slot));
            index = slot.next.0.load(SeqCst);
        }
        Ok(found)
    }

    pub(super) fn slots(&self) -> Result<impl Iterator<Item = &Slot>> {
        Ok(self.indexed()?.into_iter().map(|(_, slot)| slot))
    }

    /// The slot's owner word, if that is of a process that has died.
    fn dead_owner(&self, slot: &Slot, look: Look) -> Option<u32> {
        let owner = slot.taken.by.0.load(SeqCst);
        let is_dead = match owner {
            Taken::BY_THE_EXITED | Taken::BY_THE_KILLED => true,
            // The second is a child that could not be registered, of which nothing is known.
            0 | IS_MEMBER => false,
            _ => look == Look::Sure && !self.hold.heap().is_alive(owner & !IS_MEMBER),
        };
        is_dead.then_some(owner)
    }

    pub(super) fn is_dead(&self, slot: &Slot, look: Look) -> bool {
        self.dead_owner(slot, look).is_some()
    }

    /// Takes a slot if its process has died. The caller must then vacate it.
    pub(super) fn take_if_dead(&self, slot: &Slot, look: Look) -> bool {
        self.dead_owner(slot, look).is_some_and(|owner| slot.take(owner, self.hold.heap()))
    }

    /// Takes a slot, and starts waiting in it.
    pub(super) fn enter(&self, deadline: &Deadline<'_>) -> Result<WaitSlot> {
        let heap = self.hold.heap();
        let (index, slot) = loop {
            match self.indexed()?.into_iter().find(|(_, slot)| slot.take(0, heap)) {
                Some(taken) => break taken,
                None => self.grow(deadline)?,
            }
        };
        fault_point();
        let turn = Turn(self.head().turns.0.fetch_add(1, SeqCst));
        slot.status.0.store(Status::Waiting(turn).pack(), SeqCst);
        fault_point();
        Ok(WaitSlot { index, owner: heap.member() })
    }

    #[cold]
    fn grow(&self, deadline: &Deadline<'_>) -> Result<()> {
        let hold = self.hold.heap().allocate_bare(SLOT, deadline)?;
        Ticket::issue(&hold, Keeper::Anchor(&self.hold), deadline)?;
        fault_point();
        let _ = self.head().first.0.fetch_update(SeqCst, SeqCst, |first| {
            hold.block().view::<Slot>().next.0.store(first, SeqCst);
            Some(hold.index())
        });
        Ok(())
    }

    /// Sleeps in a slot until `attempt` gives something, or the time is up.
    pub(super) fn until<T: Send>(
        &self,
        slot: &Slot,
        operation: Operation,
        deadline: &Deadline<'_>,
        attempt: impl Fn() -> Result<Option<T>> + Sync,
    ) -> Result<Option<T>> {
        sleeping::until(&self.hold, operation, &slot.taken.released, deadline, attempt)
    }
}

fn broken() -> Error {
    Error::Corrupt("a list of waiters is broken")
}
