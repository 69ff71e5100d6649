//! Taking pages from the system within the budget, and giving them back.
//!
//! Pages are committed and punched outside any lock, while the range is a block that this process
//! holds. If it dies then, the range comes back as warm whatever pages it has, which is harmless.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::arena_choice::BEFORE_GOING_ELSEWHERE;
use super::extents::among_largest;
use crate::deadline::Deadline;
use crate::error::{During, Error, Result};
use crate::heap::holds::hold::Hold;
use crate::heap::kind::Kind;
use crate::heap::layout::{Block, arena_of_block};
use crate::heap::state::{Heap, LARGE_BLOCK};
use crate::heap::tables::STEP;
use crate::heap::txn::ArenaTxn;
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;
use crate::sys::holes::Puncher;
use crate::sys::mapping::{HUGE_PAGE, page_size};
use crate::sys::{cgroup, pages, sparse};

const MIN_GROWTH: u64 = 4 * STEP;
/// An arena with this much, which grows for a block of at least that size, takes huge pages. So a
/// cache of samples lies in those, and a new reader of it has few page faults.
const BULK: u64 = 8 * LARGE_BLOCK;
const BULK_BLOCK: u64 = 32 << 10;
/// Growth between two looks at the cgroup, and the room left there for everything else.
const CGROUP_MARGIN: u64 = 16 << 20;

/// Whether the cgroup can take `size` more bytes without killing somebody. Best effort.
pub(super) fn cgroup_allows(size: u64) -> bool {
    static UNCHECKED: AtomicU64 = AtomicU64::new(0);
    if UNCHECKED.fetch_add(size, Relaxed) + size < CGROUP_MARGIN / 2 {
        return true;
    }
    let allowed = cgroup::headroom().is_none_or(|room| room >= size + CGROUP_MARGIN);
    UNCHECKED.store(if allowed { 0 } else { CGROUP_MARGIN }, Relaxed);
    allowed
}

