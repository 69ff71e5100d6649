//! A process's handle on a topic: publishing, counting subscribers, and ending the stream.
#![allow(unsafe_code)]

use super::layout::{Slot, TopicState};
use super::subscription::Subscription;
use super::trimming::{self, PROBE_PERIOD};
use crate::channel::base::{Channel, ChannelKind, ChannelType};
use crate::channel::bound::{self, Bound, Turn};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::members::status::Operation;
use crate::message::header::{Header, MessageView};
use crate::message::seal::{self, Draft, SealOptions};
use crate::report::{NOT_FREED, OrReport};
use crate::waiting::{Target, Waiter};

/// A stream of messages in any form, each of which goes to every subscription.
pub struct Topic {
    /// What it has in common with other channels.
    pub channel: Channel,
    waiter: Waiter,
}

impl ChannelType for Topic {
    const KIND: ChannelKind = ChannelKind::Topic;
    type Options = ();

    fn make((): (), deadline: &Deadline<'_>) -> Result<Channel> {
        Channel::make::<TopicState>(Self::KIND, deadline)
    }

    fn new(channel: Channel) -> Result<Self> {
        TopicState::of(channel.hold())?;
        Ok(Self { channel, waiter: Waiter::default() })
    }
}

impl Topic {
    #[inline]
    fn state(&self) -> &TopicState {
        self.channel.heap().at(self.channel.hold().offset()).expect("checked when it was attached")
    }

    /// Starts a subscription of this process, which gets every message that is published from now on.
    pub fn subscribe(&self, bound: Bound, deadline: &Deadline<'_>) -> Result<Subscription> {
        bound.check("subscription")?;
        trimming::probe_if_due(&self.channel, self.state());
        Subscription::new(
            Channel::attach(self.channel.hold().clone(), Self::KIND)?,
            bound,
            deadline,
        )
    }

    /// How many subscriptions there are now.
    pub fn subscribers(&self) -> usize {
        trimming::probe(&self.channel, self.state());
        self.state().open_slots().count()
    }

    /// Waits until there are at least `count`, and returns how many there are.
    pub fn await_subscribers(&self, count: usize, deadline: &Deadline<'_>) -> Result<usize> {
        let (state, mut found) = (self.state(), 0);
        let attempt = || {
            found = self.subscribers();
            if found >= count { Ok(Some(found)) } else { state.check_running().map(|()| None) }
        };
        let target = Target::new(self.channel.hold(), &state.subscribed, Operation::Join);
        let enough = Waiter::default().until(&target, deadline, attempt)?;
        enough.ok_or(Error::TooFewSubscribers { found, wanted: count })
    }

    #[inline]
    fn bytes_fit(&self, slot: &Slot, turn: &Turn) -> bool {
        let state = self.state();
        state.reservation.0.admits(turn, slot.bound().maxbytes, || state.bytes_behind(slot))
    }

    /// The subscriptions that hold a message back. That is exact under the lock.
    #[inline]
    fn full_slots(&self, turn: &Turn) -> impl Iterator<Item = &Slot> {
        let state = self.state();
        state.open_slots().filter(move |slot| {
            let Bound { maxsize, drop_oldest, .. } = slot.bound();
            !(drop_oldest
                || bound::has_place(maxsize, state.depth(slot)) && self.bytes_fit(slot, turn))
        })
    }

    /// Publishers that wait keep off the lock, which the subscribers need. Only a last look is exact.
    #[inline]
    fn has_room(&self, turn: &Turn, deadline: &Deadline<'_>) -> Result<bool> {
        let state = self.state();
        trimming::probe_if_due(&self.channel, state);
        if state.check_running().is_ok() && self.full_slots(turn).next().is_none() {
            return Ok(true);
        }
        let may_wait = deadline.slice().is_some();
        if (may_wait || turn.is_kept) && self.full_slots(turn).any(|it| !self.bytes_fit(it, turn)) {
            state.reservation.0.request(turn);
        }
        if may_wait && state.check_running().is_ok() {
            return Ok(false);
        }
        let _txn = self.channel.begin(Side::Adding, deadline)?;
        state.check_running().map(|()| self.full_slots(turn).next().is_none())
    }

