//! A queue's [bound](crate::channel::bound): its count of bytes, and waiting for room.

use super::handle::{LIKE_A_PIPE, LIMIT_IS_ADVICE, Queue};
use crate::channel::base::Awaiting;
use crate::channel::bound::{Turn, has_place};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::holds::list::{ListTxn, Removed};
use crate::message::header::Header;
use crate::report::{NOT_FREED, OrReport};

/// What a pipe holds, with room for the ways in which a message can be longer than its pickle.
const PIPE_BYTES: u64 = 96 << 10;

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

    /// Whether its messages have reached a limit that is only advice, or its last places are promised.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.has(LIMIT_IS_ADVICE)
            && (self.channel.bytes() >= self.channel.maxbytes() && self.depth() != 0
                || self.is_promised_away())
    }

    /// Refuses a copy that would leave the heap less room than that limit. The sender can keep the
    /// message instead, so it need not wait for memory. And however many queues have a backlog, each can
    /// still take the small message that sends a reader to the sender.
    ///
    /// What a pipe would hold may use half of that room. A standard sender exits with that much unread,
    /// so a program may join it before it reads.
    #[inline]
    pub(super) fn leave_room_in_heap(&self, bytes: u64) -> Result<()> {
        // Adding up the heap costs more than a small message does, so it is done once for so many bytes.
        const STEP: u64 = 16 << 10;
        let (heap, queued) = (self.channel.heap(), self.channel.bytes());
        let is_short = || {
            let overhead = u64::from(self.depth()) * self.bytes_of_each().unwrap_or(0);
            let fits_a_pipe = queued.saturating_sub(overhead) + bytes <= PIPE_BYTES;
            heap.room() < bytes + self.channel.maxbytes() / if fits_a_pipe { 2 } else { 1 }
        };
        if queued % STEP + bytes < STEP || !is_short() {
            return Ok(());
        }
        heap.probe_if_due();
        heap.free_everything((&Deadline::immediate()).into()).or_report(NOT_FREED);
        if is_short() { Err(Error::OutOfMemory("the heap is nearly full".into())) } else { Ok(()) }
    }

    /// Waits until they are below it, and there is room for one more.
    pub fn await_reader(&self, deadline: &Deadline<'_>) -> Result<()> {
        let turn = Turn::default();
        turn.bytes.set(1);
        let waited = self.await_room(&turn, deadline);
        self.give_up_turn(&turn);
        waited
    }

    /// Counts a message that the same step adds beside `others` bytes. It is one store, since the count
    /// is read without the lock.
    #[inline]
    pub(super) fn count_in(&self, txn: &mut ListTxn<'_>, others: u64, message: Header) {
        txn.set64(&self.channel.state().messages.bytes, others.saturating_add(message.bytes));
    }

    #[inline]
    fn bytes_without_oldest(&self, txn: &ListTxn<'_>) -> Result<u64> {
        // A damaged message spoils the count only until the queue is empty.
        let oldest = txn.first()?.filter(|_| self.depth() > 1);
        Ok(oldest.map_or(0, |it| self.channel.bytes().saturating_sub(Header::read(it).bytes)))
    }

    /// [`ListTxn::remove_first`], with the count of bytes.
    #[inline]
    pub(super) fn remove_oldest(&self, txn: &mut ListTxn<'_>) -> Result<Removed> {
        if self.channel.maxbytes() != 0 {
            let left = self.bytes_without_oldest(txn)?;
            txn.set64(&self.channel.state().messages.bytes, left);
        }
        txn.remove_first()
    }

    #[inline]
    fn bytes_fit(&self, turn: &Turn) -> bool {
        let queued = || if self.depth() == 0 { 0 } else { self.channel.bytes() };
        self.channel.maxbytes() == 0 || self.bytes_fit_beside(queued, turn)
    }

    #[inline]
    fn bytes_fit_beside(&self, queued: impl FnOnce() -> u64, turn: &Turn) -> bool {
        self.state().reservation.0.admits(turn, self.channel.maxbytes(), queued)
    }

    /// It is exact under the lock.
    #[inline]
    pub(super) fn fits(&self, turn: &Turn) -> bool {
        has_place(self.channel.maxsize(), self.depth().into()) && self.bytes_fit(turn)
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

    /// Gives up a turn. A put does that itself, unless it fails and the turn is kept.
    #[inline]
    pub fn give_up_turn(&self, turn: &Turn) {
        self.state().reservation.0.give_up(turn, &self.channel.state().room.0);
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
            self.state().reservation.0.request(turn);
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
}
