//! The calls that wait: adding one, taking some, and clearing out those that nobody waits for.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;

use super::layout::{CallBody, Phase, ServiceState};
use super::roster::Slot;
use crate::channel::base::{Awaiting, Channel, ChannelKind, SERVICE};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::mapped::Borrowed;
use crate::heap::members::membership::MemberId;
use crate::heap::members::status::Operation;
use crate::heap::{BATCH, Heap, Hold};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;
use crate::sys;
use crate::waiting::{Target, Waiter};

/// While calls are being added, those of dead callers are cleared out this often.
const PRUNED_EVERY_MS: u64 = 250;
/// For this long after a caller was held back, no batch waits for more.
const HELD_BACK_MS: u64 = 50;

/// What a server has found in the list.
#[derive(PartialEq)]
pub(super) enum Taken {
    /// The list is empty, or the lock has been held for long enough.
    MayTakeMore,
    /// Its batch is complete, or else the service is shut down and empty.
    BatchComplete,
    /// There are too few for a batch, and the first may wait this much longer.
    BatchNotFull(Duration),
}

/// A process's access to the waiting calls, which a handle, its calls and its servers share. It does
/// not keep the service's name, which ends with the handle.
pub struct Backlog {
    pub(super) channel: Channel,
    pub(super) reply_waiter: Waiter,
    call_waiter: Waiter,
    /// This process's serial, and above it the number of its slot as a caller, plus 1.
    slot: AtomicU64,
}

/// Remembers the last few answers, since asking the kernel is slow and callers repeat.
#[derive(Default)]
pub(super) struct Liveness(SmallVec<[(u32, bool); 4]>);

impl Liveness {
    pub(super) fn of(&mut self, heap: &Heap, member: u64) -> bool {
        let serial = member as u32;
        let at = self.0.binary_search_by_key(&serial, |known| known.0).unwrap_or_else(|at| {
            self.0.insert(at, (serial, heap.is_alive(serial)));
            at
        });
        self.0[at].1
    }
}

impl Backlog {
    pub(super) fn new(service: &Hold) -> Result<Self> {
        service.body::<ServiceState>(SERVICE)?;
        let channel = Channel::attach(service.clone(), ChannelKind::Service)?;
        Ok(Self {
            channel,
            reply_waiter: Waiter::default(),
            call_waiter: Waiter::default(),
            slot: 0.into(),
        })
    }

    #[inline]
    pub(super) fn heap(&self) -> &std::sync::Arc<Heap> {
        self.channel.heap()
    }

    #[inline]
    pub(super) fn state(&self) -> &ServiceState {
        self.heap().at(self.channel.hold().offset()).expect("checked when it was made")
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.channel.settings().is_shut_down.get() != 0
    }

    /// How many calls wait for a server.
    pub fn waiting(&self) -> u32 {
        self.channel.state().messages.len.get()
    }

    /// Whether that is its `maxsize`.
    pub fn is_full(&self) -> bool {
        (1..=self.waiting()).contains(&self.channel.maxsize())
    }

    /// How many are serving now.
    pub fn servers(&self) -> usize {
        let (heap, mut liveness) = (self.heap(), Liveness::default());
        let slots = self.state().roster.servers.taken(heap);
        slots.filter(|slot| liveness.of(heap, slot.member.get())).count()
    }

    fn own_slot(&self) -> Option<&Slot> {
        let word = self.slot.load(Relaxed);
        let number = (word >> 32)
            .checked_sub(1)
            .filter(|_| self.heap().serial().ok() == Some(word as u32))?;
        self.state().roster.callers.get(number as usize)
    }

    /// Has `top` count this process among the callers.
    #[inline]
    pub(super) fn enrol_as_caller(&self, me: MemberId) {
        let before = self.slot.load(Relaxed);
        if before as u32 != me.0 as u32
            && self.slot.compare_exchange(before, me.0 as u32 as u64, Relaxed, Relaxed).is_ok()
            && let Some(number) = self.state().roster.callers.take(self.heap(), me)
        {
            self.slot.fetch_or((number as u64 + 1) << 32, Relaxed);
        }
    }

