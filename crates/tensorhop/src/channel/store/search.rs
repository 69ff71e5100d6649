//! Searching a store's table. Without the lock, what is found counts only if the version has stayed.

use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::shm::fields::U64;

use super::layout::{StoreState, VACANT};

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    heap: &'a Heap,
    offset: u64,
    /// A power of two, or 0.
    pub(super) slots: u64,
}

impl<'a> Table<'a> {
    #[inline]
    pub(super) fn of(heap: &'a Heap, state: &StoreState) -> Self {
        Self::at(heap, state.index.0.table.get())
    }

    /// From a word as `Index::table` has it.
    #[inline]
    pub(super) fn at(heap: &'a Heap, word: u64) -> Self {
        Self { heap, offset: word / 64 * 64, slots: if word == 0 { 0 } else { 1 << (word % 32) } }
    }

    #[inline]
    pub(super) fn slot(&self, number: u64) -> Result<&'a U64> {
        self.heap.at(self.offset.saturating_add(8 * number))
    }

    /// The slots in which a hash may be, in order.
    #[inline]
    pub(super) fn probes(self, hash: u32) -> impl Iterator<Item = Result<&'a U64>> {
        (0..self.slots).map(move |step| self.slot((u64::from(hash) + step) & (self.slots - 1)))
    }

    /// The slots that have this hash, each with its record.
    #[inline]
    pub(super) fn candidates(self, hash: u32) -> impl Iterator<Item = Result<(&'a U64, u32)>> {
        let words = self.probes(hash).map(|slot| slot.map(|slot| (slot, slot.get())));
        let words = words.take_while(|found| !matches!(found, Ok((_, VACANT))));
        let has_hash = move |word: u64| (word >> 32) as u32 == hash && word as u32 != 0;
        words.filter_map(move |found| {
            found.map(|(slot, word)| has_hash(word).then_some((slot, word as u32))).transpose()
        })
    }

    /// The first slot for a hash that has no record.
    pub(super) fn room_for(self, hash: u32) -> Result<&'a U64> {
        let found =
            self.probes(hash).find(|slot| !slot.as_ref().is_ok_and(|it| it.get() as u32 != 0));
        found.unwrap_or(Err(Error::Corrupt("a store's table is full")))
    }
}
