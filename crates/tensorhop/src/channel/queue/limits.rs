//! A queue's limits, on messages and on bytes.
//!
//! An empty queue takes a message of any size. Small ones could keep a large one out for ever, so the sender
//! that has waited longest reserves what it needs, and the others leave that free. A reservation takes no
//! lock, since a race only changes whose turn it is. It expires unless it is renewed, so its sender may die.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::handle::{LIKE_A_PIPE, LIMIT_IS_ADVICE, Queue};
use crate::channel::base::Awaiting;
use crate::cuda;
use crate::deadline::{Backoff, Deadline};
use crate::error::{Error, Result};
use crate::heap::holds::list::{ListTxn, Removed};
use crate::message::open::bytes_of;
use crate::sys;

/// Longer than any waiter sleeps.
const RESERVATION_LASTS_MS: u64 = 400;

/// One message's place among those that wait for room.
#[derive(Clone, Default)]
pub struct Turn {
    /// When it first did not fit, in microseconds, or 0.
    since: Cell<u64>,
    /// 0 until they are known.
    pub(super) bytes: Cell<u64>,
    /// Whether the caller tries again and again instead of waiting, as an event loop does.
    pub(super) is_kept: bool,
}

impl Turn {
    /// One that is kept between tries.
    pub fn kept() -> Self {
        Self { is_kept: true, ..Self::default() }
    }
}

pub(super) fn full() -> Error {
    Error::Full("the queue is full".into())
}

impl Queue {
    /// Where only copies count, what a message costs beyond them: in a pipe, or in the heap's tables.
    #[inline]
    pub(super) fn bytes_of_each(&self) -> Option<u64> {
        self.has(LIKE_A_PIPE).then_some(8).or(self.has(LIMIT_IS_ADVICE).then_some(256))
    }

    /// Whether shared tensors count towards a limit on bytes.
    #[inline]
    pub(super) fn limits_tensors(&self) -> bool {
        self.channel.maxbytes() != 0 && !self.has(LIKE_A_PIPE | LIMIT_IS_ADVICE)
    }