    /// Waits until there is room for a call. Do this before making one, to copy nothing in vain.
    pub fn await_room(&self, deadline: &Deadline<'_>) -> Result<()> {
        let has_room = || {
            if self.is_shut_down() {
                return Err(Error::ShutDown);
            }
            if self.waiting() != 0 {
                self.prune_if_due(self.is_full(), Wait::BARELY);
            }
            Ok((!self.is_full()).then_some(()))
        };
        let full = || Error::Full("the service has its maxsize of calls waiting".into());
        self.channel.wait(Awaiting::Room, deadline, has_room)?.ok_or_else(full)
    }

    /// Waits until at most `most` calls wait, or the service is shut down. False once the time is up.
    pub fn await_at_most(&self, most: u32, deadline: &Deadline<'_>) -> Result<bool> {
        let is_short = || {
            if self.waiting() > most {
                self.prune_if_due(true, Wait::BARELY);
            }
            Ok((self.waiting() <= most || self.is_shut_down()).then_some(()))
        };
        self.channel.wait(Awaiting::Room, deadline, is_short).map(|it| it.is_some())
    }

    /// Adds a new call, and returns its sequence number.
    pub(super) fn push(&self, call: &mut Hold, deadline: &Deadline<'_>) -> Result<u64> {
        loop {
            let mut txn = self.channel.begin(Side::Adding, deadline)?;
            if !self.is_shut_down() && !self.is_full() {
                let sequence = txn.list.appended.get().wrapping_add(1);
                txn.append(call, |record| record.tag.init(sequence))?;
                self.channel.finish(txn);
                self.call_servers(1);
                return Ok(sequence);
            }
            drop(txn);
            self.await_room(deadline)?;
        }
    }

    /// Sees to it that a server looks at the list.
    #[inline]
    pub(super) fn call_servers(&self, count: u32) {
        self.state().lookout.0.call(&self.channel.state().arrivals.0, count);
    }

    /// Calls `attempt` until it gives something, again after each arrival.
    #[inline]
    pub(super) fn await_calls<T>(
        &self,
        deadline: &Deadline<'_>,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let arrivals =
            Target::new(self.channel.hold(), &self.channel.state().arrivals.0, Operation::Get);
        let target = Target { lookout: Some(&self.state().lookout.0), ..arrivals };
        self.call_waiter.until(&target, deadline, attempt)
    }

    /// Ends a change that took calls out.
    fn finish_taking(&self, txn: ListTxn<'_>, count: usize) {
        self.channel.finish(txn);
        if count != 0 {
            self.channel.state().room.0.notify(u32::MAX);
        }
    }

