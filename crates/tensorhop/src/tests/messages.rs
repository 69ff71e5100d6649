//! Numbered messages in which every byte can be checked.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;

use super::processes::raise;
use crate::deadline::Deadline;
use crate::heap::holds::list::Side;
use crate::heap::kind::Kind;
use crate::heap::layout::{Bins, Block};
use crate::heap::{Heap, Hold, registry};
use crate::raw::{Memory, bytes_of};
use crate::{Error, Queue, Tensor, Value};

pub(super) const NOW: Option<Duration> = Some(Duration::ZERO);

pub(super) fn home() -> Arc<Heap> {
    registry::home().unwrap()
}

pub(super) fn forever() -> Deadline<'static> {
    Deadline::after(None)
}

pub(super) fn queue() -> Queue {
    Queue::builder().create().unwrap()
}

pub(super) fn filled(queue: Queue, messages: impl IntoIterator<Item = Value>) -> Queue {
    messages.into_iter().for_each(|message| queue.put(&message, NOW).unwrap());
    queue
}

pub(super) fn block(size: u64) -> Hold {
    home().allocate_one(size, Kind::DATA, &forever()).unwrap()
}

pub(super) fn chunk_in(heap: &Heap, size: u64) -> Hold {
    let mut chunk = heap.allocate_zeroed::<Bins>(Kind::DATA, &forever()).unwrap();
    chunk.make_chunk(size, &forever()).unwrap();
    chunk
}

/// Runs `work` in an arena, where this process then goes on allocating.
pub(super) fn in_arena<T>(number: usize, work: impl FnOnce() -> T) -> T {
    home().use_arena(number);
    work()
}

pub(super) fn trim(heap: &Heap, amount: u64) {
    heap.trim(amount, (&forever()).into(), &forever()).unwrap();
}

/// Releases what this process has dropped, small blocks included.
pub(super) fn flush(heap: &Heap) {
    heap.free_everything((&forever()).into()).unwrap();
}

/// What another process needs to join a heap.
pub(super) fn descriptors_of(heap: &Heap) -> Vec<OwnedFd> {
    heap.descriptors().unwrap().map(|fd| fd.try_clone_to_owned().unwrap()).into()
}

/// The block of a queue's oldest message.
pub(super) fn oldest(queue: &Queue) -> &Block {
    let (heap, first) = (queue.0.channel.heap(), queue.0.channel.state().messages.first.get());
    heap.block(heap.hold(first).unwrap().block.get()).unwrap()
}

/// Raises `signal` in a step that has taken `count` messages.
pub(super) fn raise_while_taking(queue: &Queue, count: usize, signal: Signal) {
    let mut txn = queue.0.channel.hold().begin_list(Side::Removing, &forever()).unwrap();
    (0..count).for_each(|_| _ = txn.remove_first().unwrap());
    raise(signal);
}

pub(super) fn pattern(id: i64, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 ^ id as u8).collect()
}

pub(super) fn copied(id: i64, len: usize) -> Tensor {
    Tensor::from_slice(&[len], &pattern(id, len)).unwrap()
}

pub(super) fn shared_in(heap: &Arc<Heap>, id: i64) -> Tensor {
    let hold = heap.allocate_one(512, Kind::DATA, &forever()).unwrap();
    let tensor = bytes_of(&Memory::in_heap(hold).unwrap().into_shared()).unwrap();
    tensor.write(&pattern(id, 512)).unwrap();
    tensor
}

pub(super) fn message(id: i64, tensors: impl IntoIterator<Item = Tensor>) -> Value {
    Value::List([id.into()].into_iter().chain(tensors.into_iter().map(Value::from)).collect())
}

/// A message that is a single block.
pub(super) fn inline(id: i64) -> Value {
    message(id, [copied(id, 200)])
}

/// A message that holds a small copy, a large copy and a shared tensor, each in its own block.
pub(super) fn attached(id: i64) -> Value {
    message(id, [copied(id, 200), copied(id, 66_000), shared_in(&home(), id)])
}

/// The number of a message, which must be whole.
pub(super) fn check(value: &Value) -> i64 {
    let Value::List(items) = value else { panic!("not a message: {value:?}") };
    let [Value::Int(id), tensors @ ..] = &items[..] else { panic!("no number: {value:?}") };
    for tensor in tensors {
        let bytes = tensor.as_tensor().unwrap().to_bytes().unwrap();
        assert!(!bytes.is_empty() && bytes == pattern(*id, bytes.len()), "message {id} is torn");
    }
    *id
}

/// Takes and checks every message, after the memory of the dead has been used for something else.
pub(super) fn drain(queue: &Queue) -> Vec<i64> {
    let heap = queue.0.channel.hold().heap();
    heap.reap(&forever()).unwrap();
    overwrite_free_memory(heap);
    let mut ids = Vec::new();
    loop {
        match queue.get(NOW) {
            Ok(value) => ids.push(check(&value)),
            Err(Error::Empty | Error::ShutDown) => return ids,
            Err(error) => panic!("after {ids:?}: {error}"),
        }
    }
}

/// Makes it show if a block was freed while something could still reach it.
pub(super) fn overwrite_free_memory(heap: &Heap) {
    heap.frozen(|| {
        let all = heap.arenas().flat_map(|(number, _)| heap.blocks_of(number));
        for (_, block) in all.filter(|(_, block)| block.is(Kind::FREE)) {
            let Ok(extent) = heap.extent(block) else { continue };
            let start = heap.mapping.map_for_good(extent.clone()).unwrap() as *mut u8;
            // SAFETY: the extent is mapped, and under the locks nobody can allocate it.
            unsafe { start.write_bytes(0xdb, (extent.end - extent.start) as usize) };
        }
    });
}
