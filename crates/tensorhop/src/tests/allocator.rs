//! The allocator against a model: a map of the ranges that are in use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::mpsc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::faults::{at_each_point, without_janitor};
use super::messages::{chunk_in, flush, forever, trim};
use super::processes::isolated;
use super::random::for_all;
use crate::Error;
use crate::deadline::Deadline;
use crate::heap::audit::Tally;
use crate::heap::kind::Kind;
use crate::heap::layout::{ALIGN, Bins};
use crate::heap::tables::Tables;
use crate::heap::{Heap, Hold};
use crate::stats::census::HeapCensus;
use crate::sys::mapping::page_size;

const ROOM: u64 = 2 << 20;

#[derive(Clone, Debug)]
enum Step {
    Allocate(u64),
    Free(Index),
    Trim(u64),
    MoveTo(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = (0..20u32).prop_flat_map(|bits| 0..=1u64 << bits);
    let step = prop_oneof![
        6 => size.prop_map(Step::Allocate),
        4 => any::<Index>().prop_map(Step::Free),
        1 => (0..ROOM).prop_map(Step::Trim),
        1 => (0..4usize).prop_map(Step::MoveTo),
    ];
    vec(step, 0..150)
}

struct Model {
    arena: Range<u64>,
    blocks: BTreeMap<u64, Hold>,
}

impl Model {
    fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        let ends = self.blocks.values().map(|hold| hold.offset() + hold.size());
        let starts = self.blocks.keys().copied().chain([self.arena.end]);
        [self.arena.start].into_iter().chain(ends).zip(starts).map(|(from, to)| from..to)
    }

    fn used(&self) -> u64 {
        self.blocks.values().map(Hold::size).sum()
    }

    fn add(&mut self, hold: Hold, size: u64) {
        assert_eq!((hold.size(), hold.offset() % ALIGN), (size.max(1).next_multiple_of(ALIGN), 0));
        let is_free =
            |gap: Range<u64>| gap.start <= hold.offset() && hold.offset() + hold.size() <= gap.end;
        assert!(self.gaps().any(is_free), "a block overlaps another");
        self.blocks.insert(hold.offset(), hold);
    }

    fn remove(&mut self, which: Index) -> Option<Hold> {
        let offset = *self.blocks.keys().nth(which.index(self.blocks.len().max(1)))?;
        self.blocks.remove(&offset)
    }
}

/// The first and last bytes of a block, which a trim of its neighbours must not take.
fn ends(hold: &Hold) -> [*mut u8; 2] {
    [0, hold.size() as usize - 1].map(|at| (hold.address().unwrap() + at) as *mut u8)
}

#[test]
fn the_heap_agrees_with_a_map_of_ranges() {
    isolated(|| {
        for_all(200, steps(), |steps| {
            let heap = Heap::create(ROOM).unwrap();
            let mut model = Model { arena: heap.data(), blocks: BTreeMap::new() };
            for step in steps {
                match step {
                    Step::Allocate(size) => {
                        match heap.allocate_one(size, Kind::DATA, &Deadline::immediate()) {
                            Ok(hold) => {
                                // SAFETY: both bytes are in a block that is held.
                                ends(&hold).iter().for_each(|end| unsafe { end.write(1) });
                                model.add(hold, size);
                            }
                            // Each block can keep up to two pages from being trimmed.
                            Err(Error::Full(_)) => {
                                let slack = 2 * page_size() * (model.blocks.len() as u64 + 1);
                                assert!(model.used() + size + slack > ROOM);
                            }
                            Err(error) => panic!("{error}"),
                        }
                    }
                    Step::Free(which) => drop(model.remove(which)),
                    Step::Trim(amount) => trim(&heap, amount),
                    Step::MoveTo(arena) => heap.use_arena(arena),
                }
                flush(&heap);
                let tally = heap.audit();
                assert_eq!((tally.used, tally.blocks), (model.used(), model.blocks.len()));
                // SAFETY: as above.
                assert!(model.blocks.values().flat_map(ends).all(|end| unsafe { end.read() } == 1));
            }
            model.blocks.clear();
            flush(&heap);
            assert_eq!(heap.audit(), Tally::IDLE);
            heap.allocate_one(ROOM, Kind::DATA, &Deadline::immediate())
                .expect("an empty heap is whole");
        });
    });
}

/// Fills a heap with blocks of `size`, and keeps one in every eight.
fn scatter(heap: &Heap, size: u64) -> Vec<Hold> {
    let count = heap.header().budget.get() / size * 31 / 32;
    let all = (0..count).map(|_| heap.allocate_one(size, Kind::DATA, &forever()).unwrap());
    let kept = Vec::from_iter(Vec::from_iter(all).into_iter().step_by(8));
    flush(heap);
    kept
}

