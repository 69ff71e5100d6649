//! This process's own account of its holds: those in use, and those dropped but not yet released.
//!
//! A `Hold` names a slot here, not a record in the heap, because a forked child inherits the
//! `Hold` but needs a record of its own.

use std::ops::Range;

use smallvec::SmallVec;

use crate::heap::layout::{MAX_ARENAS, arena_of_hold};

/// Small blocks linger, so that one transaction frees many. These bound all that do.
const MAX_LINGERING_BYTES: u64 = 128 << 10;
const LEAST_WEIGHT: u64 = MAX_LINGERING_BYTES / 32;

#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct Slot {
    /// The hold record; 0 if there is none to release.
    pub(in crate::heap) record: u32,
    /// The `Hold`s that name this slot.
    pub(super) users: u32,
    /// Whether a forked child gets a hold too.
    pub(in crate::heap) is_inherited: bool,
    /// The start and end of the block's bytes in the heap's own memory, which must stay mapped.
    extent: (u64, u64),
}

#[derive(Default)]
struct Dropped {
    records: Vec<u32>,
    lingering_bytes: u64,
}

pub(in crate::heap) struct LocalHolds {
    pub(in crate::heap) slots: Vec<Slot>,
    vacant: Vec<u32>,
    dropped: [Dropped; MAX_ARENAS],
    lingering_bytes: u64,
    /// A bit for each arena that has dropped records, and for each where they should not wait.
    pub(in crate::heap) pending: u64,
    pub(super) urgent: u64,
}

impl Default for LocalHolds {
    fn default() -> Self {
        let (slots, vacant) = Default::default();
        let dropped = std::array::from_fn(|_| Dropped::default());
        Self { slots, vacant, dropped, lingering_bytes: 0, pending: 0, urgent: 0 }
    }
}

impl LocalHolds {
    #[inline]
    pub(in crate::heap) fn insert(
        &mut self,
        record: u32,
        is_inherited: bool,
        extent: Range<u64>,
    ) -> u32 {
        let slot = Slot { record, users: 1, is_inherited, extent: (extent.start, extent.end) };
        if let Some(index) = self.vacant.pop() {
            self.slots[index as usize] = slot;
            return index;
        }
        self.slots.push(slot);
        self.slots.len() as u32 - 1
    }

    /// The bytes of all blocks that have a `Hold`.
    pub(in crate::heap) fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.slots.iter().map(|slot| slot.extent.0..slot.extent.1)
    }

    /// Takes one user from a slot. Returns its record if that was the last, and otherwise 0.
    #[inline]
    pub(super) fn leave(&mut self, index: u32) -> u32 {
        let slot = &mut self.slots[index as usize];
        slot.users -= 1;
        if slot.users != 0 {
            return 0;
        }
        self.vacant.push(index);
        std::mem::take(slot).record
    }

    #[inline]
    pub(super) fn add_urgent(&mut self, record: u32) {
        self.add(record, 0);
        self.urgent |= 1 << arena_of_hold(record);
    }

    /// Lists a small block's record. Past the bound, the arena that has the most becomes urgent,
    /// and this says so.
    #[inline]
    pub(super) fn add_lingering(&mut self, record: u32, size: u64, bound: u64) -> bool {
        self.add(record, size.max(LEAST_WEIGHT));
        let is_due = self.lingering_bytes >= bound.min(MAX_LINGERING_BYTES);
        if is_due {
            let fullest = arenas_in(self.pending).max_by_key(|&n| self.dropped[n].lingering_bytes);
            let fullest = fullest.expect("a record was just added");
            self.lingering_bytes -= std::mem::take(&mut self.dropped[fullest].lingering_bytes);
            self.urgent |= 1 << fullest;
        }
        is_due
    }

    #[inline]
    fn add(&mut self, record: u32, weight: u64) {
        let arena = arena_of_hold(record);
        self.dropped[arena].records.push(record);
        self.dropped[arena].lingering_bytes += weight;
        self.lingering_bytes += weight;
        self.pending |= 1 << arena;
    }

    /// Removes up to `most` of an arena's dropped records. Any that are left are urgent.
    #[inline]
    pub(super) fn take_dropped(&mut self, arena: usize, most: usize) -> SmallVec<[u32; 32]> {
        let (Dropped { records, lingering_bytes }, bit) = (&mut self.dropped[arena], 1 << arena);
        self.lingering_bytes -= std::mem::take(lingering_bytes);
        let taken = records.drain(..most.min(records.len())).collect();
        if records.is_empty() {
            (self.pending, self.urgent) = (self.pending & !bit, self.urgent & !bit);
        } else {
            self.urgent |= bit;
        }
        taken
    }

    /// In a forked child, the dropped records are still the parent's.
    pub(in crate::heap) fn forget_dropped(&mut self) {
        arenas_in(self.pending).for_each(|arena| _ = self.take_dropped(arena, usize::MAX));
    }
}

/// The numbers of the bits that are set.
pub(super) fn arenas_in(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
