//! Awkward hosts: stopped processes, threads that fork, and waits that must end.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::Signal;

use super::faults::settle;
use super::messages::*;
use super::processes::{BUDGET, Child, LONG, fork, isolated, raise, wait_until};
use crate::deadline::{Deadline, Runtime};
use crate::heap::Heap;
use crate::heap::audit::Tally;
use crate::heap::holds::list::Side;
use crate::heap::kind::Kind;
use crate::heap::layout::MAX_MEMBERS;
use crate::raw::{self, Channel, Failure, HeapCensus, Open, QueueOptions};
use crate::{Error, Latest, Queue, Result};

const SOON: Option<Duration> = Some(Duration::from_millis(10));

/// A process that is stopped with the locks of these channels, and of every arena that is in use.
fn stopped_lock_owner(channels: &[&Channel]) -> Child {
    let stop = || {
        let (heap, wait) = (home(), forever());
        let _arenas = Vec::from_iter(heap.arenas().map(|(n, _)| heap.begin(n, &wait).unwrap()));
        let lists = channels.iter().map(|it| it.hold().begin_list(Side::Adding, &wait).unwrap());
        let _lists = Vec::from_iter(lists);
        raise(Signal::STOP);
    };
    fork(stop).stopped()
}

/// Sets a flag on the way out, so that a failure ends the threads that watch it.
struct Finally<'a>(&'a AtomicBool);

impl Drop for Finally<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Repeats `background` on two other threads while `work` runs.
fn beside(background: impl Fn() + Sync, work: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _finally = Finally(&is_over);
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    background();
                }
            });
        }
        work();
    });
}

#[test]
fn timeouts_expire_and_drops_return_while_the_locks_owner_is_stopped() {
    isolated(|| {
        let (queue, latest, kept) = (queue(), Latest::new(None).unwrap(), attached(0));
        queue.put(&inline(1), NOW).unwrap();
        latest.publish(&inline(1)).unwrap();
        let large = home().allocate_one(1 << 20, Kind::DATA, &forever()).unwrap();
        let owner = stopped_lock_owner(&[&queue.0.channel, &latest.0.0]);
        assert!(matches!(queue.put(&inline(2), SOON), Err(Error::Full(_))));
        assert!(matches!(queue.get(SOON), Err(Error::Empty)));
        assert!(matches!(latest.get(0, SOON), Err(Error::Empty)));
        assert_eq!(queue.size().unwrap(), 1);
        drop((large, kept, latest));
        assert!(owner.signal(Signal::CONT).finished());
        assert_eq!(drain(&queue), [1]);
        drop(queue);
        assert_eq!(settle(&home()), Tally::IDLE);
    });
}

#[test]
fn a_message_is_put_back_without_waiting_for_a_stopped_process() {
    isolated(|| {
        let queue = queue();
        queue.put(&attached(1), NOW).unwrap();
        let taken = queue.0.take(1, &forever()).unwrap();
        let owner = stopped_lock_owner(&[&queue.0.channel]);
        let opened =
            queue.0.open_all(taken, |_| Err::<(), _>(Error::Stalled), |_| Failure::Transient);
        assert!(matches!(opened, Err(Error::Stalled)));
        assert!(!owner.signal(Signal::KILL).finished());
        assert_eq!(check(&queue.get(Some(LONG)).unwrap()), 1);
    });
}

#[test]
fn a_queue_emptied_by_a_step_that_will_be_undone_is_not_believed() {
    isolated(|| {
        let queue = Queue::builder().maxsize(1).create().unwrap();
        queue.put(&inline(1), NOW).unwrap();
        let die_while_taking = || raise_while_taking(&queue, 1, Signal::KILL);
        assert!(!fork(die_while_taking).finished());
        assert!(matches!(queue.put(&inline(2), NOW), Err(Error::Full(_))));
        assert!(!fork(die_while_taking).finished());
        assert_eq!(check(&queue.get(NOW).unwrap()), 1);
    });
}

#[test]
fn a_fork_while_other_threads_put_and_get_gives_a_working_child() {
    isolated(|| {
        let (busy, replies) = (queue(), queue());
        let churn = || {
            busy.put(&attached(7), None).unwrap();
            assert_eq!(check(&busy.get(None).unwrap()), 7);
        };
        beside(churn, || {
            for id in 0..100 {
                assert!(fork(|| replies.put(&attached(id), None).unwrap()).finished());
                assert_eq!(drain(&replies), [id]);
            }
        });
        drop((busy, replies));
        wait_until("the heap is empty", || settle(&home()) == Tally::IDLE);
    });
}

