//! Chunks: blocks that stand for memory which is cut up in turn, and the list of those that any
//! member may allocate in.
//!
//! The list holds nothing. An entry is a block's id, which means nothing once that has died, so a
//! death anywhere leaves at worst a chunk that only its maker uses.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::blocks::rounded;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::holds::hold::Hold;
use crate::heap::kind::Kind;
use crate::heap::layout::{Bins, BlockId, DeviceMemory};
use crate::heap::state::{BATCH, Heap};

impl Hold {
    /// Turns a zeroed block that starts with `Bins` into a chunk of `size` bytes.
    pub(crate) fn make_chunk(&mut self, size: u64, deadline: &Deadline<'_>) -> Result<()> {
        self.release_promptly();
        let (mut txn, block) = (self.begin(deadline)?, self.block());
        let whole =
            txn.first_extent(self.heap().body(block)?, Kind::FREE, self.index(), 0..size)?;
        txn.set(&block.view::<DeviceMemory>().first_extent, whole);
        txn.set(&block.kind, Kind::CHUNK.0);
        txn.commit();
        Ok(())
    }

    /// Allocates blocks inside this chunk, for as long as they fit.
    pub(crate) fn allocate_inside(
        &self,
        sizes: impl Iterator<Item = u64>,
        deadline: &Deadline<'_>,
    ) -> Result<Vec<Self>> {
        let (bins, mut holds) = (self.body::<Bins>(Kind::CHUNK)?, Vec::new());
        let mut sizes = sizes.peekable();
        while sizes.peek().is_some() {
            let mut txn = self.begin(deadline)?;
            txn.free_dropped()?;
            for size in sizes.by_ref().take(BATCH) {
                let Some(block) = txn.take(bins, rounded(size), Kind::DATA)? else {
                    return Ok(holds);
                };
                txn.add(&self.block().refs, 1);
                holds.push(txn.hold(block)?);
            }
        }
        Ok(holds)
    }
}

impl Heap {
    /// Offers a chunk to the other members, if the list has room.
    pub(crate) fn list_chunk(&self, chunk: BlockId) -> Result<()> {
        let header = self.header();
        self.populate_under(&header.open_chunks)?;
        for (entry, count) in header.open_chunks.iter().zip(1..) {
            let old = entry.get();
            if !self.exists(BlockId(old))
                && entry.0.compare_exchange(old, chunk.0, AcqRel, Relaxed).is_ok()
            {
                header.open_chunks_used.0.fetch_max(count, AcqRel);
                break;
            }
        }
        Ok(())
    }

    /// The listed chunks that seem to have `size` free bytes. Only a hold makes that certain.
    pub(crate) fn listed_chunks(&self, size: u64) -> impl Iterator<Item = BlockId> {
        let header = self.header();
        let entries = header.open_chunks.iter().take(header.open_chunks_used.get() as usize);
        entries.map(|entry| BlockId(entry.get())).filter(move |&id| {
            let bins = || self.body::<Bins>(self.block(id.index())?);
            self.exists(id) && bins().is_ok_and(|bins| bins.free.get() >= size)
        })
    }
}
