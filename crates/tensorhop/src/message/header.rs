//! What is known of a message without reading it.
//!
//! A message's block is `[attachments][manifest]`, or `[tensors][manifest]` if it has no attachments.
//! Its header is in the record of the hold that its channel has on it, which the channel's lock
//! guards, so it is written and read in the step that puts or takes the message.
#![allow(unsafe_code)]

use crate::heap::kind::{IS_PAYLOAD, Kind, OWNS_ATTACHMENTS};
use crate::heap::layout::{HoldRecord, Owned};
use crate::shm::fields::{Shared, U32, U64};

pub(crate) const MESSAGE: Kind = Kind::new(8, IS_PAYLOAD | OWNS_ATTACHMENTS);

/// The view of a message's block.
#[repr(C)]
pub(crate) struct MessageView {
    _attachments: Owned,
    pub(crate) fences: U32,
    pub(crate) manifest_at: U64,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for MessageView {}

/// What a channel notes about a message.
#[derive(Clone, Copy, Default)]
pub struct Header {
    /// Its place among all that were put in its channel, from 1.
    pub sequence: u64,
    /// What it counts for towards a limit on bytes.
    pub(crate) bytes: u64,
    /// How often its opening was interrupted.
    pub attempts: u8,
    /// Whether tensors from an earlier opening may still lie on its bytes.
    pub(crate) was_opened: bool,
    /// Whether a receiver must look at its fences before taking it.
    pub(crate) has_fences: bool,
    /// Whether one of several readers has found that its sender died before reaching those.
    pub(crate) is_lost: bool,
}

impl Header {
    #[inline]
    pub(crate) fn read(record: &HoldRecord) -> Self {
        let [attempts, has_fences, was_opened, is_lost] = record.flags.get().to_le_bytes();
        let (sequence, bytes) = (record.tag.get(), record.note.get());
        let [has_fences, was_opened, is_lost] = [has_fences, was_opened, is_lost].map(|it| it != 0);
        Self { sequence, bytes, attempts, was_opened, has_fences, is_lost }
    }

    #[inline]
    pub(crate) fn write(self, record: &HoldRecord) {
        let flags =
            [self.attempts, self.has_fences.into(), self.was_opened.into(), self.is_lost.into()];
        record.flags.init(u32::from_le_bytes(flags));
        record.tag.init(self.sequence);
        record.note.init(self.bytes);
    }
}
