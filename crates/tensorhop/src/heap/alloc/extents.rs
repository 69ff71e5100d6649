//! The allocator: two-level segregated fit (Masmano et al., 2004), with its records out of line,
//! so that it also serves device memory and a stray write cannot reach it.
//!
//! An arena's data, or a chunk, is a chain of extents in address order. Each free extent is in the
//! list of its size class, and has no neighbour of its own kind. Merging keeps the lower record, so a
//! chain's first record never changes. Every operation takes a bounded number of steps.

use crate::error::{Error, Result};
use crate::heap::kind::Kind;
use crate::heap::layout::{ALIGN, BLOCK_BITS, Bins, Block, CLASSES, FreeLinks};
use crate::heap::tables::STEP;
use crate::heap::txn::ArenaTxn;
use crate::sys::mapping::HUGE_PAGE;

/// Blocks below this size are cut from the end of an extent, and others from its start. Small ones
/// that outlive their neighbours then share pages, instead of each keeping one from being trimmed.
const SMALL: u64 = 2048;

/// Four classes to each power of two.
pub(in crate::heap) fn class_of(size: u64) -> usize {
    let units = (size / ALIGN).max(1);
    let top = units.ilog2() as usize;
    let class =
        if top < 2 { units as usize } else { top * 4 - 4 + (units >> (top - 2) & 3) as usize };
    class.min(CLASSES - 1)
}

