//! The heap's bytes: `[Header][each Arena][each arena's blocks and holds][each arena's data]`.
//!
//! Zero is a valid start for every field, and index 0 of each table means "none". Any change to
//! these structures, to the bodies of blocks or to the message format needs a new `VERSION`.
#![allow(unsafe_code)]

use super::kind::Kind;
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::lock::Lock;
use crate::shm::signal::Signal;
use crate::shm::txn::Log;

pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"tensrhop");
pub(crate) const VERSION: u32 = 5;
/// Every block's offset and size is a multiple of this.
pub(crate) const ALIGN: u64 = 64;
pub(crate) const CLASSES: usize = 192;
pub(crate) const MAX_MEMBERS: usize = 4096;
pub(crate) const MAX_ARENAS: usize = 64;
/// A block's index is its arena's number, then this many bits. A hold's index has one bit more.
pub(crate) const BLOCK_BITS: u32 = 25;
pub(crate) const HOLD_BITS: u32 = BLOCK_BITS + 1;
/// Set in an owner word that is a member's serial. Any other is the index of a block.
pub(crate) const IS_MEMBER: u32 = 1 << 31;

#[repr(C)]
pub(crate) struct Header {
    /// These two stay in place in every version.
    pub(crate) magic: U64,
    pub(crate) version: U32,
    pub(crate) arenas: U32,
    /// Of arena 0, and of each of the others.
    pub(crate) sizes: [ArenaSize; 2],
    pub(crate) id: U64,
    pub(crate) budget: U64,
    /// Goes up before pages are taken out of the file.
    pub(crate) punches: U32,
    /// The arenas, seats and `open_chunks` from these on have never been used, and may have no pages.
    pub(crate) arenas_used: U32,
    pub(crate) seats_used: U32,
    pub(crate) open_chunks_used: U32,
    /// An estimate: a death in the wrong place leaves it off until the next probe.
    pub(crate) members: U32,
    pub(crate) last_serial: U32,
    /// Set when a block that parked descriptors has died.
    pub(crate) parking_is_stale: U32,
    /// Set when a block has become `ABANDONED`.
    pub(crate) has_abandoned: U32,
    /// When the members were last probed, and when idle memory was last trimmed.
    pub(crate) probed_at: U64,
    pub(crate) trimmed_at: U64,
    pub(crate) parking_lock: Lock,
    /// Each announces that a handoff was claimed whose hold record has that index, modulo their number.
    pub(crate) claims: [Signal; 64],
    /// The last members that were reaped: those that exited, and those that did not.
    pub(crate) ended: [Endings; 2],
    pub(crate) seats: [Seat; MAX_MEMBERS],
    /// One for each seat.
    pub(crate) notices: [Notice; MAX_MEMBERS],
    /// The ids of chunks that any member may allocate in: see `chunks.rs`.
    pub(crate) open_chunks: [U64; 512],
}

#[repr(C)]
pub(crate) struct ArenaSize {
    /// Its table has room for this many blocks, and twice as many holds.
    pub(crate) blocks: U64,
    pub(crate) data: U64,
}

/// A member's entry. It takes no lock to get one.
#[repr(C, align(32))]
pub(crate) struct Seat {
    /// `serial << 32 | state`, or 0 if it is vacant. `members/membership.rs` has the states.
    pub(crate) occupant: U64,
    /// 0 for a proxy. Until a forked child has started, it is its parent's.
    pub(crate) pid: U32,
    pub(crate) pid_namespace: U32,
    /// The serial of the member that last wrote its own pid and namespace here.
    pub(crate) identified: U32,
}

/// What a member shows to `tensorhop top`. Nothing else depends on it.
#[repr(C, align(64))]
pub(crate) struct Notice {
    pub(crate) name: [U64; 6],
    /// The first is kept for the main thread.
    pub(crate) waits: [WaitRecord; 6],
}