#[test]
fn scattered_small_blocks_leave_room_for_all_but_their_own_pages() {
    const BUDGET: u64 = 32 << 20;
    isolated(|| {
        for size in [768, 1024, 1088, 2112, 4096, 10_048] {
            let heap = Heap::create(BUDGET).unwrap();
            let kept = scatter(&heap, size);
            assert!((3 << 20..=4 << 20).contains(&heap.used()));
            let pages = |hold: &Hold| {
                hold.offset() / page_size()..(hold.offset() + hold.size()).div_ceil(page_size())
            };
            let pinned =
                BTreeSet::from_iter(kept.iter().flat_map(pages)).len() as u64 * page_size();
            let large = heap.allocate_one(BUDGET - pinned, Kind::DATA, &Deadline::immediate());
            assert!(large.is_ok(), "between blocks of {size}: {}", large.err().unwrap());
            assert_eq!(heap.audit().blocks, kept.len() + 1);
        }
    });
}

#[test]
fn a_chunk_agrees_with_a_map_of_ranges() {
    isolated(|| {
        for_all(200, steps(), |steps| {
            let heap = Heap::create(ROOM).unwrap();
            let chunk = chunk_in(&heap, ROOM / 2);
            let allocate =
                |size| chunk.allocate_inside([size].into_iter(), &forever()).unwrap().pop();
            let mut model = Model { arena: 0..ROOM / 2, blocks: BTreeMap::new() };
            for step in steps {
                match step {
                    Step::Allocate(size) => match allocate(size) {
                        Some(hold) => model.add(hold, size),
                        // An extent of a higher class, a quarter larger at most, is always found.
                        None => assert!(
                            model
                                .gaps()
                                .all(|gap| gap.end - gap.start < size + size / 4 + 2 * ALIGN)
                        ),
                    },
                    Step::Free(which) => drop(model.remove(which)),
                    Step::Trim(_) => {}
                    Step::MoveTo(arena) => heap.use_arena(arena),
                }
                assert_eq!(heap.audit().blocks, model.blocks.len() + 1);
            }
            model.blocks.clear();
            let whole = allocate(ROOM / 2).expect("an empty chunk is whole");
            drop((chunk, whole));
            flush(&heap);
            assert_eq!(heap.audit(), Tally::IDLE);
        });
    });
}

/// Each value that `read` has while three neighbouring blocks are made, and then freed so that the
/// last merges with both sides.
fn seen_meanwhile(
    heap: &Heap,
    allocate: impl Fn() -> Hold,
    read: impl Fn() -> u64 + 'static,
) -> Vec<u64> {
    let (values, seen) = mpsc::channel();
    at_each_point(move || values.send(read()).unwrap());
    let [first, middle, last] = [allocate(), allocate(), allocate()];
    for hold in [first, last, middle] {
        drop(hold);
        flush(heap);
    }
    at_each_point(|| {});
    let mut seen = Vec::from_iter(seen);
    seen.dedup();
    seen
}

#[test]
fn a_reader_without_the_lock_sees_no_free_bytes_vanish_during_a_step() {
    const SIZE: u64 = 64 << 10;
    isolated(|| {
        without_janitor();
        let expected = [0, 1, 2, 3, 2, 1, 0].map(|blocks| blocks * SIZE);

        let heap = Heap::create(ROOM).unwrap();
        let chunk = chunk_in(&heap, ROOM / 2);
        let inside = || chunk.allocate_inside([SIZE].into_iter(), &forever()).unwrap().remove(0);
        let watched = chunk.clone();
        let taken = move || ROOM / 2 - watched.body::<Bins>(Kind::CHUNK).unwrap().free.get();
        assert_eq!(seen_meanwhile(&heap, inside, taken), expected);

        let heap = Heap::create(ROOM).unwrap();
        let allocate = |size| heap.allocate_one(size, Kind::DATA, &forever()).unwrap();
        drop(allocate(ROOM / 2));
        flush(&heap);
        for read in [Tables::used, Tables::unavailable] {
            let watched = heap.clone();
            assert_eq!(seen_meanwhile(&heap, || allocate(SIZE), move || read(&watched)), expected);
        }
    });
}

#[test]
fn memory_on_its_way_back_to_the_system_is_not_shown_as_used() {
    const KEPT: u64 = 64 << 10;
    isolated(|| {
        without_janitor();
        let heap = Heap::create(ROOM).unwrap();
        let allocate = |size| heap.allocate_one(size, Kind::DATA, &forever()).unwrap();
        let _kept = allocate(KEPT);
        drop(allocate(ROOM / 2));
        flush(&heap);

        let (watched, (values, seen)) = (heap.clone(), mpsc::channel());
        at_each_point(move || {
            let census = HeapCensus::of(&watched);
            values.send((census.used, census.processes[0].held.host)).unwrap();
        });
        trim(&heap, u64::MAX);
        at_each_point(|| {});
        assert_eq!(BTreeSet::from_iter(seen), [(KEPT, KEPT)].into());
        assert_eq!(heap.committed(), KEPT);
    });
}
