//! A frozen container's bytes. They are written once, and lie in *segments*: shared tensors of bytes,
//! which is why the container goes by reference wherever a shared tensor does.
//!
//! The first segment is the root: `[Root][the start of each item][the start of each word][slots]`. The
//! slots are a map's hash table, with linear probing; each is an item's number plus one, or 0. The
//! other segments have the records, or belong to frozen containers that are inside items.
//!
//! A record is a run of a body's tokens. In a map it starts with the key as `Bytes`, and then `None`,
//! or a `Pickle` if the key's type says more than its value. Then comes the item's body; or, if it has
//! tensors, a manifest as `Bytes`, the size of their data as an `Int`, and from the next multiple of
//! `ALIGN` that data. There, an inline part is the data, and a shared one is a segment.

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const ALIGN: usize = 64;
pub(super) const MAX_ITEMS: usize = 1 << 31;
pub(super) const MAX_SEGMENTS: usize = 1 << 19;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Root {
    pub(super) items: u32,
    pub(super) words: u32,
    /// 0 for a list.
    pub(super) slots: u32,
    pub(super) seed: u32,
}

/// Where a record starts: `has_tensors << 63 | segment << 44 | offset`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RecordStart(u64);

impl RecordStart {
    pub(super) fn new(segment: usize, offset: usize, has_tensors: bool) -> Self {
        Self(u64::from(has_tensors) << 63 | (segment as u64) << 44 | offset as u64)
    }

    pub(super) fn has_tensors(self) -> bool {
        self.0 >> 63 != 0
    }

    pub(super) fn segment(self) -> usize {
        (self.0 >> 44) as usize % MAX_SEGMENTS
    }

    pub(super) fn offset(self) -> usize {
        self.0 as usize % (1 << 44)
    }
}

impl Root {
    /// Where an item's `RecordStart` is. Those of the words follow those of the items.
    pub(super) fn place_at(&self, number: usize) -> usize {
        size_of::<Self>() + size_of::<RecordStart>() * number
    }

    pub(super) fn slot_at(&self, slot: usize) -> usize {
        self.place_at(self.items as usize + self.words as usize) + size_of::<u32>() * slot
    }

    pub(super) fn size(&self) -> usize {
        self.slot_at(self.slots as usize)
    }

    /// The slots in which a key may be, in order.
    pub(super) fn probes(&self, key: &[u8]) -> impl Iterator<Item = usize> + use<> {
        let (hash, slots) = (xxh3_64_with_seed(key, self.seed.into()) >> 32, self.slots as usize);
        let first = (hash as usize * slots) >> 32;
        (first..slots).chain(0..first)
    }
}
