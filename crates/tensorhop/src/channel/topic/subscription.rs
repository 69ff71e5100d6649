//! One process's subscription to a topic.
//!
//! A hold on a message takes its arena's lock, and moving the cursor takes the topic's, but no thread may
//! have both. So a reader guesses its oldest message with no lock, holds that, and checks the guess under
//! the topic's lock. A wrong guess costs another round.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, fence};

use smallvec::SmallVec;

use super::layout::{Slot, TopicState};
use super::trimming;
use crate::channel::base::{Awaiting, Channel};
use crate::channel::bound::{self, Bound};
use crate::channel::queue::receiving::{self, Deliveries, Failure};
use crate::cuda::lease::Backlog;
use crate::deadline::Deadline;
use crate::error::{Error, Result, unless_stalled};
use crate::heap::Hold;
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::layout::{BlockId, HoldRecord};
use crate::heap::members::membership::MemberId;
use crate::message::header::Header;
use crate::message::open::{self, Audience, Delivery};
use crate::sys::fork::Guarded;

/// The messages of a topic from some moment on, in any form. Dropping it ends the subscription.
pub struct Subscription {
    /// Its topic.
    pub channel: Channel,
    slot: usize,
    owner: MemberId,
    bound: Bound,
    /// Set before the slot is freed. So while it is clear under the lock, nobody has reused the slot.
    is_closed: AtomicBool,
    /// Messages that were taken and could not be opened yet, oldest last. The list may have lost them.
    returned: Guarded<Vec<Delivery>>,
    /// Of the tensors taken, if there is a limit on bytes.
    backlog: Arc<Backlog>,
}

impl Subscription {
    pub(super) fn new(channel: Channel, bound: Bound, deadline: &Deadline<'_>) -> Result<Self> {
        let state = TopicState::of(channel.hold())?;
        let txn = channel.begin(Side::Removing, deadline)?;
        let owner = channel.heap().member_id()?;
        let slot = state.open_slot(&txn, owner, bound)?;
        drop(txn);
        state.subscribed.notify(u32::MAX);
        let (is_closed, returned, backlog) =
            (false.into(), Guarded::new(Vec::new()), Arc::default());
        Ok(Self { channel, slot, owner, bound, is_closed, returned, backlog })
    }

    #[inline]
    fn state(&self) -> &TopicState {
        self.channel.heap().at(self.channel.hold().offset()).expect("checked when it was made")
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        self.channel.heap().serial().ok() != Some(self.owner.0 as u32)
    }

    #[inline]
    fn own_slot(&self) -> Result<&Slot> {
        if self.is_inherited() {
            return Err(Error::Invalid(
                "a subscription belongs to the process that made it, and this is a forked child: \
                 call subscribe() on the topic here"
                    .into(),
            ));
        }
        if self.is_closed.load(Relaxed) {
            return Err(Error::Invalid("the subscription is closed".into()));
        }
        Ok(self.state().slot(self.slot))
    }

    /// How far it may fall behind.
    pub fn bound(&self) -> Bound {
        self.bound
    }

    /// Reads its slot, under the lock if that is taken, to count no undone step.
    fn inspect<T>(&self, read: impl FnOnce(&Slot) -> T, deadline: &Deadline<'_>) -> Result<T> {
        let is_busy = !self.state().channel.messages.lock.is_free();
        let _txn = unless_stalled(
            is_busy.then(|| self.channel.begin(Side::Removing, deadline)).transpose(),
        )?;
        self.own_slot().map(read)
    }

    /// The number of messages that wait.
    pub fn size(&self, deadline: &Deadline<'_>) -> Result<usize> {
        let listed = self.inspect(|slot| self.state().depth(slot), deadline)?;
        Ok(listed as usize + self.returned.lock().len())
    }

    /// What those count for.
    pub fn bytes(&self, deadline: &Deadline<'_>) -> Result<u64> {
        self.inspect(|slot| self.state().bytes_behind(slot), deadline)
    }

    /// How many messages it has missed, to make room for newer ones.
    pub fn dropped(&self, deadline: &Deadline<'_>) -> Result<u64> {
        self.inspect(|slot| slot.dropped.get(), deadline)
    }

    /// Waits for a message, then takes up to `most` of those that are ready.
    #[inline]
    pub fn take(&self, most: usize, deadline: &Deadline<'_>) -> Result<Deliveries> {
        receiving::begin_taking(self.channel.heap(), most)?;
        let (state, slot) = (self.state(), self.own_slot()?);
        let has_messages = || state.depth(slot) != 0;
        bound::await_own_streams(&self.backlog, self.bound.maxbytes, has_messages, deadline)?;
        let first = self.channel.wait(Awaiting::Arrival, deadline, || self.take_one(deadline));
        let mut taken = match first {
            Ok(Some(first)) => Deliveries::from_buf([first]),
            Ok(None) | Err(Error::Stalled) => return Err(Error::Empty),
            Err(other) => return Err(other),
        };
        if most > 1 {
            // Only those that are there now, or a fast publisher would keep this call from returning.
            let ready = state.depth(slot) as usize + self.returned.lock().len();
            // An error can wait for the next call. This one has messages to return.
            let next = |_| self.take_one(&Deadline::immediate()).ok().flatten();
            taken.extend((0..ready.min(most - 1)).map_while(next));
        }
        Ok(taken)
    }

