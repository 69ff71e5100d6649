//! Following many calls from one event loop or thread, through one descriptor.
//!
//! Calls leave a service's list in order, so only those up to the latest that has left are looked at.
//! A wake-up therefore costs as much as the calls that servers have, however many wait.
//!
//! A service's only caller may also have a thread wait for answers on a futex, which takes no system call
//! while it spins. Servers then leave the descriptor alone, until the caller listens again.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex};

use super::backlog::Backlog;
use super::client::{Pending, ServerLiveness, WATCH_PERIOD};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::descriptors::doorbells::take_ring;
use crate::heap::members::status::Operation;
use crate::shm::fields::{U32, U64};
use crate::sys;
use crate::sys::kept::Kept;
use crate::waiting::Target;

/// Each call has a `T` of its caller's.
pub struct Tracker<T> {
    backlog: Arc<Backlog>,
    epoll: Kept,
    pub(super) doorbell: u32,
    /// By sequence number. It is never locked around a wait.
    calls: Mutex<BTreeMap<u64, (Arc<Pending>, T)>>,
    checked_at: U64,
    /// The stamp of the service's answers when `ended` last looked.
    seen: U32,
    /// The serial of the process that made it.
    owner: u32,
}

impl<T> Tracker<T> {
    pub(super) fn new(backlog: &Arc<Backlog>, deadline: &Deadline<'_>) -> Result<Self> {
        let (epoll, doorbell) =
            backlog.heap().listen(backlog.channel.hold().index() % 31, deadline)?;
        let ((calls, checked_at, seen), owner) = (Default::default(), backlog.heap().serial()?);
        Ok(Self { backlog: backlog.clone(), epoll, doorbell, calls, checked_at, seen, owner })
    }

    /// It becomes readable when a call may have ended. Call [`take_ring`](Self::take_ring) and
    /// [`ended`](Self::ended) then, and every [`WATCH_PERIOD`] too.
    pub fn fd(&self) -> RawFd {
        self.epoll.number()
    }

    /// Makes the descriptor readable.
    pub fn wake(&self) {
        self.backlog.heap().ring(self.doorbell);
    }

    /// Makes it unreadable again.
    pub fn take_ring(&self) {
        take_ring(&self.epoll);
    }

    /// Whether this is a forked child of the process whose calls it follows.
    pub fn is_inherited(&self) -> bool {
        self.backlog.heap().serial().ok() != Some(self.owner)
    }

    /// Stops servers from making the descriptor readable, for every caller of the service.
    pub fn stop_listening(&self) {
        if self.backlog.state().is_quiet.get() == 0 {
            self.backlog.state().is_quiet.init(1);
        }
    }

    /// Undoes that. True if there may be answers that nobody has heard of, for which it also wakes.
    pub fn listen(&self) -> bool {
        if self.backlog.state().is_quiet.get() == 0 {
            return false;
        }
        self.backlog.state().is_quiet.init(0);
        // See `Server::deliver`.
        fence(SeqCst);
        let is_behind = self.stamp() != self.seen.get();
        if is_behind {
            self.wake();
        }
        is_behind
    }

    /// It changes with each answer, and each [`announce`](Self::announce).
    pub fn stamp(&self) -> u32 {
        self.backlog.state().answers.0.stamp()
    }

    /// Ends a wait in [`await_answer`](Self::await_answer).
    pub fn announce(&self) {
        self.backlog.state().answers.0.notify(u32::MAX);
    }

    /// Waits until the [`stamp`](Self::stamp) is no longer `seen`, but not for long. False once the time
    /// is up.
    pub fn await_answer(&self, seen: u32, deadline: &Deadline<'_>) -> Result<bool> {
        let Backlog { channel, reply_waiter, .. } = &*self.backlog;
        let target = Target::new(channel.hold(), &self.backlog.state().answers.0, Operation::Call);
        let has_changed = || Ok((self.stamp() != seen).then_some(()));
        let Some(slice) = deadline.slice() else { return Ok(false) };
        reply_waiter.until(&target, &deadline.for_at_most(slice), has_changed).and(Ok(true))
    }

    /// The number of calls that it follows.
    pub fn count(&self) -> usize {
        sys::lock(&self.calls).len()
    }

    /// Follows a call that was made for it, and has been sent.
    pub fn add(&self, call: &Arc<Pending>, tag: T) {
        sys::lock(&self.calls).insert(call.sequence.get(), (call.clone(), tag));
        // Another thread may have looked for its answer already.
        if call.has_ended() {
            self.announce();
            if self.backlog.state().is_quiet.get() == 0 {
                self.wake();
            }
        }
    }

    /// Stops following a call.
    pub fn remove(&self, call: &Pending) -> Option<T> {
        let removed = sys::lock(&self.calls).remove(&call.sequence.get());
        removed.map(|(_, tag)| tag)
    }

    /// Shows each tag to `visit`, for a garbage collector. It shows none if another thread is busy
    /// with them.
    pub fn visit_tags<E>(&self, visit: impl FnMut(&T) -> Result<(), E>) -> Result<(), E> {
        let calls = self.calls.try_lock();
        calls.iter().flat_map(|calls| calls.values()).map(|(_, tag)| tag).try_for_each(visit)
    }

    /// Stops following every call.
    pub fn clear(&self) {
        // Dropped after the lock.
        let _calls = std::mem::take(&mut *sys::lock(&self.calls));
    }

    fn up_to(&self, last: u64) -> Vec<Arc<Pending>> {
        sys::lock(&self.calls).range(..=last).map(|(_, (call, _))| call.clone()).collect()
    }

    /// Those of the servers that are at work on its calls.
    pub fn busy_pids(&self) -> Vec<u32> {
        let taken = self.up_to(self.backlog.state().taken_up_to.get());
        taken.iter().filter(|call| call.is_running()).map(|call| call.server_pid()).collect()
    }

    /// Withdraws the calls that no server has started, and stops following them.
    pub fn withdraw_all(&self) -> Vec<T> {
        let withdrawn = self.up_to(u64::MAX).into_iter().filter(|call| call.withdraw());
        withdrawn.filter_map(|call| self.remove(&call)).collect()
    }

    /// Stops following the calls that have ended, and returns their tags in the order of their ends.
    pub fn ended(&self, deadline: &Deadline<'_>) -> Result<Vec<T>> {
        self.seen.init(self.stamp());
        let heap = self.backlog.heap();
        let now = sys::millis();
        let is_due = now >= self.checked_at.get() + WATCH_PERIOD.as_millis() as u64 / 2;
        let mut servers = is_due.then(ServerLiveness::default);
        if is_due {
            self.checked_at.init(now);
            heap.before_sleep();
        }
        // After a shutdown, a call can end without having been taken.
        let is_over = self.backlog.is_shut_down()
            && (self.backlog.waiting() == 0 || (is_due && self.backlog.servers() == 0));
        let mut calls =
            self.up_to(if is_over { u64::MAX } else { self.backlog.state().taken_up_to.get() });
        // The last first, since each that is taken back goes to the front.
        calls.iter().rev().try_for_each(|call| call.check_server(servers.as_mut(), deadline))?;
        calls.retain(|call| call.has_ended());
        calls.sort_by_key(|call| call.answered_at());
        Ok(calls.iter().filter_map(|call| self.remove(call)).collect())
    }
}