/// The first class from `class` upwards that has an extent.
fn occupied_from(bins: &Bins, class: usize) -> Option<usize> {
    (class / 64..CLASSES / 64).find_map(|word| {
        let skipped = if word == class / 64 { class % 64 } else { 0 };
        let bits = bins.occupied[word].get() >> skipped << skipped;
        (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
    })
}

/// An extent of the highest class that has one.
pub(super) fn among_largest(bins: &Bins) -> Option<u32> {
    bins.heads.iter().rev().map(|head| head.get()).find(|&index| index != 0)
}

pub(in crate::heap) fn table_full(what: &str, capacity: u64) -> Error {
    Error::OutOfMemory(format!(
        "the heap has reached its limit of {capacity} {what}: keep fewer tensors alive, or raise \
         the limit on the size of a file (ulimit -f) if one is set"
    ))
}

impl<'a> ArenaTxn<'a> {
    /// A record that owns nothing, that nobody holds, and that has no extent.
    pub(super) fn new_record(&mut self, kind: Kind) -> Result<(u32, &'a Block)> {
        let (heap, arena) = (self.heap, self.arena);
        let mut index = arena.spare_block.get();
        if index == 0 {
            let (nth, capacity) =
                (arena.block_count.get().saturating_add(1), heap.capacity(self.number));
            if u64::from(nth) >= capacity {
                return Err(table_full("blocks", capacity));
            }
            index = (self.number as u32) << BLOCK_BITS | nth;
            self.extend_table(nth, heap.offset_of(heap.block(index)?))?;
            self.set(&heap.block(index)?.generation, 1);
            self.set(&arena.block_count, nth);
        } else {
            self.set(&arena.spare_block, heap.block(index)?.link.get());
        }
        let block = heap.block(index)?;
        if !block.is(Kind::SPARE) {
            return Err(Error::Corrupt("a record that is in use was listed as spare"));
        }
        self.set(&block.kind, kind.0);
        Ok((index, block))
    }

    /// Commits a table's next pages when its `nth` record, which is at `offset`, reaches them.
    pub(in crate::heap) fn extend_table(&mut self, nth: u32, offset: u64) -> Result<()> {
        if nth != 1 && !offset.is_multiple_of(STEP) {
            return Ok(());
        }
        self.heap.populate(offset..(offset + 1).next_multiple_of(STEP))
    }

    /// Returns a record that is in no list to the spares. Fields that every user sets stay as
    /// they are.
    pub(in crate::heap) fn drop_record(&mut self, index: u32, block: &Block) {
        let spare = &self.arena.spare_block;
        self.set(&block.kind, Kind::SPARE.0);
        self.set(&block.link, spare.get());
        self.set(spare, index);
    }

    fn clear_view(&mut self, block: &Block) {
        block.by_kind.iter().for_each(|word| self.set64(word, 0));
        self.set(&block.has_parked, 0);
    }

    /// A record with no extent.
    pub(in crate::heap) fn new_bare(&mut self, kind: Kind) -> Result<(u32, &'a Block)> {
        let (index, block) = self.new_record(kind)?;
        self.set64(&block.size, 0);
        [&block.before, &block.after, &block.chunk].into_iter().for_each(|f| self.set(f, 0));
        self.clear_view(block);
        Ok((index, block))
    }

    /// Starts a chain, in `chunk` or with 0 in the heap's own memory.
    pub(in crate::heap) fn first_extent(
        &mut self,
        bins: &Bins,
        kind: Kind,
        chunk: u32,
        extent: std::ops::Range<u64>,
    ) -> Result<u32> {
        let (index, block) = self.new_bare(kind)?;
        self.set(&block.chunk, chunk);
        self.set64(&block.offset, extent.start);
        self.set64(&block.size, extent.end - extent.start);
        self.add64(&bins.free, block.size.get() as i64);
        self.list(bins, index, block).map(|()| index)
    }

    fn list(&mut self, bins: &Bins, index: u32, block: &Block) -> Result<()> {
        let class = class_of(block.size.get());
        let head = bins.heads[class].get();
        self.set(&block.view::<FreeLinks>().previous, 0);
        self.set(&block.view::<FreeLinks>().next, head);
        if head == 0 {
            let bits = &bins.occupied[class / 64];
            self.set64(bits, bits.get() | 1 << (class % 64));
        } else {
            let neighbour = self.heap.block(head)?;
            self.set(&neighbour.view::<FreeLinks>().previous, index);
        }
        self.set(&bins.heads[class], index);
        Ok(())
    }

    fn unlist(&mut self, bins: &Bins, block: &Block) -> Result<()> {
        let (previous, next) =
            (block.view::<FreeLinks>().previous.get(), block.view::<FreeLinks>().next.get());
        let class = class_of(block.size.get());
        if next != 0 {
            let neighbour = self.heap.block(next)?;
            self.set(&neighbour.view::<FreeLinks>().previous, previous);
        }
        if previous != 0 {
            let neighbour = self.heap.block(previous)?;
            self.set(&neighbour.view::<FreeLinks>().next, next);
        } else {
            self.set(&bins.heads[class], next);
            if next == 0 {
                let bits = &bins.occupied[class / 64];
                self.set64(bits, bits.get() & !(1 << (class % 64)));
            }
        }
        Ok(())
    }

    /// Cuts an unlisted extent after `size` bytes, and returns the second part, also unlisted.
    fn split(&mut self, index: u32, block: &Block, size: u64) -> Result<(u32, &'a Block)> {
        let (rest_index, rest) = self.new_record(Kind::FREE)?;
        self.set(&rest.kind, block.kind.get());
        self.set(&rest.chunk, block.chunk.get());
        self.set64(&rest.offset, block.offset.get().wrapping_add(size));
        self.set64(&rest.size, block.size.get().wrapping_sub(size));
        self.set(&rest.before, index);
        self.set(&rest.after, block.after.get());
        if block.after.get() != 0 {
            let neighbour = self.heap.block(block.after.get())?;
            self.set(&neighbour.before, rest_index);
        }
        self.set(&block.after, rest_index);
        self.set64(&block.size, size);
        Ok((rest_index, rest))
    }

    /// Joins two unlisted neighbours.
    fn merge(&mut self, index: u32, block: &Block, next: &Block) -> Result<()> {
        self.add64(&block.size, next.size.get() as i64);
        self.drop_record(block.after.get(), next);
        self.set(&block.after, next.after.get());
        if next.after.get() != 0 {
            let neighbour = self.heap.block(next.after.get())?;
            self.set(&neighbour.before, index);
        }
        Ok(())
    }

    /// An extent of at least `size` bytes.
    #[inline]
    fn find(&self, bins: &Bins, size: u64) -> Result<Option<u32>> {
        let class = class_of(size);
        // A steady stream frees the sizes that it asks for, so try their own class first.
        let mut index = bins.heads[class].get();
        for _ in 0..8 {
            if index == 0 {
                break;
            }
            let extent = self.heap.block(index)?;
            if extent.size.get() >= size {
                return Ok(Some(index));
            }
            index = extent.view::<FreeLinks>().next.get();
        }
        Ok(occupied_from(bins, class + 1).map(|class| bins.heads[class].get()))
    }

    /// Makes a block of `size` bytes, a multiple of `ALIGN`, if an extent is large enough.
    pub(in crate::heap) fn take(
        &mut self,
        bins: &Bins,
        size: u64,
        kind: Kind,
    ) -> Result<Option<u32>> {
        self.find(bins, size)?.map(|index| self.cut(bins, index, size, kind)).transpose()
    }

    /// The same for one that starts on a huge page.
    pub(super) fn take_huge(&mut self, bins: &Bins, size: u64, kind: Kind) -> Result<Option<u32>> {
        let Some(index) = self.find(bins, size + HUGE_PAGE)? else { return Ok(None) };
        let skip = self.heap.block(index)?.offset.get().wrapping_neg() % HUGE_PAGE;
        self.carve(bins, index, skip, size, kind).map(Some)
    }

    fn cut(&mut self, bins: &Bins, index: u32, size: u64, kind: Kind) -> Result<u32> {
        let rest = self.heap.block(index)?.size.get().saturating_sub(size);
        self.carve(bins, index, if size < SMALL { rest } else { 0 }, size, kind)
    }

    /// Makes a block of the `size` bytes that start `skip` bytes into a free extent.
    pub(super) fn carve(
        &mut self,
        bins: &Bins,
        mut index: u32,
        skip: u64,
        size: u64,
        kind: Kind,
    ) -> Result<u32> {
        let mut block = self.heap.block(index)?;
        if !(block.is(Kind::FREE) || block.is(Kind::COLD)) || block.size.get() < skip + size {
            return Err(Error::Corrupt("a free list holds something else"));
        }
        self.unlist(bins, block)?;
        if skip != 0 {
            let rest = self.split(index, block, skip)?;
            self.list(bins, index, block)?;
            (index, block) = rest;
        }
        if block.size.get() > size {
            let (rest_index, rest) = self.split(index, block, size)?;
            self.list(bins, rest_index, rest)?;
        }
        self.set(&block.kind, kind.0);
        self.clear_view(block);
        self.add64(&bins.free, (size as i64).wrapping_neg());
        if bins.free.get() < bins.least_free.get() {
            bins.least_free.init(bins.free.get());
        }
        Ok(index)
    }

    /// Turns a dead block into a free extent of `kind`.
    pub(in crate::heap) fn give(&mut self, bins: &Bins, mut index: u32, kind: Kind) -> Result<()> {
        let heap = self.heap;
        let mut block = heap.block(index)?;
        let size = block.size.get();
        bins.returned.init(bins.returned.get().wrapping_add(size));
        self.set(&block.kind, kind.0);
        let free = |index| heap.block(index).ok().filter(|neighbour| neighbour.is(kind));
        if let Some(next) = free(block.after.get()) {
            self.unlist(bins, next)?;
            self.merge(index, block, next)?;
        }
        if let Some(previous) = free(block.before.get()) {
            index = block.before.get();
            self.unlist(bins, previous)?;
            self.merge(index, previous, block)?;
            block = previous;
        }
        self.add64(&bins.free, size as i64);
        self.list(bins, index, block)
    }
}
