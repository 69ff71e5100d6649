//! Copy-on-write mappings of the blocks of a message that others read too.
//!
//! Private mappings count against `ulimit -d` and strict overcommit, so a window covers little more
//! than its blocks. Those that lie together share one, since a model has thousands of tensors.

use std::ops::Range;
use std::sync::Arc;

use super::count::{self, Counted, MAX_MAPPINGS};
use crate::heap::holds::hold::Hold;
use crate::sys::limits;
use crate::sys::mapping::{Access, Mapping, page_size};

struct Window {
    mapping: Mapping,
    /// The offset in the file at which it starts.
    start: u64,
    _counted: Counted,
}

/// The windows for one reading of a message. Each is mapped when a block first needs it.
#[derive(Default)]
pub(crate) struct Windows(Vec<(Range<u64>, Option<Arc<Window>>)>);

/// A held block, at an address where no other process sees what is written.
pub(crate) struct CowBlock {
    window: Arc<Window>,
    hold: Hold,
}

fn pages_around(bytes: Range<u64>) -> Range<u64> {
    bytes.start / page_size() * page_size()..bytes.end.next_multiple_of(page_size())
}

impl Windows {
    /// For the blocks that have these `extents`.
    pub(crate) fn over(mut extents: Vec<Range<u64>>) -> Self {
        extents.sort_unstable_by_key(|extent| extent.start);
        let may_span_gaps = extents.len() > 1 && !limits::is_private_memory_limited();
        let mut windows: Vec<(Range<u64>, _)> = Vec::new();
        for pages in extents.into_iter().map(pages_around) {
            let largest_gap = if may_span_gaps { pages.end - pages.start } else { 0 };
            match windows.last_mut() {
                Some((last, _)) if pages.start <= last.end + largest_gap => {
                    last.end = last.end.max(pages.end);
                }
                _ => windows.push((pages, None)),
            }
        }
        Self(windows)
    }

    /// For a block of the heap's own memory. The hold comes back if there can be no window.
    pub(crate) fn show(&mut self, hold: Hold) -> Result<CowBlock, Hold> {
        let Ok(pages) = hold.extent().map(pages_around) else { return Err(hold) };
        let (mut alone, place) =
            ((pages.clone(), None), self.0.partition_point(|(it, _)| it.end < pages.end));
        let planned = self.0.get_mut(place).filter(|(it, _)| it.start <= pages.start);
        let (range, window) = planned.unwrap_or(&mut alone);
        if window.is_none() && count::mappings() < MAX_MAPPINGS {
            let file = hold.heap().file();
            let mapping = file.and_then(|file| Mapping::new(file, range.clone(), Access::Private));
            let new = |mapping: Mapping| {
                mapping.include_in_core_dumps(mapping.len() - page_size());
                Window { mapping, start: range.start, _counted: Counted::new() }
            };
            *window = mapping.map(new).map(Arc::new).ok();
        }
        match window.clone() {
            Some(window) => Ok(CowBlock { window, hold }),
            None => Err(hold),
        }
    }
}

impl CowBlock {
    pub(crate) fn hold(&self) -> &Hold {
        &self.hold
    }

    pub(crate) fn address(&self) -> usize {
        self.window.mapping.address() + (self.hold.offset() - self.window.start) as usize
    }
}

impl Drop for CowBlock {
    fn drop(&mut self) {
        // The pages at its ends may also be its neighbours'. They go with the window.
        let (start, page) = (self.hold.offset() - self.window.start, page_size());
        let pages = start.next_multiple_of(page)..(start + self.hold.size()) / page * page;
        if Arc::strong_count(&self.window) > 1 && !pages.is_empty() {
            let _ = self.window.mapping.discard_copies(pages);
        }
    }
}
