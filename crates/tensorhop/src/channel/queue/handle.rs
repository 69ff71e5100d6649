//! The queue. Its messages are the holds in its list, oldest first, so one committed step puts or
//! takes a whole message with all its tensors, and an abandoned queue frees them. Taking is in
//! `receiving.rs`, and the limits are in `limits.rs`.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::limits::{Turn, full};
use crate::channel::base::{Awaiting, Channel, QUEUE, State};
use crate::channel::naming::Naming;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::holds::list::Side;
use crate::heap::{BATCH, Hold};
use crate::message::header::{Header, MessageView};
use crate::message::seal::{self, Draft, SealOptions};
use crate::report::{NOT_FREED, OrReport};
use crate::tensor::share::Pinning;

const DROPS_OLDEST: u32 = 1;
const PINS: u32 = 2;
const COUNTS_TASKS: u32 = 4;

/// How a queue behaves.
#[derive(Clone, Copy, Default)]
pub struct Options {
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
}

/// A queue of messages in any form.
pub struct Queue(pub Channel);

impl Queue {
    /// Makes a queue in this process's home heap.
    pub fn create(options: Options, naming: Naming<'_>, deadline: &Deadline<'_>) -> Result<Self> {
        if options.drop_oldest && options.maxsize == 0 && options.maxbytes == 0 {
            return Err(Error::Invalid(
                "a queue that drops its oldest message needs a maxsize or maxbytes".into(),
            ));
        }
        let flags = [
            (options.drop_oldest, DROPS_OLDEST),
            (options.pin_memory, PINS),
            (options.count_tasks, COUNTS_TASKS),
        ];
        let make = || {
            let channel = Channel::make::<State>(QUEUE, deadline)?;
            let state = channel.state();
            state.settings.0.maxsize.init(options.maxsize);
            state.settings.0.maxbytes.init(options.maxbytes);
            state
                .settings
                .0
                .flags
                .init(flags.iter().map(|&(on, flag)| if on { flag } else { 0 }).sum());
            Ok(channel)
        };
        Channel::named(QUEUE, naming, make, deadline).map(Self)
    }

    /// Joins the queue that has this name.
    pub fn open(name: &str, deadline: &Deadline<'_>) -> Result<Self> {
        Channel::open(QUEUE, name, deadline).map(Self)
    }

    /// The queue that a redeemed ticket holds.
    pub fn attach(hold: Hold) -> Result<Self> {
        Channel::attach(hold, QUEUE).map(Self)
    }

    fn has(&self, flag: u32) -> bool {
        self.0.settings().flags.get() & flag != 0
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
        self.0.state().counters.0.dropped.get()
    }

    pub(super) fn depth(&self) -> u32 {
        self.0.state().messages.len.get()
    }

    /// The number of messages. It takes the lock if that is taken, to count no undone step.
    pub fn size(&self, deadline: &Deadline<'_>) -> Result<u32> {
        if self.0.state().messages.lock.is_free() {
            return Ok(self.depth());
        }
        match self.0.hold().begin_list(Side::Removing, deadline) {
            Ok(_) | Err(Error::Stalled) => Ok(self.depth()),
            Err(other) => Err(other),
        }
    }

    pub(super) fn check_running(&self) -> Result<()> {
        if self.0.settings().is_shut_down.get() == 0 { Ok(()) } else { Err(Error::ShutDown) }
    }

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
        let admit = |bytes, _shared| {
            turn.bytes.set(bytes);
            self.await_room(turn, deadline)
        };
        let options = SealOptions {
            snapshot: false,
            pinning,
            admit: if self.maxbytes() != 0 { Some(&admit) } else { None },
        };
        let sent = self.await_room(turn, deadline).and_then(|()| {
            // SAFETY: the caller's.
            let mut message = unsafe { seal::seal(self.0.heap(), draft, options, deadline)? };
            let has_fences = message.block().view::<MessageView>().fences.get() != 0;
            let header = Header { has_fences, ..Header::default() };
            let push = || self.push(&mut message, header, turn, deadline);
            self.0.wait(Awaiting::Room, deadline, push)?.ok_or_else(full)
        });
        if sent.is_ok() || !turn.is_kept {
            self.leave_line(turn);
        }
        sent.map_err(|error| match error {
            Error::Stalled => Error::Full(error.to_string()),
            other => other,
        })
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
        let (mut txn, state) = (self.0.begin(Side::Adding, deadline)?, self.0.state());
        self.check_running()?;
        // The last one goes in the step that adds the new message, so a death never empties the queue.
        let mut beside = None;
        while !self.fits(turn) {
            if !self.drops_oldest() {
                return Ok(None);
            }
            if dropped.len() == BATCH {
                self.0.finish(txn);
                dropped.clear();
                txn = self.0.begin(Side::Adding, deadline)?;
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
        if let Some(bytes) = beside {
            self.count_beside(&mut txn, bytes, message.index());
            let removed = txn.replace_first(message, |record| header.write(record))?;
            dropped.push(txn.keep(removed)?);
        } else {
            if self.has(COUNTS_TASKS) {
                txn.add64(&state.unfinished, 1);
            }
            self.count_in(&mut txn, message.index());
            txn.append(message, |record| header.write(record))?;
        }
        self.0.finish(txn);
        state.arrivals.0.notify(1);
        Ok(Some(()))
    }

    /// Ends the stream, for every process.
    pub fn shut_down(&self, discard: bool, deadline: &Deadline<'_>) -> Result<()> {
        let state = self.0.state();
        loop {
            let mut discarded = Vec::new();
            let mut txn = self.0.begin(Side::Removing, deadline)?;
            txn.set(&self.0.settings().is_shut_down, 1);
            txn.commit();
            while discard && discarded.len() < BATCH && txn.first()?.is_some() {
                let removed = self.remove_oldest(&mut txn)?;
                txn.set64(&state.unfinished, state.unfinished.get().saturating_sub(1));
                discarded.push(txn.keep(removed)?);
            }
            self.0.finish(txn);
            if discarded.len() < BATCH {
                break;
            }
        }
        [&state.arrivals.0, &state.room.0, &state.all_done].iter().for_each(|s| s.notify(u32::MAX));
        // The queue is shut down whether or not a stopped process delays its memory.
        self.0.heap().free_everything((&Deadline::immediate()).into()).or_report(NOT_FREED);
        Ok(())
    }

    /// Notes that a message has been dealt with.
    pub fn task_done(&self, deadline: &Deadline<'_>) -> Result<()> {
        let (mut txn, state) =
            (self.0.hold().begin_list(Side::Removing, deadline)?, self.0.state());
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
        let is_done = || {
            self.0
                .hold()
                .begin_list(Side::Removing, deadline)
                .map(|_txn| (self.0.state().unfinished.get() == 0).then_some(()))
        };
        self.0.wait(Awaiting::AllDone, deadline, is_done)?.ok_or(Error::Empty)
    }
}
