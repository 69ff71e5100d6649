//! A queue's bytes and settings, a process's handle on it, and its count of unfinished tasks.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use super::readiness::{Readiness, ReadinessState};
use crate::channel::base::{CacheLine, Channel, ChannelKind, ChannelType, QUEUE, State};
use crate::channel::bound::{Bound, Reservation};
use crate::cuda::lease::Backlog;
use crate::deadline::Deadline;
use crate::error::{Error, Result, unless_stalled};
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::members::status::Operation;
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::signal::Signal;
use crate::sys::fork::Gate;
use crate::waiting::{Target, Waiter};

const DROPS_OLDEST: u32 = 1;
const PINS: u32 = 2;
pub(super) const COUNTS_TASKS: u32 = 4;
pub(super) const LIKE_A_PIPE: u32 = 8;
pub(super) const LIMIT_IS_ADVICE: u32 = 16;

#[repr(C)]
pub(super) struct QueueState {
    channel: State,
    /// These two seldom change.
    flags: U32,
    pub(super) readiness: ReadinessState,
    pub(super) reservation: CacheLine<Reservation>,
    pub(super) unfinished: U64,
    pub(super) all_done: Signal,
    pub(super) promises: Promises,
}

/// The messages of any further sender go uncounted until they are sent.
const PROMISERS: usize = 128;

/// How many messages each sender keeps for later.
#[repr(C)]
pub(super) struct Promises {
    /// Those from here on were never taken.
    pub(super) used: U32,
    pub(super) all: [Promised; PROMISERS],
}

#[repr(C)]
pub(super) struct Promised {
    pub(super) serial: U32,
    /// The entry is free if this is 0.
    pub(super) count: U32,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for QueueState {}

/// How a queue behaves.
#[derive(Clone, Copy, Default)]
pub struct QueueOptions {
    /// 0 is no limit.
    pub maxsize: u32,
    /// The same for the bytes of its messages.
    pub maxbytes: u64,
    /// A put on a full queue drops the oldest message.
    pub drop_oldest: bool,
    /// Copied CPU tensors arrive pinned.
    pub pin_memory: bool,
    /// Serves `task_done` and `join`.
    pub count_tasks: bool,
    /// `maxbytes` counts only copies, and a message of any size fits while there is less than that.
    pub like_a_pipe: bool,
    /// `maxbytes` counts the memory that only the queue keeps, and holds no put back. A sender asks
    /// [`Queue::is_backlogged`] instead.
    pub limit_is_advice: bool,
}

/// A queue of messages in any form.
pub struct Queue {
    /// What it has in common with other channels.
    pub channel: Channel,
    /// The address of its `QueueState`, and its flags, which each call needs many times.
    state: usize,
    flags: u32,
    readiness: OnceLock<Readiness>,
    task_waiter: Waiter,
    /// Of the tensors taken through this handle, if the queue has a limit on bytes.
    pub(super) backlog: Arc<Backlog>,
}

impl ChannelType for Queue {
    const KIND: ChannelKind = ChannelKind::Queue;
    type Options = QueueOptions;

    fn check(options: QueueOptions) -> Result<()> {
        let QueueOptions { maxsize, maxbytes, drop_oldest, .. } = options;
        Bound { maxsize, maxbytes, drop_oldest }.check("queue")
    }

    fn make(options: QueueOptions, deadline: &Deadline<'_>) -> Result<Channel> {
        let channel = Channel::make::<QueueState>(Self::KIND, deadline)?;
        channel.settings().maxsize.init(options.maxsize);
        channel.settings().maxbytes.init(options.maxbytes);
        let flags = (u32::from(options.drop_oldest) * DROPS_OLDEST)
            | (u32::from(options.pin_memory) * PINS)
            | (u32::from(options.count_tasks) * COUNTS_TASKS)
            | (u32::from(options.like_a_pipe) * LIKE_A_PIPE)
            | (u32::from(options.limit_is_advice) * LIMIT_IS_ADVICE);
        channel.hold().body::<QueueState>(QUEUE)?.flags.init(flags);
        Ok(channel)
    }

    fn new(channel: Channel) -> Result<Self> {
        channel.hold().body::<QueueState>(QUEUE)?;
        let state = channel.heap().at::<QueueState>(channel.hold().offset())?;
        let (state, flags) = (std::ptr::from_ref(state) as usize, state.flags.get());
        let (readiness, task_waiter, backlog) = Default::default();
        Ok(Self { channel, state, flags, readiness, task_waiter, backlog })
    }
}

impl Queue {
    #[inline]
    pub(super) fn state(&self) -> &QueueState {
        // SAFETY: it was mapped for good, and the channel's hold keeps the heap.
        unsafe { &*(self.state as *const QueueState) }
    }