    /// Calls `attempt` whenever there may be room. A subscriber's death announces nothing, so it also
    /// does that for each probe.
    #[inline]
    fn when_room<T>(
        &self,
        turn: &Turn,
        deadline: &Deadline<'_>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let target = Target::new(self.channel.hold(), &self.state().channel.room.0, Operation::Put);
        let target = Target { longest_sleep: PROBE_PERIOD, ..target };
        let attempt = || if self.has_room(turn, deadline)? { attempt() } else { Ok(None) };
        let done = self.waiter.until(&target, deadline, attempt).map_err(bound::stalled_as_full)?;
        done.ok_or_else(|| {
            let whose =
                self.full_slots(turn).next().map(|it| format!(" of process {}", it.pid.get()));
            Error::Full(format!(
                "a subscription{} is full, so the message went to nobody",
                whose.unwrap_or_default()
            ))
        })
    }

    /// Waits until every subscription has room, so that a message that cannot be sent costs no copy.
    #[inline]
    pub fn await_room(&self, turn: &Turn, deadline: &Deadline<'_>) -> Result<()> {
        self.when_room(turn, deadline, || Ok(Some(())))
    }

    /// Gives up a turn. `publish` does that itself, unless it fails and the turn is kept.
    #[inline]
    pub fn give_up_turn(&self, turn: &Turn) {
        self.state().reservation.0.give_up(turn, &self.state().channel.room.0);
    }

    /// Gives a snapshot to every subscription, and returns how many there are; or fails, and gives it to none.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn publish(
        &self,
        draft: &Draft<'_>,
        turn: &Turn,
        deadline: &Deadline<'_>,
    ) -> Result<usize> {
        let admit = |bytes, _shared| {
            turn.bytes.set(bytes);
            self.await_room(turn, deadline)
        };
        let options = SealOptions { snapshot: true, admit: Some(&admit), ..SealOptions::default() };
        // SAFETY: the caller's.
        let sealed = unsafe { seal::seal(self.channel.heap(), draft, options, deadline) };
        let reached = sealed.and_then(|mut message| {
            self.when_room(turn, deadline, || self.push(&mut message, turn, deadline))
        });
        if reached.is_ok() || !turn.is_kept {
            self.give_up_turn(turn);
        }
        reached.map_err(bound::stalled_as_full)
    }

    #[inline]
    fn push(
        &self,
        message: &mut Hold,
        turn: &Turn,
        deadline: &Deadline<'_>,
    ) -> Result<Option<usize>> {
        let (state, bytes) = (self.state(), turn.bytes.get());
        let has_fences = message.block().view::<MessageView>().fences.get() != 0;
        let mut txn = self.channel.begin(Side::Adding, deadline)?;
        state.check_running()?;
        if self.full_slots(turn).next().is_some() {
            return Ok(None);
        }
        let sequence = txn.list.appended.get().wrapping_add(1);
        txn.add64(&state.bytes, bytes as i64);
        txn.append(message, |record| {
            Header { sequence, bytes, has_fences, ..Header::default() }.write(record);
        })?;
        // It is published, so no failure from here on is the caller's.
        let mut reached = 0;
        for slot in state.open_slots() {
            reached += 1;
            if slot.bound().drop_oldest {
                self.drop_overflow(&mut txn, slot, bytes).or_report(NOT_FREED);
            }
        }
        let unneeded = trimming::unlist(state, &mut txn);
        self.channel.finish(txn);
        state.channel.arrivals.0.notify(u32::MAX);
        trimming::free(&self.channel, state, unneeded);
        Ok(Some(reached))
    }

    /// Has a subscription miss its oldest messages until the newest, which has these `bytes`, fits.
    fn drop_overflow(&self, txn: &mut ListTxn<'_>, slot: &Slot, bytes: u64) -> Result<()> {
        let (state, Bound { maxsize, maxbytes, .. }) = (self.state(), slot.bound());
        while let Some(older @ 1..) = state.depth(slot).checked_sub(1)
            && !(bound::has_place(maxsize, older)
                && bound::bytes_fit(maxbytes, bytes, || {
                    state.bytes_behind(slot).saturating_sub(bytes)
                }))
        {
            let oldest = state.oldest(txn, slot)?;
            slot.pass(txn, oldest);
            txn.add64(&slot.dropped, 1);
            txn.commit();
        }
        Ok(())
    }

    /// Ends the stream, for every process. Each subscription keeps its backlog.
    pub fn shut_down(&self, deadline: &Deadline<'_>) -> Result<()> {
        let (state, mut txn) = (self.state(), self.channel.begin(Side::Adding, deadline)?);
        txn.set(&self.channel.settings().is_shut_down, 1);
        txn.commit();
        self.channel.finish(txn);
        for signal in [&state.channel.arrivals.0, &state.channel.room.0, &state.subscribed] {
            signal.notify(u32::MAX);
        }
        Ok(())
    }
}
