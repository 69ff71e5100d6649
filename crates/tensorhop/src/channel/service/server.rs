//! The server's side: taking a batch of calls, opening each, and answering them.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use super::backlog::{Backlog, Liveness, Taken};
use super::client::WATCH_PERIOD;
use super::layout::{CallBody, HAS_LEFT, Phase, REPLY, REQUEST};
use super::roster::Slot;
use crate::cuda;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::layout::BlockId;
use crate::heap::members::membership::MemberId;
use crate::heap::members::status::Operation;
use crate::message::body::malformed;
use crate::message::header::Header;
use crate::message::open::{self, Audience, Contents, Delivery};
use crate::message::seal::{self, Draft, SealOptions};
use crate::message::value::with_copy_of;
use crate::report::{NOT_FREED, OrReport};
use crate::sys;
use crate::sys::beacon::Beacon;
use crate::tensor::memory::Device;
use crate::waiting::Target;

/// For a call as new as this, skip checking that its caller is alive: no process dies that quickly.
const FRESH_MICROS: u64 = 20;

/// What a pipe holds by default.
const PIPE_BYTES: u64 = 64 << 10;
/// How long a server waits for its reply to be taken before it rings even a quiet caller.
const QUIET_WAIT: Duration = Duration::from_micros(500);

/// A call that this server has started.
struct Started {
    call: Hold,
    /// Set when it is first opened.
    request: Option<Delivery>,
    /// How it is to end.
    ending: Phase,
}

/// One that is serving, for as long as this lives. Calls that it has not answered by then are dealt
/// with as if it had died.
pub struct Server {
    backlog: Arc<Backlog>,
    me: MemberId,
    pid: u32,
    slot: Option<usize>,
    beacon: Option<Beacon>,
    /// Those that it has taken, and not yet started.
    taken: Vec<Hold>,
    batch: Vec<Started>,
    /// The last call whose reply filled a pipe's worth, and the bytes of the replies since.
    marker: Option<BlockId>,
    unread_bytes: u64,
}

impl Server {
    pub(super) fn new(backlog: &Arc<Backlog>) -> Result<Self> {
        let me = backlog.heap().member_id()?;
        let slot = backlog.state().roster.servers.take(backlog.heap(), me);
        let (backlog, pid, beacon) =
            (backlog.clone(), std::process::id(), Beacon::of_this_thread());
        let (taken, batch) = Default::default();
        Ok(Self { backlog, me, pid, slot, beacon, taken, batch, marker: None, unread_bytes: 0 })
    }

    /// A child that a handler has forked must leave the calls to its parent.
    fn check_process(&self) -> Result<()> {
        if self.backlog.heap().member_id()?.0 == self.me.0 {
            return Ok(());
        }
        Err(Error::Invalid(
            "a child that a handler forked has returned from it: have it exit".into(),
        ))
    }

    fn slot(&self) -> Option<&Slot> {
        self.backlog.state().roster.servers.get(self.slot?)
    }

    /// Waits for `most` calls, or until the first has waited for `max_wait`. Starts those, and
    /// returns their number, which is 0 once the service has been shut down and has none left.
    pub fn take(
        &mut self,
        most: usize,
        max_wait: Duration,
        deadline: &Deadline<'_>,
    ) -> Result<usize> {
        self.check_process()?;
        self.deliver(deadline)?;
        if let (Some(beacon), Some(slot)) = (&self.beacon, self.slot()) {
            // SAFETY: see `drop`.
            unsafe { beacon.light(&slot.beacon.0) };
        }
        cuda::upkeep::during_call();
        self.backlog.heap().watch_if_large();
        while self.batch.is_empty() {
            self.gather(most, max_wait, deadline)?;
            if self.taken.is_empty() {
                return Ok(0);
            }
            self.start()?;
        }
        self.slot().inspect(|slot| slot.calls.init(self.batch.len() as u32));
        Ok(self.batch.len())
    }

