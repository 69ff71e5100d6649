//! The heap checker, for tests. It panics unless every invariant holds.
//!
//! It takes every lock, and sees the heap as it will be once the steps of the dead are undone. It
//! then puts those steps and their locks back, so the code under test still has to repair them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::alloc::extents::class_of;
use super::kind::{HAS_TAKER, Kind, OWNS_ATTACHMENTS, OWNS_LIST, OWNS_TICKETS};
use super::layout::{
    ALIGN, Arena, BLOCK_BITS, Bins, Block, DeviceMemory, FreeLinks, HOLD_BITS, HoldList,
    HoldRecord, IS_MEMBER, Owned, Taken, arena_of_block, arena_of_hold,
};
use super::state::Heap;
use crate::shm::fields::U32;
use crate::shm::lock::Lock;
use crate::shm::txn::Log;
use crate::sys::fork::Gate;
use crate::sys::mapping::page_size;

/// What a heap contains.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) members: usize,
    /// Live, dying or abandoned.
    pub(crate) blocks: usize,
    pub(crate) holds: usize,
    pub(crate) used: u64,
}

impl Tally {
    /// A heap with one member that holds nothing.
    pub(crate) const IDLE: Self = Self { members: 1, blocks: 0, holds: 0, used: 0 };
}

/// A taken lock, with the step of its dead owner undone until this is dropped.
struct Frozen<'a, const N: usize> {
    heap: &'a Heap,
    lock: &'a Lock,
    logs: &'a [Log<N>; 2],
    dead_owner: Option<u32>,
}

impl<'a, const N: usize> Frozen<'a, N> {
    fn new(heap: &'a Heap, lock: &'a Lock, logs: &'a [Log<N>; 2]) -> Self {
        let serial = heap.serial().unwrap();
        let dead_owner = loop {
            if lock.try_lock(serial, false) {
                break None;
            }
            match lock.sleep(Duration::ZERO) {
                Some(owner) if !heap.is_alive(owner) && lock.take_over(owner, serial) => {
                    break Some(owner);
                }
                _ => std::thread::yield_now(),
            }
        };
        let unfinished: Vec<_> = logs.iter().filter_map(Log::unfinished_by).collect();
        assert!(unfinished.len() <= usize::from(dead_owner.is_some()), "steps of {unfinished:?}");
        logs.iter().for_each(|log| log.exchange(heap, true));
        Self { heap, lock, logs, dead_owner }
    }
}

impl<const N: usize> Drop for Frozen<'_, N> {
    fn drop(&mut self) {
        self.logs.iter().for_each(|log| log.exchange(self.heap, false));
        match self.dead_owner {
            Some(dead) => _ = self.lock.take_over(self.heap.serial().unwrap(), dead),
            None => self.lock.unlock(),
        }
    }
}

struct Audit<'a> {
    heap: &'a Heap,
    /// The block records that no list or chain has led to yet.
    unseen: BTreeSet<u32>,
    in_use: BTreeSet<u32>,
    /// The owner words of the members.
    members: BTreeSet<u32>,
    /// The hold records of each owner.
    owned: BTreeMap<u32, BTreeSet<u32>>,
    /// The blocks that each member or block keeps alive.
    keeps: BTreeMap<u32, Vec<u32>>,
    dying: BTreeSet<u32>,
}

impl Heap {
    /// Has this process allocate in a given arena.
    pub(crate) fn use_arena(&self, number: usize) {
        self.own_arena.store(number, Relaxed);
    }

    /// Runs `work` under every lock of an arena or a list, with the steps of the dead undone.
    pub(crate) fn frozen<T>(&self, work: impl FnOnce() -> T) -> T {
        let _gate = Gate::enter();
        let _arenas: Vec<_> =
            self.arenas().map(|(_, arena)| Frozen::new(self, &arena.lock, &arena.logs)).collect();
        let lists = self.blocks().filter(|(_, block)| block.kind().has(OWNS_LIST));
        let lists = lists.map(|(_, block)| self.body::<HoldList>(block).unwrap());
        let _lists: Vec<_> = lists.map(|list| Frozen::new(self, &list.lock, &list.logs)).collect();
        work()
    }

