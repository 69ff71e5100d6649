//! Making a block behave as private memory.
//!
//! A block with one reader is used where it lies, through a shared [`Window`] on its arena. A fork
//! gives it a second reader, so just before one, each window in use becomes copy-on-write in place,
//! and later blocks get a new window. Parent and child both hold the blocks and neither writes the
//! file again, so the pages that they have not written stay as they were. That costs one system call
//! for each window, however many blocks there are, and needs no block to be aligned to a page.
//!
//! A block with many readers is mapped copy-on-write from the start.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::window::{SharedWindows, Window};
use crate::error::Result;
use crate::heap::holds::hold::Hold;
use crate::heap::layout::arena_of_block;
use crate::heap::state::Heap;
use crate::report::OrReport;
use crate::sys::mapping::{HUGE_PAGE, page_size};

/// A held block, at an address where no other process sees what is written.
pub(crate) struct PrivateBlock {
    window: Arc<Window>,
    hold: Hold,
}

impl Window {
    #[cold]
    fn onto(hold: &Hold, is_private: bool) -> Option<Arc<Self>> {
        let heap = hold.heap();
        let arena = heap.data_of(arena_of_block(hold.index())).ok()?;
        Self::new(
            heap.file.get().ok()?,
            arena,
            hold.offset()..hold.offset() + hold.size(),
            is_private,
            !is_private || hold.size() >= HUGE_PAGE,
        )
    }

    #[inline]
    fn shows(&self, hold: &Hold) -> bool {
        self.range.start <= hold.offset() && hold.offset() + hold.size() <= self.range.end
    }
}

impl PrivateBlock {
    /// For a complete block of the heap's own memory that no other process will read. The hold comes
    /// back if there can be no window.
    #[inline]
    pub(crate) fn for_one_reader(hold: Hold) -> Result<Self, Hold> {
        let mut windows = hold.heap().windows.lock();
        let SharedWindows { current, outgrown } = &mut *windows;
        let current = &mut current[arena_of_block(hold.index())];
        if !current.as_ref().is_some_and(|window| window.shows(&hold))
            && let Some(larger) = Window::onto(&hold, false)
        {
            outgrown.retain(|window| window.strong_count() != 0);
            outgrown.extend(current.replace(larger).as_ref().map(Arc::downgrade));
        }
        let window = current.clone().filter(|window| window.shows(&hold));
        drop(windows);
        Self::through(window, hold)
    }

    /// For one that others read too. Blocks that are read together can share the `latest` window.
    pub(crate) fn for_many_readers(
        hold: Hold,
        latest: &mut Option<Arc<Window>>,
    ) -> Result<Self, Hold> {
        if !latest.as_ref().is_some_and(|window| window.shows(&hold)) {
            *latest = Window::onto(&hold, true);
        }
        Self::through(latest.clone(), hold)
    }

    #[inline]
    fn through(window: Option<Arc<Window>>, hold: Hold) -> Result<Self, Hold> {
        match window {
            Some(window) => Ok(Self { window, hold }),
            None => Err(hold),
        }
    }

    pub(crate) fn heap(&self) -> &Heap {
        self.hold.heap()
    }

    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.window.mapping.address() + (self.hold.offset() - self.window.range.start) as usize
    }
}

impl Drop for PrivateBlock {
    #[inline]
    fn drop(&mut self) {
        if self.window.is_private.load(Relaxed) && Arc::strong_count(&self.window) > 1 {
            // The pages at its ends may also be its neighbours'. They go with the window.
            let (start, page) = (self.hold.offset() - self.window.range.start, page_size());
            let pages = start.next_multiple_of(page)..(start + self.hold.size()) / page * page;
            if !pages.is_empty() {
                let _ = self.window.mapping.discard_copies(pages);
            }
        }
    }
}

impl Heap {
    /// Makes every window that a block is seen through copy-on-write. The fork gate must be closed.
    pub(in crate::heap) fn make_windows_private(&self) {
        let mut windows = self.windows.lock();
        let mut in_use: Vec<_> = windows.outgrown.drain(..).filter_map(|w| w.upgrade()).collect();
        let current = windows.current.iter_mut();
        in_use.extend(current.filter_map(|window| window.take_if(|w| Arc::strong_count(w) > 1)));
        for window in in_use {
            let made =
                self.file.get().and_then(|f| window.mapping.make_private(f, window.range.start));
            let made = made.or_report(
                "a forked child and its parent see each other's writes to tensors that arrived by copy",
            );
            window.is_private.store(made.is_some(), Relaxed);
        }
    }
}