    /// It takes none only if the service has been shut down.
    fn gather(&mut self, most: usize, max_wait: Duration, deadline: &Deadline<'_>) -> Result<()> {
        let Self { backlog, taken, .. } = self;
        let mut outcome = Taken::MayTakeMore;
        while taken.is_empty() && outcome != Taken::BatchComplete {
            let brief = match outcome {
                Taken::BatchNotFull(left) => Some(deadline.for_at_most(left)),
                _ => None,
            };
            let look = || {
                Ok(Some(backlog.take(taken, most, max_wait, deadline)?).filter(
                    |found| match found {
                        Taken::MayTakeMore => !taken.is_empty(),
                        Taken::BatchComplete => true,
                        Taken::BatchNotFull(_) => brief.is_none(),
                    },
                ))
            };
            let found = backlog.await_calls(brief.as_ref().unwrap_or(deadline), look)?;
            outcome = found.or(brief.map(|_| Taken::MayTakeMore)).ok_or(Error::Empty)?;
        }
        while outcome == Taken::MayTakeMore && backlog.waiting() != 0 {
            outcome = backlog.take(taken, most, max_wait, deadline)?;
        }
        // Nobody may have been woken for those that are left. Each wakes two, so all are soon at work.
        if backlog.waiting() != 0 {
            backlog.call_servers(2);
        }
        Ok(())
    }

    /// Starts those of the calls taken that somebody still waits for.
    fn start(&mut self) -> Result<()> {
        let (heap, mut liveness, now) = (self.backlog.heap(), Liveness::default(), sys::micros());
        for call in self.taken.drain(..) {
            let body = CallBody::of(&call)?;
            if (1..=now).contains(&body.expires_at.get()) {
                body.advance(Phase::Waiting, Phase::Abandoned);
                continue;
            }
            body.takers_pid.init(self.pid);
            body.takers_slot.init(self.slot.map_or(u32::MAX, |number| number as u32));
            let is_fresh = now.wrapping_sub(body.made_at.get()) < FRESH_MICROS;
            if (is_fresh || liveness.of(heap, body.caller.get()))
                && body.advance(Phase::Waiting, Phase::Running)
            {
                call.keep_from_children();
                self.batch.push(Started { call, request: None, ending: Phase::NoMemory });
            }
        }
        Ok(())
    }

    fn started(&mut self, index: usize) -> Result<&mut Started> {
        self.check_process()?;
        self.batch.get_mut(index).ok_or(Error::Corrupt("a batch has no such call"))
    }

    /// The request of a call of the batch. After an error it can be opened again.
    pub fn open(&mut self, index: usize, deadline: &Deadline<'_>) -> Result<Contents> {
        let (retries, heap) = (self.backlog.state().retries.get(), self.backlog.heap().clone());
        let Started { call, request, .. } = self.started(index)?;
        // If it may go to another server, no write of this one's must reach that. Nor may one reach an
        // earlier server, which may have left `serve` and still have the request.
        let deaths = CallBody::of(call)?.deaths.get();
        let is_kept = deaths < retries;
        if request.is_none() {
            let message = match is_kept {
                true => call.hold_attached(REQUEST, deadline)?,
                false => call.take_attached(REQUEST)?,
            };
            let audience =
                if is_kept || deaths != 0 { Audience::Several } else { Audience::OneReceiver };
            *request =
                Some(Delivery::new(message.ok_or_else(malformed)?, Header::default(), audience));
        }
        let request = request.as_mut().expect("it was just set");
        request.await_streams(deadline)?;
        let contents = request.open(deadline)?;
        if !is_kept
            || contents.tensors.iter().all(|it| it.device() == Device::Cpu || it.is_shared())
        {
            return Ok(contents);
        }
        // Device memory has no copy-on-write.
        // SAFETY: see `with_copy_of`.
        let copy = with_copy_of(&contents, |draft| unsafe {
            seal::seal(&heap, draft, SealOptions::default(), deadline)
        })?;
        let mut copy = Delivery::new(copy, Header::default(), Audience::OneReceiver);
        copy.await_streams(deadline)?;
        copy.open(deadline)
    }

    /// Lets go of a request that will not be opened again.
    pub fn close(&mut self, index: usize) -> Result<()> {
        self.started(index).map(|started| started.request = None)
    }