#[repr(C)]
pub(crate) struct WaitRecord {
    /// See `members/status.rs`.
    pub(crate) what: U64,
    /// These two are milliseconds. The second is 0 unless the last wait ran out of time.
    pub(crate) since: U64,
    pub(crate) timed_out_at: U64,
}

/// A ring of records.
#[repr(C)]
pub(crate) struct Endings {
    pub(crate) count: U64,
    pub(crate) last: [Ending; 8],
}

#[repr(C)]
pub(crate) struct Ending {
    /// When it was reaped, in milliseconds. 0 in an unused record.
    pub(crate) at: U64,
    pub(crate) pid: U64,
    pub(crate) name: [U64; 6],
}

/// A part of the heap with a lock of its own, which guards its tables, its free extents, and the
/// counts of its blocks. A hold's record lies in the arena of the block that it is on.
#[repr(C, align(64))]
pub(crate) struct Arena {
    pub(crate) lock: Lock,
    /// Heads of the lists of unused records.
    pub(crate) spare_block: U32,
    pub(crate) spare_hold: U32,
    /// How many records of each table have ever been used.
    pub(crate) block_count: U32,
    pub(crate) hold_count: U32,
    /// Head of the list of blocks that nobody holds, but that still hold others.
    pub(crate) dying: U32,
    /// The serial of the process that allocates here. Others do only when they must.
    pub(crate) tenant: U32,
    /// Bytes of its data that have pages: in use, warm, or being trimmed.
    pub(crate) committed: U64,
    /// What it counts for against the budget. No log covers this: it rises before `committed` does
    /// and falls only when a transaction ends, so no undo can take the heap over its budget.
    pub(crate) claimed: U64,
    /// Bytes of its data that are in use. It is read without the lock, so it is one word: a
    /// difference of others would be wrong between the stores of a step.
    pub(crate) used: U64,
    /// Free extents that have pages.
    pub(crate) warm: Bins,
    /// Free extents that have none. They start and end on pages.
    pub(crate) cold: Bins,
    /// The tenant's, and everybody else's.
    pub(crate) logs: [Log<127>; 2],
}

/// The free extents of an arena or a chunk, by size class.
#[repr(C, align(64))]
pub(crate) struct Bins {
    /// It is read without the lock, as to decide whether to grow. So it changes only by the bytes that
    /// are taken or given, and does not dip while an extent is unlisted to be split or merged.
    pub(crate) free: U64,
    /// The least that `free` has been since the last trim.
    pub(crate) least_free: U64,
    /// All the bytes ever given back, by which a waiter sees progress.
    pub(crate) returned: U64,
    /// One bit for each class that has an extent.
    pub(crate) occupied: [U64; CLASSES / 64],
    pub(crate) heads: [U32; CLASSES],
}

/// A block, a free extent, or an unused record.
#[repr(C, align(64))]
pub(crate) struct Block {
    /// In the heap's file, or in its chunk. A block of size 0 is *bare*: it has no extent, so it
    /// can be made on a full heap.
    pub(crate) offset: U64,
    pub(crate) size: U64,
    /// The neighbouring extents.
    pub(crate) before: U32,
    pub(crate) after: U32,
    /// The holds on it; for a chunk, also the blocks inside it.
    pub(crate) refs: U32,
    /// Goes up when it dies. It is 0 only in a record that was never used.
    pub(crate) generation: U32,
    pub(super) kind: U32,
    /// The chunk that it lies in, or 0 for the heap's own memory.
    pub(crate) chunk: U32,
    /// The next in the spare or the dying list.
    pub(crate) link: U32,
    /// Whether descriptors are parked for it.
    pub(crate) has_parked: U32,
    /// What these mean depends on the kind: see [`view`](Self::view). A new block has zeros.
    pub(super) by_kind: [U64; 2],
}

/// A free extent's view: its neighbours in the list of its size class.
#[repr(C)]
pub(crate) struct FreeLinks {
    pub(crate) previous: U32,
    pub(crate) next: U32,
}

/// How the view starts for a kind that owns attachments or tickets.
#[repr(C)]
pub(crate) struct Owned {
    /// For tickets it may be too high, which costs a needless sweep.
    pub(crate) count: U32,
}

