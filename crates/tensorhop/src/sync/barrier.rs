//! A barrier that breaks when one of its waiting parties dies.
//!
//! The caller has a lock, which it must hold for the calls that say so, and runs the action under it.
//! A round ends in three steps: the phase says how it ends, every waiter's slot gets that verdict,
//! and the phase goes back to filling unless the barrier is broken. The first step decides for all.
//! After a death in the other two, the waiters read the verdict from the phase, and the next holder
//! of the lock finishes the job. So the next round never waits for the last one's parties to leave.

use std::sync::atomic::Ordering::SeqCst;

use super::waiters::{Look, Slot, Status, WaitSlot, Waiters};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::kind::{Kind, OWNS_TICKETS};
use crate::heap::members::status::Operation;
use crate::heap::{Hold, registry};
use crate::sys::fault_point;

const BARRIER: Kind = Kind::new(20, OWNS_TICKETS);

const FILLING: u32 = 0;
const PASSING: u32 = 1;
const RESETTING: u32 = 2;
const BROKEN: u32 = 3;

/// `multiprocessing.Barrier`, on the heap.
pub struct Barrier {
    waiters: Waiters,
}

impl Barrier {
    pub fn create(deadline: &Deadline<'_>) -> Result<Self> {
        Self::attach(registry::home_to_share()?.allocate_bare(BARRIER, deadline)?)
    }

    pub fn attach(hold: Hold) -> Result<Self> {
        Ok(Self { waiters: Waiters::attach(hold, BARRIER)? })
    }

    pub fn hold(&self) -> &Hold {
        &self.waiters.hold
    }

    fn phase(&self) -> u32 {
        self.waiters.head().phase.0.load(SeqCst)
    }

    fn set_phase(&self, phase: u32) {
        fault_point();
        self.waiters.head().phase.0.store(phase, SeqCst);
    }

    /// How many have arrived in this round.
    pub fn waiting(&self) -> Result<usize> {
        let parties = self.waiters.slots()?.filter(|slot| slot.status().is_waiting());
        Ok(if self.phase() == FILLING { parties.count() } else { 0 })
    }

    fn has_lost_a_party(&self, look: Look) -> Result<bool> {
        let is_lost = |slot: &Slot| {
            let status = slot.status();
            if !status.is_waiting() || !self.waiters.is_dead(slot, look) {
                return false;
            }
            let is_filling = self.phase() == FILLING;
            fault_point();
            // Its status is read again last: it may have passed and then exited, or another party
            // may have finished its round and begun the next.
            is_filling && slot.status() == status
        };
        Ok(self.waiters.slots()?.any(is_lost))
    }

    /// Whether it is broken, or will be as soon as a party looks.
    pub fn is_broken(&self) -> Result<bool> {
        Ok(self.has_lost_a_party(Look::Sure)? || self.phase() == BROKEN)
    }

    /// Carries out what the phase has decided, if anything.
    fn finish_round(&self) -> Result<()> {
        let phase = self.phase();
        let verdict = match phase {
            FILLING => return Ok(()),
            PASSING => Status::Woken(self.waiters.next_turn()),
            _ => Status::Refused,
        };
        for slot in self.waiters.slots()? {
            if let status @ Status::Waiting(_) = slot.status() {
                slot.wake(status, verdict);
            }
        }
        if phase != BROKEN {
            self.set_phase(FILLING);
        }
        Ok(())
    }

    fn end_round(&self, phase: u32) -> Result<()> {
        self.finish_round()?;
        self.set_phase(phase);
        self.finish_round()
    }

    /// Joins this round, and says how many came before. `None` if it is broken. It needs the lock,
    /// which the last of the `parties` must keep until it has called `pass` or `abort`.
    pub fn arrive(
        &self,
        parties: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<(WaitSlot, usize)>> {
        self.finish_round()?;
        let index = self.waiting()?;
        if self.has_lost_a_party(if index + 1 == parties { Look::Sure } else { Look::Cheap })? {
            self.abort()?;
        }
        if self.phase() == BROKEN {
            return Ok(None);
        }
        for slot in self.waiters.slots()? {
            if !slot.status().is_waiting() && self.waiters.take_if_dead(slot, Look::Cheap) {
                slot.vacate();
            }
        }
        Ok(Some((self.waiters.enter(deadline)?, index)))
    }

    /// Lets this round's parties go on. It needs the lock.
    pub fn pass(&self) -> Result<()> {
        self.end_round(PASSING)
    }

    /// Breaks it. It needs the lock.
    pub fn abort(&self) -> Result<()> {
        self.end_round(BROKEN)
    }

    /// Refuses those who wait, and makes it as new. It needs the lock.
    pub fn reset(&self) -> Result<()> {
        self.end_round(RESETTING)
    }

    fn verdict(&self, slot: &Slot) -> Option<bool> {
        // The phase is read first. If the slot still waits after that, no later round has begun.
        match (self.phase(), slot.status()) {
            (FILLING, Status::Waiting(_)) => None,
            (phase, Status::Waiting(_)) => Some(phase == PASSING),
            (_, status) => Some(status != Status::Refused),
        }
    }

    /// Waits for the round's end, and says whether it passed. `None` on timeout, or if a party has
    /// died: the caller must then `give_up`.
    pub fn wait(&self, mine: &WaitSlot, deadline: &Deadline<'_>) -> Result<Option<bool>> {
        let mine = self.waiters.slot_of(mine)?;
        self.waiters.until(mine, Operation::Barrier, deadline, || {
            let is_over = self.verdict(mine).is_some()
                || self.waiters.looks.is_due() && self.has_lost_a_party(Look::Cheap)?;
            Ok(is_over.then_some(()))
        })?;
        Ok(self.verdict(mine))
    }

    /// Breaks it, unless the round has ended meanwhile. Says whether that passed. It needs the lock.
    pub fn give_up(&self, mine: &WaitSlot) -> Result<bool> {
        match self.verdict(self.waiters.slot_of(mine)?) {
            Some(has_passed) => Ok(has_passed),
            None => self.abort().map(|()| false),
        }
    }

    /// Ends a wait. One who leaves before the round's end no longer counts as arrived.
    pub fn leave(&self, mine: WaitSlot) {
        if let Ok(slot) = self.waiters.slot_of(&mine) {
            slot.vacate();
        }
    }
}
