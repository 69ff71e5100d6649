//! What members show to `tensorhop top`: their names, what they wait for, and how they ended.
//!
//! No lock guards any of it, so a reader may see a text that is half written.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::heap::joined;
use crate::heap::layout::{Notice, WaitRecord};
use crate::heap::state::Heap;
use crate::shm::fields::U64;
use crate::sys;

/// A record's `what` is `IS_WAITING | operation << 32 | target`.
pub(crate) const IS_WAITING: u64 = 1 << 63;
/// A wait that starts again this soon after its timeout is the same wait, as in a polling loop.
const RESUMED_WITHIN_MS: u64 = 250;

/// This process's name, for the heaps that it joins later too.
static NAME: [U64; 6] = [const { U64(AtomicU64::new(0)) }; 6];

/// What a thread can wait in. Up to `Barrier`, the target is a block's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Operation {
    Get,
    Put,
    Join,
    AwaitGet,
    AwaitPut,
    Call,
    Event,
    Lock,
    Semaphore,
    Condition,
    Barrier,
    /// The target of these two is a descriptor.
    Recv,
    Send,
    /// The target is how many pipes and processes it waits for at once.
    Select,
    /// The target is a pid.
    Process,
    /// For room in the heap. It has no target.
    Memory,
}

impl Operation {
    /// Each with its name, in the order of their numbers.
    pub const ALL: [(Self, &str); 16] = [
        (Self::Get, "get"),
        (Self::Put, "put"),
        (Self::Join, "join"),
        (Self::AwaitGet, "get_async"),
        (Self::AwaitPut, "put_async"),
        (Self::Call, "call"),
        (Self::Event, "event"),
        (Self::Lock, "lock"),
        (Self::Semaphore, "semaphore"),
        (Self::Condition, "condition"),
        (Self::Barrier, "barrier"),
        (Self::Recv, "recv"),
        (Self::Send, "send"),
        (Self::Select, "select"),
        (Self::Process, "process"),
        (Self::Memory, "memory"),
    ];
}

/// Shows a wait for as long as it lives. A process shows six at most.
pub struct ShownWait<H: Deref<Target = Heap>> {
    heap: H,
    /// The record, and the serial of its process: a forked child must leave it alone.
    place: Option<(usize, u32)>,
}

impl<H: Deref<Target = Heap>> ShownWait<H> {
    pub fn new(heap: H, operation: Operation, target: u32) -> Self {
        let what = (operation as u64) << 32 | u64::from(target);
        let begin = |record: &WaitRecord| {
            let take = |old| (old & IS_WAITING == 0).then_some(what | IS_WAITING);
            let Ok(old) = record.what.0.fetch_update(Relaxed, Relaxed, take) else { return false };
            let (now, timed_out_at) = (sys::millis(), record.timed_out_at.0.swap(0, Relaxed));
            if old != what || now.wrapping_sub(timed_out_at) > RESUMED_WITHIN_MS {
                record.since.init(now);
            }
            true
        };
        let first = usize::from(!sys::is_main_thread());
        let records = heap.own_notice().map_or(&[][..], |notice| &notice.waits);
        let index = (first..records.len()).find(|&index| begin(&records[index]));
        Self { place: index.map(|index| (index, heap.serial.load(Relaxed))), heap }
    }

    fn record(&self) -> Option<&WaitRecord> {
        let (index, _) = self.place.filter(|place| place.1 == self.heap.serial.load(Relaxed))?;
        Some(&self.heap.own_notice()?.waits[index])
    }

    /// Ends one that got nothing, and so may be begun again.
    pub fn time_out(self) {
        self.record().inspect(|record| record.timed_out_at.init(sys::millis()));
    }
}

impl<H: Deref<Target = Heap>> Drop for ShownWait<H> {
    fn drop(&mut self) {
        self.record().inspect(|record| _ = record.what.0.fetch_and(!IS_WAITING, Relaxed));
    }
}

fn copy_words(to: &[U64], from: &[U64]) {
    to.iter().zip(from).for_each(|(to, from)| to.init(from.get()));
}

/// Names this process in every heap. A long name is cut short.
pub fn set_name(name: &str) {
    U64::store_text(&NAME, name);
    for heap in joined::all() {
        heap.own_notice().inspect(|notice| copy_words(&notice.name, &NAME));
    }
}

impl Notice {
    /// For a new member, which starts with the name of the process that seats it.
    pub(super) fn reset(&self) {
        copy_words(&self.name, &NAME);
        for record in &self.waits {
            record.what.init(0);
            record.timed_out_at.init(0);
        }
    }
}

impl Heap {
    fn own_notice(&self) -> Option<&Notice> {
        self.header().notices.get(self.seat.load(Relaxed))
    }

    /// Remembers a process that has been reaped.
    pub(super) fn note_ending(&self, pid: u32, name: &[U64], has_exited: bool) {
        let ring = &self.header().ended[usize::from(!has_exited)];
        let record = &ring.last[ring.count.0.fetch_add(1, Relaxed) as usize % ring.last.len()];
        record.pid.init(pid.into());
        copy_words(&record.name, name);
        record.at.init(sys::millis());
    }
}
