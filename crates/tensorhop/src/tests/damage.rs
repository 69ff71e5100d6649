//! Shared memory that somebody has written over gives errors, and never a crash or a hang.

use std::ops::Range;

use proptest::prelude::Rng;
use proptest::test_runner::TestRng;
use rustix::process::Signal;

use super::messages::*;
use super::processes::{BUDGET, explain_failure, fork, isolated, raise};
use super::random::{seeded, spoil};
use crate::deadline::Deadline;
use crate::heap::Heap;
use crate::heap::kind::{Kind, OWNS_LIST};
use crate::heap::layout::{HoldList, VERSION, arena_of_block};
use crate::message::header::{MESSAGE, MessageView};
use crate::raw::{self, HeapCensus, Keeper, Ticket};
use crate::shm::fields::U32;
use crate::tensor::memory::{Memory, Readers};
use crate::{Error, Latest, Queue, Result, Value};

const TRIALS: u32 = 2500;

/// The offsets of everything but tensors' own bytes.
fn bookkeeping(heap: &Heap) -> Vec<Range<u64>> {
    let from = |start: u64, len: u64| start..start + len;
    let seats = heap.offset_of(&heap.header().seats) + size_of_val(heap.seats()) as u64;
    let mut ranges = vec![0..seats, 0..seats];
    for (number, arena) in heap.arenas().filter(|(_, arena)| arena.hold_count.get() != 0) {
        let first_block = heap.offset_of(heap.blocks_of(number).next().unwrap().1);
        let first_hold = heap.offset_of(heap.holds_of(number, 0).next().unwrap().1);
        let blocks = from(first_block, 64 * u64::from(arena.block_count.get()));
        let holds = from(first_hold, 32 * u64::from(arena.hold_count.get()));
        ranges.extend([from(heap.offset_of(arena), 56), from(heap.offset_of(&arena.warm), 300)]);
        ranges.push(from(heap.offset_of(&arena.cold), 500));
        ranges.extend(arena.logs.iter().map(|log| from(heap.offset_of(log), 200)));
        ranges.extend(std::iter::repeat_n([blocks, holds], 6).flatten());
    }
    for (_, block) in heap.blocks().filter(|(_, block)| !block.is(Kind::DATA)) {
        let Some(extent) = heap.extent(block).ok().filter(|it| !it.is_empty()) else { continue };
        let is_inline = block.is(MESSAGE) && block.view::<U32>().get() == 0;
        let skip = if is_inline { block.view::<MessageView>().manifest_at.get() } else { 0 };
        ranges.push(extent.start + skip..extent.end);
        if block.kind().has(OWNS_LIST) {
            ranges.push(from(extent.start, 24));
        }
    }
    ranges
}

fn locks(heap: &Heap) -> Vec<u64> {
    let lists = heap.blocks().filter(|(_, block)| block.kind().has(OWNS_LIST));
    let lists = lists.map(|(_, block)| &heap.body::<HoldList>(block).unwrap().lock);
    let all = lists.chain(heap.arenas().map(|(_, arena)| &arena.lock));
    all.chain([&heap.header().parking_lock]).map(|lock| heap.offset_of(lock)).collect()
}

fn scribble(heap: &Heap, rng: &mut TestRng) {
    let (ranges, locks) = (bookkeeping(heap), locks(heap));
    for _ in 0..=rng.next_u32() % 4 {
        let range = &ranges[rng.next_u32() as usize % ranges.len()];
        let offset = (range.start + rng.next_u64() % (range.end - range.start)) / 4 * 4;
        // A lock that names a living process cannot be told from one whose owner is stopped.
        if !locks.contains(&offset) {
            let word = heap.at::<U32>(offset).unwrap();
            word.init(spoil(word.get(), rng));
        }
    }
}

fn read(value: Result<Value>) -> Result<()> {
    let Value::List(items) = value? else { return Ok(()) };
    let mut small = items.iter().filter_map(Value::as_tensor).filter(|t| t.layout.bytes() < BUDGET);
    small.try_for_each(|tensor| tensor.to_bytes().map(drop))
}

