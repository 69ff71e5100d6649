//! A process is killed at every store of every kind of transaction.

use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use super::faults::{at_every_point, settle};
use super::messages::*;
use super::processes::{BUDGET, close_descriptors, fork, raise};
use crate::heap::audit::Tally;
use crate::heap::kind::{HAS_TAKER, Kind};
use crate::heap::layout::{MAX_MEMBERS, Taken, arena_of_block};
use crate::heap::members::membership::IMMORTAL;
use crate::heap::{BATCH, Heap, LARGE_BLOCK};
use crate::message::header::MESSAGE;
use crate::raw::{self, Delivery, Failure, Keeper, Open, QueueOptions, Ticket};
use crate::sys::mapping::page_size;
use crate::{Error, Latest, Queue, Tensor, Value};

/// A finished call must have had its effect, and one cut short all of it or none.
#[track_caller]
fn assert_all_or_nothing(found: &[i64], has_finished: bool, before: &[i64], after: &[i64]) {
    assert!(found == after || (!has_finished && found == before), "found {found:?}");
}

/// A message of a copy and of `shared`, which are both attachments.
fn with_shared(id: i64, shared: Tensor) -> Value {
    message(id, [copied(id, 2000), shared])
}

/// A queue in arena 1, with one such message in arena 2, whose shared tensor is in arena 3.
fn spread_over_arenas(queue: impl FnOnce() -> Queue, id: i64) -> Queue {
    let (queue, shared) = (in_arena(1, queue), in_arena(3, || shared_in(&home(), id)));
    let queue = in_arena(2, || filled(queue, [with_shared(id, shared)]));
    flush(&home());
    queue
}

/// Gives an arena pages, so that a victim's points are not those of growing it.
fn warm(arena: usize) {
    drop(in_arena(arena, || block(20_000)));
}

#[test]
fn allocating_with_growth() {
    at_every_point(|trial| {
        let _neighbour = block(100);
        trial.kill_during(|| {
            let wanted = [(64, Kind::DATA), (300_000, Kind::DATA)];
            std::mem::forget(home().allocate(&wanted, &forever()).unwrap());
        });
        // It fits only if the dead one's reservation comes back.
        drop(block(BUDGET - 2 * page_size()));
    });
}

#[test]
fn allocating_huge_pages() {
    at_every_point(|trial| {
        let _neighbour = in_arena(0, || block(100));
        trial.kill_during(|| std::mem::forget(block(LARGE_BLOCK + 1)));
        drop(block(BUDGET - 2 * page_size()));
    });
}

#[test]
fn allocating_what_another_arena_must_give_up() {
    at_every_point(|trial| {
        let heap = Heap::create(1 << 20).unwrap();
        let allocate = |arena, size| {
            heap.use_arena(arena);
            heap.allocate_one(size, Kind::DATA, &forever()).unwrap()
        };
        drop([allocate(1, 400 << 10), allocate(2, 400 << 10)]);
        trial.kill_during(|| std::mem::forget(allocate(2, 900 << 10)));
        drop(allocate(1, 1 << 20));
        assert_eq!(settle(&heap), Tally::IDLE);
    });
}

#[test]
fn allocating_in_a_chunk() {
    at_every_point(|trial| {
        warm(1);
        trial.kill_during(|| {
            let chunk = in_arena(1, || chunk_in(&home(), 1 << 20));
            let inside = chunk.allocate_inside([256, 4096].into_iter(), &forever()).unwrap();
            assert_eq!(inside.len(), 2);
            drop((chunk, inside));
        });
    });
}

#[test]
fn releasing_between_free_neighbours() {
    at_every_point(|trial| {
        let (heap, queue) = (home(), filled(queue(), [inline(1)]));
        trial.victim(|| {
            let [left, middle, right, end] = [20_000; 4].map(block);
            drop((left, right));
            trial.arm();
            drop(middle);
            assert!(heap.used() < 40_000);
            std::mem::forget(end);
        });
        assert_eq!(drain(&queue), [1]);
    });
}

#[test]
fn trimming() {
    at_every_point(|trial| {
        let (heap, queue) = (home(), filled(queue(), [inline(1)]));
        drop(in_arena(2, || block(1 << 20)));
        queue.put(&inline(2), NOW).unwrap();
        if trial.kill_during(|| trim(&heap, u64::MAX)) {
            assert!(heap.committed() <= 4 * page_size());
        }
        assert_eq!(drain(&queue), [1, 2]);
    });
}

