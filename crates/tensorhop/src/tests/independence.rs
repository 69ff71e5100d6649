//! A stopped process delays only those who use a channel with it.

use std::time::Duration;

use rustix::process::Signal;

use super::faults::{at_each_point, settle};
use super::messages::*;
use super::processes::{LONG, fork, isolated, raise};
use crate::heap::audit::Tally;
use crate::heap::layout::arena_of_block;
use crate::shm::fields::U32;
use crate::shm::lock::Lock;
use crate::{Queue, Value};

const WAIT: Option<Duration> = Some(LONG);

/// One message of each form.
fn forms(id: i64) -> [Value; 3] {
    [inline(id), message(id, [copied(id, 20_000)]), attached(id)]
}

/// The words of the locks that a user of `queue` can have. A waiter leaves a mark in one.
fn lock_words(queue: &Queue) -> Vec<u32> {
    let heap = home();
    let word = |lock: &Lock| heap.at::<U32>(heap.offset_of(lock)).unwrap().get();
    let arenas = heap.arenas().map(|(_, arena)| word(&arena.lock));
    [word(&queue.0.channel.state().messages.lock)].into_iter().chain(arenas).collect()
}

#[test]
fn a_process_stopped_at_any_point_of_a_stream_delays_no_other_queue() {
    isolated(|| {
        let [stream, other, orders, answers] = [(); 4].map(|()| queue());
        let round_trip = || {
            orders.put(&true.into(), WAIT).unwrap();
            answers.get(WAIT).unwrap();
        };
        let sender = fork(|| {
            while orders.get(None).is_ok() {
                forms(1).iter().for_each(|message| other.put(message, WAIT).unwrap());
            }
        });
        let receiver = fork(|| {
            while let Ok(first) = other.get(None) {
                let all = [first, other.get(WAIT).unwrap(), other.get(WAIT).unwrap()];
                assert_eq!(all.map(|message| check(&message)), [1; 3]);
                answers.put(&true.into(), WAIT).unwrap();
            }
        });
        round_trip();
        // The stream's other end, which lives on so that it keeps its arena.
        let peer = fork(|| {
            forms(2).iter().for_each(|message| stream.put(message, NOW).unwrap());
            raise(Signal::STOP);
        });
        let peer = peer.stopped();
        let mut stopping = fork(|| {
            // In a steady stream, an arena has been chosen and has its pages.
            drop(block(200_000));
            at_each_point(|| raise(Signal::STOP));
            (0..3).for_each(|_| assert_eq!(check(&stream.get(NOW).unwrap()), 2));
            forms(3).iter().for_each(|message| stream.put(message, NOW).unwrap());
            flush(&home());
        });
        let mut stops_under_a_lock = 0;
        while let Some(stopped) = stopping.stopped_or_finished() {
            let before = lock_words(&stream);
            // It was the last to take a seat.
            let serial = home().seats().last().unwrap().serial();
            let is_its_own = |word: u32| word >> 1 == serial;
            round_trip();
            for (before, after) in before.into_iter().zip(lock_words(&stream)) {
                assert!(!is_its_own(before) || before == after, "somebody waited for its lock");
                stops_under_a_lock += u32::from(is_its_own(before));
            }
            stopping = stopped.signal(Signal::CONT);
        }
        assert!(stops_under_a_lock > 300, "it was stopped under only {stops_under_a_lock} locks");
        [&orders, &other].iter().for_each(|queue| queue.shutdown().unwrap());
        assert!(sender.finished() && receiver.finished() && peer.signal(Signal::CONT).finished());
        assert_eq!(drain(&stream), [3; 3]);
        drop((stream, other, orders, answers));
        assert_eq!(settle(&home()), Tally::IDLE);
    });
}

#[test]
fn a_sender_leaves_an_arena_whose_lock_a_stopped_process_has() {
    isolated(|| {
        let (heap, queue) = (home(), queue());
        let stop = || {
            let arenas = [0, arena_of_block(queue.0.channel.hold().index())];
            let _txns = arenas.map(|number| heap.begin(number, &forever()).unwrap());
            raise(Signal::STOP);
        };
        let owner = fork(stop).stopped();
        for message in forms(1).into_iter().chain([message(1, [copied(1, 5 << 20)])]) {
            queue.put(&message, WAIT).unwrap();
            assert_eq!(check(&queue.get(WAIT).unwrap()), 1);
        }
        assert!(!owner.signal(Signal::KILL).finished());
        drop(queue);
        assert_eq!(settle(&heap), Tally::IDLE);
    });
}
