//! A queue that drops its oldest message does so in the step that adds the new one. Its counts are
//! read without the lock, so they must not dip on the way: a `get` would take it for empty.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};

use super::faults::at_each_point;
use super::processes::isolated;
use crate::{Queue, Tensor};

/// The messages and bytes that a queue with these limits shows at any moment of a put. Before that, it
/// has been sent tensors of these sizes.
fn counts_during_put(limits: (u32, u64), before: &[usize], size: usize) -> Vec<(u32, u64)> {
    let ring = Queue::builder().maxsize(limits.0).maxbytes(limits.1).drop_oldest();
    let ring = Arc::new(ring.create().unwrap());
    let put = |size: usize| {
        let tensor = Tensor::from_slice(&[size], &vec![0u8; size]).unwrap();
        ring.put(&tensor.into(), None).unwrap();
    };
    before.iter().copied().for_each(put);
    let (watched, (counts, seen)) = (ring.clone(), mpsc::channel());
    at_each_point(move || {
        counts
            .send((watched.0.channel.state().messages.len.get(), watched.0.channel.bytes()))
            .unwrap()
    });
    put(size);
    at_each_point(|| {});
    BTreeSet::from_iter(seen).into_iter().collect()
}

#[test]
fn a_reader_without_the_lock_never_finds_it_one_short() {
    isolated(|| {
        assert_eq!(counts_during_put((1, 0), &[1024], 1024), [(1, 0)]);
        assert_eq!(counts_during_put((0, 2048), &[1024, 1024], 1024), [(2, 2048)]);
        assert_eq!(counts_during_put((0, 2048), &[2048], 4096), [(1, 2048), (1, 4096)]);
        let dropping_two = counts_during_put((0, 2048), &[1024, 1024], 2048);
        assert_eq!(dropping_two.first(), Some(&(1, 1024)));
    });
}
