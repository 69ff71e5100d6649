//! What a fork does to blocks that were received by copy: it makes them ordinary private memory.
//!
//! Just before the fork, the pages of each such block are mapped again copy-on-write, in one step for
//! any thread that is writing there. They are then copied, and the block goes back to the heap. So each
//! byte is copied once more at most, and is held once.
//!
//! The parent keeps the heap's pages instead if a device may be using them, or if it cannot map them
//! privately, as under `ulimit -d` or with its descriptors closed. The child then gets a *snapshot*, as
//! it does of any page that Linux knows to be pinned. Children that are forked soon after each other
//! share the pages of one snapshot, as far as the values have stayed the same.
#![allow(unsafe_code)]

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::runs::{Run, Runs, Source, overlap};
use crate::deadline::Deadline;
use crate::error::{During, Result};
use crate::heap::alloc::arena_choice::BEFORE_GOING_ELSEWHERE;
use crate::heap::holds::hold::Hold;
use crate::heap::kind::Kind;
use crate::heap::state::Heap;
use crate::report::{NOT_FREED, OrReport};
use crate::sys::mapping::{Access, HUGE_PAGE, Mapping, page_size};
use crate::sys::pinned::Pinned;
use crate::sys::sparse::SparseMapping;
use crate::sys::{self, fault_point, limits, memfd};

/// The heap's pages go back to the system each time that this much has been copied, so that a job
/// which fits its memory limit still does meanwhile.
const STEP: usize = 16 << 20;
const SNAPSHOT_KEPT_MS: u64 = 2000;

/// A damaged message may name a block twice, so its address alone would not do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) address: usize,
    pub(super) place: u32,
}

struct Block {
    end: usize,
    /// Until all its pages have been copied.
    hold: Option<Hold>,
    /// Set if that failed, so that some of them follow the heap for good.
    needs_hold: bool,
}

pub(super) struct Forked {
    blocks: BTreeMap<Key, Block>,
    runs: Runs,
    /// When the last fork began, and whether it is still under way.
    forked_at: u64,
    is_prepared: bool,
}

fn first_key(address: usize) -> Key {
    Key { address, place: 0 }
}

fn pages_around(bytes: &Range<usize>) -> Range<usize> {
    let page = page_size() as usize;
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}

/// The bytes of the blocks that lie in any of these addresses, last first.
fn blocks_in(
    blocks: &BTreeMap<Key, Block>,
    addresses: Range<usize>,
) -> impl Iterator<Item = (Key, Range<usize>)> {
    let before_end = blocks.range(..first_key(addresses.end)).rev();
    before_end
        .map(|(&key, block)| (key, key.address..block.end))
        .take_while(move |(_, bytes)| bytes.end > addresses.start)
}

/// Gives a run that is now private its own copy of the pages of a block at `address`. The heap's
/// pages of a large one are freed on the way, as are all that can be of one that `stays_held`.
fn copy_pages(run: &Run, hold: &Hold, address: usize, stays_held: bool) -> Result<()> {
    let bytes = overlap(&(address..address + hold.size() as usize), &run.mapping.addresses());
    let (pages, block, heap) = (pages_around(&bytes), hold.block(), hold.heap());
    // A message that is still being opened may yet go back to its queue, with this block.
    let is_only_reader =
        block.is(Kind::DATA) && block.refs.get() == 1 && hold.record_index().is_ok();
    // An address lies as far past a huge page's start as its offset does.
    let huge = HUGE_PAGE as usize;
    let (mut copied, mut freed) = (pages.start, bytes.start.next_multiple_of(huge));
    while copied < pages.end {
        let end = (copied / huge * huge + STEP).min(pages.end);
        run.mapping.make_copies(run.offsets(copied..end)).during("copy a received tensor")?;
        fault_point();
        let last = end.min(bytes.end) / huge * huge;
        if is_only_reader && freed < last && (end < pages.end || stays_held) {
            let offset = |at: usize| hold.offset() + (at - address) as u64;
            heap.note_punch();
            // A hole leaves private copies alone. If this fails, the trim that follows frees them.
            let _ = memfd::punch(heap.file()?, offset(freed)..offset(last));
            freed = last;
        }
        copied = end;
    }
    Ok(())
}