    #[inline]
    fn take_one(&self, deadline: &Deadline<'_>) -> Result<Option<Delivery>> {
        let (heap, state, slot) = (self.channel.heap(), self.state(), self.own_slot()?);
        if let Some(returned) = self.returned.lock().pop() {
            return Ok(Some(returned));
        }
        // No undo adds to an empty backlog: a publisher's step never moves a cursor past the newest.
        if state.depth(slot) == 0 && state.check_running().is_ok() {
            trimming::probe_if_due(&self.channel, state);
            return Ok(None);
        }
        let (mut guess, mut is_sure) = (self.guess_oldest(slot), false);
        loop {
            let held = guess.map(|id| heap.hold_by_id(id, deadline)).transpose()?.flatten();
            // A wrong guess may be a later message, whose streams are not to be waited for yet.
            if let Some(message) = held.as_ref().filter(|_| is_sure)
                && !open::await_streams_of(heap, message.index(), deadline)?
            {
                return Ok(None);
            }
            let txn = self.channel.begin(Side::Removing, deadline)?;
            if state.depth(self.own_slot()?) == 0 {
                return state.check_running().map(|()| None);
            }
            let (index, record) = state.oldest(&txn, slot)?;
            let id = BlockId::of(record.block.get(), heap.block(record.block.get())?);
            let is_pending =
                Header::read(record).has_fences && open::pending_fence(heap, id.index())?.is_some();
            match held {
                Some(message) if message.id() == id && (is_sure || !is_pending) => {
                    // Its sender has died. A GPU may yet reach the fence, but one reader has gone without.
                    if is_pending {
                        Header { is_lost: true, ..Header::read(record) }.write(record);
                    }
                    return Ok(Some(self.advance(txn, slot, (index, record), message)));
                }
                None if is_sure && guess == Some(id) => {
                    return Err(Error::Corrupt("a published message is missing"));
                }
                _ => drop(txn),
            }
            (guess, is_sure) = (Some(id), true);
        }
    }

    #[inline]
    fn guess_oldest(&self, slot: &Slot) -> Option<BlockId> {
        let heap = self.channel.heap();
        let index = self.state().oldest_index(slot, |index| heap.hold(index)).ok()?;
        let record = heap.hold(index).ok()?;
        let id = BlockId::of(record.block.get(), heap.block(record.block.get()).ok()?);
        // Checked after the generation was read, so that a block which has gone to another use is not held.
        fence(Acquire);
        let is_listed = record.owner.get() == self.channel.hold().index();
        (is_listed && record.block.get() == id.index()).then_some(id)
    }

    /// Moves the cursor past the oldest message, whose sender's streams have reached it or never will.
    #[inline]
    fn advance(
        &self,
        mut txn: ListTxn<'_>,
        slot: &Slot,
        (index, record): (u32, &HoldRecord),
        message: Hold,
    ) -> Delivery {
        let (state, header) = (self.state(), Header::read(record));
        let is_full = |slot: &Slot| {
            let Bound { maxsize, drop_oldest, .. } = slot.bound();
            !drop_oldest && !bound::has_place(maxsize, state.depth(slot))
        };
        // With a limit on bytes, nothing tells whose message fits now.
        let may_make_room = is_full(slot) || self.bound.maxbytes != 0 && !self.bound.drop_oldest;
        slot.pass(&mut txn, (index, record));
        txn.commit();
        let unneeded = trimming::unlist(state, &mut txn);
        if may_make_room && !state.open_slots().any(is_full) {
            self.channel.finish(txn);
            state.channel.room.0.notify(u32::MAX);
        } else {
            // The event loops of the other subscribers have nothing to wake for.
            drop(txn);
        }
        trimming::free(&self.channel, state, unneeded);
        let mut delivery = Delivery::new(message, header, Audience::Stored);
        delivery.backlog = (self.bound.maxbytes != 0).then(|| self.backlog.clone());
        delivery
    }

    /// Opens taken messages, as [`Queue::open_all`](crate::raw::Queue::open_all) does.
    #[inline]
    pub fn open_all<T, E>(
        &self,
        taken: Deliveries,
        read: impl FnMut(&mut Delivery) -> Result<T, E>,
        judge: impl FnOnce(&E) -> Failure,
    ) -> Result<SmallVec<[T; 1]>, E> {
        receiving::open_all(taken, read, judge, |unopened| {
            self.returned.lock().extend(unopened.into_iter().rev());
            self.state().channel.arrivals.0.notify(u32::MAX);
        })
    }

    /// Ends it and frees its backlog, even while another thread waits in it. A forked child leaves its
    /// parent's alone.
    pub fn close(&self) {
        if self.is_inherited() || self.is_closed.swap(true, Relaxed) {
            return;
        }
        let state = self.state();
        state.slot(self.slot).close(self.owner);
        let _returned = std::mem::take(&mut *self.returned.lock());
        trimming::trim(&self.channel, state);
        state.channel.arrivals.0.notify(u32::MAX);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
}