#[test]
fn putting_an_inline_message() {
    at_every_point(|trial| {
        let queue = filled(queue(), [inline(1)]);
        let has_finished = trial.kill_during(|| queue.put(&inline(2), None).unwrap());
        queue.put(&inline(3), NOW).unwrap();
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 3], &[1, 2, 3]);
    });
}

#[test]
fn putting_a_message_with_attachments() {
    at_every_point(|trial| {
        let (queue, message) = (filled(queue(), [inline(1)]), attached(2));
        let has_finished = trial.kill_during(|| in_arena(1, || queue.put(&message, None).unwrap()));
        drop(message);
        queue.put(&inline(3), NOW).unwrap();
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 3], &[1, 2, 3]);
    });
}

#[test]
fn putting_with_attachments_in_other_arenas() {
    at_every_point(|trial| {
        let queue = spread_over_arenas(queue, 1);
        let message = with_shared(2, in_arena(3, || shared_in(&home(), 2)));
        let has_finished = trial.kill_during(|| in_arena(2, || queue.put(&message, None).unwrap()));
        drop(message);
        assert_all_or_nothing(&in_arena(1, || drain(&queue)), has_finished, &[1], &[1, 2]);
    });
}

#[test]
fn putting_and_dropping_the_oldest() {
    at_every_point(|trial| {
        let ring = || Queue::builder().maxsize(2).drop_oldest().create().unwrap();
        let queue = filled(spread_over_arenas(ring, 1), [inline(2)]);
        let has_finished = trial.kill_during(|| {
            in_arena(1, || queue.put(&inline(3), None).unwrap());
        });
        let ids = drain(&queue);
        assert_all_or_nothing(&ids, has_finished, &[1, 2], &[2, 3]);
        assert_eq!(queue.dropped(), u64::from(ids == [2, 3]));
    });
}

#[test]
fn putting_and_taking_under_a_limit_on_bytes() {
    let sized = |id, len| message(id, [copied(id, len)]);
    let len_of = |id: &i64| if *id == 4 { 2000 } else { 1000 };
    at_every_point(|trial| {
        let ring = Queue::builder().maxbytes(3000).drop_oldest().create().unwrap();
        let queue = filled(ring, [1, 2, 3].map(|id| sized(id, 1000)));
        let has_finished = trial.kill_during(|| {
            queue.put(&sized(4, 2000), None).unwrap();
            std::mem::forget(queue.get(None).unwrap());
        });
        // Taking the lock undoes a step that was cut short.
        queue.size().unwrap();
        let (counted, ids) = (queue.0.channel.bytes(), drain(&queue));
        let cut_short: [&[i64]; 3] = [&[1, 2, 3], &[2, 3], &[3, 4]];
        assert!(ids == [4] || !has_finished && cut_short.contains(&&*ids), "found {ids:?}");
        assert_eq!((counted, queue.0.channel.bytes()), (ids.iter().map(len_of).sum(), 0));
    });
}

#[test]
fn putting_a_tensor_of_another_heap() {
    at_every_point(|trial| {
        let (queue, far) = (queue(), Heap::create(BUDGET).unwrap());
        let message = message(1, [shared_in(&far, 1)]);
        let has_finished = trial.kill_during(|| in_arena(1, || queue.put(&message, None).unwrap()));
        drop(message);
        settle(&far);
        overwrite_free_memory(&far);
        assert_all_or_nothing(&drain(&queue), has_finished, &[], &[1]);
        settle(&home());
        assert_eq!(settle(&far), Tally::IDLE);
    });
}

#[test]
fn getting_a_tensor_of_another_heap() {
    at_every_point(|trial| {
        let (queue, far) = (queue(), Heap::create(BUDGET).unwrap());
        let send = |id| queue.put(&message(id, [shared_in(&far, id)]), None).unwrap();
        assert!(fork(|| (1..=2).for_each(send)).finished());
        let has_finished = trial.kill_during(|| assert_eq!(check(&queue.get(None).unwrap()), 1));
        settle(&home());
        settle(&far);
        overwrite_free_memory(&far);
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 2], &[2]);
        settle(&home());
        assert_eq!(settle(&far), Tally::IDLE);
    });
}

#[test]
fn getting() {
    at_every_point(|trial| {
        let queue = filled(queue(), [attached(1), inline(2)]);
        let has_finished = trial.kill_during(|| assert_eq!(check(&queue.get(None).unwrap()), 1));
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 2], &[2]);
    });
}

