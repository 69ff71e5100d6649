//! Allocating blocks: warm memory first, then fresh pages, then others' warm memory, then waiting.

use std::time::Duration;

use smallvec::SmallVec;

use super::arena_choice::{BEFORE_GOING_ELSEWHERE, COMMON_ARENA};
use super::shortage::Shortage;
use super::trimming;
use crate::deadline::Deadline;
use crate::error::{Error, Result, bytes, unless_stalled};
use crate::heap::holds::hold::Hold;
use crate::heap::kind::Kind;
use crate::heap::layout::ALIGN;
use crate::heap::state::{BATCH, Heap, LARGE_BLOCK};
use crate::heap::txn::ArenaTxn;
use crate::shm::txn::Wait;
use crate::sys::mapping::page_size;

/// Pages are slow to make, so they are worth waiting out a preempted owner of their arena's lock.
const BEFORE_LEAVING_FRESH_PAGES: Wait<'_> = Wait::For(Duration::from_millis(50));

pub(crate) type Holds = SmallVec<[Hold; 2]>;

pub(super) fn rounded(size: u64) -> u64 {
    size.clamp(1, 1 << 60).next_multiple_of(ALIGN)
}

fn total(blocks: &[(u64, Kind)]) -> u64 {
    blocks.iter().fold(0u64, |sum, &(size, _)| sum.saturating_add(rounded(size)))
}

/// An allocation under way.
struct Request<'a> {
    heap: &'a Heap,
    wanted: &'a [(u64, Kind)],
    holds: Holds,
}

impl Request<'_> {
    fn missing(&self) -> &[(u64, Kind)] {
        &self.wanted[self.holds.len()..]
    }

    /// Takes what it can from one arena's warm memory. Says whether that was all.
    #[inline]
    fn fill<'a>(&mut self, mut txn: ArenaTxn<'a>) -> Result<bool> {
        let (heap, arena, number) = (txn.heap, txn.arena, txn.number);
        while let Some(&(size, kind)) = self.missing().first()
            && !txn.has_enough_blocks()
        {
            let Some(block) = txn.take(&arena.warm, rounded(size), kind)? else { break };
            txn.add64(&arena.used, rounded(size) as i64);
            self.holds.push(txn.hold(block)?);
            // The caller is about to write this many bytes.
            if self.holds[self.holds.len() - 1].size() != rounded(size) {
                return Err(Error::Corrupt("a new block has the wrong size"));
            }
            if self.holds.len().is_multiple_of(BATCH) {
                drop(txn);
                let next = unless_stalled(heap.begin(number, BEFORE_GOING_ELSEWHERE))?;
                let Some(next) = next else { break };
                txn = next;
            }
        }
        Ok(self.missing().is_empty())
    }

    /// Commits what is missing in an arena that has been searched, or else in the common one, and
    /// takes it. Says whether there is reason to try again at once.
    fn grow(&mut self, searched: usize, deadline: &Deadline<'_>) -> Result<bool> {
        if self.grow_in(searched, deadline)? {
            return Ok(true);
        }
        let in_common = || self.heap.begin_allocating(COMMON_ARENA, BEFORE_GOING_ELSEWHERE);
        if searched != COMMON_ARENA
            && let Some(txn) = unless_stalled(in_common())?
        {
            return Ok(self.fill(txn)? || self.grow_in(COMMON_ARENA, deadline)?);
        }
        Ok(false)
    }

    fn grow_in(&mut self, number: usize, deadline: &Deadline<'_>) -> Result<bool> {
        let heap = self.heap;
        let Some(fresh) = heap.grow(number, total(self.missing()), deadline)? else {
            return Ok(false);
        };
        // In one transaction, so that nobody else takes the pages in between.
        if let Some(mut txn) = unless_stalled(heap.begin(number, BEFORE_LEAVING_FRESH_PAGES))? {
            trimming::barred(|| txn.release(fresh).and_then(|()| self.fill(txn)))?;
        }
        Ok(true)
    }

    fn fill_from_anywhere(&mut self) -> Result<bool> {
        for (number, arena) in self.heap.arenas() {
            if arena.warm.free.get() >= total(&self.missing()[..1])
                && let Some(txn) = unless_stalled(self.heap.begin(number, BEFORE_GOING_ELSEWHERE))?
                && self.fill(txn)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Heap {
    pub(crate) fn allocate_one(
        &self,
        size: u64,
        kind: Kind,
        deadline: &Deadline<'_>,
    ) -> Result<Hold> {
        Ok(self.allocate(&[(size, kind)], deadline)?.remove(0))
    }

    /// Allocates a block whose body starts as zeros. Only then does it become of `kind`, since the
    /// body of a dead block may be read.
    #[allow(unsafe_code)]
    pub(crate) fn allocate_zeroed<T>(&self, kind: Kind, deadline: &Deadline<'_>) -> Result<Hold> {
        let mut hold = self.allocate_one(size_of::<T>() as u64, Kind::DATA, deadline)?;
        // SAFETY: the block is mapped and this large, and nobody else has it yet.
        unsafe { (hold.address()? as *mut u8).write_bytes(0, size_of::<T>()) };
        hold.block().kind.0.store(kind.0, std::sync::atomic::Ordering::Release);
        hold.release_promptly();
        Ok(hold)
    }

    /// Allocates all of the blocks or none, so that two senders never wait on each other's half.
    #[inline]
    pub(crate) fn allocate(
        &self,
        wanted: &[(u64, Kind)],
        deadline: &Deadline<'_>,
    ) -> Result<Holds> {
        let (mut request, mut shortage) =
            (Request { heap: self, wanted, holds: Holds::new() }, None);
        let need = total(wanted);
        loop {
            let in_common = || self.begin_allocating(COMMON_ARENA, BEFORE_GOING_ELSEWHERE);
            let txn = match (need >= LARGE_BLOCK).then(in_common).map(unless_stalled).transpose()? {
                Some(Some(txn)) => txn,
                _ => self.begin_in_own_arena(deadline)?,
            };
            let searched = txn.number;
            if request.fill(txn)? {
                return Ok(request.holds);
            }
            self.refuse_if_hopeless(need)?;
            self.probe_if_due();
            let mut has_grown = request.grow(searched, deadline)?;
            if !has_grown && !request.fill_from_anywhere()? {
                let least = total(request.missing()).next_multiple_of(page_size());
                if least <= self.room() {
                    // Warm memory is in the way, in pieces too small to serve.
                    unless_stalled(self.trim(u64::MAX, BEFORE_GOING_ELSEWHERE, deadline))?;
                    has_grown = request.grow(searched, deadline)?;
                }
            }
            if request.missing().is_empty() {
                return Ok(request.holds);
            }
            if !has_grown {
                let given_back = request.holds.drain(..).map(|hold| hold.size()).sum();
                shortage
                    .get_or_insert_with(|| Shortage::new(self, need, deadline))
                    .wait(given_back, deadline)?;
            }
        }
    }

    fn refuse_if_hopeless(&self, need: u64) -> Result<()> {
        let budget = self.header().budget.get();
        if need <= budget {
            return Ok(());
        }
        Err(Error::OutOfMemory(format!(
            "{} ({need} bytes) can never fit in the heap's budget of {}: send less at a time, or \
             raise TENSORHOP_BUDGET (and ulimit -f, if set) before the first process starts",
            bytes(need),
            bytes(budget)
        )))
    }
}
