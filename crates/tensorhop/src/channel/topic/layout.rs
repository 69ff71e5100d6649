//! A topic's bytes.
//!
//! The list has the messages numbered `appended - len + 1` to `appended`. Each record has its message's
//! header. An open slot has a cursor in `appended - len ..= appended`.
//!
//! | Step | How | A death in it leaves |
//! |---|---|---|
//! | subscribing | fills a free slot under the lock, then stores its owner | a free slot, or a dead subscriber's |
//! | publishing | one step appends the message | it in every backlog, or in none |
//! | dropping | after that, a step for each message and slot | a backlog over its bound, until the next message |
//! | taking | holds the message, then one step moves the cursor | a dead subscriber's slot |
//! | closing | clears the owner, with no lock; anybody may for the dead | messages that nobody needs |
//! | trimming | a step for each message that nobody needs | the others, for whoever trims next |
//!
//! Only subscribing reuses a slot, so under the lock one that was seen open keeps its meaning.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::channel::base::{CacheLine, State, TOPIC};
use crate::channel::bound::{Bound, Reservation};
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::holds::list::ListTxn;
use crate::heap::layout::HoldRecord;
use crate::heap::members::membership::MemberId;
use crate::message::header::Header;
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::signal::Signal;
use crate::sys::fault_point;

const MAX_SUBSCRIPTIONS: usize = 1024;

#[repr(C)]
pub(crate) struct TopicState {
    pub(super) channel: State,
    /// Of all messages ever published.
    pub(super) bytes: U64,
    pub(super) reservation: CacheLine<Reservation>,
    /// The slots from here on were never taken.
    slots_used: U32,
    /// Announces a new subscription.
    pub(super) subscribed: Signal,
    /// When the subscribers were last probed, in milliseconds.
    pub(super) probed_at: U64,
    slots: [Slot; MAX_SUBSCRIPTIONS],
}

/// One subscription.
#[repr(C, align(64))]
pub(crate) struct Slot {
    /// A `MemberId`, or 0 if the slot is free.
    owner: U64,
    /// The number of the last message that it has taken or missed.
    cursor: U64,
    /// The topic's `bytes` up to that message.
    bytes_passed: U64,
    pub(crate) dropped: U64,
    maxbytes: U64,
    maxsize: U32,
    drops_oldest: U32,
    /// The record of the message at the cursor, for as long as that is listed.
    record: U32,
    pub(crate) pid: U32,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for TopicState {}

impl Slot {
    /// Acquires the fields that `open_slot` released.
    #[inline]
    pub(crate) fn owner(&self) -> MemberId {
        MemberId(self.owner.0.load(Acquire))
    }

    #[inline]
    pub(crate) fn bound(&self) -> Bound {
        let (maxsize, maxbytes) = (self.maxsize.get(), self.maxbytes.get());
        Bound { maxsize, maxbytes, drop_oldest: self.drops_oldest.get() != 0 }
    }

    /// Frees it, if it is still `owner`'s. Releases what the owner did before to `open_slot`.
    pub(super) fn close(&self, owner: MemberId) -> bool {
        fault_point();
        self.owner.0.compare_exchange(owner.0, 0, AcqRel, Relaxed).is_ok()
    }

    /// Moves the cursor past its oldest message, which has this record. The caller commits.
    #[inline]
    pub(super) fn pass(&self, txn: &mut ListTxn<'_>, (index, record): (u32, &HoldRecord)) {
        txn.set(&self.record, index);
        txn.add64(&self.bytes_passed, Header::read(record).bytes as i64);
        txn.add64(&self.cursor, 1);
    }
}

/// Without the lock, what these methods read is only a hint.
impl TopicState {
    /// It stays mapped for good.
    #[inline]
    pub(super) fn of(topic: &Hold) -> Result<&Self> {
        topic.body::<Self>(TOPIC)?;
        topic.heap().at(topic.offset())
    }

    #[inline]
    pub(super) fn slot(&self, number: usize) -> &Slot {
        &self.slots[number]
    }

    /// Those of dead subscribers are included until somebody closes them.
    #[inline]
    pub(crate) fn open_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().take(self.slots_used.get() as usize).filter(|slot| slot.owner().0 != 0)
    }

    /// Starts a subscription after the newest message, and returns the number of its slot.
    pub(super) fn open_slot(&self, txn: &ListTxn<'_>, me: MemberId, bound: Bound) -> Result<usize> {
        let number = self.slots.iter().position(|slot| slot.owner().0 == 0).ok_or_else(|| {
            Error::Invalid(format!(
                "a topic has at most {MAX_SUBSCRIPTIONS} subscriptions at once: close some of them"
            ))
        })?;
        let slot = &self.slots[number];
        slot.cursor.init(txn.list.appended.get());
        slot.record.init(txn.list.last.get());
        slot.bytes_passed.init(self.bytes.get());
        slot.dropped.init(0);
        slot.maxsize.init(bound.maxsize);
        slot.maxbytes.init(bound.maxbytes);
        slot.drops_oldest.init(bound.drop_oldest.into());
        slot.pid.init(std::process::id());
        self.slots_used.0.fetch_max(number as u32 + 1, Relaxed);
        fault_point();
        slot.owner.0.store(me.0, Release);
        Ok(number)
    }

    /// The messages in a slot's backlog.
    #[inline]
    pub(crate) fn depth(&self, slot: &Slot) -> u64 {
        self.channel.messages.appended.get().saturating_sub(slot.cursor.get())
    }

    /// What they count for.
    #[inline]
    pub(crate) fn bytes_behind(&self, slot: &Slot) -> u64 {
        self.bytes.get().saturating_sub(slot.bytes_passed.get())
    }

    /// Whether the list's oldest message is in a slot's backlog.
    #[inline]
    fn needs_first(&self, slot: &Slot) -> bool {
        self.depth(slot) >= self.channel.messages.len.get().into()
    }

    /// Whether the list has a message that every subscription has passed.
    #[inline]
    pub(super) fn has_unneeded(&self) -> bool {
        self.channel.messages.len.get() != 0 && !self.open_slots().any(|it| self.needs_first(it))
    }

    /// The index of the record of a slot's oldest message. Its backlog must not be empty. `record_at`
    /// looks a record up.
    #[inline]
    pub(super) fn oldest_index<'a>(
        &self,
        slot: &Slot,
        record_at: impl FnOnce(u32) -> Result<&'a HoldRecord>,
    ) -> Result<u32> {
        Ok(match self.needs_first(slot) {
            true => self.channel.messages.first.get(),
            false => record_at(slot.record.get())?.next.get(),
        })
    }

    /// That index with its record, under the lock.
    #[inline]
    pub(super) fn oldest<'a>(
        &self,
        txn: &ListTxn<'a>,
        slot: &Slot,
    ) -> Result<(u32, &'a HoldRecord)> {
        let index = self.oldest_index(slot, |index| txn.entry(index))?;
        let record = txn.entry(index)?;
        if record.tag.get() != slot.cursor.get().wrapping_add(1) {
            return Err(Error::Corrupt("a topic's messages are out of order"));
        }
        Ok((index, record))
    }

    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        if self.channel.settings.0.is_shut_down.get() == 0 { Ok(()) } else { Err(Error::ShutDown) }
    }
}