    fn obtain_readiness(&self, deadline: &Deadline<'_>) -> Result<&Readiness> {
        if let Some(readiness) = self.readiness.get() {
            return Ok(readiness);
        }
        let readiness = Readiness::obtain(self.channel.hold(), deadline)?;
        let _gate = Gate::enter();
        Ok(self.readiness.get_or_init(|| readiness))
    }

    /// Begins a change, having first fetched the queue's descriptor if anybody uses that.
    #[inline]
    pub(super) fn begin(&self, side: Side, deadline: &Deadline<'_>) -> Result<ListTxn<'_>> {
        loop {
            let txn = self.channel.begin(side, deadline)?;
            if self.state().readiness.is_wanted.get() == 0 || self.readiness.get().is_some() {
                return Ok(txn);
            }
            drop(txn);
            self.obtain_readiness(deadline)?;
        }
    }

    /// Call this under the lock.
    #[inline]
    pub(super) fn set_readable(&self, is_readable: bool) {
        if let Some(readiness) = self.readiness.get() {
            readiness.set(&self.state().readiness, is_readable);
        }
    }

    /// Ends a committed change, and tells those who wait on a descriptor.
    #[inline]
    pub(super) fn finish(&self, txn: ListTxn<'_>) {
        self.set_readable(txn.list.len.get() != 0);
        self.channel.finish(txn);
    }

    /// A descriptor that is readable while the queue has a message.
    pub fn fd(&self, deadline: &Deadline<'_>) -> Result<BorrowedFd<'_>> {
        let readiness = self.obtain_readiness(deadline)?;
        let txn = self.channel.begin(Side::Removing, deadline)?;
        self.state().readiness.is_wanted.init(1);
        self.set_readable(txn.list.len.get() != 0);
        readiness.fd()
    }

    #[inline]
    pub(super) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether copied CPU tensors arrive pinned.
    pub fn pins(&self) -> bool {
        self.has(PINS)
    }

    pub(super) fn drops_oldest(&self) -> bool {
        self.has(DROPS_OLDEST)
    }

    /// How many messages were dropped to make room.
    pub fn dropped(&self) -> u64 {
        self.channel.state().counters.0.dropped.get()
    }

    pub(super) fn depth(&self) -> u32 {
        self.channel.state().messages.len.get()
    }

    /// The number of messages. It takes the lock if that is taken, to count no undone step.
    pub fn size(&self, deadline: &Deadline<'_>) -> Result<u32> {
        if self.channel.state().messages.lock.is_free() {
            return Ok(self.depth());
        }
        self.count_locked(Self::depth, deadline)
    }

    /// Counts under the lock, or without it if a stopped process has that.
    pub(super) fn count_locked(
        &self,
        count: fn(&Self) -> u32,
        deadline: &Deadline<'_>,
    ) -> Result<u32> {
        let _txn = unless_stalled(self.channel.begin(Side::Removing, deadline))?;
        Ok(count(self))
    }

    pub(super) fn check_running(&self) -> Result<()> {
        if self.channel.settings().is_shut_down.get() == 0 { Ok(()) } else { Err(Error::ShutDown) }
    }

    /// How many tasks `join` is waiting for.
    pub fn unfinished(&self) -> u64 {
        self.state().unfinished.get()
    }

    /// Counts a task that has no message, so that `join` also waits for what is yet to be put.
    pub fn add_task(&self, deadline: &Deadline<'_>) -> Result<()> {
        let mut txn = self.channel.begin(Side::Adding, deadline)?;
        txn.add64(&self.state().unfinished, 1);
        txn.commit();
        Ok(())
    }

    /// Notes that a message has been dealt with.
    pub fn task_done(&self, deadline: &Deadline<'_>) -> Result<()> {
        let (mut txn, state) = (self.channel.begin(Side::Removing, deadline)?, self.state());
        let left = state.unfinished.get().checked_sub(1);
        let left =
            left.ok_or_else(|| Error::Invalid("task_done() called too many times".into()))?;
        txn.set64(&state.unfinished, left);
        txn.commit();
        drop(txn);
        if left == 0 {
            state.all_done.notify(u32::MAX);
        }
        Ok(())
    }

    /// Waits until every message has been dealt with.
    pub fn join(&self, deadline: &Deadline<'_>) -> Result<()> {
        let QueueState { unfinished, all_done, .. } = self.state();
        let is_done = || {
            let _txn = self.channel.begin(Side::Removing, deadline)?;
            Ok((unfinished.get() == 0).then_some(()))
        };
        let target = Target::new(self.channel.hold(), all_done, Operation::Join);
        self.task_waiter.until(&target, deadline, is_done)?.ok_or(Error::Empty)
    }
}
