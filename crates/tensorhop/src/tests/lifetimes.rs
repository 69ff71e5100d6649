//! Memory stays while anything can reach it, and goes when nothing can.

use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;
use std::thread;

use rustix::process::Signal;

use super::faults::{at_each_point, settle, without_janitor};
use super::messages::*;
use super::processes::{BUDGET, count_heap_mappings, fork, isolated, raise, wait_until};
use crate::heap::audit::Tally;
use crate::heap::kind::Kind;
use crate::heap::layout::arena_of_hold;
use crate::heap::{BATCH, Heap};
use crate::raw::{Keeper, Ticket};
use crate::shm::txn::Wait;
use crate::{Error, Queue};

fn count_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_message_outlives_its_sender() {
    isolated(|| {
        let queue = queue();
        let put_and_die = || {
            queue.put(&attached(1), None).unwrap();
            raise(Signal::KILL);
        };
        assert!(!fork(put_and_die).finished());
        assert_eq!(drain(&queue), [1]);
    });
}

#[test]
fn a_forked_child_keeps_what_its_parent_drops() {
    isolated(|| {
        let (go, kept) = (queue(), message(1, [shared_in(&home(), 1)]));
        let child = fork(|| {
            go.get(None).unwrap();
            assert_eq!(check(&kept), 1);
        });
        drop(kept);
        settle(&home());
        overwrite_free_memory(&home());
        go.put(&true.into(), NOW).unwrap();
        assert!(child.finished());
        drop(go);
        assert_eq!(settle(&home()), Tally::IDLE);
    });
}

#[test]
fn a_far_tensor_survives_a_sender_killed_while_dropping_its_message() {
    isolated(|| {
        let (near, far) = (home(), Heap::create(BUDGET).unwrap());
        let (queue, other) = (queue(), queue());
        queue.put(&message(1, [shared_in(&far, 1)]), NOW).unwrap();
        let stop_while_dropping = || {
            let first = queue.0.channel.state().messages.first.get();
            let mut txn = near.begin(arena_of_hold(first), &forever()).unwrap();
            txn.detach(first).unwrap();
            raise(Signal::STOP);
        };
        let sender = fork(stop_while_dropping).stopped();
        // Several rounds of the janitor, which looks for the bridge's messages that are gone.
        for _ in 0..2 {
            let probed_at = far.header().probed_at.get();
            crate::heap::upkeep::CHORE.request();
            wait_until("the janitor has been round", || far.header().probed_at.get() != probed_at);
        }
        assert!(!sender.signal(Signal::KILL).finished());
        other.put(&message(2, [shared_in(&far, 2)]), NOW).unwrap();
        settle(&far);
        overwrite_free_memory(&far);
        assert_eq!((drain(&queue), drain(&other)), (vec![1], vec![2]));
    });
}

#[test]
fn a_stale_ticket_never_takes_a_hold_that_a_queue_tagged() {
    isolated(|| {
        let (heap, queue, block) = (home(), queue(), block(20_000));
        let ticket = Ticket::issue(&block, Keeper::Sender, &forever()).unwrap();
        assert_eq!(ticket.redeem_in(&heap, &forever()).unwrap().id(), block.id());
        assert!(matches!(ticket.redeem_in(&heap, &forever()), Err(Error::Gone(_))));

        queue.put(&inline(1), NOW).unwrap();
        let record = queue.0.channel.state().messages.first.get();
        assert_eq!(ticket.to_bytes()[4..8], record.to_ne_bytes(), "the record was not used again");
        let tag = heap.hold(record).unwrap().tag.get().to_ne_bytes();
        let with_that_tag = Ticket::parse(&[&ticket.to_bytes()[..16], &tag].concat()).unwrap();
        for ticket in [ticket, with_that_tag] {
            assert!(matches!(ticket.redeem_in(&heap, &forever()), Err(Error::Gone(_))));
        }
        assert_eq!(drain(&queue), [1]);
    });
}

