//! A further mapping of a part of an arena.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::heap::layout::MAX_ARENAS;
use crate::sys::limits;
use crate::sys::mapping::{Mapping, page_size};

/// A process may have 65,530 mappings by default, and most of those are the program's.
pub(crate) const MAX_WINDOWS: usize = 1024;
/// An eighth of a process's address space, for all of them together.
const MAX_BYTES: u64 = 1 << 44;
/// A window starts with its arena, and doubles from this size until it covers the block.
const SMALLEST: u64 = 16 << 20;

static WINDOWS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Window {
    pub(in crate::heap) mapping: Mapping,
    /// The offsets in the file that it shows.
    pub(in crate::heap) range: Range<u64>,
    pub(super) is_private: AtomicBool,
}

/// A heap's windows that are still shared.
pub(in crate::heap) struct SharedWindows {
    pub(super) current: [Option<Arc<Window>>; MAX_ARENAS],
    pub(super) outgrown: Vec<Weak<Window>>,
}

impl Default for SharedWindows {
    fn default() -> Self {
        Self { current: [const { None }; MAX_ARENAS], outgrown: Vec::new() }
    }
}

impl Window {
    /// One that shows a `block` of an `arena`. `None` if this process has no mapping or address space
    /// to spare for it.
    pub(in crate::heap) fn new(
        file: BorrowedFd<'_>,
        arena: Range<u64>,
        block: Range<u64>,
        is_private: bool,
        for_huge_pages: bool,
    ) -> Option<Arc<Self>> {
        if block.start < arena.start || block.end > arena.end {
            return None;
        }
        // A private one serves a single message, so it is not worth address space that is scarce.
        let range = if is_private && limits::has_limited_address_space() {
            block.start / page_size() * page_size()..block.end.next_multiple_of(page_size())
        } else {
            let len = (block.end - arena.start).next_power_of_two().max(SMALLEST);
            arena.start..arena.end.min(arena.start + len)
        };
        let bytes = BYTES.load(Relaxed) + (range.end - range.start);
        if WINDOWS.load(Relaxed) >= MAX_WINDOWS || bytes > limits::largest_mapping().min(MAX_BYTES)
        {
            return None;
        }
        let mapping = Mapping::of_part(file, range.clone(), is_private, for_huge_pages).ok()?;
        WINDOWS.fetch_add(1, Relaxed);
        BYTES.fetch_add(mapping.len(), Relaxed);
        Some(Arc::new(Self { mapping, range, is_private: is_private.into() }))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        WINDOWS.fetch_sub(1, Relaxed);
        BYTES.fetch_sub(self.mapping.len(), Relaxed);
    }
}