    /// Checks everything. No living process may be sealing or opening a message meanwhile.
    pub(crate) fn audit(&self) -> Tally {
        self.frozen(|| {
            let mut audit = Audit::new(self);
            let used = self.arenas().map(|(number, arena)| audit.arena(number, arena)).sum();
            assert!(self.committed() <= self.header().budget.get(), "over budget");
            if audit.members.len() == 1 {
                assert_eq!(self.claimed(), self.committed(), "a claim outlived its process");
            }
            audit.blocks_outside_arenas();
            audit.owners();
            audit.lives();
            audit.slots();
            let holds = audit.owned.values().map(BTreeSet::len).sum();
            Tally { members: audit.members.len(), blocks: audit.in_use.len(), holds, used }
        })
    }
}

/// The indices of an arena's first `count` records.
fn indices(arena: usize, bits: u32, count: &U32) -> impl Iterator<Item = u32> + use<> {
    (1..=count.get()).map(move |nth| (arena as u32) << bits | nth)
}

impl<'a> Audit<'a> {
    fn new(heap: &'a Heap) -> Self {
        let all = heap.arenas().flat_map(|(n, arena)| indices(n, BLOCK_BITS, &arena.block_count));
        let unseen: BTreeSet<_> = all.collect();
        let is_in_use = |&index: &u32| !heap.block(index).unwrap().is_unused();
        let in_use: BTreeSet<_> = unseen.iter().copied().filter(is_in_use).collect();
        assert!(heap.blocks().map(|(index, _)| index).eq(in_use.clone()), "a scan misses blocks");
        let mut members = BTreeSet::new();
        for serial in heap.seats().iter().map(|seat| seat.serial()).filter(|&serial| serial != 0) {
            assert!(members.insert(serial | IS_MEMBER), "member {serial} has two seats");
        }
        let (owned, keeps, dying) = Default::default();
        Self { heap, unseen, in_use, members, owned, keeps, dying }
    }