/// Says whether any call noticed the damage.
fn use_a_damaged_heap(seed: u32) -> bool {
    let (heap, queue, latest) = (home(), queue(), Latest::new(None).unwrap());
    let ring = Queue::builder().maxsize(1).drop_oldest().create().unwrap();
    let (small, large, brief) = (inline(1), attached(2), Deadline::immediate());
    heap.use_arena(2);
    [&large, &small].iter().for_each(|message| queue.put(message, NOW).unwrap());
    ring.put(&large, NOW).unwrap();
    latest.publish(&small).unwrap();
    queue.put(&Value::None, NOW).unwrap();
    let (chunk, anchor) = (chunk_in(&heap, 1 << 20), raw::anchor(&brief).unwrap());
    let inside = chunk.allocate_inside([256].into_iter(), &brief).unwrap().remove(0);
    let ticket = Ticket::issue(&inside, Keeper::Anchor(&anchor), &brief).unwrap();
    Ticket::issue(&inside, Keeper::Anchor(&anchor), &brief).unwrap();
    let die_in_a_step = || {
        let mut txn = inside.begin(&brief).unwrap();
        txn.attach(heap.member(), inside.index()).unwrap();
        raise_while_taking(&ring, 1, Signal::KILL);
    };
    assert!(!fork(die_in_a_step).finished());

    scribble(&heap, &mut seeded(seed));

    let outcomes = [
        read(queue.get(NOW)),
        queue.put(&large, NOW),
        ring.put(&small, NOW),
        read(queue.get(NOW)),
        queue.0.take(1, &brief).map(drop),
        read(latest.get(0, NOW).map(|(_, value)| value)),
        queue.get_many(9, NOW).and_then(|all| all.into_iter().map(Ok).try_for_each(read)),
        ticket.redeem_in(&heap, &brief).map(drop),
        chunk.allocate_inside([512].into_iter(), &brief).map(drop),
        heap.allocate_one(300_000, Kind::DATA, &brief).map(drop),
        raw::Event::create(&brief).map(|event| event.set()),
        {
            drop(anchor);
            heap.reap(&brief)
        },
        ring.0.shut_down(true, &brief),
        heap.trim(u64::MAX, (&brief).into(), &brief),
        heap.tidy(),
    ];
    HeapCensus::of(&heap);
    assert!(fork(|| {}).finished());
    outcomes.iter().any(|outcome| matches!(outcome, Err(Error::Corrupt(_))))
}

#[test]
fn scribbling_over_the_bookkeeping_never_crashes_or_hangs() {
    isolated(|| {
        // A trial that noticed says so by the way in which it ends.
        let goes_unnoticed = |&seed: &u32| {
            let trial = || {
                explain_failure(format!("with seed {seed}"));
                if use_a_damaged_heap(seed) {
                    raise(Signal::KILL);
                }
            };
            fork(trial).finished()
        };
        let noticed = TRIALS as usize - (0..TRIALS).filter(goes_unnoticed).count();
        assert!(noticed > TRIALS as usize / 10, "the damage mattered in only {noticed} trials");
    });
}

#[test]
fn a_damaged_message_is_reported_and_the_next_one_arrives() {
    isolated(|| {
        let (heap, queue) = (home(), queue());
        [1, 2].iter().for_each(|&id| queue.put(&attached(id), NOW).unwrap());
        let message = oldest(&queue);
        let manifest = message.offset.get() + message.view::<MessageView>().manifest_at.get();
        heap.at::<U32>(manifest).unwrap().init(u32::MAX);
        assert!(matches!(queue.get(NOW), Err(Error::Corrupt(_))));
        assert_eq!(drain(&queue), [2]);
    });
}

#[test]
fn a_copy_whose_size_is_damaged_is_not_read() {
    isolated(|| {
        let copy = block(70_000);
        copy.block().size.init(3 << 30);
        let opened = Memory::open_copy(
            copy.duplicate(&forever()).unwrap(),
            &mut Readers::One,
            crate::cuda::mapping::Protection::ReadWrite,
            &forever(),
        );
        assert!(matches!(opened, Err(Error::Corrupt(_))));
    });
}

#[test]
fn lists_that_go_round_in_circles_are_reported() {
    isolated(|| {
        let (heap, queue) = (home(), queue());
        [1, 2].iter().for_each(|&id| queue.put(&attached(id), NOW).unwrap());
        let first = queue.0.channel.state().messages.first.get();
        heap.hold(first).unwrap().next.init(first);
        assert_eq!(queue.get_many(9, NOW).unwrap().len(), 1);
        assert!(matches!(queue.get(NOW), Err(Error::Corrupt(_))));

        let block = block(20_000);
        block.block().link.init(block.index());
        heap.arena(arena_of_block(block.index())).unwrap().dying.init(block.index());
        assert!(matches!(heap.reap(&forever()), Err(Error::Corrupt(_))));
    });
}

#[test]
fn a_heap_of_another_layout_or_with_a_bad_header_is_refused() {
    isolated(|| {
        let heap = Heap::create(BUDGET).unwrap();
        let join = || Heap::join(descriptors_of(&heap), &forever()).err();
        for size in &heap.header().sizes {
            for (field, wrong) in [&size.blocks, &size.data]
                .into_iter()
                .flat_map(|field| [0, 1000, 1 << 16, 1 << 50, u64::MAX].map(|wrong| (field, wrong)))
            {
                let right = field.get();
                field.init(wrong);
                assert!(matches!(join(), Some(Error::Corrupt(_))), "{wrong} for {right}");
                field.init(right);
            }
        }
        assert!(join().is_none());
        for count in [0, 1, 65, u32::MAX] {
            heap.header().arenas.init(count);
            assert!(matches!(join(), Some(Error::Corrupt(_))), "{count} arenas");
        }
        heap.header().version.init(VERSION + 1);
        let refusal = join();
        assert!(
            matches!(refusal, Some(Error::Layout { ours: VERSION, theirs }) if theirs == VERSION + 1)
        );
        heap.header().magic.init(0);
        assert!(matches!(join(), Some(Error::Corrupt(_))));
    });
}
