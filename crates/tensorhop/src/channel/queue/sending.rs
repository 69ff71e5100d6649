//! Adding messages to a queue, and ending its stream.
#![allow(unsafe_code)]

use std::cell::Cell;

use smallvec::SmallVec;

use super::handle::{COUNTS_TASKS, LIKE_A_PIPE, LIMIT_IS_ADVICE, Queue, QueueState};
use super::limits::full;
use crate::channel::base::Awaiting;
use crate::channel::bound::{Turn, stalled_as_full};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::holds::list::Side;
use crate::heap::{BATCH, Hold};
use crate::message::header::{Header, MessageView};
use crate::message::seal::{self, Draft, SealOptions};
use crate::report::{NOT_FREED, OrReport};
use crate::tensor::share::Pinning;

impl Queue {
    /// Sends a message, or nothing at all.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn put(
        &self,
        draft: &Draft<'_>,
        turn: &Turn,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let pinning = if self.pins() { Pinning::ByReceiver } else { Pinning::No };
        let counted = Cell::new(0);
        let admit = |bytes, _shared| {
            counted.set(bytes);
            if self.has(LIMIT_IS_ADVICE) {
                return self.leave_room_in_heap(bytes);
            }
            turn.bytes.set(if self.has(LIKE_A_PIPE) { 1 } else { bytes });
            self.await_room(turn, deadline)
        };
        let options = SealOptions {
            snapshot: false,
            pinning,
            copies_plus: self.bytes_of_each(),
            admit: if self.channel.maxbytes() != 0 { Some(&admit) } else { None },
        };
        let sent = self.await_room(turn, deadline).and_then(|()| {
            // SAFETY: the caller's.
            let mut message = unsafe { seal::seal(self.channel.heap(), draft, options, deadline)? };
            let has_fences = message.block().view::<MessageView>().fences.get() != 0;
            let header = Header { bytes: counted.get(), has_fences, ..Header::default() };
            let push = || self.push(&mut message, header, turn, deadline);
            self.channel.wait(Awaiting::Room, deadline, push)?.ok_or_else(full)
        });
        if sent.is_ok() || !turn.is_kept {
            self.give_up_turn(turn);
        }
        sent.map_err(stalled_as_full)
    }

    #[inline]
    fn push(
        &self,
        message: &mut Hold,
        header: Header,
        turn: &Turn,
        deadline: &Deadline<'_>,
    ) -> Result<Option<()>> {
        if !self.has_room(turn, deadline)? {
            return Ok(None);
        }
        // Declared first, so that they are released after the lock.
        let mut dropped = SmallVec::<[_; 1]>::new();
        let (mut txn, state) = (self.begin(Side::Adding, deadline)?, self.channel.state());
        self.check_running()?;
        // The last one goes in the step that adds the new message, so a death never empties the queue.
        let mut beside = None;
        while !self.fits(turn) {
            if !self.drops_oldest() {
                return Ok(None);
            }
            if dropped.len() == BATCH {
                self.finish(txn);
                dropped.clear();
                txn = self.begin(Side::Adding, deadline)?;
                self.check_running()?;
                continue;
            }
            txn.add64(&state.counters.0.dropped, 1);
            beside = self.fit_in_place_of_oldest(&txn, turn)?;
            if beside.is_some() {
                break;
            }
            let removed = self.remove_oldest(&mut txn)?;
            dropped.push(txn.keep(removed)?);
        }
        let header = Header { sequence: txn.list.appended.get().wrapping_add(1), ..header };
        self.set_readable(true);
        if let Some(bytes) = beside {
            self.count_in(&mut txn, bytes, header);
            let removed = txn.replace_first(message, |record| header.write(record))?;
            dropped.push(txn.keep(removed)?);
        } else {
            if self.has(COUNTS_TASKS) {
                txn.add64(&self.state().unfinished, 1);
            }
            if turn.is_promised {
                self.end_promises(&mut txn, 1)?;
            }
            self.count_in(&mut txn, self.channel.bytes(), header);
            txn.append(message, |record| header.write(record))?;
        }
        self.finish(txn);
        state.arrivals.0.notify(1);
        Ok(Some(()))
    }

    /// Ends the stream, for every process.
    pub fn shut_down(&self, discard: bool, deadline: &Deadline<'_>) -> Result<()> {
        let (state, QueueState { unfinished, all_done, .. }) = (self.channel.state(), self.state());
        loop {
            let mut discarded = Vec::new();
            let mut txn = self.begin(Side::Removing, deadline)?;
            txn.set(&self.channel.settings().is_shut_down, 1);
            txn.commit();
            while discard && discarded.len() < BATCH && txn.first()?.is_some() {
                let removed = self.remove_oldest(&mut txn)?;
                txn.set64(unfinished, unfinished.get().saturating_sub(1));
                discarded.push(txn.keep(removed)?);
            }
            self.finish(txn);
            if discarded.len() < BATCH {
                break;
            }
        }
        [&state.arrivals.0, &state.room.0, all_done].iter().for_each(|s| s.notify(u32::MAX));
        // The queue is shut down whether or not a stopped process delays its memory.
        self.channel.heap().free_everything((&Deadline::immediate()).into()).or_report(NOT_FREED);
        Ok(())
    }
}