    fn block(&self, index: u32) -> &'a Block {
        self.heap.block(index).unwrap()
    }

    fn hold(&self, index: u32) -> &'a HoldRecord {
        self.heap.hold(index).unwrap()
    }

    fn visit(&mut self, index: u32, arena: usize) -> &'a Block {
        assert!(self.unseen.remove(&index), "block {index} is listed twice, or was never made");
        assert_eq!(arena_of_block(index), arena, "the arena of block {index}");
        let block = self.block(index);
        assert!(!block.is_unused() || block.refs.get() == 0, "unused block {index} is held");
        block
    }

    /// Returns the bytes in the blocks of its data.
    fn arena(&mut self, number: usize, arena: &Arena) -> u64 {
        let mut index = arena.spare_block.get();
        while index != 0 {
            let block = self.visit(index, number);
            assert!(block.is(Kind::SPARE), "block {index} is not spare");
            index = block.link.get();
        }
        index = arena.dying.get();
        while index != 0 {
            assert_eq!(arena_of_block(index), number, "the arena of dying block {index}");
            assert!(self.in_use.contains(&index) && self.dying.insert(index), "dying {index}");
            index = self.block(index).link.get();
        }
        self.holds(number, arena);
        let data = self.heap.data_of(number).unwrap();
        let first = indices(number, BLOCK_BITS, &arena.block_count).next().unwrap_or(0);
        let bins = [(Kind::FREE, &arena.warm), (Kind::COLD, &arena.cold)];
        let (end, used) = self.chain(0, first, data.start, &bins);
        assert!(first == 0 || end == data.end, "the extents do not cover arena {number}");
        assert_eq!(arena.committed.get(), used + arena.warm.free.get(), "committed in {number}");
        let trimmed = self.heap.blocks_of(number).filter(|(_, block)| block.is(Kind::TRIMMED));
        let trimmed: u64 = trimmed.map(|(_, block)| block.size.get()).sum();
        assert_eq!(arena.used.get(), used - trimmed, "used in {number}");
        // It is set right when a transaction ends, which one that a death cut short has not.
        let (claimed, committed) = (arena.claimed.get(), arena.committed.get());
        assert!(claimed >= committed, "arena {number} claims {claimed} of {committed} bytes");
        used
    }

    /// Those in chunks, and the bare ones.
    fn blocks_outside_arenas(&mut self) {
        for index in self.in_use.clone() {
            let (block, arena) = (self.block(index), arena_of_block(index));
            if block.is(Kind::CHUNK) {
                let first = block.view::<DeviceMemory>().first_extent.get();
                assert_eq!(arena_of_block(first), arena, "the extents of chunk {index}");
                self.chain(index, first, 0, &[(Kind::FREE, self.heap.body(block).unwrap())]);
            } else if block.size.get() == 0 {
                let place = [&self.visit(index, arena).chunk, &block.before, &block.after];
                assert_eq!(place.map(U32::get), [0; 3], "bare block {index}");
            }
        }
        assert!(self.unseen.is_empty(), "leaked block records: {:?}", self.unseen);
    }

    /// Walks a chunk, or with 0 an arena's data. Returns its end, and the bytes in its blocks.
    fn chain(&mut self, chunk: u32, first: u32, start: u64, bins: &[(Kind, &Bins)]) -> (u64, u64) {
        let (mut before, mut index, mut extent, mut used) = (0, first, start..start, 0);
        let mut free = BTreeSet::new();
        while index != 0 {
            let block = self.visit(index, arena_of_block(first));
            extent = extent.end..extent.end + block.size.get();
            let place = (block.before.get(), block.offset.get(), block.chunk.get());
            assert_eq!(place, (before, extent.start, chunk), "extent {index}");
            let grain = if block.is(Kind::COLD) { page_size() } else { ALIGN };
            assert!(is_aligned(&extent, grain), "extent {index} is {extent:?}");
            if block.is_unused() {
                let merges = before != 0 && self.block(before).is(block.kind());
                assert!(!merges, "extents {before} and {index} were not merged");
                free.insert(index);
            } else {
                used += block.size.get();
                self.keeps.entry(index).or_default().extend((chunk != 0).then_some(chunk));
            }
            (before, index) = (index, block.after.get());
        }
        bins.iter().for_each(|&(kind, bins)| self.bins(bins, kind, &mut free));
        assert!(free.is_empty(), "free extents in no class: {free:?}");
        (extent.end, used)
    }

    fn bins(&self, bins: &Bins, kind: Kind, free: &mut BTreeSet<u32>) {
        let mut bytes = 0;
        for (class, head) in bins.heads.iter().enumerate() {
            let (mut previous, mut index) = (0, head.get());
            let is_marked = bins.occupied[class / 64].get() >> (class % 64) & 1 == 1;
            assert_eq!(is_marked, index != 0, "the bit of class {class}");
            while index != 0 {
                let (block, links) = (self.block(index), self.block(index).view::<FreeLinks>());
                assert!(free.remove(&index) && block.is(kind), "{index} is not a {kind:?} extent");
                assert_eq!((class_of(block.size.get()), links.previous.get()), (class, previous));
                bytes += block.size.get();
                (previous, index) = (index, links.next.get());
            }
        }
        assert_eq!(bins.free.get(), bytes, "{kind:?} bytes");
    }

    /// Each record is spare, or is a hold on a block of the same arena.
    fn holds(&mut self, number: usize, arena: &Arena) {
        let mut unseen: BTreeSet<u32> = indices(number, HOLD_BITS, &arena.hold_count).collect();
        assert_eq!(self.heap.holds_of(number, 0).count(), unseen.len(), "a scan misses holds");
        let mut index = arena.spare_hold.get();
        while index != 0 {
            let hold = self.hold(index);
            assert!(unseen.remove(&index), "hold {index} is spare twice, or in another arena");
            assert_eq!((hold.owner.get(), hold.tag.get()), (0, 0), "spare hold {index}");
            index = hold.next.get();
        }
        for index in unseen {
            let (owner, block) = (self.hold(index).owner.get(), self.hold(index).block.get());
            assert_ne!(owner, 0, "hold record {index} has leaked");
            assert_eq!(arena_of_block(block), arena_of_hold(index), "the arena of hold {index}");
            self.owned.entry(owner).or_default().insert(index);
            self.keeps.entry(owner).or_default().push(block);
        }
    }

    /// Every owner exists, and will find all of its holds when it dies.
    fn owners(&self) {
        for owner in self.owned.keys() {
            let exists = self.members.contains(owner) || self.in_use.contains(owner);
            assert!(exists, "holds {:?} belong to {owner:#x}, which is gone", self.owned[owner]);
        }
        for &index in &self.in_use {
            let (block, kind) = (self.block(index), self.block(index).kind());
            let mut owned = self.owned.get(&index).cloned().unwrap_or_default();
            let count = block.view::<Owned>().count.get();
            if kind.has(OWNS_LIST) {
                self.list(index, &mut owned);
            }
            if kind.has(OWNS_ATTACHMENTS) {
                for place in 0..u64::from(count) {
                    owned.remove(&self.heap.body_at::<U32>(block, 4 * place).unwrap().get());
                }
            }
            if kind.has(OWNS_TICKETS) || kind == Kind::ABANDONED {
                assert!(count as usize >= owned.len(), "{index} counts {count} of {owned:?}");
                owned.retain(|&record| self.hold(record).tag.get() >> 63 == 0);
            }
            assert!(owned.is_empty(), "block {index} has lost track of its holds {owned:?}");
            if kind.has(HAS_TAKER) {
                let taker = block.view::<Taken>().by.get();
                assert!(
                    taker & IS_MEMBER == 0 || self.members.contains(&taker),
                    "taker of {index}"
                );
            }
        }
    }

    /// Takes the holds in a block's list out of `owned`.
    fn list(&self, owner: u32, owned: &mut BTreeSet<u32>) {
        let list = self.heap.body::<HoldList>(self.block(owner)).unwrap();
        let (mut last, mut index, mut len) = (list.last.get(), list.first.get(), 0);
        while index != 0 {
            assert!(owned.remove(&index), "list {owner} has hold {index} twice, or another's");
            (last, index, len) = (index, self.hold(index).next.get(), len + 1);
        }
        // Only `first` is kept up while a dead list is emptied.
        if !self.dying.contains(&owner) {
            assert_eq!((list.last.get(), list.len.get()), (last, len), "list {owner}");
        }
    }

    /// Every block counts what keeps it, and is kept by a member or by a block that is being freed.
    fn lives(&self) {
        let mut refs: BTreeMap<u32, u32> = self.in_use.iter().map(|&index| (index, 0)).collect();
        for kept in self.keeps.values().flatten() {
            *refs.get_mut(kept).unwrap_or_else(|| panic!("freed block {kept} is held")) += 1;
        }
        let mut pending: Vec<_> = self.members.iter().copied().collect();
        for (&index, &count) in &refs {
            assert_eq!(self.block(index).refs.get(), count, "the count of block {index}");
            let is_dead = self.dying.contains(&index) || self.block(index).is(Kind::ABANDONED);
            assert_eq!(count == 0, is_dead, "block {index} has {count} holds");
            pending.extend(is_dead.then_some(index));
        }
        while let Some(owner) = pending.pop() {
            if owner & IS_MEMBER != 0 || refs.remove(&owner).is_some() {
                pending.extend(self.keeps.get(&owner).into_iter().flatten());
            }
        }
        assert!(refs.is_empty(), "blocks that nothing will ever free: {:?}", refs.keys());
    }

    /// This process owns each record that it has a `Hold` for.
    fn slots(&self) {
        let mut owned = self.owned.get(&self.heap.member()).cloned().unwrap_or_default();
        for slot in self.heap.local_holds.lock().slots.iter().filter(|slot| slot.record != 0) {
            assert!(owned.remove(&slot.record), "hold {} is another's, or used twice", slot.record);
        }
    }
}

fn is_aligned(extent: &Range<u64>, grain: u64) -> bool {
    !extent.is_empty() && extent.start.is_multiple_of(grain) && extent.end.is_multiple_of(grain)
}
