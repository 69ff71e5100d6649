//! Taking messages from a queue, and putting back those that could not be opened.

use std::time::Instant;

use smallvec::SmallVec;

use super::handle::Queue;
use crate::channel::base::{Awaiting, Channel, ChannelType};
use crate::channel::bound::await_own_streams;
use crate::cuda;
use crate::cuda::fence::Fence;
use crate::deadline::Deadline;
use crate::error::{During, Error, Result};
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::{BATCH, Heap};
use crate::message::fences::{self, Waited};
use crate::message::header::{Header, MessageView};
use crate::message::open::{self, Audience, Delivery};
use crate::report::OrReport;
use crate::sys;

/// With this many messages waiting, a receiver prefetches the next ones.
const PREFETCH_FROM: u32 = 4;

/// Messages that were taken, oldest first.
pub type Deliveries = SmallVec<[Delivery; 1]>;

/// Why a message did not open.
pub enum Failure {
    /// It never will.
    Permanent,
    /// It may once there is memory again.
    Transient,
    /// The program was told to stop. A signal may have done that, or else the message itself will do
    /// it every time. So it goes back to the queue, but only this often.
    Interruption {
        /// The interruptions that it survives.
        tolerated: u8,
    },
}

impl Failure {
    /// For a caller that has no signal handlers.
    pub(crate) fn of(error: &Error) -> Self {
        if error.is_transient() { Self::Transient } else { Self::Permanent }
    }
}

/// What comes first in a call that takes up to `most` messages.
#[inline]
pub(in crate::channel) fn begin_taking(heap: &Heap, most: usize) -> Result<()> {
    if most == 0 {
        return Err(Error::Invalid("max_items must be at least 1".into()));
    }
    cuda::upkeep::during_call();
    heap.watch_if_large();
    Ok(())
}

/// [`Queue::open_all`] for any channel. `restore` gets the messages that are to be taken again.
#[inline]
pub(in crate::channel) fn open_all<T, E>(
    mut taken: Deliveries,
    mut read: impl FnMut(&mut Delivery) -> Result<T, E>,
    judge: impl FnOnce(&E) -> Failure,
    restore: impl FnOnce(Deliveries),
) -> Result<SmallVec<[T; 1]>, E> {
    let mut values = SmallVec::new();
    let Err(error) = taken.iter_mut().try_for_each(|it| read(it).map(|value| values.push(value)))
    else {
        return Ok(values);
    };
    let failed = values.len();
    match judge(&error) {
        Failure::Interruption { tolerated } => {
            values.clear();
            let attempts = &mut taken[failed].header.attempts;
            *attempts = attempts.saturating_add(1);
            if *attempts > tolerated {
                taken.remove(failed);
            }
        }
        Failure::Permanent if failed == 0 => drop(taken.remove(0)),
        Failure::Permanent | Failure::Transient => drop(taken.drain(..failed)),
    }
    restore(taken);
    if values.is_empty() { Err(error) } else { Ok(values) }
}

/// One call of `take`.
struct Taking {
    most: usize,
    /// The serial of a sender whose fences will never land.
    dead_sender: u32,
    taken: Deliveries,
}

enum Found {
    Messages,
    /// The oldest message waits for its sender's stream.
    Unready(Fence),
}

/// A receiver that is behind would wait for three cache lines in turn that a sender wrote: a message's
/// hold, its block and its manifest. So each take fetches one of those for each of the next three
/// messages, and reads only what earlier takes have fetched.
#[inline]
fn prefetch_next(heap: &Heap, first: u32) -> Result<()> {
    let first = heap.hold(first)?;
    let (message, second) = (heap.block(first.block.get())?, heap.hold(first.next.get())?);
    let manifest =
        message.offset.get().wrapping_add(message.view::<MessageView>().manifest_at.get());
    let manifest = heap.mapping.address().wrapping_add(manifest as usize);
    sys::prefetch(manifest, false);
    sys::prefetch(manifest.wrapping_add(64), false);
    sys::prefetch(std::ptr::from_ref(heap.block(second.block.get())?).addr(), true);
    sys::prefetch(std::ptr::from_ref(heap.hold(second.next.get())?).addr(), true);
    Ok(())
}

impl Queue {
    /// Waits for a message, then takes up to `most` of those that are ready.
    #[inline]
    pub fn take(&self, most: usize, deadline: &Deadline<'_>) -> Result<Deliveries> {
        self.take_by(most, deadline, deadline)
    }

    /// The same, but the timeout is only for a message to be sent. Its sender's streams are then waited
    /// for however long they take, so a queue that is not empty gives its only reader a message.
    #[inline]
    pub fn take_sent(&self, most: usize, deadline: &Deadline<'_>) -> Result<Deliveries> {
        self.take_by(most, deadline, &deadline.without_limit())
    }

