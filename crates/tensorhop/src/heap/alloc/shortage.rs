//! Waiting for memory, and giving up with an account of who has it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::arena_choice::BEFORE_GOING_ELSEWHERE;
use super::growth::cgroup_allows;
use crate::deadline::{Deadline, MemoryWait};
use crate::error::{Error, Result, bytes};
use crate::heap::members::status::{Operation, ShownWait};
use crate::heap::state::Heap;
use crate::heap::usage::largest_holders;
use crate::sys;

/// An allocation gives up after this long with next to nothing freed.
const STALL: Duration = Duration::from_secs(4);
/// And after this long in which others took all that was freed.
const STARVATION: Duration = Duration::from_secs(20);

/// A waiter looks more often than this, so it was stopped for the rest of any longer gap, as by Ctrl-Z
/// or a scheduler. Those who would have freed memory were most likely stopped with it.
const LONGEST_GAP: Duration = Duration::from_secs(1);

const SHRUNK_EVERY_MS: u64 = 400;

/// One allocation's wait for memory.
pub(super) struct Shortage<'a> {
    heap: &'a Heap,
    need: u64,
    so_far: Option<MemoryWait>,
    shrunk_at: u64,
    _shown: ShownWait<&'a Heap>,
}

impl<'a> Shortage<'a> {
    pub(in crate::heap) fn new(heap: &'a Heap, need: u64, deadline: &Deadline<'_>) -> Self {
        let _shown = ShownWait::new(heap, Operation::Memory, 0);
        Self {
            heap,
            need,
            so_far: deadline.memory_wait().and_then(Cell::get),
            shrunk_at: sys::millis(),
            _shown,
        }
    }

    /// Waits for a change. The failed attempt has `given_back` some bytes, which is no progress.
    pub(in crate::heap) fn wait(&mut self, given_back: u64, deadline: &Deadline<'_>) -> Result<()> {
        let (heap, now) = (self.heap, Instant::now());
        let Some(so_far) = &mut self.so_far else {
            let waited = Duration::ZERO;
            let returned = (heap.returned().0.wrapping_add(given_back), waited);
            let least_used = (heap.unavailable(), waited);
            self.so_far = Some(MemoryWait { waited, updated: now, least_used, returned });
            // What a dead process held may be all that is missing.
            return heap.reap_for_room(deadline);
        };
        let waited = so_far.waited + (now - so_far.updated).min(LONGEST_GAP);
        (so_far.waited, so_far.updated) = (waited, now);
        so_far.returned.0 = so_far.returned.0.wrapping_add(given_back);
        // Applies this process's own releases, the half-made allocation among them.
        heap.free_some(true, BEFORE_GOING_ELSEWHERE);
        if sys::millis() >= self.shrunk_at + SHRUNK_EVERY_MS {
            self.shrunk_at = sys::millis();
            let shrinker = *heap.shrinker.lock();
            shrinker.inspect(|shrink| shrink(heap));
        }
        if heap.unavailable() < so_far.least_used.0 {
            so_far.least_used = (heap.unavailable(), waited);
        }
        let returned = heap.returned().0;
        if returned.saturating_sub(so_far.returned.0) >= self.need {
            so_far.returned = (returned, waited);
        }
        let so_far = *so_far;
        deadline.memory_wait().inspect(|kept| kept.set(Some(so_far)));
        let (no_better, no_turnover) = (waited - so_far.least_used.1, waited - so_far.returned.1);
        if no_better > STARVATION || no_better.min(no_turnover) > STALL {
            return Err(Error::OutOfMemory(self.explain()));
        }
        loop {
            if !deadline.back_off((waited + now.elapsed()).min(STALL / 16))? {
                return Err(Error::Full(self.explain()));
            }
            if heap.returned().0 != returned || now.elapsed() > STALL / 8 {
                return Ok(());
            }
        }
    }

    fn explain(&self) -> String {
        let (used, budget) = (self.heap.unavailable(), self.heap.header().budget.get());
        let limit = if used.saturating_add(self.need) <= budget && !cgroup_allows(self.need) {
            "the cgroup's memory limit is nearly reached"
        } else {
            "the heap is full"
        };
        format!(
            "no room for {}: {limit}, with {} in use of a budget of {}. Held by: {}. Drop tensors \
             that are no longer needed, give queues a maxsize, or raise TENSORHOP_BUDGET.",
            bytes(self.need),
            bytes(used),
            bytes(budget),
            largest_holders(self.heap, used.saturating_sub(self.heap.used()))
        )
    }
}
