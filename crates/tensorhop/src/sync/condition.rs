//! The waiters of a condition variable. Its lock is the caller's business.
//!
//! A notification is one change of a waiter's status, so the notifier waits for nobody. It is used up
//! only when that waiter has its lock back. If the waiter dies or is interrupted before then, the
//! notification goes to the longest waiter among those who were there when it was given. A death in
//! the middle of passing one on can wake two waiters for it, but never none.

use super::waiters::{Look, Slot, Status, Turn, WaitSlot, Waiters};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::kind::{Kind, OWNS_TICKETS};
use crate::heap::members::status::Operation;
use crate::heap::{Hold, registry};

const CONDITION: Kind = Kind::new(19, OWNS_TICKETS);

/// `multiprocessing.Condition`, on the heap. To wait: `enter` with the lock, release the lock, `wait`,
/// take the lock, and `leave`.
pub struct Condition {
    waiters: Waiters,
}

impl Condition {
    pub fn create(deadline: &Deadline<'_>) -> Result<Self> {
        Self::attach(registry::home_to_share()?.allocate_bare(CONDITION, deadline)?)
    }

    pub fn attach(hold: Hold) -> Result<Self> {
        Ok(Self { waiters: Waiters::attach(hold, CONDITION)? })
    }

    pub fn hold(&self) -> &Hold {
        &self.waiters.hold
    }

    /// How many living threads wait and have not been notified.
    pub fn waiting(&self) -> Result<usize> {
        let waiting = self.waiters.slots()?.filter(|slot| slot.status().is_waiting());
        Ok(waiting.filter(|slot| !self.waiters.is_dead(slot, Look::Sure)).count())
    }

    /// Becomes a waiter, whom every later notification can reach.
    pub fn enter(&self, deadline: &Deadline<'_>) -> Result<WaitSlot> {
        self.hold().heap().probe_if_due();
        for slot in self.waiters.slots()? {
            self.clear_if_dead(slot, Look::Cheap)?;
        }
        self.waiters.enter(deadline)
    }

    /// Waits for a notification. False on timeout, after which none can come.
    pub fn wait(&self, mine: &WaitSlot, deadline: &Deadline<'_>) -> Result<bool> {
        let mine = self.waiters.slot_of(mine)?;
        self.waiters.until(mine, Operation::Condition, deadline, || {
            if mine.status().is_waiting() && self.waiters.looks.is_due() {
                self.recover_notifications()?;
            }
            Ok((!mine.status().is_waiting()).then_some(()))
        })?;
        let status = mine.status();
        Ok(!(status.is_waiting() && mine.change(status, Status::Idle)))
    }

    /// Ends a wait. Unless it `has_returned` to the program, its notification goes to another.
    pub fn leave(&self, mine: WaitSlot, has_returned: bool) -> Result<()> {
        let Ok(slot) = self.waiters.slot_of(&mine) else { return Ok(()) };
        if !has_returned {
            self.withdraw(slot)?;
        }
        slot.vacate();
        Ok(())
    }

    /// Notifies the `count` living threads that have waited longest.
    pub fn notify(&self, count: usize) -> Result<()> {
        self.notify_before(self.waiters.next_turn(), count)
    }

    fn notify_before(&self, end: Turn, mut count: usize) -> Result<()> {
        let in_line = |slot| match Slot::status(slot) {
            Status::Waiting(turn) if turn.since(end) < 0 => Some((turn, slot)),
            _ => None,
        };
        let mut line: Vec<_> = self.waiters.slots()?.filter_map(in_line).collect();
        line.sort_unstable_by_key(|(turn, _)| turn.since(end));
        // If there is enough for all, one that goes to the dead is not missed.
        let look = if count < line.len() { Look::Sure } else { Look::Cheap };
        for (turn, slot) in line {
            if count == 0 {
                break;
            }
            if !self.waiters.is_dead(slot, look) {
                count -= usize::from(slot.wake(Status::Waiting(turn), Status::Woken(end)));
            }
        }
        Ok(())
    }

    fn recover_notifications(&self) -> Result<()> {
        let mut woken = self.waiters.slots()?.filter(|it| matches!(it.status(), Status::Woken(_)));
        woken.try_for_each(|slot| self.clear_if_dead(slot, Look::Sure))
    }

    fn clear_if_dead(&self, slot: &Slot, look: Look) -> Result<()> {
        if self.waiters.take_if_dead(slot, look) {
            self.withdraw(slot)?;
            slot.vacate();
        }
        Ok(())
    }

    /// Keeps notifications from a slot that this process has, and passes on any that it got.
    fn withdraw(&self, slot: &Slot) -> Result<()> {
        let status = slot.status();
        if status.is_waiting() {
            slot.change(status, Status::Idle);
        }
        match slot.status() {
            Status::Woken(end) => self.notify_before(end, 1),
            _ => Ok(()),
        }
    }
}