/// The view of a kind that stands for device memory.
#[repr(C)]
pub(crate) struct DeviceMemory {
    pub(crate) owned: Owned,
    /// For a chunk.
    pub(crate) first_extent: U32,
    /// 0 for a chunk of pinned memory.
    pub(crate) bytes: U64,
}

/// How the view starts for a kind that has a taker.
#[repr(C)]
pub(crate) struct Taken {
    /// 0, the owner word of the member that has it, or one of the constants.
    pub(crate) by: U32,
    /// Announces every change of `by` that lets another take it.
    pub(crate) released: Signal,
}

impl Taken {
    /// Its taker exited cleanly, so it left it taken on purpose.
    pub(crate) const BY_THE_EXITED: u32 = 1;
    /// Its taker was killed.
    pub(crate) const BY_THE_KILLED: u32 = 2;
}

/// One owner's claim on one block. For a message in a channel, it is also the message's header.
#[repr(C, align(32))]
pub(crate) struct HoldRecord {
    pub(crate) block: U32,
    /// A member or a block: see `IS_MEMBER`. 0 in an unused record.
    pub(crate) owner: U32,
    /// In the owner's list, if it has one, or among the unused records.
    pub(crate) next: U32,
    /// These three are the owner's to use. `tag` is 0 in a new record.
    pub(crate) flags: U32,
    pub(crate) tag: U64,
    pub(crate) note: U64,
}

/// Holds in order, oldest first, under a lock of their own.
#[repr(C, align(64))]
pub(crate) struct HoldList {
    pub(crate) lock: Lock,
    pub(crate) first: U32,
    pub(crate) last: U32,
    pub(crate) len: U32,
    /// How many were ever appended.
    pub(crate) appended: U64,
    /// What they count for, if the owner counts. Here it costs no second cache line.
    pub(crate) bytes: U64,
    /// For those who add, and for those who remove.
    pub(crate) logs: [Log<15>; 2],
}

macro_rules! made_of_atomics {
    ($($name:ty),*) => {
        // SAFETY: each is `repr(C)` and made of atomics.
        $(unsafe impl Shared for $name {})*
    };
}
made_of_atomics!(Header, Arena, Bins, Block, HoldRecord, HoldList);
made_of_atomics!(FreeLinks, Owned, DeviceMemory, Taken);

impl Block {
    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        Kind(self.kind.get())
    }

    #[inline]
    pub(crate) fn is(&self, kind: Kind) -> bool {
        self.kind() == kind
    }

    #[inline]
    pub(super) fn next_generation(&self) -> u32 {
        self.generation.get().wrapping_add(1).max(1)
    }

    /// Whether it is a spare record or a free extent.
    #[inline]
    pub(crate) fn is_unused(&self) -> bool {
        self.kind.get() <= Kind::COLD.0
    }

    /// The record's last 16 bytes, as the structure that its kind keeps there.
    #[inline]
    pub(crate) fn view<T: Shared>(&self) -> &T {
        // loom's signal is larger, and its models use no heap.
        const { assert!(cfg!(loom) || size_of::<T>() <= 16 && align_of::<T>() <= 8) };
        // SAFETY: it fits and is aligned, and any bytes are a valid `Shared` value.
        unsafe { &*self.by_kind.as_ptr().cast() }
    }
}

/// A block's index and generation: a name that no later block has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockId(pub(crate) u64);

impl BlockId {
    pub(crate) fn of(index: u32, block: &Block) -> Self {
        Self(u64::from(block.generation.get()) << 32 | u64::from(index))
    }

    pub(crate) fn index(self) -> u32 {
        self.0 as u32
    }
}

/// The number of the arena that a block lies in.
#[inline]
pub(crate) fn arena_of_block(index: u32) -> usize {
    (index >> BLOCK_BITS) as usize
}

#[inline]
pub(crate) fn arena_of_hold(index: u32) -> usize {
    (index >> HOLD_BITS) as usize
}