#[test]
fn getting_with_attachments_in_other_arenas() {
    at_every_point(|trial| {
        let queue = filled(spread_over_arenas(queue, 1), [inline(2)]);
        let has_finished = trial.kill_during(|| {
            assert_eq!(in_arena(4, || check(&queue.get(None).unwrap())), 1);
            flush(&home());
        });
        // Here a survivor repairs the queue, where in other scenarios the reaper does.
        queue.put(&inline(3), NOW).unwrap();
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 2, 3], &[2, 3]);
    });
}

#[test]
fn getting_more_than_a_batch() {
    at_every_point(|trial| {
        let (queue, count) = (queue(), BATCH as i64 + 3);
        (1..=count).for_each(|id| queue.put(&message(id, []), NOW).unwrap());
        let has_finished = trial.victim(|| {
            let same = raw::Queue::attach(queue.0.channel.hold().clone()).unwrap();
            trial.arm_once(move || same.channel.state().messages.len.get() <= 4);
            let taken = queue.0.take(BATCH + 2, &forever()).unwrap();
            assert!(taken.iter().map(|it| it.header.sequence).eq(1..=BATCH as u64 + 2));
            std::mem::forget(taken);
        });
        settle(&home());
        let left = drain(&queue);
        let last_taken = count - left.len() as i64;
        assert!(last_taken == count - 1 || !has_finished && last_taken >= count - 5);
        assert_eq!(left, Vec::from_iter(last_taken + 1..=count));
    });
}

#[test]
fn putting_back_after_a_failed_open() {
    at_every_point(|trial| {
        let queue = filled(spread_over_arenas(queue, 1), [inline(2), inline(3)]);
        let has_finished = trial.kill_during(|| {
            let taken = queue.0.take(2, &forever()).unwrap();
            let fail =
                |it: &mut Delivery| it.open(&forever()).and(Err::<(), _>(Error::Interrupted));
            let judge = |_: &Error| Failure::Interruption { tolerated: 1 };
            assert!(queue.0.open_all(taken, fail, judge).is_err());
            assert_eq!(raw::reports(), [""; 0]);
        });
        match drain(&queue)[..] {
            [1, 2, 3] => {}
            [2, 3] | [3] => assert!(!has_finished),
            ref other => panic!("found {other:?}"),
        }
    });
}

#[test]
fn changing_a_queue_whose_descriptor_is_polled() {
    at_every_point(|trial| {
        let queue = queue();
        let fd = queue.0.fd(&forever()).unwrap();
        let is_readable =
            || poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Default::default())) == Ok(1);
        trial.kill_during(|| {
            queue.put(&inline(1), None).unwrap();
            let (taken, fail) =
                (queue.0.take(1, &forever()).unwrap(), |_: &mut _| Err::<(), _>(()));
            assert!(queue.0.open_all(taken, fail, |()| Failure::Transient).is_err());
            queue.get(None).unwrap();
        });
        // Before any survivor has touched the queue, as for a reader that sleeps in `poll`.
        let was_announced = is_readable();
        settle(&home());
        assert!(drain(&queue).is_empty() || was_announced);
        assert!(!is_readable());
    });
}

#[test]
fn finishing_a_task_and_shutting_down() {
    at_every_point(|trial| {
        let options = QueueOptions { count_tasks: true, ..QueueOptions::default() };
        let queue = Queue(raw::Queue::create(options, raw::Naming::None, &forever()).unwrap());
        let queue = filled(queue, [1, 2, 3].map(inline));
        queue.get(NOW).unwrap();
        let has_finished = trial.kill_during(|| {
            queue.0.task_done(&forever()).unwrap();
            queue.0.shut_down(true, &forever()).unwrap();
        });
        let left = drain(&queue);
        assert!([2, 3].ends_with(&left) && (left.is_empty() || !has_finished), "{left:?}");
        let unfinished = (0..).find(|_| queue.0.task_done(&forever()).is_err()).unwrap();
        assert!(unfinished == left.len() || (unfinished, left.len()) == (3, 2), "{unfinished}");
    });
}

/// A value that is too large to lie in its message's block.
fn large(id: i64) -> Value {
    message(id, [copied(id, 200), copied(id, 66_000)])
}

#[test]
fn publishing() {
    at_every_point(|trial| {
        let latest = Latest::new(None).unwrap();
        in_arena(2, || latest.publish(&large(1)).unwrap());
        let has_finished = trial.kill_during(|| {
            assert_eq!(in_arena(1, || latest.publish(&inline(2)).unwrap()), 2);
        });
        settle(&home());
        overwrite_free_memory(&home());
        let (version, value) = latest.get(0, NOW).unwrap();
        assert_all_or_nothing(&[version as i64, check(&value)], has_finished, &[1, 1], &[2, 2]);
        assert_eq!(latest.publish(&inline(3)).unwrap(), version + 1);
    });
}