    /// The body of a call in the list, whose lock the caller has.
    pub(super) fn body_at(&self, block: u32) -> Result<Borrowed<'_>> {
        self.heap().borrow_in::<CallBody>(self.heap().block(block)?, 0)
    }

    /// Makes this process the taker of more calls, up to `most` in all. One that a server has died of
    /// is taken alone, so that it takes no others with it next time. Calls wait for a fuller batch in the
    /// list, where other servers and a shutdown can reach them.
    pub(super) fn take(
        &self,
        taken: &mut Vec<Hold>,
        most: usize,
        max_wait: Duration,
        deadline: &Deadline<'_>,
    ) -> Result<Taken> {
        // Without the lock, an empty list is believed only if no step is under way.
        if self.channel.state().messages.lock.is_free()
            && self.waiting() == 0
            && !self.is_shut_down()
        {
            return Ok(Taken::MayTakeMore);
        }
        let (me, before, mut is_open) = (self.heap().member_id()?, taken.len(), true);
        let (mut txn, latest) =
            (self.channel.begin(Side::Removing, deadline)?, &self.state().taken_up_to);
        while is_open && taken.len() - before < BATCH {
            let Some(record) = txn.first()? else {
                is_open = !self.is_shut_down();
                break;
            };
            let body = self.body_at(record.block.get())?;
            let body = body.get::<CallBody>()?;
            if taken.is_empty()
                && let Some(left) = self.wait_left(body, most, max_wait)
            {
                return Ok(Taken::BatchNotFull(left));
            }
            is_open = body.deaths.get() == 0 && taken.len() + 1 < most;
            if body.deaths.get() == 0 || taken.is_empty() {
                txn.set64(&body.taker, me.0);
                txn.set64(latest, latest.get().max(record.tag.get()));
                let removed = txn.remove_first()?;
                taken.push(txn.keep(removed)?);
            }
        }
        self.finish_taking(txn, taken.len() - before);
        Ok(if is_open { Taken::MayTakeMore } else { Taken::BatchComplete })
    }

    /// How much longer the `first` call is to wait for a fuller batch.
    fn wait_left(&self, first: &CallBody, most: usize, max_wait: Duration) -> Option<Duration> {
        let may_grow = !max_wait.is_zero()
            && (self.waiting() as usize) < most
            && first.deaths.get() == 0
            && !self.is_full()
            && sys::millis().abs_diff(self.state().held_back_at.get()) > HELD_BACK_MS
            && !self.is_shut_down();
        let waited = || Duration::from_micros(sys::micros().saturating_sub(first.made_at.get()));
        may_grow.then(|| max_wait.saturating_sub(waited())).filter(|left| !left.is_zero())
    }

    /// Takes out the calls that `is_unwanted` picks. With `at_front`, it stops at the
    /// first other one.
    fn remove_where(
        &self,
        mut txn: ListTxn<'_>,
        at_front: bool,
        mut is_unwanted: impl FnMut(&CallBody) -> bool,
    ) -> Result<Vec<Hold>> {
        let (mut removed, mut previous, mut index) = (Vec::new(), 0, txn.list.first.get());
        for _ in 0..txn.list.len.get() {
            let record = txn.entry(index)?;
            let next = record.next.get();
            if is_unwanted(self.body_at(record.block.get())?.get()?) {
                let hold = txn.remove(previous, index)?;
                removed.push(txn.keep(hold)?);
            } else if at_front {
                break;
            } else {
                previous = index;
            }
            index = next;
        }
        self.finish_taking(txn, removed.len());
        Ok(removed)
    }

    /// Clears out the calls that were abandoned, or whose callers have died.
    pub(super) fn prune(&self, wait: Wait<'_>) -> Result<()> {
        let (state, mut liveness) = (self.state(), Liveness::default());
        let txn = self.channel.hold().begin_list(Side::Removing, wait)?;
        state.pruned_at.init(sys::millis());
        state.abandoned.init(0);
        let is_unwanted = |call: &CallBody| {
            call.phase() != Phase::Waiting || !liveness.of(self.heap(), call.caller.get())
        };
        self.remove_where(txn, false, is_unwanted).map(drop)
    }

    /// The same, so seldom that it costs each call a few steps.
    fn prune_if_due(&self, is_room_needed: bool, wait: Wait<'_>) {
        let (state, waiting) = (self.state(), self.waiting());
        let period = PRUNED_EVERY_MS.max(u64::from(waiting) / 256);
        let tolerated = waiting / if is_room_needed { 64 } else { 2 };
        if state.abandoned.get() > tolerated
            || sys::millis().abs_diff(state.pruned_at.get()) >= period
        {
            self.prune(wait).or_report(NOT_FREED);
        }
    }

    /// Follows the withdrawal of a call. It never waits, since a destructor calls it.
    pub(super) fn note_withdrawal(&self) {
        let at_front = |txn| self.remove_where(txn, true, |call| call.phase() != Phase::Waiting);
        let front = self.channel.hold().begin_list(Side::Removing, Wait::BARELY).and_then(at_front);
        if front.or_report(NOT_FREED).is_none_or(|removed| removed.is_empty()) {
            self.state().abandoned.0.fetch_add(1, Relaxed);
            self.prune_if_due(self.is_full(), Wait::BARELY);
        }
    }

    /// Refuses new calls, for every process. With `discard`, it also ends those that wait.
    pub fn shut_down(&self, discard: bool, deadline: &Deadline<'_>) -> Result<()> {
        let (mut txn, state) =
            (self.channel.begin(Side::Removing, deadline)?, self.channel.state());
        txn.set(&self.channel.settings().is_shut_down, 1);
        txn.commit();
        let mut doorbells = 0;
        let end = |call: &CallBody| {
            if discard && call.advance(Phase::Waiting, Phase::ShutDown) {
                call.changed.notify(u32::MAX);
                doorbells |= call.doorbell.get();
            }
            discard
        };
        self.remove_where(txn, true, end)?;
        [&state.arrivals.0, &state.room.0].iter().for_each(|signal| signal.notify(u32::MAX));
        self.heap().ring(doorbells);
        Ok(())
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.own_slot().inspect(|slot| slot.member.init(0));
    }
}
