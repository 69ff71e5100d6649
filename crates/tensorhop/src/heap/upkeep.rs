//! Housekeeping without a daemon: reaping the dead, trimming idle memory, closing parked descriptors.
//!
//! Any member may do it, and the heap's own timestamps keep them from all doing it. The dead are
//! looked for while a process waits and before the heap grows; the janitor does all three while
//! the heap is large. A call does only what takes a moment, since its timeout is not for others' work.

use std::sync::atomic::Ordering::Relaxed;

use super::alloc::arena_choice::BEFORE_GOING_ELSEWHERE;
use super::alloc::trimming::{self, KEPT_WARM};
use super::joined;
use super::state::Heap;
use crate::deadline::Deadline;
use crate::error::{Error, Result, unless_stalled};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::fields::U64;
use crate::shm::txn::Wait;
use crate::sys::{self, holes::Puncher, janitor::Chore};

/// A heap with no more than this committed is not worth a thread.
const WATCHED_BYTES: u64 = 4 * KEPT_WARM;
/// Memory goes back once it has been idle for a whole period.
const TRIM_PERIOD_MS: u64 = 2000;
/// Up to these, probing the members and sweeping the tables each take about a millisecond.
const FEW_MEMBERS: u32 = 128;
const SMALL_TABLES: u64 = 1 << 20;

pub(crate) static CHORE: Chore = Chore::new(|| {
    if trimming::is_under_way() {
        return true;
    }
    // The calls of a child that could not be registered raise, and it has nothing to tidy.
    joined::all().iter().filter(|heap| heap.is_joined()).fold(false, |again, heap| {
        let unfinished = heap.tidy().or_report(NOT_FREED).is_none();
        let is_large = heap.committed() > WATCHED_BYTES;
        heap.unmap_if_shrunk();
        again | unfinished | is_large | heap.has_resting_members()
    })
});

/// Whether it falls to this caller to do a job last done at `stamp`.
fn is_my_turn(stamp: &U64, period_ms: u64) -> bool {
    let (last, now) = (stamp.get(), sys::millis());
    now.abs_diff(last) >= period_ms && stamp.0.compare_exchange(last, now, Relaxed, Relaxed).is_ok()
}

impl Heap {
    /// Sees to it that a large heap shrinks even if this process makes no further call.
    #[inline]
    pub(crate) fn watch_if_large(&self) {
        // The sum reads every arena's busiest cache line, so it is not made for each message.
        let now = sys::millis();
        if self.warm_history.sized_at.load(Relaxed) != now {
            self.warm_history.sized_at.store(now, Relaxed);
            self.watch_if_large_now();
        }
    }

    pub(super) fn watch_if_large_now(&self) {
        if !CHORE.is_requested() && self.committed() > WATCHED_BYTES {
            CHORE.request();
        }
    }

    fn is_probe_due(&self) -> bool {
        // The kernel walks all the locks for each probe, so large families probe less often.
        let period_ms = (u64::from(self.header().members.get()) * 10).max(450);
        is_my_turn(&self.header().probed_at, period_ms)
    }

    /// Reaps if that takes only a moment, and otherwise has the janitor do it.
    pub(crate) fn reap_briefly(&self) {
        let is_done = self.header().members.get() <= FEW_MEMBERS && {
            let dead = self.probe();
            let sweep = || self.sweep_and_free(&dead, BEFORE_GOING_ELSEWHERE);
            !self.needs_sweep(&dead)
                || self.table_bytes() <= SMALL_TABLES && sweep().or_report(NOT_FREED).is_some()
        };
        if !is_done {
            self.wants_reaping.store(true, Relaxed);
            CHORE.request();
        }
    }

    /// The same, unless somebody did so lately.
    pub(crate) fn probe_if_due(&self) {
        if self.is_probe_due() {
            self.reap_briefly();
        }
    }

    /// Reaps for a caller that needs what the dead held. One with a timeout leaves long work to the
    /// janitor.
    pub(crate) fn reap_for_room(&self, deadline: &Deadline<'_>) -> Result<()> {
        if deadline.remaining().is_some() {
            deadline.detach(|| self.reap_briefly());
        } else {
            unless_stalled(deadline.detach(|| self.reap(&Deadline::immediate())))?;
        }
        self.free_some(true, BEFORE_GOING_ELSEWHERE);
        Ok(())
    }

    /// What a process does before it sleeps. Slow work is left to the janitor.
    pub(crate) fn before_sleep(&self) {
        self.free_some(true, Wait::BARELY);
        self.probe_if_due();
        if self.header().parking_is_stale.get() != 0 {
            CHORE.request();
        }
        self.watch_if_large_now();
    }

    /// Does whatever housekeeping is due. One job that a stopped process holds up delays no other.
    pub(crate) fn tidy(&self) -> Result<()> {
        let (header, deadline) = (self.header(), Deadline::immediate());
        let mut outcomes = vec![self.free_everything(BEFORE_GOING_ELSEWHERE)];
        if self.wants_reaping.swap(false, Relaxed) | self.is_probe_due() {
            outcomes.push(
                self.reap(&deadline).inspect_err(|_| self.wants_reaping.store(true, Relaxed)),
            );
        }
        let endings = header.ended.iter().fold(0, |sum, ring| ring.count.get().wrapping_add(sum));
        if self.endings_at_shrink.swap(endings, Relaxed) != endings {
            let shrinker = *self.shrinker.lock();
            shrinker.inspect(|shrink| shrink(self));
        }
        if header.parking_is_stale.get() != 0 {
            outcomes.push(self.prune_parked(&deadline));
        }
        if is_my_turn(&header.trimmed_at, TRIM_PERIOD_MS) {
            outcomes.push(self.trim_idle());
        }
        // The limit may have fallen, or other memory may have taken the headroom.
        outcomes.push(self.shed());
        if header.has_abandoned.get() != 0 {
            CHORE.request();
        }
        outcomes.sort_by_key(|outcome| matches!(outcome, Err(Error::Stalled)));
        outcomes.into_iter().collect()
    }

    /// Trims what each arena has not needed since the last time, beyond its share of `KEPT_WARM`.
    fn trim_idle(&self) -> Result<()> {
        let with_warm = self.arenas().filter(|(_, arena)| arena.warm.free.get() != 0);
        let share = KEPT_WARM / with_warm.clone().count().max(1) as u64;
        let (runtime, mut puncher) = (Deadline::immediate(), Puncher::default());
        let trim = |(number, arena): (usize, &super::layout::Arena)| {
            let excess =
                arena.warm.least_free.get().min(arena.warm.free.get()).saturating_sub(share);
            let outcome =
                self.trim_arena(number, excess, BEFORE_GOING_ELSEWHERE, &runtime, &mut puncher);
            arena.warm.least_free.init(arena.warm.free.get());
            outcome.map(drop)
        };
        with_warm.map(trim).fold(Ok(()), Result::and)
    }
}
