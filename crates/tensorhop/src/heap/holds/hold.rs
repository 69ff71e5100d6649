//! This process's claim on a block, released when dropped.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::local::arenas_in;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::{IS_PAYLOAD, Kind, NOT_FOR_CHILDREN};
use crate::heap::layout::{Block, BlockId, HoldRecord, arena_of_block};
use crate::heap::state::{BATCH, Heap};
use crate::heap::txn::ArenaTxn;
use crate::report::{NOT_FREED, OrReport};
use crate::shm::fields::Shared;
use crate::shm::txn::Wait;
use crate::sys::{self, cgroup, sparse};

const GIVEN_AWAY: u32 = u32::MAX;
/// A block of data up to this size that owns nothing is not worth a transaction of its own.
const LINGERS_UP_TO: u64 = 16 << 10;
/// The transactions that a destructor makes at most. The janitor does the rest.
const ROUNDS: usize = 16;

/// Keeps a block alive. A clone shares the same record.
pub struct Hold {
    heap: Arc<Heap>,
    slot: u32,
    id: BlockId,
    /// The block's extent, as it was read once.
    offset: u64,
    size: u64,
    /// Whether that is in the heap's own memory, and not in a chunk.
    is_in_heap: bool,
    may_linger: bool,
}

impl Hold {
    #[inline]
    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    pub(crate) fn id(&self) -> BlockId {
        self.id
    }

    #[inline]
    pub(crate) fn index(&self) -> u32 {
        self.id.index()
    }

    #[inline]
    pub(crate) fn block(&self) -> &Block {
        self.heap.block(self.index()).expect("checked when the hold was made")
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// The block's bytes in the heap's own memory. It is an error for one that lies in a chunk.
    #[inline]
    pub(crate) fn extent(&self) -> Result<Range<u64>> {
        let outside = || Error::Corrupt("a block lies outside the heap");
        self.is_in_heap.then(|| self.offset..self.offset + self.size).ok_or_else(outside)
    }

    /// Maps the block, and says where. That is valid only while this process holds it.
    #[inline]
    pub(crate) fn address(&self) -> Result<usize> {
        self.heap.invalidate_stale_registrations();
        self.map(self.extent()?)
    }

    #[inline]
    fn map(&self, part: Range<u64>) -> Result<usize> {
        if !self.heap.mapping.is_mapped(&part) {
            self.heap.map_making_room(part.clone())?;
        }
        Ok(self.heap.mapping.address_of(part.start))
    }

    /// The structure that starts `skip` bytes into the block.
    #[inline]
    pub(crate) fn at<T: Shared>(&self, skip: u64) -> Result<&T> {
        let is_aligned = self.offset.wrapping_add(skip).is_multiple_of(align_of::<T>() as u64);
        if self.size < skip.saturating_add(size_of::<T>() as u64) || !is_aligned {
            return Err(Error::Corrupt("a block is too small for its kind"));
        }
        let start = self.extent()?.start + skip;
        // SAFETY: it is mapped while `self` is borrowed, and any bytes are a valid `Shared` value.
        Ok(unsafe { &*(self.map(start..start + size_of::<T>() as u64)? as *const T) })
    }

    /// Checks the kind of a block that a ticket or a message has named.
    #[inline]
    pub(crate) fn check_kind(&self, kind: Kind) -> Result<()> {
        if self.block().is(kind) {
            Ok(())
        } else {
            Err(Error::Corrupt("a block is of the wrong kind"))
        }
    }

    /// The structure at the start of a block that should be of `kind`.
    #[inline]
    pub(crate) fn body<T: Shared>(&self, kind: Kind) -> Result<&T> {
        self.check_kind(kind)?;
        self.at(0)
    }

    /// Begins a transaction on the block's arena.
    pub(crate) fn begin<'w>(&self, wait: impl Into<Wait<'w>>) -> Result<ArenaTxn<'_>> {
        self.heap.begin(arena_of_block(self.index()), wait)
    }

    /// Keeps forked children from holding the block too.
    pub(crate) fn keep_from_children(&self) {
        self.set_inherited(false);
    }

    /// The same, unless this has a clone, which a child may need.
    pub(crate) fn keep_from_children_if_alone(&self) {
        let slot = &mut self.heap.local_holds.lock().slots[self.slot as usize];
        slot.is_inherited &= slot.users > 1;
    }

    pub(in crate::heap) fn set_inherited(&self, is_inherited: bool) {
        self.heap.local_holds.lock().slots[self.slot as usize].is_inherited = is_inherited;
    }

    /// A hold on the same block, with a record of its own.
    pub(crate) fn duplicate(&self, deadline: &Deadline<'_>) -> Result<Self> {
        self.begin(deadline)?.hold(self.index())
    }

    /// Has the release not wait for others, as for a block that owns much.
    pub(crate) fn release_promptly(&mut self) {
        self.may_linger = false;
    }

    /// Its record, to give to another owner. The caller must keep forks out until `vacate`.
    #[inline]
    pub(in crate::heap) fn sole_record(&self) -> Result<(u32, &HoldRecord)> {
        let slot = self.heap.local_holds.lock().slots[self.slot as usize];
        if slot.record == 0 || slot.users != 1 {
            return Err(Error::Gone(
                "a fork that could not be registered cut this call short".into(),
            ));
        }
        Ok((slot.record, self.heap.hold(slot.record)?))
    }

    /// The index of that record.
    pub(crate) fn record_index(&self) -> Result<u32> {
        self.sole_record().map(|(index, _)| index)
    }

    /// Makes it inert, once a committed step has disposed of its record.
    #[inline]
    pub(in crate::heap) fn vacate(&mut self) {
        self.heap.local_holds.lock().leave(std::mem::replace(&mut self.slot, GIVEN_AWAY));
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        self.heap.local_holds.lock().slots[self.slot as usize].users += 1;
        Self { heap: self.heap.clone(), ..*self }
    }
}