    #[inline]
    fn take_by(
        &self,
        most: usize,
        deadline: &Deadline<'_>,
        for_streams: &Deadline<'_>,
    ) -> Result<Deliveries> {
        let heap = self.channel.heap();
        begin_taking(heap, most)?;
        if self.limits_tensors() {
            await_own_streams(
                &self.backlog,
                self.channel.maxbytes(),
                || self.depth() != 0,
                deadline,
            )?;
        }
        let mut taking = Taking { most, dead_sender: 0, taken: SmallVec::new() };
        let mut unready_since = None;
        loop {
            match self
                .channel
                .wait(Awaiting::Arrival, deadline, || self.take_batch(&mut taking, deadline))
            {
                Ok(Some(Found::Messages)) => break,
                Ok(None) | Err(Error::Stalled) => return Err(Error::Empty),
                Err(error) => return Err(error),
                Ok(Some(Found::Unready(fence))) => {
                    let began = *unready_since.get_or_insert_with(Instant::now);
                    match fences::await_fence(heap, fence, began, for_streams)? {
                        Waited::Progress => {}
                        Waited::SenderDied => taking.dead_sender = fence.sender,
                        Waited::TimedOut => return Err(Error::Empty),
                    }
                }
            }
        }
        if taking.taken.len() == BATCH {
            // Only those that are there now, or a fast sender would keep this call from returning.
            taking.most = most.min(BATCH + self.depth() as usize);
            // An error can wait for the next call. This one has messages to return.
            while taking.taken.len() < taking.most
                && let Ok(Some(Found::Messages)) =
                    self.take_batch(&mut taking, &Deadline::immediate())
            {}
        }
        Ok(taking.taken)
    }

    #[inline]
    fn take_batch(&self, taking: &mut Taking, deadline: &Deadline<'_>) -> Result<Option<Found>> {
        let state = self.channel.state();
        // Without the lock, an empty queue is believed only if no step is under way.
        if state.messages.lock.is_free()
            && self.depth() == 0
            && self.state().readiness.is_unreadable()
            && self.check_running().is_ok()
        {
            return Ok(None);
        }
        let (mut txn, before) = (self.begin(Side::Removing, deadline)?, taking.taken.len());
        let outcome = self.pop(&mut txn, taking);
        let count = taking.taken.len() - before;
        txn.roll_back();
        let left = txn.list.len.get();
        if count == 0 {
            self.set_readable(left != 0);
            return outcome;
        }
        self.finish(txn);
        self.announce_room(count as u32, left);
        Ok(Some(Found::Messages))
    }

    #[inline]
    fn pop(&self, txn: &mut ListTxn<'_>, taking: &mut Taking) -> Result<Option<Found>> {
        for _ in 0..BATCH.min(taking.most - taking.taken.len()) {
            let Some(record) = txn.first()? else { return self.check_running().map(|()| None) };
            let header = Header::read(record);
            if header.has_fences
                && let Some(fence) = open::pending_fence(self.channel.heap(), record.block.get())?
                && fence.sender != taking.dead_sender
            {
                return Ok(Some(Found::Unready(fence)));
            }
            let removed = self.remove_oldest(txn)?;
            let mut delivery = Delivery::new(txn.keep(removed)?, header, Audience::OneReceiver);
            delivery.backlog = self.limits_tensors().then(|| self.backlog.clone());
            taking.taken.push(delivery);
            if txn.list.len.get() >= PREFETCH_FROM {
                prefetch_next(self.channel.heap(), txn.list.first.get())?;
            }
        }
        Ok(Some(Found::Messages))
    }

    /// Opens taken messages with `read`. One that fails is reported alone, and the others are
    /// returned first or go back to the queue. An interruption is reported at once.
    #[inline]
    pub fn open_all<T, E>(
        &self,
        taken: Deliveries,
        read: impl FnMut(&mut Delivery) -> Result<T, E>,
        judge: impl FnOnce(&E) -> Failure,
    ) -> Result<SmallVec<[T; 1]>, E> {
        open_all(taken, read, judge, |unopened| self.restore(unopened))
    }

    /// Puts messages back at the front, in their order. If a stopped process has a lock, a thread
    /// does it later, so that the call still keeps to its timeout. The caller has an error of its
    /// own to return, so a failure here is reported.
    #[cold]
    fn restore(&self, mut messages: Deliveries) {
        const LOST: &str = "messages that could not be opened could not be put back, and are lost";
        let outcome = self.put_back(&mut messages, &Deadline::immediate());
        if !matches!(outcome, Err(Error::Stalled)) {
            outcome.or_report(LOST);
            return;
        }
        let (heap, queue) = (self.channel.heap().clone(), self.channel.hold().id());
        let mut later = move || {
            let deadline = Deadline::after(None);
            // A queue that has no user left needs no messages.
            let Some(hold) = heap.hold_by_id(queue, &deadline)? else { return Ok(()) };
            Self::new(Channel::attach(hold, Self::KIND)?)?.put_back(&mut messages, &deadline)
        };
        sys::threads::spawn("tensorhop-back", move || _ = later().or_report(LOST))
            .during("start the thread that puts a message back")
            .or_report(LOST);
    }

    /// Leaves in `messages` those that it could not put back.
    fn put_back(&self, messages: &mut Deliveries, deadline: &Deadline<'_>) -> Result<()> {
        while !messages.is_empty() {
            let first = messages.len().saturating_sub(BATCH);
            let batch = messages[first..].iter_mut().rev();
            let closed = batch.map(|message| Ok((message.close(deadline)?, message.header)));
            let mut closed = closed.collect::<Result<Vec<_>>>()?;
            let mut txn = self.begin(Side::Adding, deadline)?;
            self.set_readable(true);
            for (hold, header) in &mut closed {
                self.count_in(&mut txn, self.channel.bytes(), *header);
                txn.prepend(hold, |record| header.write(record))?;
            }
            self.finish(txn);
            self.channel.state().arrivals.0.notify(closed.len() as u32);
            messages.truncate(first);
        }
        Ok(())
    }
}
