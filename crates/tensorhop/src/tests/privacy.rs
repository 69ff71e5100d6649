//! What arrived by copy is private memory.

use std::time::Duration;

use super::faults::{settle, without_janitor};
use super::messages::*;
use super::processes::{LONG, close_descriptors, count_heap_mappings, fork, isolated, raw_fork};
use crate::heap::audit::Tally;
use crate::heap::copies::count::MAX_MAPPINGS;
use crate::{Latest, Queue, Store, Tensor, Value};

const WAIT: Option<Duration> = Some(LONG);
/// On both sides of each limit: copied out, sharing pages, packed, and in the common arena.
const SIZES: [usize; 8] = [1, 1024, 1025, 3000, 40_000, 65_536, 70_001, 4 << 20];

fn tensors(message: Value) -> Vec<Tensor> {
    let Value::List(items) = message else { panic!("not a message") };
    items.iter().filter_map(Value::as_tensor).cloned().collect()
}

/// Sends copies with these lengths as one message, and receives them.
fn hop(queue: &Queue, id: i64, lens: &[usize]) -> Vec<Tensor> {
    queue.put(&message(id, lens.iter().map(|&len| copied(id, len))), NOW).unwrap();
    tensors(queue.get(NOW).unwrap())
}

/// Writes through the pointer, as a framework does, so it also works on a published value.
fn overwrite(tensors: &[Tensor], id: i64) {
    for tensor in tensors {
        let bytes = pattern(id, tensor.shape()[0] as usize);
        // SAFETY: the tensor is this many bytes in a row, and no other thread has it.
        unsafe { tensor.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
    }
}

#[track_caller]
fn assert_are(tensors: &[Tensor], id: i64) {
    for bytes in tensors.iter().map(|tensor| tensor.to_bytes().unwrap()) {
        assert!(bytes == pattern(id, bytes.len()), "{} bytes are not those of {id}", bytes.len());
    }
}

/// This process and a child each get tensors that say `id`, and write to them in turn.
fn assert_private(id: i64, obtain: impl Fn() -> Vec<Tensor>) {
    let (to_child, to_parent) = (queue(), queue());
    let child = fork(|| {
        let tensors = obtain();
        to_parent.put(&true.into(), NOW).unwrap();
        to_child.get(WAIT).unwrap();
        assert_are(&tensors, id);
        overwrite(&tensors, id + 1);
        assert_are(&tensors, id + 1);
    });
    let tensors = obtain();
    to_parent.get(WAIT).unwrap();
    // Every other one, since a page that this process has written could not show the child's writes.
    let written = tensors.iter().step_by(2).cloned().collect::<Vec<_>>();
    overwrite(&written, id + 2);
    to_child.put(&true.into(), NOW).unwrap();
    assert!(child.finished());
    assert_are(&written, id + 2);
    assert_are(&Vec::from_iter(tensors.into_iter().skip(1).step_by(2)), id);
}

#[test]
fn a_received_copy_of_any_size_is_private_across_a_fork() {
    isolated(|| {
        let queue = queue();
        for len in SIZES {
            // Alone it lies in its message's block, and beside a large one it is an attachment.
            for lens in [&[len][..], &[70_000, len], &[len, 70_000]] {
                let tensors = hop(&queue, 1, lens);
                overwrite(&tensors, 4);
                assert!(fork(|| overwrite(&tensors, 9)).finished());
                assert_private(4, || tensors.clone());
                drop(tensors);
                settle(&home());
            }
        }
    });
}

#[test]
fn a_child_keeps_a_received_copy_that_its_parent_drops() {
    isolated(|| {
        let (queue, go) = (queue(), queue());
        let tensors = hop(&queue, 1, &[3000, 70_000]);
        let child = fork(|| {
            go.get(WAIT).unwrap();
            assert_are(&tensors, 1);
        });
        drop(tensors);
        settle(&home());
        overwrite_free_memory(&home());
        trim(&home(), u64::MAX);
        go.put(&true.into(), NOW).unwrap();
        assert!(child.finished());
    });
}

#[test]
fn copies_stay_private_over_many_forks_and_their_windows_go() {
    isolated(|| {
        let (queue, mappings, mut kept) = (queue(), count_heap_mappings(), Vec::new());
        for id in 0..100 {
            // New blocks share pages with those that were written to through older windows.
            kept.push((id, hop(&queue, id, &[1500 + 700 * (id as usize % 7)])));
            assert!(fork(|| kept.iter().for_each(|(_, all)| overwrite(all, 200))).finished());
            kept.iter().for_each(|(id, tensors)| assert_are(tensors, *id));
            let (changed, tensors) = &mut kept[id as usize / 3];
            *changed += 1;
            overwrite(tensors, *changed);
            assert!(count_heap_mappings() <= mappings + kept.len() + 1);
            if id % 3 == 2 {
                kept.swap_remove(0);
                settle(&home());
            }
        }
        drop((kept, queue));
        assert_eq!((settle(&home()), count_heap_mappings()), (Tally::IDLE, mappings));
    });
}

#[test]
fn a_fork_gives_received_blocks_back_and_their_pages_go_with_them() {
    isolated(|| {
        let (queue, mappings) = (queue(), count_heap_mappings());
        let used = settle(&home()).used;
        let mut kept = Vec::from_iter((0..900).map(|id| (id, hop(&queue, id, &[5000]))));
        assert!(fork(|| kept.iter().for_each(|(_, all)| overwrite(all, 0))).finished());
        assert_eq!(settle(&home()).used, used);
        overwrite_free_memory(&home());
        trim(&home(), u64::MAX);
        for every in [2, 3, 50, 1000] {
            kept.retain(|(id, _)| id % every == 0);
            kept.iter().for_each(|(id, tensors)| assert_are(tensors, *id));
            assert!(count_heap_mappings() <= mappings + kept.len());
        }
    });
}

#[test]
fn copies_stay_private_in_every_generation_when_they_cannot_be_mapped_again() {
    isolated(|| {
        let scenario = || {
            let tensors = hop(&queue(), 1, &[3000, 70_000]);
            close_descriptors();
            assert_private(1, || tensors.clone());
            overwrite(&tensors, 5);
            assert!(fork(|| assert_private(5, || tensors.clone())).finished());
            assert_are(&tensors, 5);
        };
        assert!(fork(scenario).finished());
    });
}

#[test]
fn a_child_without_fork_handlers_frees_nothing_of_its_parent() {
    isolated(|| {
        without_janitor();
        let (queue, store) = (queue(), Store::builder().create().unwrap());
        store.insert("key", &message(2, [copied(2, 70_000)])).unwrap();
        let stored = tensors(store.get("key").unwrap().unwrap());
        let heap = home();
        let mut kept = Some((hop(&queue, 1, &[70_000]), stored, shared_in(&home(), 3)));
        let let_go = || {
            assert!(heap.member_id().is_err(), "it passes for its parent");
            kept = None;
            assert!(queue.put(&true.into(), NOW).unwrap_err().to_string().contains("_Fork"));
            super::messages::queue().put(&true.into(), NOW).unwrap();
        };
        assert!(raw_fork(let_go).finished());
        assert!(store.remove("key").unwrap());
        settle(&home());
        overwrite_free_memory(&home());
        let (received, stored, shared) = kept.unwrap();
        assert_are(&received, 1);
        assert_are(&stored, 2);
        assert_are(&[shared], 3);
    });
}

#[test]
fn readers_of_a_latest_do_not_see_each_others_writes() {
    isolated(|| {
        let latest = Latest::new(None).unwrap();
        let read = || tensors(latest.get(0, NOW).unwrap().1);
        for len in SIZES.map(|len| len.min(1 << 20)) {
            for lens in [&[len][..], &[70_000, len]] {
                latest.publish(&message(1, lens.iter().map(|&len| copied(1, len)))).unwrap();
                assert_private(1, read);
                let (first, second) = (read(), read());
                overwrite(&first, 2);
                assert_are(&second, 1);
                assert_are(&read(), 1);
                assert_private(2, || first.clone());
                settle(&home());
            }
        }
    });
}

#[test]
fn past_the_limit_on_windows_values_are_right_and_private() {
    isolated(|| {
        let (queue, latest, mappings) =
            (queue(), Latest::new(None).unwrap(), count_heap_mappings());
        latest.publish(&message(1, [copied(1, 70_000)])).unwrap();
        let read = || tensors(latest.get(0, NOW).unwrap().1);
        // The first four get overlays, whose mappings are kept.
        let (mappings, _overlaid) = (mappings + 4, [(); 4].map(|()| read()));
        let all = Vec::from_iter((0..MAX_MAPPINGS + 20).flat_map(|_| read()));
        // Neighbouring private mappings are listed apart, since their offsets do not follow on.
        assert_eq!(count_heap_mappings(), mappings + MAX_MAPPINGS);
        assert_are(&all, 1);
        assert_private(1, || all[MAX_MAPPINGS - 2..].to_vec());
        let received = hop(&queue, 5, &[3000, 70_000]);
        assert_private(5, || received.clone());
        // The children have sent from an arena of their own: its two tables, and its data.
        let mappings = mappings + 3;
        assert_eq!(count_heap_mappings(), mappings + MAX_MAPPINGS);
        drop(all);
        let (mapped_again, _) = (read(), received);
        assert_eq!(count_heap_mappings(), mappings + 1);
        assert_are(&mapped_again, 1);
    });
}