#[test]
fn a_fork_while_other_threads_make_heaps_leaves_them_sound() {
    isolated(|| {
        let make = || assert_eq!(Heap::create(BUDGET).unwrap().audit().blocks, 0);
        beside(make, || (0..200).for_each(|_| assert!(fork(|| {}).finished())));
    });
}

#[test]
fn the_seats_of_the_dead_are_taken_again_and_those_of_the_living_are_not() {
    isolated(|| {
        let heap = home();
        let living = heap.proxy(&forever()).unwrap();
        for _ in 0..MAX_MEMBERS + 10 {
            heap.proxy(&forever()).unwrap();
        }
        assert_eq!(settle(&heap), Tally { members: 2, ..Tally::IDLE });
        drop(living);
        assert_eq!(settle(&heap).members, 1);
    });
}

#[test]
fn fork_handlers_that_were_added_twice_run_once() {
    isolated(|| {
        let heap = home();
        crate::sys::fork::add_handlers();
        assert!(fork(|| assert_eq!(heap.audit().members, 2)).finished());
        assert_eq!(settle(&heap), Tally::IDLE);
    });
}

#[test]
fn a_waiter_sleeps_and_a_signal_handler_ends_its_wait() {
    struct Interrupts(Cell<u32>);
    impl Runtime for Interrupts {
        fn detach(&self, work: &mut (dyn FnMut() + Send)) {
            work();
        }

        fn check_signals(&self) -> Result<()> {
            self.0.set(self.0.get() + 1);
            if self.0.get() < 3 { Ok(()) } else { Err(Error::Interrupted) }
        }
    }
    fn assert_interrupted<T>(wait: impl FnOnce(&Deadline<'_>) -> Result<T>) {
        let waited = wait(&Deadline::new(None, &Interrupts(Cell::new(0))));
        assert!(matches!(waited, Err(Error::Interrupted)));
    }
    isolated(|| {
        let (heap, queue) = (home(), queue());
        let waiter = fork(|| drop(queue.get(None)));
        wait_until("the waiter is asleep", || {
            HeapCensus::of(&heap).processes.iter().any(|process| !process.waits.is_empty())
                && waiter.is_asleep()
        });
        assert!(!waiter.signal(Signal::KILL).finished());
        let (latest, event) = (Latest::new(None).unwrap(), raw::Event::create(&forever()).unwrap());
        assert_interrupted(|deadline| queue.0.take(1, deadline));
        assert_interrupted(|deadline| latest.0.get(0, deadline));
        assert_interrupted(|deadline| event.wait(deadline));
        assert_interrupted(|deadline| heap.allocate_one(BUDGET, Kind::DATA, deadline));
        let owner = stopped_lock_owner(&[]);
        assert_interrupted(|deadline| heap.begin(0, deadline).map(drop));
        assert!(owner.signal(Signal::CONT).finished());
    });
}

#[test]
fn discarded_messages_leave_no_task_to_wait_for() {
    isolated(|| {
        let options = QueueOptions {
            maxsize: 3000,
            drop_oldest: true,
            count_tasks: true,
            ..QueueOptions::default()
        };
        let queue = Queue(raw::Queue::create(options, raw::Naming::None, &forever()).unwrap());
        (0..3001).for_each(|id| queue.put(&inline(id), NOW).unwrap());
        assert!(matches!(queue.0.join(&Deadline::immediate()), Err(Error::Empty)));
        queue.0.shut_down(true, &forever()).unwrap();
        queue.0.join(&Deadline::immediate()).unwrap();
        assert_eq!(home().audit().blocks, 1);
    });
}

#[test]
fn no_descriptor_takes_the_number_of_a_closed_standard_stream() {
    isolated(|| {
        let without_streams = || {
            // SAFETY: this child uses neither again.
            [0, 1].into_iter().for_each(|fd| unsafe { rustix::io::close(fd) });
            let _child_keeper = raw::ChildKeeper::new(home(), &forever()).unwrap();
            for fd in [0, 1] {
                assert!(std::fs::read_link(format!("/proc/self/fd/{fd}")).is_err(), "{fd} is open");
            }
        };
        assert!(fork(without_streams).finished());
    });
}