#[test]
fn a_long_abandoned_queue_is_freed_with_no_further_call() {
    isolated(|| {
        let (heap, queue) = (home(), Queue::builder().create().unwrap());
        (0..5 * BATCH as i64).for_each(|id| queue.put(&id.into(), NOW).unwrap());
        drop(queue);
        wait_until("the janitor has freed it", || {
            // As in a family in which it is always another's turn to look for the dead.
            heap.header().probed_at.init(crate::sys::millis());
            heap.used() == 0
        });
    });
}

#[test]
fn small_blocks_do_not_pile_up_after_their_arenas_lock_was_once_taken() {
    isolated(|| {
        without_janitor();
        let (heap, mut blocks) =
            (home(), in_arena(1, || Vec::from_iter((0..400).map(|_| block(4096)))));
        let stop = || {
            let _txn = heap.begin(1, &forever()).unwrap();
            raise(Signal::STOP);
        };
        let owner = fork(stop).stopped();
        blocks.truncate(300);
        assert!(owner.signal(Signal::CONT).finished());
        blocks.clear();
        let own = heap.holds().filter(|&(owner, _)| owner == heap.member()).count();
        assert!(own <= 32, "{own} dropped blocks are still held");
    });
}

#[test]
fn what_an_allocation_finds_dying_is_freed_with_no_further_call() {
    isolated(|| {
        let (heap, queue) = (home(), in_arena(1, queue));
        in_arena(2, || queue.put(&inline(1), NOW).unwrap());
        // As a process leaves it that has done its share of the work.
        let mut txn = heap.begin(1, &forever()).unwrap();
        txn.detach(heap.holds_of(1, 0).find(|(_, it)| it.owner.get() != 0).unwrap().0).unwrap();
        txn.commit();
        drop(txn);
        std::mem::forget((queue, in_arena(1, || block(64))));
        wait_until("the message is freed", || heap.used() == 64);
    });
}

#[test]
fn trimmed_pages_go_back_to_the_system() {
    isolated(|| {
        let heap = home();
        let file =
            std::fs::File::from(heap.descriptors().unwrap()[0].try_clone_to_owned().unwrap());
        let resident = || file.metadata().unwrap().blocks() * 512;
        let block = heap.allocate_one(BUDGET, Kind::DATA, &forever()).unwrap();
        let full = resident();
        drop(block);
        trim(&heap, u64::MAX);
        assert!(resident() + BUDGET / 2 <= full, "{} of {full} bytes are left", resident());
    });
}

#[test]
fn descriptors_and_mappings_do_not_grow_with_tensors_and_go_with_the_heap() {
    isolated(|| {
        let count = || (count_descriptors(), count_heap_mappings());
        let (before, heap) = (count(), Heap::create(BUDGET).unwrap());
        drop(shared_in(&heap, 1));
        let (with_heap, tensors) =
            (count(), Vec::from_iter((0..5000).map(|_| shared_in(&heap, 1))));
        assert_eq!(count(), with_heap);
        drop((tensors, heap));
        wait_until("the heap is closed", || count() == before);
    });
}

#[test]
fn freeing_everything_includes_what_another_thread_has_begun_to_free() {
    isolated(|| {
        without_janitor();
        let heap = Heap::create(BUDGET).unwrap();
        drop([(); 3].map(|()| heap.allocate_one(64, Kind::DATA, &forever()).unwrap()));
        assert_eq!(heap.used(), 3 * 64, "small blocks linger");

        let (shared, (values, seen)) = (heap.clone(), mpsc::channel());
        at_each_point(move || {
            let free = || shared.free_everything(Wait::BARELY).ok().map(|()| shared.used());
            values.send(thread::scope(|scope| scope.spawn(free).join().unwrap())).unwrap();
        });
        flush(&heap);
        at_each_point(|| {});
        let seen = Vec::from_iter(seen);
        assert!(!seen.is_empty() && seen.iter().flatten().all(|&used| used == 0), "{seen:?}");
    });
}

#[test]
fn members_that_have_ended_soon_leave_their_cores_to_those_who_ask() {
    isolated(|| {
        without_janitor();
        let heap = home();
        (0..=crate::sys::limits::cores()).for_each(|_| assert!(fork(|| {}).finished()));
        wait_until("a core for each", || heap.has_a_core_each());
    });
}
