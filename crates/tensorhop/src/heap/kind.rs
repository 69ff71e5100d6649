//! What a block is for, and what that means for the heap.
//!
//! Each user of the heap declares its own kinds. A kind carries its traits in its bits, so the heap
//! knows what a fork, a holder's death and the block's own death mean without knowing the user.

/// A number that no other kind has, in the low byte, and any of the traits below.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(pub(super) u32);

/// Its body starts with a [`HoldList`](super::layout::HoldList), whose holds go when it dies.
pub(crate) const OWNS_LIST: u32 = 1 << 8;
/// Its body starts with the record numbers of its attachments, which go when it dies.
pub(crate) const OWNS_ATTACHMENTS: u32 = 1 << 9;
/// It owns holds that it has no list of, so after its death a sweep must find them.
pub(crate) const OWNS_TICKETS: u32 = 1 << 10;
/// A forked child gets no hold on it.
pub(crate) const NOT_FOR_CHILDREN: u32 = 1 << 11;
/// One process at a time has it [taken](super::layout::Taken), and loses it by dying.
pub(crate) const HAS_TAKER: u32 = 1 << 12;
/// Its bytes are the program's data, which count towards what its owner holds.
pub(crate) const IS_PAYLOAD: u32 = 1 << 13;
/// It stands for [device memory](super::layout::DeviceMemory).
pub(crate) const IS_DEVICE_MEMORY: u32 = 1 << 14;
/// A [label](super::usage::Label) follows its list.
pub(crate) const HAS_LABEL: u32 = 1 << 15;

impl Kind {
    /// A record that is not in use.
    pub(super) const SPARE: Self = Self::new(0, 0);
    /// A free extent that has pages, or that lies in a chunk.
    pub(crate) const FREE: Self = Self::new(1, 0);
    /// A free extent that has no pages.
    pub(super) const COLD: Self = Self::new(2, 0);
    /// It has died, and the tickets that it owned wait for a sweep.
    pub(super) const ABANDONED: Self = Self::new(3, 0);
    pub(crate) const DATA: Self = Self::new(4, IS_PAYLOAD);
    /// Memory elsewhere that is cut up into blocks. Its body starts with their `Bins`.
    pub(crate) const CHUNK: Self = Self::new(5, NOT_FOR_CHILDREN | IS_DEVICE_MEMORY);
    /// Warm memory that its holder is giving back to the system. It does not count as used.
    pub(super) const TRIMMED: Self = Self::new(27, NOT_FOR_CHILDREN);

    pub(crate) const fn new(number: u8, traits: u32) -> Self {
        Self(number as u32 | traits)
    }

    /// Whether it has any of `traits`.
    #[inline]
    pub(crate) const fn has(self, traits: u32) -> bool {
        self.0 & traits != 0
    }
}
