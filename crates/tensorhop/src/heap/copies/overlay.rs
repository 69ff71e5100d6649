//! Private memory over bytes that are read again and again, with no copy and no new mapping.

use std::ops::Range;
use std::sync::Arc;

pub(crate) use super::overlay_windows::LARGEST_KEPT;
use super::overlay_windows::{Pages, clean};
use crate::heap::state::Heap;
use crate::sys::mapping::{Access, page_size};
use crate::sys::sparse::SparseMapping;

/// Bytes of the heap, at an address where nobody else sees what is written.
pub(crate) struct Overlay {
    heap: Arc<Heap>,
    pages: Pages,
    pub(crate) address: usize,
}

impl Overlay {
    /// Over `bytes` of an arena, which must not change or be freed while this lives. `None` if the
    /// caller has to copy them instead.
    pub(crate) fn new(heap: &Arc<Heap>, arena: usize, bytes: Range<u64>) -> Option<Self> {
        let range =
            bytes.start / page_size() * page_size()..bytes.end.next_multiple_of(page_size());
        let new_window = || {
            let (file, data) = (heap.mapping.file().clone(), heap.data_of(arena).ok()?);
            SparseMapping::new(file, data, Access::Private).ok()
        };
        heap.invalidate_stale_registrations();
        let pages = heap.overlays.lock().lend(arena, range, new_window)?;
        let overlay =
            Self { heap: heap.clone(), address: pages.window.address_of(bytes.start), pages };
        clean(&overlay.pages.window, &overlay.pages.range).map(|_| overlay)
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        self.heap.overlays.lock().take_back(self.pages.clone());
    }
}