#[test]
fn reading_the_latest() {
    at_every_point(|trial| {
        let latest = Latest::new(None).unwrap();
        in_arena(2, || latest.publish(&large(1)).unwrap());
        trial.kill_during(|| assert_eq!(check(&latest.get(0, None).unwrap().1), 1));
        settle(&home());
        overwrite_free_memory(&home());
        assert_eq!(check(&latest.get(0, NOW).unwrap().1), 1);
    });
}

#[test]
fn making_and_abandoning_a_queue() {
    at_every_point(|trial| {
        warm(1);
        trial.kill_during(|| drop(in_arena(1, || filled(queue(), [inline(1)]))));
    });
}

#[test]
fn abandoning_a_queue_with_messages_in_other_arenas() {
    at_every_point(|trial| {
        let heap = home();
        trial.victim(|| {
            let queue = spread_over_arenas(queue, 1);
            trial.arm();
            drop(queue);
            assert_eq!(heap.used(), 0);
        });
    });
}

#[test]
fn joining() {
    at_every_point(|trial| {
        let mut heap = Some(Heap::create(BUDGET).unwrap());
        let fds = descriptors_of(heap.as_ref().unwrap());
        trial.victim(|| {
            heap = None;
            trial.arm();
            Heap::join(fds, &forever()).unwrap();
        });
        assert_eq!(settle(&heap.unwrap()), Tally::IDLE);
    });
}

#[test]
fn joining_when_every_seat_is_taken() {
    /// Stands in for the living with members that are never reaped, or with 0 takes those away.
    fn occupy_from(first: usize, heap: &Heap, state: u64) {
        heap.header().seats_used.init(MAX_MEMBERS as u32);
        for (seat, serial) in heap.seats()[first..].iter().zip(1000..) {
            seat.occupant.init(if state == 0 { 0 } else { serial << 32 | state });
        }
    }
    at_every_point(|trial| {
        let mut heap = Some(Heap::create(BUDGET).unwrap());
        let fds = descriptors_of(heap.as_ref().unwrap());
        trial.victim(|| {
            let inherited = heap.take().unwrap();
            let die_with_a_message = || {
                let allocate = |arena, kind| {
                    inherited.use_arena(arena);
                    inherited.allocate_one(64, kind, &forever()).unwrap()
                };
                let mut message = allocate(1, MESSAGE);
                message.reserve_attachments(1).unwrap();
                message.attach_hold(0, allocate(2, Kind::DATA)).unwrap();
                raise(Signal::KILL);
            };
            assert!(!fork(die_with_a_message).finished());
            occupy_from(3, &inherited, IMMORTAL);
            drop(inherited);
            trial.arm();
            Heap::join(fds, &forever()).unwrap();
        });
        let heap = heap.unwrap();
        occupy_from(3, &heap, 0);
        assert_eq!(settle(&heap), Tally::IDLE);
    });
}

#[test]
fn forking() {
    at_every_point(|trial| {
        let queue = filled(queue(), [inline(1)]);
        queue.put(&with_shared(2, in_arena(2, || shared_in(&home(), 2))), NOW).unwrap();
        let kept = queue.get_many(2, NOW).unwrap().remove(1);
        queue.put(&inline(1), NOW).unwrap();
        trial.kill_during(|| assert!(fork(|| assert_eq!(check(&kept), 2)).finished()));
        assert_eq!((drain(&queue), check(&kept)), (vec![1], 2));
    });
}

#[test]
fn forking_with_received_copies_to_give_back() {
    at_every_point(|trial| {
        let queue = filled(queue(), [message(1, [copied(1, 3000), copied(1, 70_000)]), inline(2)]);
        trial.victim(|| {
            let received = queue.get(NOW).unwrap();
            trial.arm();
            assert!(fork(|| assert_eq!(check(&received), 1)).finished());
        });
        assert_eq!(drain(&queue), [2]);
    });
}

#[test]
fn forking_and_putting_with_closed_descriptors() {
    at_every_point(|trial| {
        let queue = filled(queue(), [inline(1)]);
        let has_finished = trial.victim(|| {
            close_descriptors();
            let put = || {
                trial.arm();
                queue.put(&attached(2), None).unwrap();
            };
            let has_finished = fork(put).finished();
            // Neither has a descriptor, so only its pid can show that the child has left its locks.
            queue.put(&inline(3), None).unwrap();
            if !has_finished {
                raise(Signal::KILL);
            }
        });
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 3], &[1, 2, 3]);
    });
}