fn trim(heap: &Heap, bytes: u64) {
    heap.trim(bytes, BEFORE_GOING_ELSEWHERE, &Deadline::immediate()).or_report(NOT_FREED);
}

/// Brings a run's snapshot up to date. Pages that are left alone stay shared with earlier children.
fn take_snapshot(run: &mut Run, blocks: &BTreeMap<Key, Block>) -> Result<()> {
    let (is_new, addresses) = (run.snapshot.is_none(), run.mapping.addresses());
    let make =
        |access, source| Mapping::anonymous(run.mapping.len(), access).map(|it| (it, source));
    let (snapshot, _) = match &run.snapshot {
        Some(earlier) => earlier,
        // `ulimit -d` does not count shared memory.
        None => run.snapshot.insert(
            make(Access::Private, Source::Private)
                .or_else(|_| make(Access::Shared, Source::SharedCopy))?,
        ),
    };
    let page = page_size() as usize;
    for (_, bytes) in blocks_in(blocks, addresses.clone()) {
        for from in overlap(&pages_around(&bytes), &addresses).step_by(page) {
            let (from, to) =
                (from as *const _, (snapshot.address() + (from - addresses.start)) as _);
            // SAFETY: both pages are mapped, and neither is seen through a reference.
            unsafe {
                if is_new || libc::memcmp(to, from, page) != 0 {
                    libc::memcpy(to.cast_mut(), from, page);
                }
            }
        }
    }
    Ok(())
}

impl Forked {
    pub(super) const fn new() -> Self {
        Self {
            blocks: BTreeMap::new(),
            runs: Runs(BTreeMap::new()),
            forked_at: 0,
            is_prepared: false,
        }
    }

    pub(super) fn add_view(&mut self, view: SparseMapping) {
        self.runs.add_view(view);
    }

    pub(super) fn add_block(&mut self, key: Key, hold: Hold) {
        let end = key.address + hold.size() as usize;
        self.blocks.insert(key, Block { end, hold: Some(hold), needs_hold: false });
    }

    /// The whole pages between the blocks before `key` and the others.
    fn gap_before(&self, key: Key) -> Range<usize> {
        let page = page_size() as usize;
        let start = self.blocks.range(..key).next_back().map_or(0, |(_, block)| block.end);
        let end = self.blocks.range(key..).next().map_or(usize::MAX, |(key, _)| key.address);
        start.next_multiple_of(page)..end / page * page
    }

    /// Frees a block's pages, and returns its hold if it still has one.
    pub(super) fn remove(&mut self, key: Key) -> Option<Hold> {
        let block = self.blocks.remove(&key)?;
        let gap = self.gap_before(key);
        if !self.runs.unmap(gap.clone()) {
            let own = overlap(&gap, &pages_around(&(key.address..block.end)));
            for run in self.runs.touching(own.clone()) {
                let own = overlap(&own, &run.mapping.addresses());
                let _ = run.mapping.discard_copies(run.offsets(own));
            }
        }
        block.hold
    }

    /// Gets ready for a fork. `added` are the blocks that have arrived since the last one.
    pub(super) fn prepare(&mut self, added: &[Key]) {
        for &key in added {
            for key in [key, Key { place: key.place + 1, ..key }] {
                self.runs.unmap(self.gap_before(key));
            }
        }
        let shared = self.runs.0.values().filter(|run| run.source == Source::Heap);
        let shared = Vec::from_iter(shared.map(|run| run.mapping.addresses()));
        let pinned = LazyCell::new(Pinned::now);
        for run in shared {
            for part in self.unpinned_parts(run, &pinned) {
                self.runs.split_at(part.start);
                self.runs.split_at(part.end);
                self.make_private(part);
            }
        }
        for run in self.runs.0.values_mut().filter(|run| run.source != Source::Private) {
            take_snapshot(run, &self.blocks).or_report(
                "a forked child gets no copy of tensors that arrived by copy, and will crash if it \
                 touches them",
            );
        }
        for block in self.blocks.values() {
            // The child gets a copy. But a message that is being opened has the same hold.
            let is_needed = |hold: &Hold| block.needs_hold || hold.record_index().is_err();
            block.hold.as_ref().inspect(|hold| hold.set_inherited(is_needed(hold)));
        }
        (self.forked_at, self.is_prepared) = (sys::millis(), true);
    }