impl Heap {
    /// A `Hold` for a record that this process has come to own. The caller must have kept forks out
    /// since then, or a child would share the block without holding it.
    #[inline]
    pub(super) fn wrap(&self, record: u32) -> Result<Hold> {
        let index = self.hold(record)?.block.get();
        let block = self.block(index)?;
        let (kind, in_heap) = (block.kind(), self.extent(block).ok());
        let (offset, size) = match &in_heap {
            Some(extent) => (extent.start, extent.end - extent.start),
            None => (block.offset.get(), block.size.get()),
        };
        let is_small_data = kind.has(IS_PAYLOAD) && in_heap.is_some() && size <= LINGERS_UP_TO;
        let (is_inherited, is_in_heap) = (!kind.has(NOT_FOR_CHILDREN), in_heap.is_some());
        Ok(Hold {
            heap: self.this.upgrade().expect("a heap is reached only through its Arc"),
            slot: self.local_holds.lock().insert(record, is_inherited, in_heap.unwrap_or(0..0)),
            id: BlockId::of(index, block),
            offset,
            size,
            is_in_heap,
            may_linger: is_small_data && !block.has_attachments(),
        })
    }

    /// Holds the block with this id, if it still exists.
    pub(crate) fn hold_by_id<'w>(
        &self,
        id: BlockId,
        wait: impl Into<Wait<'w>>,
    ) -> Result<Option<Hold>> {
        let Some((arena, _)) = self.arenas().nth(arena_of_block(id.index())) else {
            return Ok(None);
        };
        let mut txn = self.begin(arena, wait)?;
        self.exists(id).then(|| txn.hold(id.index())).transpose()
    }

    /// Makes a block that has no extent, so a full heap is no obstacle.
    pub(crate) fn allocate_bare(&self, kind: Kind, deadline: &Deadline<'_>) -> Result<Hold> {
        let mut txn = self.begin_in_own_arena(deadline)?;
        let (block, _) = txn.new_bare(kind)?;
        txn.hold(block)
    }

    /// Whether a block is gone for good. It never waits, and says no if it would have to.
    pub(crate) fn is_freed_for_good(&self, id: BlockId) -> bool {
        let is_gone = || !self.exists(id);
        is_gone()
            && self.begin(arena_of_block(id.index()), Wait::BARELY).is_ok_and(|_txn| is_gone())
    }

    /// Releases dropped holds in a bounded number of steps, waiting for no more than `wait`: the
    /// urgent ones, or `all`. The janitor gets what is left.
    pub(in crate::heap) fn free_some(&self, all: bool, wait: Wait<'_>) {
        let (mut stalled, mut unfinished) = (0u64, 0u64);
        for _ in 0..ROUNDS {
            let listed = {
                let local_holds = self.local_holds.lock();
                if all { local_holds.pending } else { local_holds.urgent }
            };
            let Some(number) = arenas_in((listed | unfinished) & !stalled).next() else {
                if stalled == 0 {
                    return;
                }
                break;
            };
            let is_done = self.begin(number, wait).and_then(|mut txn| txn.free_dropped());
            unfinished &= !(1 << number);
            match is_done.or_report(NOT_FREED) {
                Some(is_done) => unfinished |= u64::from(!is_done) << number,
                None => stalled |= 1 << number,
            }
        }
        self.chore.request();
    }

    /// Releases every dropped hold, and works off every dying list.
    pub(crate) fn free_everything(&self, wait: Wait<'_>) -> Result<()> {
        let mut stalled = 0u64;
        // One round can uncover work for another: a queue's messages, then their attachments.
        // Beyond that it would only chase what others go on dropping.
        for _ in 0..8 {
            let (pending, serial) = (self.local_holds.lock().pending, self.serial.load(Relaxed));
            // Another thread may have taken holds that were pending, and be releasing them now.
            let busy =
                self.arenas().filter(|(_, it)| it.lock.is_held_by(serial) || it.dying.get() != 0);
            for number in arenas_in(busy.fold(pending, |mask, (n, _)| mask | 1 << n) & !stalled) {
                loop {
                    match self.begin(number, wait).and_then(|mut txn| txn.free_dropped()) {
                        Ok(false) => continue,
                        Ok(true) => {}
                        Err(Error::Stalled) => stalled |= 1 << number,
                        Err(other) => return Err(other),
                    }
                    break;
                }
            }
        }
        if stalled == 0 { Ok(()) } else { Err(Error::Stalled) }
    }

    /// What follows the drop of a hold that should not linger. Destructors run anywhere, even while
    /// a lock's owner is stopped, so it barely waits. Under a cgroup's limit, where freed memory
    /// must go back at once, it waits for a moment, but not again soon after that was in vain.
    fn free_urgent(&self) {
        const MOMENT: Duration = Duration::from_millis(20);
        const REST_MS: u64 = 500;
        static GAVE_UP_AT: AtomicU64 = AtomicU64::new(0);
        // The block's other holders may all be dead.
        self.watch_if_large();
        if !cgroup::is_limited() || sys::millis() < GAVE_UP_AT.load(Relaxed) + REST_MS {
            return self.free_some(false, Wait::BARELY);
        }
        let began = sys::millis();
        self.free_some(false, Wait::For(MOMENT));
        if self.local_holds.lock().urgent != 0
            && sys::millis() - began >= MOMENT.as_millis() as u64 / 2
        {
            GAVE_UP_AT.store(sys::millis(), Relaxed);
        }
    }
}

