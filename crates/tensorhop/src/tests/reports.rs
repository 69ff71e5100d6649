//! An error that no call can return is reported, and does not fail a call that has done its work.

use super::messages::*;
use super::processes::{isolated, wait_until};
use crate::heap::layout::arena_of_block;
use crate::heap::{Hold, upkeep};
use crate::raw::Failure;
use crate::report::reports;
use crate::{Error, Latest, Queue};

/// Whoever works off the list finds a block there that is alive. 0 mends it.
fn set_dying(arena_of: &Hold, block: u32) {
    home().arena(arena_of_block(arena_of.index())).unwrap().dying.init(block);
}

fn is_reported(words: &str) -> bool {
    reports().iter().any(|report| report.contains(words))
}

#[test]
fn a_put_or_a_publish_that_has_delivered_succeeds() {
    isolated(|| {
        let queue = Queue::builder().maxsize(1).drop_oldest().create().unwrap();
        let latest = Latest::new(None).unwrap();
        let alive = in_arena(2, || block(64));
        queue.put(&attached(1), NOW).unwrap();
        latest.publish(&attached(1)).unwrap();
        home().use_arena(1);
        set_dying(&alive, alive.index());
        queue.put(&inline(2), NOW).unwrap();
        assert_eq!(latest.publish(&inline(3)).unwrap(), 2);
        assert!(is_reported("the dying list holds something else"));
        set_dying(&alive, 0);
        assert_eq!((drain(&queue), check(&latest.get(0, NOW).unwrap().1)), (vec![2], 3));
    });
}

#[test]
fn the_janitor_reports_damage() {
    isolated(|| {
        let alive = block(64);
        set_dying(&alive, alive.index());
        upkeep::CHORE.request();
        wait_until("the janitor has reported", || is_reported("shared memory is damaged"));
    });
}

#[test]
fn a_message_that_cannot_be_put_back_is_reported() {
    isolated(|| {
        let queue = queue();
        queue.put(&inline(1), NOW).unwrap();
        let taken = queue.0.take(1, &forever()).unwrap();
        home().arenas().for_each(|(_, arena)| arena.spare_hold.init(u32::MAX));
        let opened =
            queue.0.open_all(taken, |_| Err::<(), _>(Error::Interrupted), |_| Failure::Transient);
        assert!(matches!(opened, Err(Error::Interrupted)) && is_reported("could not be put back"));
    });
}
