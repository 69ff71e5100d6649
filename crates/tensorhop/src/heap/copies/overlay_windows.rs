//! The windows that overlays lie in.
//!
//! A new copy-on-write window for each read would cost as much as copying a few hundred KiB, mostly in
//! page faults. So a few windows are kept, with their pages mapped. A page of a window is lent to one
//! reader at a time, and only once the kernel has said that no earlier one left a copy there. Copies
//! are also looked for after use, in batches, to free their memory. A program that leaves them is
//! better served by plain copies, since each page that it writes costs a fault, so it gets those.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::sys::mapping::page_size;
use crate::sys::sparse::SparseMapping;
use crate::sys::{limits, pagemap};

/// Neighbours share a page, so they take turns among windows. So do several reads of the same bytes.
const WINDOWS_FOR_A_PAGE: usize = 4;
/// Returned pages are checked for copies when they come to this size.
const BATCH_BYTES: u64 = 4 << 20;
/// The pages of a larger range are discarded without checking pagemap, since that takes no longer. So
/// its overlay is no faster than a new window.
pub(crate) const LARGEST_KEPT: u64 = 16 << 20;

/// After a batch in which a quarter were written, this many reads of up to `BATCH_BYTES` are copies.
const COPIED_READS: u32 = 4096;

struct Lane {
    arena: usize,
    window: Arc<SparseMapping>,
    /// The end of each range of pages that is lent, by its start. All are offsets in the file.
    lent: BTreeMap<u64, u64>,
}

#[derive(Clone)]
pub(super) struct Pages {
    pub(in crate::heap) window: Arc<SparseMapping>,
    pub(in crate::heap) range: Range<u64>,
    /// A count of page faults from before they were lent.
    faults: i64,
}

#[derive(Default)]
pub(in crate::heap) struct Overlays {
    lanes: Vec<Lane>,
    returned: Vec<Pages>,
    returned_bytes: u64,
    copied_reads_left: u32,
    faults: i64,
}

impl Lane {
    fn is_free(&self, pages: &Range<u64>) -> bool {
        self.lent.range(..pages.end).next_back().is_none_or(|(_, &end)| end <= pages.start)
    }
}

/// Sees to it that these pages are the file's own. Says whether they were known to be, and gives
/// `None` if that fails, as when they are locked.
pub(super) fn clean(window: &SparseMapping, pages: &Range<u64>) -> Option<bool> {
    let is_clean = pages.end - pages.start <= LARGEST_KEPT
        && !pagemap::may_have_copies(window.address_of(pages.start)..window.address_of(pages.end));
    (is_clean || window.discard_copies(pages.clone()).is_ok()).then_some(is_clean)
}

impl Overlays {
    pub(super) fn lend(
        &mut self,
        arena: usize,
        range: Range<u64>,
        new_window: impl FnOnce() -> Option<SparseMapping>,
    ) -> Option<Pages> {
        if self.copied_reads_left != 0 && range.end - range.start <= BATCH_BYTES {
            self.copied_reads_left -= 1;
            return None;
        }
        let found = self.lanes.iter().position(|lane| lane.arena == arena && lane.is_free(&range));
        let place = found.or_else(|| self.add_lane(arena, new_window))?;
        let lane = &mut self.lanes[place];
        if !lane.window.is_mapped(&range) {
            // A piece is far larger than many values, and would be charged in full.
            if limits::is_private_memory_limited() {
                return None;
            }
            lane.window.map(range.clone()).ok()?;
            lane.window.include_in_core_dumps(range.end - page_size());
        }
        lane.lent.insert(range.start, range.end);
        Some(Pages { window: lane.window.clone(), range, faults: self.faults })
    }

    #[cold]
    fn add_lane(
        &mut self,
        arena: usize,
        new_window: impl FnOnce() -> Option<SparseMapping>,
    ) -> Option<usize> {
        if self.lanes.iter().filter(|lane| lane.arena == arena).count() >= WINDOWS_FOR_A_PAGE
            || !pagemap::is_available()
        {
            return None;
        }
        self.lanes.push(Lane { arena, window: Arc::new(new_window()?), lent: BTreeMap::new() });
        Some(self.lanes.len() - 1)
    }

    pub(in crate::heap) fn windows(&self) -> impl Iterator<Item = &SparseMapping> {
        self.lanes.iter().map(|lane| &*lane.window)
    }

    pub(in crate::heap) fn unmap_unused(&mut self) {
        for lane in &self.lanes {
            // SAFETY: pages are mapped and listed in one call, which also takes `&mut self`.
            unsafe { lane.window.unmap_unused(lane.lent.iter().map(|(&start, &end)| start..end)) };
        }
        self.returned.retain(|pages| pages.window.is_mapped(&pages.range));
    }

    fn lane_of(&mut self, pages: &Pages) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| Arc::ptr_eq(&lane.window, &pages.window))
    }

    pub(super) fn take_back(&mut self, pages: Pages) {
        self.lane_of(&pages).map(|lane| lane.lent.remove(&pages.range.start));
        self.returned_bytes += pages.range.end - pages.range.start;
        self.returned.push(pages);
        if self.returned_bytes < BATCH_BYTES {
            return;
        }
        (self.returned_bytes, self.faults) = (0, pagemap::faults());
        let (count, mut written) = (self.returned.len(), 0);
        for pages in std::mem::take(&mut self.returned) {
            let (Range { start, end }, page) = (pages.range.clone(), page_size());
            // A page at either end that is lent again comes back with its new reader.
            let parts =
                [start..end, start + page..end, start..end - page, start + page..end - page];
            if pages.faults != self.faults
                && let Some(lane) = self.lane_of(&pages)
                && let Some(part) = parts.iter().find(|part| !part.is_empty() && lane.is_free(part))
            {
                let was_clean = clean(&pages.window, part) == Some(true);
                written += usize::from(!was_clean && end - start <= BATCH_BYTES);
            }
        }
        if 4 * written > count {
            self.copied_reads_left = COPIED_READS;
        }
    }
}
