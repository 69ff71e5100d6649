//! Blocks that one process has received by copy, and uses where they lie.
//!
//! Nobody else reads such a block, so a shared mapping serves until the process forks. It is not the
//! heap's own mapping but a *view* of the block's arena, because a fork replaces the pages behind
//! these addresses, and the same pages also hold other blocks. Later blocks then get a new view.
#![allow(unsafe_code)]

use std::ops::Range;

use super::count::{self, MAX_MAPPINGS};
use super::forked::{self, Forked};
use crate::heap::holds::hold::Hold;
use crate::heap::layout::arena_of_block;
use crate::heap::state::Heap;
use crate::sys::fork::{self, Guarded, Hooks};
use crate::sys::janitor::Chore;
use crate::sys::mapping::Access;
use crate::sys::sparse::SparseMapping;

struct Received {
    /// The blocks that have arrived since the last fork, each with its address.
    blocks: Vec<Option<(usize, Hold)>>,
    vacant: Vec<u32>,
    forks: u64,
    /// Those from before.
    forked: Forked,
}

static RECEIVED: Guarded<Received> = Guarded::new(Received {
    blocks: Vec::new(),
    vacant: Vec::new(),
    forks: 0,
    forked: Forked::new(),
});

static HOOKS: Hooks = Hooks {
    prepare: before_fork,
    parent: || {
        if RECEIVED.lock().forked.in_parent() {
            CHORE.request();
        }
    },
    child: || RECEIVED.lock().forked.in_child(),
};
static CHORE: Chore = Chore::new(|| RECEIVED.lock().forked.drop_old_snapshots());

/// A block at an address where no other process sees what is written.
pub(crate) struct ReceivedBlock {
    address: usize,
    /// Its place in `Received::blocks`, and the count of forks when it took that.
    place: u32,
    forks: u64,
}

pub(in crate::heap) fn watch_forks() {
    // First, so that the child gets no hold on the blocks that this gives back.
    fork::register_first(&HOOKS);
}

impl Received {
    /// The extents of the blocks that are seen through one view.
    fn extents<'a>(&'a self, heap: &'a Heap, arena: usize) -> impl Iterator<Item = Range<u64>> {
        let is_there = move |hold: &&Hold| {
            std::ptr::eq(&**hold.heap(), heap) && arena_of_block(hold.index()) == arena
        };
        let holds = self.blocks.iter().flatten().map(|(_, hold)| hold).filter(is_there);
        holds.filter_map(|hold| hold.extent().ok())
    }
}

/// The gate is closed, so nothing else changes while the state is out of its lock. It has to be, since
/// dropping a hold may take that lock.
fn before_fork() {
    let (blocks, mut forked) = {
        let mut received = RECEIVED.lock();
        (received.forks, received.vacant) = (received.forks + 1, Vec::new());
        (
            std::mem::take(&mut received.blocks),
            std::mem::replace(&mut received.forked, Forked::new()),
        )
    };
    let blocks = blocks.into_iter().zip(0..).filter_map(|(block, place)| Some((block?, place)));
    let mut keys = Vec::new();
    for ((address, hold), place) in blocks {
        if let Some(view) = hold.heap().views.lock()[arena_of_block(hold.index())].take() {
            forked.add_view(view);
        }
        keys.push(forked::Key { address, place });
        forked.add_block(forked::Key { address, place }, hold);
    }
    forked.prepare(&keys);
    RECEIVED.lock().forked = forked;
}

fn address_in_view(hold: &Hold) -> Option<usize> {
    let (heap, arena) = (hold.heap(), arena_of_block(hold.index()));
    let mut views = heap.views.lock();
    if views[arena].is_none() && count::mappings() < MAX_MAPPINGS {
        let (file, data) = (heap.mapping.file().clone(), heap.data_of(arena).ok()?);
        views[arena] = SparseMapping::new(file, data, Access::Shared).ok();
    }
    views[arena].as_ref()?.map(hold.extent().ok()?).ok()
}

impl ReceivedBlock {
    /// For a complete block of the heap's own memory that no other process will read. The hold comes
    /// back if it cannot be mapped.
    #[inline]
    pub(crate) fn new(hold: Hold) -> Result<Self, Hold> {
        Self::try_new(hold).or_else(|hold| {
            hold.heap().unmap_unused();
            Self::try_new(hold)
        })
    }

    #[inline]
    fn try_new(hold: Hold) -> Result<Self, Hold> {
        let mut received = RECEIVED.lock();
        let Some(address) = address_in_view(&hold) else { return Err(hold) };
        let place = received.vacant.pop().unwrap_or_else(|| {
            received.blocks.push(None);
            received.blocks.len() as u32 - 1
        });
        received.blocks[place as usize] = Some((address, hold));
        Ok(Self { address, place, forks: received.forks })
    }

    /// Whether the heap can do without its memory. After a fork, it has that back.
    pub(crate) fn can_be_spared(&self) -> bool {
        let received = RECEIVED.lock();
        let listed =
            received.blocks.get(self.place as usize).filter(|_| received.forks == self.forks);
        let heap = listed.and_then(|it| Some(it.as_ref()?.1.heap().clone()));
        drop(received);
        heap.is_none_or(|heap| heap.can_spare(0))
    }

    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.address
    }
}

impl Drop for ReceivedBlock {
    #[inline]
    fn drop(&mut self) {
        let mut received = RECEIVED.lock();
        let hold = if received.forks == self.forks {
            received.vacant.push(self.place);
            received.blocks[self.place as usize].take().map(|(_, hold)| hold)
        } else {
            received.forked.remove(forked::Key { address: self.address, place: self.place })
        };
        drop(received);
        drop(hold);
    }
}

impl Heap {
    /// Unmaps the pieces of views in which no received block lies.
    pub(in crate::heap) fn unmap_unused_views(&self) {
        let received = RECEIVED.lock();
        for (arena, view) in self.views.lock().iter().enumerate() {
            if let Some(view) = view {
                // SAFETY: a block is listed under the same lock as it is mapped.
                unsafe { view.unmap_unused(received.extents(self, arena)) };
            }
        }
    }
}
