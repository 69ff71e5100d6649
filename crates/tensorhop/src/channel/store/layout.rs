//! A store's bytes.
//!
//! Its list has a hold on each *entry*: a block with a key, which owns the value's message. The list
//! is in the order of eviction, and a record's `flags` names the record before it. Its `tag` is the
//! number of the put that brought its key. A hash table, with linear probing, leads to the records. It
//! is a block of the list too.
//!
//! A few records are not values: the table, claims, and entries that were removed while a reader may
//! have them pinned. Those are also chained *aside*, through their `note`.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use crate::channel::base::{CacheLine, STORE, State};
use crate::error::Result;
use crate::heap::Hold;
use crate::heap::kind::{IS_PAYLOAD, Kind, OWNS_ATTACHMENTS};
use crate::heap::layout::HoldRecord;
use crate::shm::fields::{Shared, U32, U64};

pub(super) const ENTRY: Kind = Kind::new(23, IS_PAYLOAD | OWNS_ATTACHMENTS);
pub(super) const TABLE: Kind = Kind::new(24, IS_PAYLOAD);
pub(super) const ROWS: usize = 128;
pub(super) const PINS_IN_A_ROW: usize = 62;

/// A slot of the table is `hash << 32 | record`, or one of these.
pub(super) const VACANT: u64 = 0;
pub(super) const VACATED: u64 = 1 << 32;

#[repr(C)]
pub(super) struct StoreState {
    pub(super) channel: State,
    /// All that a reader loads, apart from the table and the entry.
    pub(super) index: CacheLine<Index>,
    /// The first record that is aside.
    pub(super) aside: U32,
    /// The slots that are not `VACANT`.
    pub(super) slots_used: U32,
    pub(super) rows_used: U32,
    pub(super) evicts: U32,
    pub(super) rows: [Row; ROWS],
}

#[repr(C)]
pub(super) struct Index {
    /// Odd while the table changes, and from a death in that until the lock is next taken. No log
    /// covers it, so it never has a value twice.
    pub(super) version: U64,
    /// The table's offset, plus the log of its number of slots. 0 before there is one.
    pub(super) table: U64,
    pub(super) seed: U64,
}

/// What one reader has pinned. Only it writes here.
#[repr(C, align(64))]
pub(super) struct Row {
    /// A `MemberId`, or 0.
    pub(super) reader: U64,
    /// Records, or 0.
    pub(super) pins: [U32; PINS_IN_A_ROW],
}

/// The key follows it.
#[repr(C)]
pub(super) struct EntryBody {
    _attachment: U32,
    /// The block of that attachment, which is its value, and the offset of that one's manifest. With
    /// these a reader misses the cache once for both, and not three times.
    pub(super) message: U32,
    pub(super) manifest: U64,
    /// Set by readers, and cleared as eviction spares it once.
    pub(super) was_read: U32,
    pub(super) hash: U32,
    /// Whether its value can be opened under a pin.
    pub(super) is_plain: U32,
    pub(super) key_len: U32,
    /// What it counts for against `maxbytes`.
    pub(super) bytes: U64,
    /// For a claim: the `MemberId` of the process that makes the value, or 0 once that has given up.
    pub(super) maker: U64,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for StoreState {}
// SAFETY: the same.
unsafe impl Shared for EntryBody {}

/// What a record of the list is for. Its `note` is `role << 32 | the next record that is aside`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Value,
    Table,
    Claim,
    Retired,
}

impl Role {
    pub(super) fn of(record: &HoldRecord) -> Self {
        let role = (record.note.0.load(Relaxed) >> 32).min(3);
        [Self::Value, Self::Table, Self::Claim, Self::Retired][role as usize]
    }

    pub(super) fn note(self, next_aside: u32) -> u64 {
        (self as u64) << 32 | u64::from(next_aside)
    }
}

pub(super) fn state(store: &Hold) -> Result<&StoreState> {
    store.body(STORE)
}