impl Heap {
    /// Commits at least `need` fresh bytes in an arena, as one block. `None` if they are not to be
    /// had there now.
    pub(super) fn grow(
        &self,
        number: usize,
        need: u64,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Hold>> {
        let fresh = match self.reserve(number, need.next_multiple_of(page_size())) {
            Ok(Some(fresh)) => fresh,
            Ok(None) | Err(Error::Stalled) => return Ok(None),
            Err(other) => return Err(other),
        };
        if let Err(error) = fresh.address() {
            return self.free_as_cold(fresh, deadline.into(), false).and(Err(error));
        }
        let range = fresh.extent()?;
        if let Err(error) = deadline.detach(|| self.populate(range)) {
            self.cool(fresh, deadline.into(), deadline, &mut Puncher::default())?;
            return Err(error);
        }
        self.watch_if_large_now();
        Ok(Some(fresh))
    }

    fn reserve(&self, number: usize, least: u64) -> Result<Option<Hold>> {
        let budget = self.header().budget.get();
        let is_bulk =
            least >= BULK_BLOCK && self.arena(number).is_ok_and(|it| it.committed.get() >= BULK);
        let ample = if is_bulk && least < LARGE_BLOCK && cgroup_allows(LARGE_BLOCK) {
            LARGE_BLOCK
        } else {
            least
        };
        if self.committed().saturating_add(least) > budget || !cgroup_allows(least.max(MIN_GROWTH))
        {
            return Ok(None);
        }
        let mut txn = self.begin_allocating(number, BEFORE_GOING_ELSEWHERE)?;
        let arena = txn.arena;
        let huge = (ample >= LARGE_BLOCK && pages::may_be_huge())
            .then(|| ample.next_multiple_of(HUGE_PAGE));
        // The budget, or the holes that trimming left between live blocks, may allow no more than is needed.
        let plain = [least.max(MIN_GROWTH), least].map(|size| (size, false));
        for (size, is_huge) in huge.map(|size| (size, true)).into_iter().chain(plain) {
            let take = if is_huge { ArenaTxn::take_huge } else { ArenaTxn::take };
            arena.claimed.init(arena.committed.get().saturating_add(size));
            // Of two that grow different arenas at once, at least one sees the other's claim.
            fence(SeqCst);
            if self.claimed() <= budget
                && let Some(block) = take(&mut txn, &arena.cold, size, Kind::DATA)?
            {
                txn.add64(&arena.committed, size as i64);
                txn.add64(&arena.used, size as i64);
                let fresh = txn.hold(block)?;
                // No child must keep these pages from the allocation that they are for.
                fresh.keep_from_children();
                return Ok(Some(fresh));
            }
        }
        Ok(None)
    }

    /// Gives about `amount` of warm memory back to the system, from any arenas.
    pub(crate) fn trim(
        &self,
        mut amount: u64,
        wait: Wait<'_>,
        runtime: &Deadline<'_>,
    ) -> Result<()> {
        let (mut outcome, mut puncher) = (Ok(()), Puncher::default());
        for (number, _) in self.arenas() {
            match self.trim_arena(number, amount, wait, runtime, &mut puncher) {
                Ok(trimmed) => amount = amount.saturating_sub(trimmed),
                Err(Error::Stalled) => outcome = Err(Error::Stalled),
                Err(other) => return Err(other),
            }
        }
        outcome
    }

    /// The same for one arena. Returns how much it gave back.
    pub(in crate::heap) fn trim_arena(
        &self,
        number: usize,
        amount: u64,
        wait: Wait<'_>,
        runtime: &Deadline<'_>,
        puncher: &mut Puncher,
    ) -> Result<u64> {
        let (warm, page) = (&self.arena(number)?.warm, page_size());
        // Others may free as fast as this trims.
        let amount = amount.min(warm.free.get());
        let mut left = amount;
        while left >= page {
            let txn = self.begin(number, wait)?;
            let Some(index) = among_largest(warm) else { return Ok(amount - left) };
            if self.block(index)?.size.get() < page {
                return Ok(amount - left);
            }
            match self.trim_extent(txn, index, left, wait, runtime, puncher)? {
                0 => break,
                trimmed => left -= trimmed,
            }
        }
        // Whether an extent of under two pages has a whole one depends on where it lies, which no
        // list tells. The search takes no lock.
        for (index, block) in self.blocks_of(number) {
            if left < page {
                break;
            }
            if self.free_pages(block).is_some() {
                let txn = self.begin(number, wait)?;
                left -= self.trim_extent(txn, index, left, wait, runtime, puncher)?;
            }
        }
        Ok(amount - left)
    }

    /// The whole pages of a warm extent of the heap's own memory, if it is one and has any.
    fn free_pages(&self, block: &Block) -> Option<Range<u64>> {
        let (extent, page) = (block.is(Kind::FREE).then(|| self.extent(block))?.ok()?, page_size());
        Some(extent.start.next_multiple_of(page)..extent.end / page * page)
            .filter(|p| !p.is_empty())
    }

    /// Gives back up to `most` of those, which is at least a page, and says how much.
    fn trim_extent(
        &self,
        mut txn: ArenaTxn<'_>,
        index: u32,
        most: u64,
        wait: Wait<'_>,
        runtime: &Deadline<'_>,
        puncher: &mut Puncher,
    ) -> Result<u64> {
        let (arena, block) = (txn.arena, self.block(index)?);
        let Some(pages) = self.free_pages(block) else { return Ok(0) };
        // It has to be mapped to be punched.
        let most = most.min(sparse::largest_step());
        let size = (pages.end - pages.start).min(most / page_size() * page_size());
        let skip = (pages.end - size).saturating_sub(block.offset.get());
        let piece = txn.carve(&arena.warm, index, skip, size, Kind::TRIMMED)?;
        let piece = txn.hold(piece)?;
        drop(txn);
        self.cool(piece, wait, runtime, puncher).map(|()| size)
    }

    /// A hole in a huge page frees nothing while a device has another part of that pinned. So when the
    /// last part goes, all of it is punched again. The lock keeps the cold neighbours cold, and the
    /// call is quick, since there is seldom a page left.
    fn punch_huge_pages_around(&self, block: &Block, punched: Range<u64>) {
        let cold = |index| self.extent(self.block(index).ok().filter(|it| it.is(Kind::COLD))?).ok();
        let start = cold(block.before.get()).map_or(punched.start, |before| before.start);
        let end = cold(block.after.get()).map_or(punched.end, |after| after.end);
        for edge in [punched.start, punched.end] {
            let page = edge / HUGE_PAGE * HUGE_PAGE..edge.next_multiple_of(HUGE_PAGE);
            if !page.is_empty() && start <= page.start && page.end <= end {
                let _ = self.mapping.punch(page);
            }
        }
    }

    /// Punches out a page-aligned block, and frees it as cold. If that fails it is freed as warm.
    fn cool(
        &self,
        piece: Hold,
        wait: Wait<'_>,
        runtime: &Deadline<'_>,
        puncher: &mut Puncher,
    ) -> Result<()> {
        let range = piece.address().and_then(|_| piece.extent())?;
        self.note_punch();
        let punched = runtime.detach(|| puncher.punch(&self.mapping, range));
        if punched.during("punch a hole in the heap").or_report(NOT_FREED).is_none() {
            return Ok(());
        }
        self.free_as_cold(piece, wait, true)
    }

    /// For a page-aligned block that `was_punched`, or that never got its pages.
    fn free_as_cold(&self, mut piece: Hold, wait: Wait<'_>, was_punched: bool) -> Result<()> {
        let mut txn = self.begin(arena_of_block(piece.index()), wait)?;
        let (arena, block) = (txn.arena, piece.block());
        if let Ok((record, _)) = piece.sole_record() {
            if was_punched {
                self.punch_huge_pages_around(block, piece.extent()?);
            }
            txn.forget(record)?;
            txn.set(&block.refs, 0);
            txn.set(&block.generation, block.next_generation());
            txn.add64(&arena.committed, (piece.size() as i64).wrapping_neg());
            txn.stop_using(block);
            txn.give(&arena.cold, piece.index(), Kind::COLD)?;
            txn.commit();
            piece.vacate();
        }
        Ok(())
    }
}
