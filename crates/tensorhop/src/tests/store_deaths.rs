//! A process is killed at every store of each change to a store, and of making a frozen container.

use std::collections::BTreeMap;

use super::faults::{Trial, at_every_point, settle};
use super::messages::*;
use super::store::{contents, large, scrub, store};
use crate::heap::audit::Tally;
use crate::heap::{Heap, registry};
use crate::{Error, Frozen, Store, Value};

fn with(store: Store, keys: impl IntoIterator<Item = i64>) -> Store {
    keys.into_iter().for_each(|key| store.insert(key, &large(key)).unwrap());
    store
}

/// The last of `states` is what `work` must leave if it finishes. The store must then work as before.
fn kill_during(trial: &Trial, store: &Store, work: impl FnOnce(), states: &[&[(i64, i64)]]) {
    let has_finished = trial.kill_during(|| in_arena(2, work));
    let found = Vec::from_iter(contents(store));
    let allowed = if has_finished { &states[states.len() - 1..] } else { states };
    assert!(allowed.contains(&&*found), "found {found:?}");
    store.0.clear(&forever()).unwrap();
    assert_eq!(store.0.channel.bytes(), 0);
    store.insert(9, &inline(9)).unwrap();
    assert_eq!(contents(store), BTreeMap::from([(9, 9)]));
}

#[test]
fn inserting_the_first_value() {
    at_every_point(|trial| {
        let store = store();
        kill_during(trial, &store, || store.insert(1, &inline(1)).unwrap(), &[&[], &[(1, 1)]]);
    });
}

#[test]
fn inserting_into_a_table_that_must_grow() {
    at_every_point(|trial| {
        let store = store();
        (0..12).for_each(|key| store.insert(key, &inline(key)).unwrap());
        let all: Vec<_> = (0..13).map(|key| (key, key)).collect();
        kill_during(trial, &store, || store.insert(12, &inline(12)).unwrap(), &[&all[..12], &all]);
    });
}

#[test]
fn replacing_a_value_that_is_being_read() {
    at_every_point(|trial| {
        let store = with(store(), [1, 2]);
        // The fork would turn this process's own pin into a hold, so the victim has the pin.
        let work = || {
            let kept = store.get(1).unwrap().unwrap();
            store.insert(1, &inline(3)).unwrap();
            assert_eq!(check(&kept), 1);
        };
        let kept = store.get(1).unwrap().unwrap();
        kill_during(trial, &store, work, &[&[(1, 1), (2, 2)], &[(1, 3), (2, 2)]]);
        assert_eq!(check(&kept), 1);
    });
}

#[test]
fn removing_every_value() {
    at_every_point(|trial| {
        let store = with(store(), [1, 2]);
        let work = || [2, 1].into_iter().for_each(|key| assert!(store.remove(key).unwrap()));
        kill_during(trial, &store, work, &[&[(1, 1), (2, 2)], &[(1, 1)], &[]]);
    });
}

#[test]
fn evicting() {
    at_every_point(|trial| {
        let store = with(Store::builder().maxbytes(81_000).evict().create().unwrap(), [1, 2]);
        store.get(1).unwrap();
        let states: [&[_]; 3] = [&[(1, 1), (2, 2)], &[(1, 1)], &[(1, 1), (3, 3)]];
        kill_during(trial, &store, || store.insert(3, &large(3)).unwrap(), &states);
    });
}

#[test]
fn making_a_value() {
    at_every_point(|trial| {
        let store = store();
        let make = |id, timeout| store.get_or_create(1, || Ok::<_, Error>(inline(id)), timeout);
        let has_finished = trial.kill_during(|| assert_eq!(check(&make(1, None).unwrap()), 1));
        // With no time to wait, so the dead one's claim must not count.
        let found = check(&make(2, NOW).unwrap());
        assert!(found == 1 || !has_finished && found == 2, "found {found}");
        assert_eq!(contents(&store), BTreeMap::from([(1, found)]));
    });
}

#[test]
fn forking_and_closing_with_a_pin() {
    at_every_point(|trial| {
        let store = with(store(), [1]);
        let work = || {
            let own = crate::raw::Open::attach(store.0.channel.hold().clone()).map(Store).unwrap();
            let first = own.get(1).unwrap();
            assert!(super::processes::fork(|| ()).finished());
            let second = own.get(1).unwrap();
            drop(own);
            drop((first, second));
        };
        kill_during(trial, &store, work, &[&[(1, 1)]]);
    });
}

#[test]
fn freezing_into_the_store_of_another_heap() {
    at_every_point(|trial| {
        let (store, far) = (store(), Heap::create(super::processes::BUDGET).unwrap());
        let freeze = || Frozen::from_items([inline(1), large(2), large(3)]).map(Value::from);
        let has_finished = trial.kill_during(|| {
            registry::inherit(descriptors_of(&far), true, &forever()).unwrap();
            store.get_or_create(1, freeze, None).unwrap();
        });
        scrub();
        settle(&far);
        overwrite_free_memory(&far);
        match store.get(1).unwrap() {
            Some(Value::Frozen(items)) => {
                let ids = (0..items.len()).map(|at| check(&items.get(at).unwrap().unwrap()));
                assert!(ids.eq(1..=3));
            }
            other => assert!(other.is_none() && !has_finished),
        }
        drop(store);
        settle(&home());
        assert_eq!(settle(&far), Tally::IDLE);
    });
}
