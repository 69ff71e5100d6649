//! Freeing what the dead held.
//!
//! Nothing lists a member's holds, so that passing one on is a single store. A sweep finds them:
//!
//! 1. It undoes the steps that the dead left unfinished, since until then an owner word may lie.
//! 2. It passes on what they had taken.
//! 3. It goes through every arena's holds, a batch at a time under that arena's lock.
//! 4. It vacates their seats.
//!
//! Any number of processes may sweep at once, and one that dies leaves the seats for the next. The
//! tickets of an abandoned block are found in the same way.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::membership::{IMMORTAL, IS_EXITING, STATE_BITS, USES_CUDA};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::holds::list::Side;
use crate::heap::kind::{HAS_TAKER, Kind, OWNS_LIST};
use crate::heap::layout::{BlockId, HoldList, IS_MEMBER, Seat, Taken, arena_of_block};
use crate::heap::state::{BATCH, Heap};
use crate::shm::fields::U64;
use crate::shm::txn::{Log, Wait};
use crate::sys::{self, fault_point};

/// The kernel drops a dead process's lock before the driver stops its kernels, so its memory rests
/// for this many ticks.
const CUDA_REST: u32 = 24;
const TICK_MS: u64 = 64;
static RESTING_UNTIL: AtomicU64 = AtomicU64::new(0);

/// The members that a sweep is for, each as its seat was, in the order of their serials.
pub(in crate::heap) struct Dead<'a>(Vec<(u64, &'a Seat)>);

impl Dead<'_> {
    /// The seat's word for a dead member with this serial.
    fn find(&self, serial: u32) -> Option<u64> {
        let found = self.0.binary_search_by_key(&serial, |&(word, _)| (word >> 32) as u32);
        found.ok().map(|index| self.0[index].0)
    }

    fn find_owner(&self, owner: u32) -> Option<u64> {
        (owner & IS_MEMBER != 0).then(|| self.find(owner & !IS_MEMBER))?
    }

    fn left_unfinished<const N: usize>(&self, logs: &[Log<N>]) -> bool {
        logs.iter().filter_map(Log::unfinished_by).any(|serial| self.find(serial).is_some())
    }
}

/// Records how a dead `taker` ended, as the `word` of its seat tells.
fn pass_on(taken: &Taken, taker: u32, word: u64) {
    let fate = if word & IS_EXITING != 0 { Taken::BY_THE_EXITED } else { Taken::BY_THE_KILLED };
    if taken.by.0.compare_exchange(taker, fate, AcqRel, Relaxed).is_ok() {
        fault_point();
        taken.released.notify(u32::MAX);
    }
}

impl Heap {
    /// Does for one block, which the caller holds, what a sweep would if its taker has died. It takes
    /// no lock, and also serves for a taker that is never reaped.
    pub(crate) fn pass_on_if_dead(&self, taken: &Taken) {
        let taker = taken.by.get();
        let serial = taker & !IS_MEMBER;
        if taker & IS_MEMBER == 0 || serial == 0 || self.is_alive(serial) {
            return;
        }
        let mut seats = self.seats().iter().map(|seat| (seat.occupant.get(), seat));
        if let Some((word, seat)) = seats.find(|&(word, _)| (word >> 32) as u32 == serial)
            && (word & IMMORTAL != 0 || self.has_rested(word, seat))
        {
            pass_on(taken, taker, word);
        }
    }

    /// Frees what dead members held.
    pub(crate) fn reap(&self, deadline: &Deadline<'_>) -> Result<()> {
        let dead = deadline.detach(|| self.probe());
        self.sweep_and_free(&dead, deadline.into())
    }

    /// Freeing may abandon a block, whose tickets take another sweep, and one of those may be for
    /// another such block. The janitor gets the rest of a long chain.
    pub(in crate::heap) fn sweep_and_free(&self, dead: &Dead<'_>, wait: Wait<'_>) -> Result<()> {
        let nobody = Dead(Vec::new());
        for dead in [dead, &nobody, &nobody] {
            self.sweep(dead, wait)?;
            self.free_everything(wait)?;
            if !self.needs_sweep(&nobody) {
                return Ok(());
            }
        }
        self.chore.request();
        Ok(())
    }

    /// Whether this process has lately seen a dead member that could not be reaped yet.
    pub(in crate::heap) fn has_resting_members(&self) -> bool {
        sys::millis() < RESTING_UNTIL.load(Relaxed)
    }