impl ArenaTxn<'_> {
    /// Adds a hold of this process on a live block of this arena, and commits.
    #[inline]
    pub(crate) fn hold(&mut self, block: u32) -> Result<Hold> {
        let record = self.attach(self.heap.member(), block)?;
        self.commit();
        self.heap.wrap(record)
    }

    /// Takes over a ticket's hold, which is in this arena, and commits.
    pub(crate) fn claim(&mut self, record: u32) -> Result<Hold> {
        let hold = self.heap.hold(record)?;
        let member = self.heap.member();
        self.set(&hold.owner, member);
        self.set64(&hold.tag, 0);
        self.commit();
        self.heap.wrap(record)
    }

    /// Releases a hold of this arena now, and commits.
    pub(crate) fn release(&mut self, mut hold: Hold) -> Result<()> {
        let slot = std::mem::replace(&mut hold.slot, GIVEN_AWAY);
        let record = self.heap.local_holds.lock().leave(slot);
        if record != 0 {
            self.detach(record)?;
        }
        let is_done = self.free_dying(BATCH)?;
        if !is_done || self.heap.local_holds.lock().urgent != 0 {
            self.heap.chore.request();
        }
        Ok(())
    }

    /// Releases a batch of what this process has dropped in this arena, and commits. Says whether
    /// that left nothing to do here.
    #[inline]
    pub(in crate::heap) fn free_dropped(&mut self) -> Result<bool> {
        let (heap, header) = (self.heap, self.heap.header());
        let records = heap.local_holds.lock().take_dropped(self.number, BATCH);
        if records.is_empty() && self.arena.dying.get() == 0 {
            return Ok(true);
        }
        for &record in &records {
            self.detach(record)?;
            self.commit();
        }
        let is_done = self.free_dying(2 * BATCH)? && records.len() < BATCH;
        if !is_done || header.parking_is_stale.get() != 0 || header.has_abandoned.get() != 0 {
            heap.chore.request();
        }
        Ok(is_done)
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        self.leave();
        if self.is_in_heap && sparse::note_unused(self.size) {
            self.heap.unmap_unused();
        }
    }
}

impl Hold {
    /// Lists the record for release, unless a clone still needs it.
    #[inline]
    fn leave(&mut self) {
        if self.slot == GIVEN_AWAY {
            return;
        }
        let mut local_holds = self.heap.local_holds.lock();
        let is_due = match local_holds.leave(self.slot) {
            0 => return,
            record if self.may_linger => {
                // An idle process keeps these, so all members together get a sixteenth of the budget.
                let header = self.heap.header();
                let share = header.budget.get() / 16 / u64::from(header.members.get().max(1));
                local_holds.add_lingering(record, self.size, share)
            }
            record => {
                local_holds.add_urgent(record);
                true
            }
        };
        drop(local_holds);
        if is_due {
            self.heap.free_urgent();
        }
    }
}