    /// Whether its messages have reached a limit that is only advice.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.has(LIMIT_IS_ADVICE)
            && self.channel.bytes() >= self.channel.maxbytes()
            && self.depth() != 0
    }

    /// Waits until they are below it, and there is room for one more.
    pub fn await_reader(&self, deadline: &Deadline<'_>) -> Result<()> {
        let turn = Turn { bytes: 1.into(), ..Turn::default() };
        let waited = self.await_room(&turn, deadline);
        self.give_up_turn(&turn);
        waited
    }

    /// Counts a message that the same step adds.
    #[inline]
    pub(super) fn count_in(&self, txn: &mut ListTxn<'_>, message: u32) -> Result<()> {
        if self.channel.maxbytes() == 0 {
            Ok(())
        } else {
            self.count_beside(txn, self.channel.bytes(), message)
        }
    }

    /// The same if the others come to `bytes`. It is one store, since the count is read without the lock.
    pub(super) fn count_beside(
        &self,
        txn: &mut ListTxn<'_>,
        bytes: u64,
        message: u32,
    ) -> Result<()> {
        if self.channel.maxbytes() != 0 {
            let bytes = bytes.saturating_add(bytes_of(self.channel.heap(), message)?);
            txn.set64(&self.channel.state().counters.0.bytes, bytes);
        }
        Ok(())
    }

    fn bytes_without_oldest(&self, txn: &ListTxn<'_>) -> Result<u64> {
        // The last one is read too. That maps what it takes to put a message back, or fails in time.
        let oldest = txn.first()?.filter(|_| self.channel.maxbytes() != 0);
        let size = oldest.map(|record| bytes_of(self.channel.heap(), record.block.get()));
        // A damaged message spoils the count only until the queue is empty.
        let size = size.transpose()?.filter(|_| self.depth() > 1);
        Ok(size.map_or(0, |size| self.channel.bytes().saturating_sub(size)))
    }

    /// [`ListTxn::remove_first`], with the count of bytes.
    #[inline]
    pub(super) fn remove_oldest(&self, txn: &mut ListTxn<'_>) -> Result<Removed> {
        if self.channel.maxbytes() != 0 {
            let left = self.bytes_without_oldest(txn)?;
            txn.set64(&self.channel.state().counters.0.bytes, left);
        }
        txn.remove_first()
    }

    /// What a sender that has waited longer needs.
    fn reserved_before(&self, turn: &Turn) -> Option<u64> {
        let (reservation, mine) = (&self.state().reservation.0, turn.since.get());
        let is_older =
            reservation.since.get() != 0 && (mine == 0 || reservation.since.get() < mine);
        (is_older && sys::millis().abs_diff(reservation.renewed_at.get()) < RESERVATION_LASTS_MS)
            .then(|| reservation.bytes.get())
    }

    #[inline]
    fn bytes_fit(&self, turn: &Turn) -> bool {
        self.bytes_fit_beside(|| if self.depth() == 0 { 0 } else { self.channel.bytes() }, turn)
    }

    #[inline]
    fn bytes_fit_beside(&self, queued: impl FnOnce() -> u64, turn: &Turn) -> bool {
        if self.channel.maxbytes() == 0 || turn.bytes.get() == 0 {
            return true;
        }
        let taken = queued().saturating_add(self.reserved_before(turn).unwrap_or(0));
        taken == 0 || taken.saturating_add(turn.bytes.get()) <= self.channel.maxbytes()
    }

    /// It is exact under the lock.
    #[inline]
    pub(super) fn fits(&self, turn: &Turn) -> bool {
        (self.channel.maxsize() == 0 || self.depth() < self.channel.maxsize())
            && self.bytes_fit(turn)
    }

    /// If a message would fit in place of the oldest, the bytes of those that would stay.
    pub(super) fn fit_in_place_of_oldest(
        &self,
        txn: &ListTxn<'_>,
        turn: &Turn,
    ) -> Result<Option<u64>> {
        let bytes = self.bytes_without_oldest(txn)?;
        let has_place = self.channel.maxsize() == 0 || self.depth() <= self.channel.maxsize();
        Ok((has_place && self.bytes_fit_beside(|| bytes, turn)).then_some(bytes))
    }

    fn reserve(&self, turn: &Turn) {
        if turn.since.get() == 0 {
            turn.since.set(sys::micros());
        }
        if self.reserved_before(turn).is_none() {
            let reservation = &self.state().reservation.0;
            reservation.bytes.init(turn.bytes.get());
            reservation.renewed_at.init(sys::millis());
            reservation.since.init(turn.since.get());
        }
    }

    /// Gives up a turn. A put does that itself, unless it fails and the turn is kept.
    #[inline]
    pub fn give_up_turn(&self, turn: &Turn) {
        let (state, since) = (self.channel.state(), turn.since.get());
        if since != 0
            && self
                .state()
                .reservation
                .0
                .since
                .0
                .compare_exchange(since, 0, Relaxed, Relaxed)
                .is_ok()
        {
            state.room.0.notify(u32::MAX);
        }
    }

    /// Senders that wait keep off the lock, which the receivers need. Only a last look is exact.
    #[inline]
    pub(super) fn has_room(&self, turn: &Turn, deadline: &Deadline<'_>) -> Result<bool> {
        self.check_running()?;
        if self.fits(turn) || self.drops_oldest() {
            return Ok(true);
        }
        let may_wait = deadline.slice().is_some();
        if (may_wait || turn.is_kept) && !self.bytes_fit(turn) {
            self.reserve(turn);
        }
        Ok(!may_wait && self.size(deadline).map(|_| self.fits(turn))?)
    }

    /// Waits until a put would find room. A put does this first, so that a message that cannot be
    /// sent costs no copy and no memory.
    #[inline]
    pub fn await_room(&self, turn: &Turn, deadline: &Deadline<'_>) -> Result<()> {
        let has_room = || self.has_room(turn, deadline).map(|has_room| has_room.then_some(()));
        match has_room()? {
            Some(()) => Ok(()),
            None => self.channel.wait(Awaiting::Room, deadline, has_room)?.ok_or_else(full),
        }
    }

    /// Tells senders that `count` messages were taken, and that so many are `left`.
    #[inline]
    pub(super) fn announce_room(&self, count: u32, left: u32) {
        let state = self.channel.state();
        if self.channel.maxsize() != 0 || self.channel.maxbytes() != 0 {
            // With a limit on bytes, nothing tells whose message fits now.
            state.room.0.notify(if self.channel.maxbytes() != 0 { u32::MAX } else { count });
            if (left..left + count).contains(&(self.channel.maxsize() / 2)) {
                state.running_low.0.notify(1);
            }
        }
    }

    /// Keeps a receiver from running far ahead of its GPU. What it has dropped stays allocated until
    /// its streams are done with it, so it would otherwise escape the limit on bytes.
    pub(super) fn await_own_streams(&self, deadline: &Deadline<'_>) -> Result<()> {
        let mut backoff = Backoff::default();
        while self.backlog.exceeds(self.channel.maxbytes() / 4) && self.depth() != 0 {
            if !backoff.sleep(deadline)? {
                return Err(Error::Empty);
            }
            cuda::upkeep::during_call();
        }
        Ok(())
    }
}