#[test]
fn issuing_and_redeeming_tickets() {
    at_every_point(|trial| {
        let (heap, anchor) = (home(), raw::anchor(&forever()).unwrap());
        let issue = || Ticket::issue(&block(64), Keeper::Anchor(&anchor), &forever()).unwrap();
        let ticket = in_arena(2, issue);
        let has_finished = trial.kill_during(|| {
            let hold = ticket.redeem_in(&heap, &forever()).unwrap();
            let child_keeper = raw::ChildKeeper::new(heap.clone(), &forever()).unwrap();
            for keeper in [Keeper::Sender, Keeper::Anchor(&anchor), Keeper::Child(&child_keeper)] {
                Ticket::issue(&hold, keeper, &forever()).unwrap();
            }
        });
        settle(&heap);
        match ticket.redeem_in(&heap, &forever()) {
            Ok(hold) => assert!(!has_finished && hold.block().refs.get() == 1),
            Err(error) => assert!(matches!(error, Error::Gone(_)), "{error}"),
        }
    });
}

#[test]
fn abandoning_an_anchor() {
    at_every_point(|trial| {
        let (heap, kept, anchor) = (home(), block(64), raw::anchor(&forever()).unwrap());
        let ticket = Ticket::issue(&kept, Keeper::Anchor(&anchor), &forever()).unwrap();
        let has_finished = trial.victim(|| {
            let anchor = in_arena(2, || raw::anchor(&forever()).unwrap());
            for hold in [&kept, &in_arena(3, || block(20_000))] {
                Ticket::issue(hold, Keeper::Anchor(&anchor), &forever()).unwrap();
            }
            trial.arm();
            drop(anchor);
            heap.reap(&forever()).unwrap();
        });
        assert!(!has_finished || heap.used() == 64);
        assert_eq!(settle(&heap), Tally { members: 1, blocks: 2, holds: 3, used: 64 });
        assert_eq!(ticket.redeem_in(&heap, &forever()).unwrap().id(), kept.id());
    });
}

#[test]
fn reaping() {
    at_every_point(|trial| {
        let (heap, kept) = (home(), filled(queue(), [inline(1)]));
        trial.victim(|| {
            let die_with_a_queue = || {
                let _queue = spread_over_arenas(queue, 2);
                raise(Signal::KILL);
            };
            let used = heap.used();
            assert!(!fork(die_with_a_queue).finished());
            assert!(heap.used() > used);
            trial.arm();
            heap.reap(&forever()).unwrap();
            assert_eq!(heap.used(), used);
        });
        assert_eq!(drain(&kept), [1]);
    });
}

#[test]
fn reaping_one_that_died_in_a_step_with_a_lock_and_an_anchor() {
    at_every_point(|trial| {
        let (heap, queue) = (home(), filled(queue(), [inline(1), inline(2)]));
        let lock = heap.allocate_bare(Kind::new(255, HAS_TAKER), &forever()).unwrap();
        let taker = &lock.block().view::<Taken>().by;
        let die = || {
            let anchor = in_arena(2, || raw::anchor(&forever()).unwrap());
            Ticket::issue(&lock, Keeper::Anchor(&anchor), &forever()).unwrap();
            taker.0.store(heap.member(), Relaxed);
            let mut txn = heap.begin(arena_of_block(lock.index()), &forever()).unwrap();
            txn.attach(heap.member(), lock.index()).unwrap();
            raise_while_taking(&queue, 2, Signal::KILL);
        };
        trial.victim(|| {
            assert!(!fork(die).finished());
            trial.arm();
            heap.reap(&forever()).unwrap();
        });
        assert_eq!(drain(&queue), [1, 2]);
        assert_eq!((taker.get(), lock.block().refs.get()), (Taken::BY_THE_KILLED, 1));
    });
}

#[test]
fn recovering_from_another_death() {
    at_every_point(|trial| {
        let queue = filled(queue(), [1, 2, 3, 4].map(inline));
        let has_finished = trial.victim(|| {
            assert!(!fork(|| raise_while_taking(&queue, 3, Signal::KILL)).finished());
            trial.arm();
            // A put writes the other log than the one that it has to undo.
            in_arena(1, || queue.put(&inline(5), None).unwrap());
        });
        assert_all_or_nothing(&drain(&queue), has_finished, &[1, 2, 3, 4], &[1, 2, 3, 4, 5]);
    });
}
