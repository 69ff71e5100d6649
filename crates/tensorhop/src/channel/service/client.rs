//! The caller's side of a call. It is the caller who notices its server's death, and who has the call
//! tried again, so that needs nobody else to live.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::backlog::{Backlog, Liveness};
use super::headroom::await_headroom;
use super::layout::{CALL, CallBody, HAS_LEFT, Phase, REPLY, REQUEST};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::holds::list::Side;
use crate::heap::members::membership::MemberId;
use crate::heap::members::status::Operation;
use crate::message::body::malformed;
use crate::message::header::Header;
use crate::message::open::{Audience, Delivery};
use crate::message::seal::{self, Draft, SealOptions};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::fields::U64;
use crate::sys;
use crate::tensor::share::Pinning;
use crate::waiting::Target;

/// How often a caller checks that its server is alive.
pub const WATCH_PERIOD: Duration = Duration::from_millis(25);
/// After a shutdown, a call waits this long for a server to come and drain the service.
const DRAIN_GRACE_MS: u64 = 1000;

/// A call that has been made. Dropping it abandons it.
pub struct Pending {
    backlog: Arc<Backlog>,
    call: Hold,
    caller: MemberId,
    /// Its number in the service's list, or 0 until it is sent.
    pub(super) sequence: U64,
    /// Since when a service that was shut down has been seen with no server, or 0.
    serverless_since: U64,
}

/// How a call has ended, unless that was in an error of the service's own.
#[allow(clippy::large_enum_variant)]
pub enum Ending {
    /// With the handler's result.
    Replied(Delivery),
    /// With a description of its exception.
    Raised(Delivery),
    /// Its server died, or stopped serving, and it has no retry left.
    Died,
}

/// Remembers which servers are alive, while any number of calls are checked.
#[derive(Default)]
pub(super) struct ServerLiveness {
    liveness: Liveness,
    has_servers: Option<bool>,
}

impl Pending {
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub(super) unsafe fn prepare(
        backlog: &Arc<Backlog>,
        draft: &Draft<'_>,
        doorbell: u32,
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        let (heap, caller) = (backlog.heap(), backlog.heap().member_id()?);
        backlog.enrol_as_caller(caller);
        let request_bytes = await_headroom(backlog, draft, deadline)?;
        let pinning =
            if backlog.state().pins.get() != 0 { Pinning::ByReceiver } else { Pinning::No };
        // SAFETY: the caller's.
        let request = unsafe {
            seal::seal(heap, draft, SealOptions { pinning, ..Default::default() }, deadline)?
        };
        let mut call = heap.allocate_zeroed::<CallBody>(CALL, deadline)?;
        call.keep_from_children();
        call.reserve_attachments(2)?;
        call.attach_hold(REQUEST, request)?;
        let body = CallBody::of(&call)?;
        body.caller.init(caller.0);
        body.request_bytes.init(request_bytes);
        body.doorbell.init(doorbell);
        let (sequence, serverless_since) = Default::default();
        Ok(Self { backlog: backlog.clone(), call, caller, sequence, serverless_since })
    }

    /// Puts a call that has been prepared in line.
    #[inline]
    pub fn send(&self, deadline: &Deadline<'_>) -> Result<()> {
        self.body()?.made_at.init(sys::micros());
        self.sequence.init(self.backlog.push(&mut self.call.duplicate(deadline)?, deadline)?);
        Ok(())
    }

    /// It is an error in a forked child, which has no hold on the call.
    #[inline]
    fn body(&self) -> Result<&CallBody> {
        if self.backlog.heap().member_id()?.0 != self.caller.0 {
            return Err(Error::Invalid(
                "this call was made before a fork: only the parent gets its reply".into(),
            ));
        }
        CallBody::of(&self.call)
    }

    /// No server starts it once `timeout` has passed. Its caller must still abandon it then.
    pub fn expire_in(&self, timeout: Duration) {
        let micros = u64::try_from(timeout.as_micros()).unwrap_or(u64::MAX);
        let _ = self.body().inspect(|it| it.expires_at.init(sys::micros().saturating_add(micros)));
    }