    /// Gives a call of the batch its reply, or an account of its failure. One that gets neither ends in
    /// an error that says that the heap was full.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn answer(
        &mut self,
        index: usize,
        draft: &Draft<'_>,
        has_failed: bool,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let Started { call, ending, request } = self.started(index)?;
        if *ending == Phase::NoMemory && CallBody::of(call)?.phase() == Phase::Running {
            // Its memory may be just what the reply needs.
            *request = None;
            // SAFETY: the caller's.
            let reply =
                unsafe { seal::seal(call.heap(), draft, SealOptions::default(), deadline)? };
            call.attach_hold(REPLY, reply)?;
            *ending = if has_failed { Phase::Raised } else { Phase::Replied };
        }
        Ok(())
    }

    /// Ends the calls of the batch. It first waits until the streams of CUDA replies have written them,
    /// so that a death before then is that of a server which still had the call.
    pub fn deliver(&mut self, deadline: &Deadline<'_>) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        self.check_process()?;
        let (mut doorbells, mut now) = (0, None);
        for Started { call, ending, .. } in &self.batch {
            if let Some(reply) = call.attached(REPLY)?.filter(|_| *ending != Phase::NoMemory) {
                open::await_streams_of(call.heap(), reply.block.get(), deadline)?;
            }
        }
        for Started { call, ending, .. } in &self.batch {
            let body = CallBody::of(call)?;
            if body.doorbell.get() != 0 {
                body.answered_at.init(*now.get_or_insert_with(sys::micros));
            }
            if body.advance(Phase::Running, *ending) {
                body.changed.notify(u32::MAX);
                doorbells |= body.doorbell.get();
            }
        }
        if doorbells != 0 {
            let state = self.backlog.state();
            state.answers.0.notify(1);
            // With the fence in `Tracker::listen`: either that sees the answer, or this sees it listen.
            fence(SeqCst);
            if state.is_quiet.get() == 0 {
                self.backlog.heap().ring(doorbells);
            }
        }
        self.slot().inspect(|slot| slot.calls.init(0));
        self.batch.clear();
        Ok(())
    }

    /// [`deliver`](Self::deliver), for replies of about `bytes`, and then waits as the writer of a pipe
    /// would. So a caller that takes its replies in order has at most two pipes' worth left to take, or
    /// one large reply.
    pub fn deliver_and_wait(&mut self, bytes: u64, deadline: &Deadline<'_>) -> Result<()> {
        let last = self.batch.last().map(|started| started.call.id());
        self.deliver(deadline)?;
        self.unread_bytes = self.unread_bytes.saturating_add(bytes);
        if self.unread_bytes <= PIPE_BYTES {
            return Ok(());
        }
        self.unread_bytes = 0;
        let earlier = std::mem::replace(&mut self.marker, last);
        let Some(id) = (if bytes > PIPE_BYTES { last } else { earlier }) else { return Ok(()) };
        let backlog = &self.backlog;
        let Some(call) = backlog.heap().hold_by_id(id, deadline)? else { return Ok(()) };
        let (body, brief) = (CallBody::of(&call)?, || deadline.for_at_most(WATCH_PERIOD));
        let target = Target::new(backlog.channel.hold(), &body.changed, Operation::Put);
        let is_taken = || Ok(call.attached(REPLY)?.is_none().then_some(()));
        if backlog
            .reply_waiter
            .until(&target, &deadline.for_at_most(QUIET_WAIT), is_taken)?
            .is_some()
        {
            return Ok(());
        }
        backlog.heap().ring(body.doorbell.get());
        // Nobody takes it if its caller has died or dropped it. Nor does it matter with no work left.
        while backlog.reply_waiter.until(&target, &brief(), is_taken)?.is_none()
            && call.block().refs.get() > 1
            && Liveness::default().of(backlog.heap(), body.caller.get())
            && !(backlog.is_shut_down() && backlog.waiting() == 0)
        {}
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let mut doorbells = 0;
        for call in self.taken.iter().chain(self.batch.iter().map(|started| &started.call)) {
            let body = CallBody::of(call)?;
            // Releases what this has done to the call, to the caller that takes it back.
            body.taker.0.store(HAS_LEFT, Release);
            body.changed.notify(u32::MAX);
            doorbells |= body.doorbell.get();
        }
        self.backlog.heap().ring(doorbells);
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.check_process().is_ok() {
            if let (Some(beacon), Some(slot)) = (&self.beacon, self.slot())
                && !beacon.put_out(&slot.beacon.0)
            {
                // The kernel reads the word when the beacon's thread ends.
                std::mem::forget(self.backlog.heap().clone());
            }
            self.slot().inspect(|slot| slot.member.init(0));
            self.leave().or_report(NOT_FREED);
        }
    }
}