    /// Finds the dead, with a system call for each member and no lock.
    pub(in crate::heap) fn probe(&self) -> Dead<'_> {
        let seats = self.seats().iter().map(|seat| (seat.occupant.get(), seat));
        let mut found: Vec<_> = seats.filter(|&(word, _)| word != 0).collect();
        self.header().members.init(found.len() as u32);
        found.retain_mut(|(word, seat)| {
            let serial = (*word >> 32) as u32;
            if self.is_alive(serial) {
                return false;
            }
            // It may have changed its state between the first look and its death.
            *word = seat.occupant.get();
            (*word >> 32) as u32 == serial && self.has_rested(*word, seat)
        });
        found.sort_unstable_by_key(|&(word, _)| word);
        Dead(found)
    }

    /// Whether a dead member's memory may be used again.
    fn has_rested(&self, word: u64, seat: &Seat) -> bool {
        if word & (USES_CUDA | IMMORTAL) != USES_CUDA {
            return word & IMMORTAL == 0;
        }
        let now = ((sys::millis() / TICK_MS) as u32 & u32::MAX >> STATE_BITS).max(1);
        let seen_dead = word as u32 >> STATE_BITS;
        if seen_dead == 0 {
            let stamped = word | u64::from(now << STATE_BITS);
            let _ = seat.occupant.0.compare_exchange(word, stamped, Relaxed, Relaxed);
            RESTING_UNTIL.store(sys::millis() + 3 * TICK_MS * u64::from(CUDA_REST), Relaxed);
            self.chore.request();
        }
        seen_dead != 0 && now.abs_diff(seen_dead) >= CUDA_REST
    }

    pub(in crate::heap) fn needs_sweep(&self, dead: &Dead<'_>) -> bool {
        !dead.0.is_empty() || self.header().has_abandoned.get() != 0
    }

    pub(in crate::heap) fn sweep(&self, dead: &Dead<'_>, wait: Wait<'_>) -> Result<()> {
        if !self.needs_sweep(dead) {
            return Ok(());
        }
        let has_abandoned = &self.header().has_abandoned;
        // Acquires the kinds that were set before the flag.
        let was_set = has_abandoned.0.swap(0, AcqRel);
        let swept = self.sweep_tables(dead, wait);
        swept.inspect_err(|_| _ = has_abandoned.0.fetch_or(was_set, Relaxed))?;
        for &(word, seat) in &dead.0 {
            fault_point();
            // Read first, since another process may take the seat as soon as it is vacant.
            let (pid, name) = (seat.pid.get(), &self.notice_of(seat).name);
            let name = name.each_ref().map(|part| U64(part.get().into()));
            if seat.occupant.0.compare_exchange(word, 0, AcqRel, Relaxed).is_ok() {
                if pid != 0 {
                    self.note_ending(pid, &name, word & IS_EXITING != 0);
                }
                let _ =
                    self.header().members.0.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1));
            }
        }
        Ok(())
    }

    fn sweep_tables(&self, dead: &Dead<'_>, wait: Wait<'_>) -> Result<()> {
        for (number, arena) in self.arenas() {
            self.map_records(number)?;
            if dead.left_unfinished(&arena.logs) {
                drop(self.begin(number, wait)?);
            }
        }
        let abandoned = self.visit_blocks(dead, wait)?;
        // An arena whose lock a stopped process has is no reason to leave the others.
        let sweep = |(number, _)| self.sweep_holds(number, dead, &abandoned, wait);
        let mut outcome = Ok(());
        for swept in self.arenas().map(sweep) {
            match swept {
                Err(Error::Stalled) => outcome = swept,
                other => other?,
            }
        }
        outcome?;
        for id in abandoned {
            let mut txn = self.begin(arena_of_block(id.index()), wait)?;
            if self.is_abandoned(id) {
                txn.dispose(id.index(), self.block(id.index())?)?;
                txn.commit();
            }
        }
        Ok(())
    }

    fn is_abandoned(&self, id: BlockId) -> bool {
        let block = self.block(id.index());
        block.is_ok_and(|block| block.is(Kind::ABANDONED) && BlockId::of(id.index(), block) == id)
    }

    /// Does what a death means for each kind of block. Returns the abandoned ones, by index.
    ///
    /// It looks without a lock, and confirms what it finds. It can miss nothing that matters: the
    /// dead still hold the blocks that they were using.
    fn visit_blocks(&self, dead: &Dead<'_>, wait: Wait<'_>) -> Result<Vec<BlockId>> {
        let mut abandoned = Vec::new();
        for (index, block) in self.blocks() {
            let (kind, id) = (block.kind(), BlockId::of(index, block));
            let was_in_use = || match self.body::<HoldList>(block) {
                // Its record may be changing.
                Err(Error::Corrupt(_)) => Ok(false),
                list => list.map(|list| dead.left_unfinished(&list.logs)),
            };
            if kind.has(OWNS_LIST)
                && was_in_use()?
                && let Some(hold) = self.hold_by_id(id, wait)?
            {
                drop(hold.begin_list(Side::Adding, wait)?);
            } else if kind.has(HAS_TAKER)
                && let taken = block.view::<Taken>()
                && let taker = taken.by.get()
                && let Some(word) = dead.find_owner(taker)
            {
                let _keeps_the_block = self.begin(arena_of_block(index), wait)?;
                if self.exists(id) && block.is(kind) {
                    pass_on(taken, taker, word);
                }
            } else if kind == Kind::ABANDONED {
                let _txn = self.begin(arena_of_block(index), wait)?;
                abandoned.extend(self.is_abandoned(id).then_some(id));
            }
        }
        Ok(abandoned)
    }

    fn sweep_holds(
        &self,
        arena: usize,
        dead: &Dead<'_>,
        abandoned: &[BlockId],
        wait: Wait<'_>,
    ) -> Result<()> {
        let is_gone = |owner: u32| match abandoned.binary_search_by_key(&owner, |id| id.index()) {
            Ok(found) => self.is_abandoned(abandoned[found]),
            Err(_) => dead.find_owner(owner).is_some(),
        };
        let mut seen = 0;
        loop {
            // Under the lock, because another's step may hide a hold and then be undone.
            let (mut txn, seen_before, mut work) = (self.begin(arena, wait)?, seen, 0);
            for (record, hold) in self.holds_of(arena, seen) {
                (seen, work) = (seen + 1, work + 1);
                if is_gone(hold.owner.get()) {
                    txn.detach(record)?;
                    txn.commit();
                    work += 16;
                }
                if work >= 16 * BATCH {
                    break;
                }
            }
            if seen == seen_before {
                return Ok(());
            }
        }
    }
}
