//! A process is killed at every store of each change to a topic, and stopped with its lock.

use std::time::Duration;

use rustix::process::Signal;

use super::faults::at_every_point;
use super::messages::*;
use super::processes::{fork, isolated, raise};
use crate::heap::holds::list::Side;
use crate::{Bound, Error, Subscription, Topic};

fn bound(maxsize: u32, maxbytes: u64, drop_oldest: bool) -> Bound {
    Bound { maxsize, maxbytes, drop_oldest }
}

fn topic_with<const N: usize>(bounds: [Bound; N]) -> (Topic, [Subscription; N]) {
    let topic = Topic::new(None).unwrap();
    let subscriptions = bounds.map(|bound| topic.subscribe(bound).unwrap());
    (topic, subscriptions)
}

/// Takes and checks every message, after the memory of the dead has been used for something else.
fn rest_of(subscription: &Subscription) -> Vec<i64> {
    let take = || match subscription.get(NOW) {
        Err(Error::Empty | Error::ShutDown) => None,
        other => Some(check(&other.unwrap())),
    };
    // The first comes before the reaper, which would undo the victim's step for it.
    let first = take();
    home().reap(&forever()).unwrap();
    overwrite_free_memory(&home());
    let ids = first.into_iter().chain(std::iter::from_fn(take)).collect();
    assert_eq!(subscription.0.bytes(&forever()).unwrap(), 0);
    ids
}

fn assert_is_idle(topic: &Topic, subscribers: usize) {
    assert_eq!(topic.subscribers(), subscribers);
    assert_eq!(topic.0.channel.state().messages.len.get(), 0, "a message is still listed");
}

#[test]
fn a_publisher_reaches_all_or_none() {
    at_every_point(|trial| {
        let (topic, [behind, level]) = topic_with([Bound::default(), bound(1, 1 << 20, false)]);
        topic.publish(&inline(1), NOW).unwrap();
        assert_eq!(rest_of(&level), [1]);
        let publish = || assert_eq!(topic.publish(&attached(2), NOW).unwrap(), 2);
        let has_finished = trial.kill_during(|| in_arena(2, publish));
        let got = rest_of(&level);
        assert!(got == [2] || got.is_empty() && !has_finished, "{got:?}");
        assert_eq!(topic.publish(&inline(3), NOW).unwrap(), 2);
        assert_eq!(rest_of(&behind), [&[1], &*got, &[3]].concat());
        assert_eq!(rest_of(&level), [3]);
        assert_is_idle(&topic, 2);
    });
}

#[test]
fn a_publisher_that_drops_counts_every_message_that_is_missed() {
    at_every_point(|trial| {
        let (topic, subscriptions) = topic_with([bound(2, 0, true), bound(0, 550, true)]);
        (1..=2).for_each(|id| _ = topic.publish(&inline(id), NOW).unwrap());
        let has_finished = trial.kill_during(|| _ = topic.publish(&inline(3), NOW).unwrap());
        topic.publish(&inline(4), NOW).unwrap();
        let [got, same] = subscriptions.each_ref().map(rest_of);
        assert!(got == same && (got == [3, 4] || got == [2, 4] && !has_finished), "{got:?}");
        for subscription in &subscriptions {
            assert_eq!(subscription.dropped().unwrap(), got[0] as u64 - 1);
        }
        assert_is_idle(&topic, 2);
    });
}

#[test]
fn a_subscriber_takes_nothing_with_it_and_holds_nobody_back() {
    at_every_point(|trial| {
        let (topic, [survivor]) = topic_with([Bound::default()]);
        topic.publish(&attached(1), NOW).unwrap();
        let has_finished = trial.kill_during(|| {
            let own = topic.subscribe(bound(2, 0, false)).unwrap();
            (2..=3).for_each(|id| _ = topic.publish(&inline(id), NOW).unwrap());
            assert_eq!(check(&own.get(NOW).unwrap()), 2);
        });
        assert_eq!(topic.subscribers(), 1);
        assert_eq!(topic.publish(&inline(4), NOW).unwrap(), 1);
        let got = rest_of(&survivor);
        let allowed: [&[_]; 3] = [&[1, 2, 3, 4], &[1, 2, 4], &[1, 4]];
        assert!(allowed[..if has_finished { 1 } else { 3 }].contains(&&*got), "{got:?}");
        assert_is_idle(&topic, 1);
    });
}

#[test]
fn the_last_reader_of_a_backlog_leaves_none_of_it() {
    at_every_point(|trial| {
        let (topic, []) = topic_with([]);
        trial.victim(|| {
            let own = topic.subscribe(Bound::default()).unwrap();
            (1..=3).for_each(|id| _ = topic.publish(&attached(id), NOW).unwrap());
            trial.arm();
            assert_eq!(check(&own.get(NOW).unwrap()), 1);
        });
        assert_is_idle(&topic, 0);
    });
}

#[test]
fn closing_for_the_dead_and_shutting_down() {
    at_every_point(|trial| {
        let (topic, []) = topic_with([]);
        let leave_a_backlog = || {
            let _own = topic.subscribe(Bound::default()).unwrap();
            topic.publish(&inline(1), NOW).unwrap();
            raise(Signal::KILL);
        };
        assert!(!fork(leave_a_backlog).finished());
        let has_finished = trial.kill_during(|| {
            assert_eq!(topic.subscribers(), 0);
            topic.shutdown().unwrap();
        });
        assert_is_idle(&topic, 0);
        match topic.publish(&inline(2), NOW) {
            Err(Error::ShutDown) => {}
            other => assert!(other.unwrap() == 0 && !has_finished),
        }
    });
}

#[test]
fn a_taken_lock_keeps_no_call_past_its_timeout_and_loses_nothing() {
    isolated(|| {
        let (topic, [kept, closed]) = topic_with([Bound::default(); 2]);
        topic.publish(&inline(1), NOW).unwrap();
        let txn = topic.0.channel.hold().begin_list(Side::Removing, &forever()).unwrap();
        std::thread::scope(|scope| {
            let moment = Some(Duration::from_millis(1));
            scope.spawn(|| drop(closed));
            let get = scope.spawn(move || (kept.get(moment), kept));
            let publish = scope.spawn(|| topic.publish(&inline(2), NOW));
            assert!(matches!(publish.join().unwrap(), Err(Error::Full(_))));
            let (got, kept) = get.join().unwrap();
            assert!(matches!(got, Err(Error::Empty)));
            drop(txn);
            assert_eq!(rest_of(&kept), [1]);
            assert_is_idle(&topic, 1);
        });
    });
}
