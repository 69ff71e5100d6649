//! A store's entries: making one, and reading one that something keeps.
#![allow(unsafe_code)]

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::layout::{ENTRY, EntryBody, StoreState};
use crate::deadline::Deadline;
use crate::error::{Error, Result, bytes};
use crate::heap::mapped::Borrowed;
use crate::heap::{Heap, Hold};
use crate::message::header::MessageView;

const LONGEST_KEY: usize = 64 << 10;

/// A key, as tokens of a body.
#[derive(Clone, Copy)]
pub(super) struct Key<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) hash: u32,
}

impl<'a> Key<'a> {
    #[inline]
    pub(super) fn new(state: &StoreState, bytes: &'a [u8]) -> Self {
        Self { bytes, hash: xxh3_64_with_seed(bytes, state.index.0.seed.get()) as u32 }
    }

    pub(super) fn check_length(&self) -> Result<()> {
        if self.bytes.len() <= LONGEST_KEY {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "a key has {}, and the limit is {}: use a hash of it",
            bytes(self.bytes.len() as u64),
            bytes(LONGEST_KEY as u64)
        )))
    }
}

/// It keeps other memory mapped too, so it must not live long.
pub(super) struct Entry<'a> {
    bytes: Borrowed<'a>,
    key_len: usize,
}

impl<'a> Entry<'a> {
    /// The caller must keep the block for as long as it uses the result.
    #[inline]
    pub(super) fn at(heap: &'a Heap, index: u32) -> Result<Self> {
        let block = heap.block(index)?;
        let extent = heap.extent(block)?;
        let (size, bytes) = ((extent.end - extent.start) as usize, heap.borrow(extent)?);
        let key_len = bytes.get::<EntryBody>()?.key_len.get() as usize;
        if !block.is(ENTRY) || size_of::<EntryBody>() + key_len > size {
            return Err(Error::Corrupt("an entry of a store is malformed"));
        }
        Ok(Self { bytes, key_len })
    }

    #[inline]
    pub(super) fn body(&self) -> &EntryBody {
        self.bytes.get().expect("checked when it was made")
    }

    #[inline]
    pub(super) fn key(&self) -> &[u8] {
        let start = (self.bytes.address + size_of::<EntryBody>()) as *const u8;
        // SAFETY: the bytes are inside the block, and nobody writes them after `make`.
        unsafe { std::slice::from_raw_parts(start, self.key_len) }
    }

    /// Makes an entry, which takes over the hold on its value. A claim has none.
    pub(super) fn make(
        heap: &Heap,
        key: Key<'_>,
        value: Option<Hold>,
        deadline: &Deadline<'_>,
    ) -> Result<Hold> {
        let size = size_of::<EntryBody>() + key.bytes.len();
        let mut hold = heap.allocate_one(size as u64, ENTRY, deadline)?;
        let start = hold.address()? as *mut u8;
        // SAFETY: the block is mapped and this large, and nobody else has it yet.
        unsafe {
            start.write_bytes(0, size_of::<EntryBody>());
            start.add(size_of::<EntryBody>()).copy_from(key.bytes.as_ptr(), key.bytes.len());
        }
        let body = hold.body::<EntryBody>(ENTRY)?;
        body.hash.init(key.hash);
        body.key_len.init(key.bytes.len() as u32);
        hold.reserve_attachments(1)?;
        if let Some(value) = value {
            let (body, view) =
                (hold.body::<EntryBody>(ENTRY)?, value.block().view::<MessageView>());
            body.message.init(value.index());
            body.manifest.init(value.offset() + view.manifest_at.get());
            hold.attach_hold(0, value)?;
        }
        Ok(hold)
    }
}
