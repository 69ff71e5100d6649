//! Who holds what. A block lives while a hold is on it, and its death drops the holds that it owns.
//!
//! So one mechanism frees an abandoned queue's messages and a message's attachments. A dead block
//! that still owns holds waits in its arena's dying list, which anybody may work off, one committed
//! step at a time. A hold whose record is in another arena passes to the process doing that, which
//! releases it next.

use std::sync::atomic::Ordering::Release;

use crate::error::{Error, Result};
use crate::heap::alloc::extents::table_full;
use crate::heap::kind::{Kind, OWNS_ATTACHMENTS, OWNS_LIST, OWNS_TICKETS};
use crate::heap::layout::{
    Bins, Block, DeviceMemory, HOLD_BITS, HoldList, Owned, arena_of_block, arena_of_hold,
};
use crate::heap::txn::ArenaTxn;

impl ArenaTxn<'_> {
    /// Adds a hold on a block of this arena, and returns its record.
    pub(crate) fn attach(&mut self, owner: u32, block: u32) -> Result<u32> {
        let (heap, arena) = (self.heap, self.arena);
        if arena_of_block(block) != self.number {
            return Err(Error::Corrupt("a block is in the wrong arena"));
        }
        let mut index = arena.spare_hold.get();
        if index == 0 {
            let (nth, capacity) =
                (arena.hold_count.get().saturating_add(1), 2 * heap.capacity(self.number));
            if u64::from(nth) >= capacity {
                return Err(table_full("holds", capacity));
            }
            index = (self.number as u32) << HOLD_BITS | nth;
            self.extend_table(nth, heap.offset_of(heap.hold(index)?))?;
            self.set(&arena.hold_count, nth);
        } else {
            self.set(&arena.spare_hold, heap.hold(index)?.next.get());
        }
        let hold = heap.hold(index)?;
        self.set(&hold.block, block);
        self.set(&hold.owner, owner);
        self.add(&heap.block(block)?.refs, 1);
        Ok(index)
    }

    /// Drops a hold of this arena. Follow it with `free_dying`.
    pub(crate) fn detach(&mut self, index: u32) -> Result<()> {
        let block = self.forget(index)?;
        self.unref(block)
    }

    /// Drops a hold's record, and returns the block, which still counts it.
    pub(in crate::heap) fn forget(&mut self, index: u32) -> Result<u32> {
        let (hold, spare) = (self.heap.hold(index)?, &self.arena.spare_hold);
        let arenas = [arena_of_hold(index), arena_of_block(hold.block.get())];
        if hold.owner.get() == 0 || arenas != [self.number; 2] {
            return Err(Error::Corrupt("a hold was released twice"));
        }
        self.set(&hold.owner, 0);
        self.set64(&hold.tag, 0);
        self.set(&hold.next, spare.get());
        self.set(spare, index);
        Ok(hold.block.get())
    }

    fn unref(&mut self, index: u32) -> Result<()> {
        let block = self.heap.block(index)?;
        match block.refs.get() {
            0 => return Err(Error::Corrupt("a block was released twice")),
            1 => self.set(&block.generation, block.next_generation()),
            _ => {}
        }
        self.add(&block.refs, -1);
        let (kind, owned) = (block.kind(), block.view::<Owned>().count.get());
        if block.refs.get() != 0 {
        } else if kind.has(OWNS_TICKETS) && owned != 0 {
            self.set(&block.kind, Kind::ABANDONED.0);
            // Releases the kind to the sweep that clears the flag.
            self.heap.header().has_abandoned.0.store(1, Release);
        } else if kind.has(OWNS_LIST)
            || kind.has(OWNS_ATTACHMENTS) && owned != 0
            // Its own step, since it may die with the last block inside it.
            || kind == Kind::CHUNK
        {
            let dying = &self.arena.dying;
            self.set(&block.link, dying.get());
            self.set(dying, index);
        } else {
            self.dispose(index, block)?;
        }
        Ok(())
    }

    /// Frees a dead block that owns nothing any more.
    pub(in crate::heap) fn dispose(&mut self, index: u32, block: &Block) -> Result<()> {
        let heap = self.heap;
        if block.has_parked.get() != 0 {
            heap.header().parking_is_stale.init(1);
        }
        if block.is(Kind::CHUNK) {
            let whole = block.view::<DeviceMemory>().first_extent.get();
            self.drop_record(whole, heap.block(whole)?);
        }
        match block.chunk.get() {
            _ if block.size.get() == 0 => self.drop_record(index, block),
            0 => {
                self.stop_using(block);
                self.give(&self.arena.warm, index, Kind::FREE)?;
            }
            chunk if heap.block(chunk)?.is(Kind::CHUNK) && !block.is(Kind::CHUNK) => {
                self.give(heap.body::<Bins>(heap.block(chunk)?)?, index, Kind::FREE)?;
                self.unref(chunk)?;
            }
            _ => return Err(Error::Corrupt("a block lies in no chunk")),
        }
        Ok(())
    }

    /// Takes a block of the heap's own memory out of the bytes in use, just before it is freed.
    #[inline]
    pub(in crate::heap) fn stop_using(&mut self, block: &Block) {
        let used = &self.arena.used;
        if !block.is(Kind::TRIMMED) {
            self.set64(used, used.get().saturating_sub(block.size.get()));
        }
    }

    /// Takes one entry from those of a dead block, and returns its record, which may be 0 or no
    /// longer the block's. `None` if there is no entry left.
    fn next_owned(&mut self, block: &Block) -> Result<Option<u32>> {
        let (heap, count) = (self.heap, &block.view::<Owned>().count);
        if block.kind().has(OWNS_ATTACHMENTS) && count.get() != 0 {
            self.add(count, -1);
            return heap.read_in(block, 4 * u64::from(count.get())).map(Some);
        }
        if !block.kind().has(OWNS_LIST) {
            return Ok(None);
        }
        // Nobody can have the list's own lock: they would hold the block.
        let first = &heap.body::<HoldList>(block)?.first;
        let record = first.get();
        if record != 0 {
            self.set(first, heap.hold(record)?.next.get());
        }
        Ok((record != 0).then_some(record))
    }

    /// Commits, then works off the dying list for at most `steps`. Says whether it is empty.
    pub(crate) fn free_dying(&mut self, steps: usize) -> Result<bool> {
        let (heap, dying) = (self.heap, &self.arena.dying);
        self.commit();
        for _ in 0..steps {
            let index = dying.get();
            if index == 0 {
                break;
            }
            let (block, mut passed_on) = (heap.block(index)?, None);
            if block.refs.get() != 0 || block.is_unused() {
                return Err(Error::Corrupt("the dying list holds something else"));
            }
            match self.next_owned(block)? {
                None => {
                    self.set(dying, block.link.get());
                    self.dispose(index, block)?;
                }
                Some(record) if record == 0 || heap.hold(record)?.owner.get() != index => {
                    if block.kind().has(OWNS_LIST) {
                        return Err(Error::Corrupt("a list of holds is broken"));
                    }
                }
                Some(record) if arena_of_hold(record) == self.number => self.detach(record)?,
                Some(record) => {
                    self.set(&heap.hold(record)?.owner, heap.member());
                    passed_on = Some(record);
                }
            }
            self.commit();
            if let Some(record) = passed_on {
                heap.local_holds.lock().add_urgent(record);
                self.has_passed_on = true;
            }
        }
        Ok(dying.get() == 0)
    }
}