    /// What is left of a run without the pages of blocks that a device may be using.
    fn unpinned_parts(&self, run: Range<usize>, pinned: &Pinned) -> Vec<Range<usize>> {
        let (mut parts, mut end) = (Vec::new(), run.end);
        for (_, bytes) in blocks_in(&self.blocks, run.clone()) {
            if pinned.may_include(overlap(&bytes, &run)) {
                let pages = overlap(&pages_around(&bytes), &run);
                parts.extend(Some(pages.end..end).filter(|part| !part.is_empty()));
                end = pages.start;
            }
        }
        parts.extend(Some(run.start..end).filter(|part| !part.is_empty()));
        parts
    }

    /// Makes the run that has these addresses private, if it can be, and gives its blocks back.
    fn make_private(&mut self, addresses: Range<usize>) {
        let keys = Vec::from_iter(blocks_in(&self.blocks, addresses.clone()).map(|(key, _)| key));
        let held = |key: &Key| Some((key.address, self.blocks[key].hold.as_ref()?));
        let Some((address, hold)) = keys.iter().find_map(held) else {
            self.runs.unmap(addresses);
            return;
        };
        let heap = Arc::clone(hold.heap());
        let offset = hold.offset().wrapping_add(addresses.start.wrapping_sub(address) as u64);
        let run = self.runs.0.get_mut(&addresses.start).expect("it was split there");
        if heap.file().and_then(|file| run.mapping.make_private(file, offset)).is_err() {
            return;
        }
        (run.source, run.snapshot) = (Source::Private, None);
        let (run, mut given_back) = (&self.runs.0[&addresses.start], 0);
        for key in keys {
            let block = self.blocks.get_mut(&key).expect("it was just listed");
            let Some(hold) = &block.hold else { continue };
            // It may share a page with a neighbour that is pinned.
            let stays_held =
                self.runs.touching(key.address..block.end).any(|it| it.source != Source::Private);
            block.needs_hold |= copy_pages(run, hold, key.address, stays_held).is_err();
            if !block.needs_hold && !stays_held {
                given_back += block.hold.take().map_or(0, |hold| hold.size());
                fault_point();
            }
            if given_back >= STEP as u64 {
                trim(&heap, std::mem::take(&mut given_back));
            }
        }
    }

    /// Ends a fork. Says whether it has kept snapshots for the next one.
    pub(super) fn in_parent(&mut self) -> bool {
        self.is_prepared = false;
        let is_only_for_one = |(_, source): &mut (Mapping, Source)| {
            *source != Source::Private || limits::is_private_memory_limited()
        };
        self.runs.0.values_mut().for_each(|run| drop(run.snapshot.take_if(is_only_for_one)));
        self.has_snapshots()
    }

    pub(super) fn in_child(&mut self) {
        // A fork that ran no handler has left no snapshot of that moment.
        if !std::mem::take(&mut self.is_prepared) {
            return;
        }
        for run in self.runs.0.values_mut().filter(|run| run.source != Source::Private) {
            let replace = |(copy, source)| run.mapping.replace(copy).ok().map(|()| source);
            run.source = run.snapshot.take().and_then(replace).unwrap_or_else(|| {
                // A crash is better than a write that reaches the parent. A child that only starts
                // another program never notices.
                let _ = run.mapping.forbid();
                Source::Private
            });
        }
    }

    fn has_snapshots(&self) -> bool {
        self.runs.0.values().any(|run| run.snapshot.is_some())
    }

    /// Says whether any are left.
    pub(super) fn drop_old_snapshots(&mut self) -> bool {
        if sys::millis() >= self.forked_at + SNAPSHOT_KEPT_MS {
            self.runs.0.values_mut().for_each(|run| run.snapshot = None);
        }
        self.has_snapshots()
    }
}