    /// Whether a server has started it, and has not finished.
    pub fn is_running(&self) -> bool {
        self.body().is_ok_and(|body| body.phase() == Phase::Running)
    }

    /// Whether no server has started it, and one still may.
    pub fn is_waiting(&self) -> bool {
        self.body().is_ok_and(|body| body.phase() == Phase::Waiting)
    }

    /// Whether [`ending`](Self::ending) would say how.
    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        !self.body().is_ok_and(|body| matches!(body.phase(), Phase::Waiting | Phase::Running))
    }

    pub(super) fn answered_at(&self) -> u64 {
        self.body().map_or(0, |body| body.answered_at.get())
    }

    /// Ends it unless a server has started it. Says whether none has.
    pub fn withdraw(&self) -> bool {
        let is_withdrawn = self.body().is_ok_and(|it| it.advance(Phase::Waiting, Phase::Abandoned));
        if is_withdrawn {
            self.take(REQUEST).or_report(NOT_FREED);
            self.backlog.note_withdrawal();
        }
        is_withdrawn
    }

    /// Ends it, started or not. False if it has ended already.
    pub fn abandon(&self) -> bool {
        self.withdraw() || self.body().is_ok_and(|it| it.advance(Phase::Running, Phase::Abandoned))
    }

    fn take(&self, place: u32) -> Result<Option<Hold>> {
        self.call.attached(place)?.map_or(Ok(None), |_| self.call.take_attached(place))
    }

    /// Retries or ends the call if its server is gone, or the service is shut down. Without `servers`
    /// it makes no system call, and so notices only a server that has left in good order.
    #[inline]
    pub(super) fn check_server(
        &self,
        servers: Option<&mut ServerLiveness>,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let (body, heap) = (self.body()?, self.backlog.heap());
        let outcome = match (body.taker.get(), servers) {
            _ if self.has_ended() => Ok(()),
            (HAS_LEFT, _) => self.take_back(HAS_LEFT, deadline),
            (0, Some(servers)) if self.backlog.is_shut_down() => {
                self.end_if_serverless(
                    body,
                    *servers.has_servers.get_or_insert_with(|| self.backlog.servers() != 0),
                );
                Ok(())
            }
            (taker @ 1.., Some(servers)) => {
                match self.beacon_shows_death(body, taker) || !servers.liveness.of(heap, taker) {
                    true => self.take_back(taker, deadline),
                    false => Ok(()),
                }
            }
            _ => Ok(()),
        };
        match outcome {
            // The next look tries again.
            Err(Error::Stalled | Error::Full(_) | Error::OutOfMemory(_)) => Ok(()),
            other => other,
        }
    }

    fn beacon_shows_death(&self, body: &CallBody, taker: u64) -> bool {
        let slot = || self.backlog.state().roster.servers.get(body.takers_slot.get() as usize);
        body.phase() == Phase::Running
            && slot().is_some_and(|slot| slot.shows_death() && slot.member.get() == taker)
    }

    fn end_if_serverless(&self, body: &CallBody, has_servers: bool) {
        let (now, since) = (sys::millis(), &self.serverless_since);
        if has_servers || since.get() == 0 {
            since.init(if has_servers { 0 } else { now });
        } else if now >= since.get() + DRAIN_GRACE_MS
            && body.advance(Phase::Waiting, Phase::ShutDown)
        {
            self.backlog.note_withdrawal();
        }
    }

    /// Puts a call whose taker is gone first in line again, or ends it if it has no retry left. One that
    /// had not been started uses none up.
    #[cold]
    fn take_back(&self, taker: u64, deadline: &Deadline<'_>) -> Result<()> {
        let (body, channel, brief) =
            (self.body()?, &self.backlog.channel, deadline.without_waiting());
        let retries = self.backlog.state().retries.get();
        // It was taken for good, so this needs no lock that a dead process may have.
        if body.phase() == Phase::Running
            && body.taker.0.load(Acquire) == taker
            && body.deaths.get() >= retries
        {
            body.deaths.init(retries.saturating_add(1));
            body.advance(Phase::Running, Phase::Abandoned);
            return Ok(());
        }
        // Declared first, so that they are released after the lock.
        let (mut again, _half_sent);
        again = self.call.duplicate(&brief)?;
        // This undoes a taking that was cut short.
        let mut txn = channel.begin(Side::Adding, &brief)?;
        if body.taker.0.load(Acquire) != taker || self.has_ended() {
            return Ok(());
        }
        if body.phase() == Phase::Running {
            body.deaths.init(body.deaths.get().saturating_add(1));
            _half_sent = self.take(REPLY)?;
            body.advance(Phase::Running, Phase::Waiting);
        }
        body.takers_pid.init(0);
        txn.set64(&body.taker, 0);
        txn.prepend(&mut again, |record| record.tag.init(self.sequence.get()))?;
        channel.finish(txn);
        channel.state().arrivals.0.notify(u32::MAX);
        Ok(())
    }

    /// How it has ended. Only one caller gets the reply.
    #[inline]
    pub fn ending(&self) -> Result<Ending> {
        let body = self.body()?;
        let reply = || {
            let message = self.take(REPLY)?.ok_or_else(malformed)?;
            // Its server may be waiting for this.
            body.changed.notify(u32::MAX);
            Ok(Delivery::new(message, Header::default(), Audience::OneReceiver))
        };
        match body.phase() {
            Phase::Replied => reply().map(Ending::Replied),
            Phase::Raised => reply().map(Ending::Raised),
            Phase::ShutDown => Err(Error::ShutDown),
            Phase::NoMemory => Err(Error::OutOfMemory(
                "the heap was too full for the result, and even for an account of that: see \
                 tensorhop.stats() for who holds it, or raise TENSORHOP_BUDGET"
                    .into(),
            )),
            _ if self.has_died() => Ok(Ending::Died),
            _ => Err(Error::NoReply(String::from(match body.takers_pid.get() {
                _ if self.backlog.servers() == 0 => "no server is running: start one",
                0 => "the servers were busy with other calls: wait longer, or start more",
                _ => "its handler was still running: wait longer",
            }))),
        }
    }

    /// Whether it has ended in [`Ending::Died`].
    pub fn has_died(&self) -> bool {
        self.body().is_ok_and(|body| body.deaths.get() > self.backlog.state().retries.get())
    }

    /// That of the server which has started it, or 0.
    pub fn server_pid(&self) -> u32 {
        self.body().map_or(0, |body| body.takers_pid.get())
    }

    /// The error for [`Ending::Died`].
    pub fn death(&self) -> Error {
        let pid = self.server_pid();
        let remedy = match self.backlog.state().retries.get() {
            0 => "It may have run in part. Call again, or make the service with retries.".into(),
            retries => {
                format!("So did {retries} before it, so the request itself may be the cause.")
            }
        };
        Error::ServerDied(format!(
            "the server that had this call (pid {pid}) died, or stopped serving. {remedy}"
        ))
    }

    /// Waits for its end. At the timeout it is abandoned.
    #[inline]
    pub fn wait(&self, deadline: &Deadline<'_>) -> Result<Ending> {
        let (body, channel) = (self.body()?, &self.backlog.channel);
        deadline.remaining().inspect(|&left| self.expire_in(left));
        let target = Target::new(channel.hold(), &body.changed, Operation::Call);
        let look = || self.check_server(None, deadline).map(|()| self.has_ended().then_some(()));
        while let Some(slice) = deadline.slice() {
            let brief = deadline.for_at_most(slice.min(WATCH_PERIOD));
            if self.backlog.reply_waiter.until(&target, &brief, look)?.is_some() {
                return self.ending();
            }
            self.check_server(Some(&mut ServerLiveness::default()), deadline)?;
        }
        self.abandon();
        self.ending()
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended() {
            self.abandon();
        }
    }
}
