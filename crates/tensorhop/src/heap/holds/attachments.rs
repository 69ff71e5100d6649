//! The holds that a block such as a message owns, listed by record at the start of its body.
//!
//! An entry counts only while its record names the block as its owner. So the entry is written
//! first, and then a single store gives the hold to the block or takes it back, with no lock.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::hold::Hold;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::OWNS_ATTACHMENTS;
use crate::heap::layout::{Block, HoldRecord, Owned, arena_of_block};
use crate::heap::state::{BATCH, Heap};
use crate::shm::fields::U32;
use crate::sys::fault_point;
use crate::sys::fork::Gate;

impl Block {
    #[inline]
    pub(crate) fn has_attachments(&self) -> bool {
        self.kind().has(OWNS_ATTACHMENTS) && self.view::<Owned>().count.get() != 0
    }
}

impl Heap {
    /// How far into a block the entry at `place` is.
    #[inline]
    fn entry_at(&self, owner: u32, place: u32) -> Result<u64> {
        let block = self.block(owner)?;
        if !block.has_attachments() || place >= block.view::<Owned>().count.get() {
            return Err(Error::Corrupt("a message is malformed"));
        }
        Ok(4 * u64::from(place))
    }

    /// The record that an entry names, if `owner` owns it.
    #[inline]
    fn record_of(&self, owner: u32, entry: u32) -> Result<Option<&HoldRecord>> {
        let record = (entry != 0).then(|| self.hold(entry)).transpose()?;
        Ok(record.filter(|record| record.owner.0.load(Acquire) == owner))
    }

    /// The record at `place` of a block that the caller keeps, if the block owns it.
    #[inline]
    pub(crate) fn attachment_of(&self, owner: u32, place: u32) -> Result<Option<&HoldRecord>> {
        self.record_of(owner, self.read_in(self.block(owner)?, self.entry_at(owner, place)?)?)
    }
}

impl Hold {
    #[inline]
    fn entry(&self, place: u32) -> Result<&U32> {
        self.at(self.heap().entry_at(self.index(), place)?)
    }

    /// Starts a new block's body with `count` empty entries, of four bytes each.
    pub(crate) fn reserve_attachments(&mut self, count: u32) -> Result<()> {
        for place in 0..u64::from(count) {
            self.at::<U32>(4 * place)?.init(0);
        }
        self.block().view::<Owned>().count.0.store(count, Release);
        self.release_promptly();
        Ok(())
    }

    /// Gives the block a hold that nothing else here shares.
    pub(crate) fn attach_hold(&self, place: u32, mut hold: Self) -> Result<()> {
        let _gate = Gate::enter();
        let (index, record) = hold.sole_record()?;
        self.entry(place)?.init(index);
        fault_point();
        // Releases the entry to `attached`, and keeps the two stores in order.
        record.owner.0.store(self.index(), Release);
        fault_point();
        hold.vacate();
        Ok(())
    }

    /// Gives the block new holds, each as its place and a block that something else keeps meanwhile.
    pub(crate) fn attach_blocks(
        &self,
        blocks: &[(u32, u32)],
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let runs = blocks.chunk_by(|a, b| arena_of_block(a.1) == arena_of_block(b.1));
        for batch in runs.flat_map(|run| run.chunks(BATCH)) {
            let mut txn = self.heap().begin(arena_of_block(batch[0].1), deadline)?;
            for &(place, block) in batch {
                let record = txn.attach(self.index(), block)?;
                txn.set(self.entry(place)?, record);
                txn.commit();
            }
        }
        Ok(())
    }

    /// The record at `place`, if the block owns it.
    #[inline]
    pub(crate) fn attached(&self, place: u32) -> Result<Option<&HoldRecord>> {
        self.heap().record_of(self.index(), self.entry(place)?.get())
    }

    /// The blocks that this one has attached.
    pub(crate) fn attached_blocks(&self) -> impl Iterator<Item = &Block> {
        let records = (0..).map_while(|place| self.attached(place).ok()).flatten();
        records.filter_map(|record| self.heap().block(record.block.get()).ok())
    }

    /// A new hold on the attachment at `place`.
    pub(crate) fn hold_attached(
        &self,
        place: u32,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Self>> {
        let Some(record) = self.attached(place)? else { return Ok(None) };
        let mut txn = self.heap().begin(arena_of_block(record.block.get()), deadline)?;
        // Under the lock, a step that was adding it has been committed or undone.
        let is_same = self.attached(place)?.is_some_and(|again| std::ptr::eq(again, record));
        is_same.then(|| txn.hold(record.block.get())).transpose()
    }

    /// Takes the attachment at `place` away from a block that nobody else will read.
    #[inline]
    pub(crate) fn take_attached(&self, place: u32) -> Result<Option<Self>> {
        let (_gate, heap, index) = (Gate::enter(), self.heap(), self.entry(place)?.get());
        let (owner, _) = (&heap.hold_and_block(index)?.owner, heap.serial()?);
        fault_point();
        let taken = owner.0.compare_exchange(self.index(), heap.member(), AcqRel, Relaxed);
        fault_point();
        taken.ok().map(|_| heap.wrap(index)).transpose()
    }
}
