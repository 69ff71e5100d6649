//! The store, against a model and under readers that keep what they read.

use std::collections::BTreeMap;

use proptest::prelude::Rng;
use rustix::process::Signal;

use super::faults::{at_each_point, settle, without_janitor};
use super::messages::*;
use super::processes::{fork, isolated, raise};
use super::random::seeded;
use crate::channel::store::pins::collect_everywhere;
use crate::heap::audit::Tally;
use crate::{Error, Store, Tensor, Value};

pub(super) fn store() -> Store {
    Store::builder().create().unwrap()
}

/// A value that is read where it lies, under a pin.
pub(super) fn large(id: i64) -> Value {
    message(id, [copied(id, 40_000)])
}

/// Each key's number, after the memory of the dead has been used for something else.
pub(super) fn contents(store: &Store) -> BTreeMap<i64, i64> {
    // Before any repair, so that a reader meets what the dead left.
    let read = || (0..40).filter_map(|key| Some((key, check(&store.get(key).unwrap()?))));
    let first: BTreeMap<_, _> = read().collect();
    scrub();
    assert!(read().eq(first.clone()), "a repair changed what a reader had seen");
    assert_eq!(store.keys().unwrap().len(), first.len());
    assert_eq!(store.0.count(&forever()).unwrap(), first.len());
    first
}

pub(super) fn scrub() {
    home().reap(&forever()).unwrap();
    collect_everywhere();
    flush(&home());
    overwrite_free_memory(&home());
}

#[test]
fn it_agrees_with_a_map() {
    isolated(|| {
        let (store, mut model, mut kept, mut chance) =
            (store(), BTreeMap::new(), Vec::new(), seeded(1));
        for id in 0..20_000 {
            let key = i64::from(chance.next_u32() % if id % 5000 < 2500 { 40 } else { 3 });
            match chance.next_u32() % 8 {
                0..3 => {
                    let value = [inline, large, attached][id as usize % 3](id);
                    store.insert(key, &value).unwrap();
                    model.insert(key, id);
                }
                3..5 => assert_eq!(store.remove(key).unwrap(), model.remove(&key).is_some()),
                _ => {
                    let found = store.get(key).unwrap();
                    assert_eq!(found.as_ref().map(check), model.get(&key).copied());
                    kept.extend(found);
                }
            }
            // More than a row has pins.
            if kept.len() == 100 {
                assert_eq!(contents(&store), model);
                kept.drain(..).for_each(|value| _ = check(&value));
                home().audit();
            }
        }
        drop((store, kept));
        assert_eq!(settle(&home()), Tally::IDLE);
    });
}

#[test]
fn keys_with_the_same_hash_are_told_apart() {
    isolated(|| {
        // Among this many, a few pairs have the same 32 bits.
        let (store, keys) = (store(), 0..25_000);
        for round in 0..40 {
            let keys = keys.clone().map(|key| key + round * 25_000);
            keys.clone().for_each(|key| store.insert(key, &key.into()).unwrap());
            for key in keys {
                assert!(matches!(store.get(key).unwrap(), Some(Value::Int(it)) if it == key));
                assert!(store.get(!key).unwrap().is_none());
            }
            store.0.clear(&forever()).unwrap();
        }
        assert_eq!(store.0.channel.bytes(), 0);
    });
}

#[test]
fn a_value_outlives_its_key_its_store_and_the_parent_that_read_it() {
    isolated(|| {
        without_janitor();
        let store = store();
        store.insert(1, &large(1)).unwrap();
        let value = store.get(1).unwrap().unwrap();
        let child = fork(|| {
            raise(Signal::STOP);
            assert_eq!(check(&value), 1);
        });
        let (child, pinned) = (child.stopped(), store.get(1).unwrap().unwrap());
        drop(value);
        store.insert(1, &large(2)).unwrap();
        drop(store);
        scrub();
        assert_eq!(check(&pinned), 1);
        drop(pinned);
        scrub();
        assert!(child.signal(Signal::CONT).finished());
        assert_eq!(settle(&home()), Tally::IDLE);
    });
}

#[test]
fn the_last_reader_frees_what_was_replaced_under_it() {
    isolated(|| {
        without_janitor();
        let store = store();
        store.insert(1, &large(1)).unwrap();
        let (one, value) = (home().used(), store.get(1).unwrap());
        store.insert(1, &large(2)).unwrap();
        assert!(home().used() > one + 40_000);
        drop(value);
        assert_eq!(home().used(), one);
    });
}

#[test]
fn a_reader_needs_no_lock() {
    isolated(|| {
        let store = store();
        store.insert(1, &message(1, [copied(1, 200), copied(1, 70_000)])).unwrap();
        home().frozen(|| assert_eq!(check(&store.get(1).unwrap().unwrap()), 1));
    });
}

#[test]
fn a_reader_that_is_overtaken_at_any_point_gets_a_whole_value() {
    isolated(|| {
        let store = store();
        for point in 1.. {
            store.insert(1, &large(1)).unwrap();
            let reader = fork(|| {
                let mut passed = 0;
                at_each_point(move || {
                    passed += 1;
                    (passed == point).then(|| raise(Signal::STOP));
                });
                assert!(matches!(check(&store.get(1).unwrap().unwrap()), 1 | 2));
            });
            let Some(reader) = reader.stopped_or_finished() else { return assert!(point > 2) };
            store.insert(1, &large(2)).unwrap();
            scrub();
            assert!(reader.signal(Signal::CONT).finished());
        }
    });
}

#[test]
fn eviction_spares_what_was_read() {
    isolated(|| {
        let store = Store::builder().maxbytes(125_000).evict().create().unwrap();
        (1..=3).for_each(|key| store.insert(key, &large(key)).unwrap());
        store.get(1).unwrap();
        store.insert(4, &large(4)).unwrap();
        let too_large = store.insert(1, &copied(0, 125_001).into());
        assert!(matches!(too_large, Err(Error::OutOfMemory(_))));
        assert_eq!(contents(&store), [(1, 1), (3, 3), (4, 4)].into());
    });
}

#[test]
fn a_write_stays_with_its_reader() {
    isolated(|| {
        let store = store();
        store.insert(1, &copied(1, 100_000).into()).unwrap();
        let get = || -> Tensor { store.get(1).unwrap().unwrap().as_tensor().unwrap().clone() };
        // More at once than there are windows for a page, and then each of those windows again.
        for _ in 0..3 {
            let tensors: Vec<_> = (0..8).map(|_| get()).collect();
            for tensor in &tensors {
                assert_eq!(tensor.to_bytes().unwrap(), pattern(1, 100_000));
                tensor.write_bytes(&[0; 100_000]).unwrap();
            }
        }
    });
}
