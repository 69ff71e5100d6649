//! How long a call may wait, and what its caller needs done around a wait.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::Result;

/// The longest sleep. It bounds the delay of a signal that went to another thread, and of a
/// wake-up that a killed process owed.
pub(crate) const SLICE: Duration = Duration::from_millis(160);

/// How a wait for memory has gone so far.
#[derive(Clone, Copy)]
pub struct MemoryWait {
    /// For how long, without the time that the process was stopped, as of `updated`.
    pub(crate) waited: Duration,
    pub(crate) updated: Instant,
    /// The least that was in use so far, and how long it had waited then.
    pub(crate) least_used: (u64, Duration),
    /// The same for the count of returned bytes, when that had last advanced by what is needed.
    pub(crate) returned: (u64, Duration),
}

/// The language runtime that a call came from.
pub trait Runtime {
    /// Runs slow `work`, letting the runtime's other threads go on meanwhile.
    fn detach(&self, work: &mut (dyn FnMut() + Send));
    /// The same for work that only waits.
    fn wait(&self, sleep: &mut (dyn FnMut() + Send)) {
        self.detach(sleep);
    }
    /// Runs pending signal handlers, and fails if one of them ends the call.
    fn check_signals(&self) -> Result<()>;
    /// For a caller that tries again and again instead of waiting, as an event loop does: where a
    /// wait for memory is kept between its tries, so that they give up when one long call would.
    fn memory_wait(&self) -> Option<&Cell<Option<MemoryWait>>> {
        None
    }
}

struct Plain;

impl Runtime for Plain {
    fn detach(&self, work: &mut (dyn FnMut() + Send)) {
        work();
    }

    fn check_signals(&self) -> Result<()> {
        Ok(())
    }
}

/// One call's timeout. The clock starts at its first wait, so that a call that never waits never
/// reads it.
///
/// The runtime may run any code during a wait, tensorhop calls included: never wait under a lock.
pub struct Deadline<'a> {
    timeout: Option<Duration>,
    began: Cell<Option<Instant>>,
    runtime: &'a dyn Runtime,
}

impl<'a> Deadline<'a> {
    /// For a call from Rust.
    pub fn after(timeout: Option<Duration>) -> Self {
        Self::new(timeout, &Plain)
    }

    /// For a call from `runtime`.
    pub fn new(timeout: Option<Duration>, runtime: &'a dyn Runtime) -> Self {
        Self { timeout, began: Cell::new(None), runtime }
    }

    /// What is left of the timeout.
    pub fn remaining(&self) -> Option<Duration> {
        let waited = self.began.get().map_or(Duration::ZERO, |began| began.elapsed());
        self.timeout.map(|timeout| timeout.saturating_sub(waited))
    }

    /// For one step of the same call that must not wait.
    pub(crate) fn without_waiting(&self) -> Self {
        Self::new(Some(Duration::ZERO), self.runtime)
    }

    /// For one that is worth a short wait even so.
    pub(crate) fn with_at_least(&self, least: Duration) -> Self {
        Self::new(self.remaining().map(|left| left.max(least)), self.runtime)
    }

    /// For one that has a limit of its own.
    pub(crate) fn for_at_most(&self, limit: Duration) -> Self {
        Self::new(Some(limit), self.runtime)
    }

    /// For one that the timeout is not meant for.
    pub(crate) fn without_limit(&self) -> Self {
        Self::new(None, self.runtime)
    }

    pub(crate) fn memory_wait(&self) -> Option<&Cell<Option<MemoryWait>>> {
        self.runtime.memory_wait()
    }

    /// For work that can be left for later.
    pub(crate) fn immediate() -> Self {
        Self::after(Some(Duration::ZERO))
    }

    /// How long the next sleep may last, or `None` once the time is up.
    pub(crate) fn slice(&self) -> Option<Duration> {
        let Some(timeout) = self.timeout else { return Some(SLICE) };
        let began = self.began.get().unwrap_or_else(Instant::now);
        self.began.set(Some(began));
        timeout.checked_sub(began.elapsed()).filter(|left| !left.is_zero()).map(|l| l.min(SLICE))
    }

    /// Runs slow work outside the runtime.
    pub(crate) fn detach<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        once(work, |work| self.runtime.detach(work))
    }

    /// Runs a sleep outside the runtime, then lets signal handlers end the call.
    pub(crate) fn pause<T: Send>(&self, sleep: impl FnOnce() -> T + Send) -> Result<T> {
        let result = once(sleep, |sleep| self.runtime.wait(sleep));
        self.runtime.check_signals().map(|()| result)
    }

    /// Lets signal handlers end the call.
    pub(crate) fn check_signals(&self) -> Result<()> {
        self.runtime.check_signals()
    }

    /// [`Backoff::sleep`], for a caller that knows how long it has `waited`.
    pub(crate) fn back_off(&self, waited: Duration) -> Result<bool> {
        self.nap(Backoff::default().after(waited))
    }

    fn nap(&self, nap: Duration) -> Result<bool> {
        let Some(slice) = self.slice() else { return Ok(false) };
        self.pause(|| std::thread::sleep(nap.min(slice))).map(|()| true)
    }
}

/// Has `run` do `work`, in the shape that a [`Runtime`] takes.
fn once<T: Send>(
    work: impl FnOnce() -> T + Send,
    run: impl FnOnce(&mut (dyn FnMut() + Send)),
) -> T {
    let (mut work, mut result) = (Some(work), None);
    run(&mut || result = work.take().map(|work| work()));
    result.expect("a runtime runs the work that it is given")
}

/// The pauses between polls of something that announces no change. Each is a sixteenth of the time
/// since the first, so polling adds at most that share to a wait.
pub(crate) struct Backoff {
    began: Option<Instant>,
    shortest: Duration,
    longest: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::between(Duration::from_micros(20), SLICE)
    }
}

impl Backoff {
    pub(crate) fn between(shortest: Duration, longest: Duration) -> Self {
        Self { began: None, shortest, longest }
    }

    /// The time since this was first asked.
    pub(crate) fn waited(&mut self) -> Duration {
        self.began.get_or_insert_with(Instant::now).elapsed()
    }

    fn after(&self, waited: Duration) -> Duration {
        (waited / 16).clamp(self.shortest, self.longest)
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        let waited = self.waited();
        self.after(waited)
    }

    /// Sleeps for the next pause. False once the time is up.
    pub(crate) fn sleep(&mut self, deadline: &Deadline<'_>) -> Result<bool> {
        deadline.nap(self.next_pause())
    }
}
