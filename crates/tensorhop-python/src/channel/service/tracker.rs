//! Following calls, and handing each one that ends to Python, in the order of their ends.
//!
//! A thread or an event loop does that when the descriptor is readable. A caller that waits may do it
//! instead, so that no thread stands between it and its result. A signal handler can raise on that
//! caller's thread at any step. So a call stays first in line until `_settle` has returned, and
//! `_settle` may be given a call again. The handler may also wait for a call itself, so the thread takes over
//! from a waiter that stays in one, and that waiter's `_settle` then ends long after another has.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::{PySet, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use tensorhop::raw::{self, Deadline, WATCH_PERIOD, lock};

use super::pending::Pending;
use crate::channel::base::{Channel, Unused, kind};
use crate::runtime::cached::intern;
use crate::runtime::call::Call;
use crate::runtime::meter::Side;
use crate::runtime::signals::has_interrupted;

/// Each call that it follows has a tag, which is any object. A subclass has `_settle(tag, by_waiter)`,
/// which returns false to leave the call to the thread.
///
/// Its fields change only with the GIL held, and none is locked around Python code.
#[pyclass(frozen, subclass, weakref, module = "tensorhop._native")]
pub struct Tracker {
    pub(super) inner: raw::Tracker<Py<PyAny>>,
    /// The tags of the calls that have ended, and are not settled yet.
    due: Mutex<VecDeque<Py<PyAny>>>,
    /// Whatever counts on the thread, such as a callback. While there is any, no waiter settles.
    #[pyo3(get)]
    watched: Py<PySet>,
    /// Since when somebody has been settling, which also tells who.
    turn: Mutex<Option<Instant>>,
    /// The thread has found a waiter settling, and must be woken when that is done.
    thread_was_refused: AtomicBool,
    has_waiter: AtomicBool,
    waiter_left_at: Mutex<Instant>,
    /// Where a waiter's time is counted, under `run --report`.
    receipts: Option<&'static Side>,
}

impl Tracker {
    /// Whether the thread is to go on in the place of a waiter.
    fn must_take_over(&self, py: Python<'_>, since: Instant) -> PyResult<bool> {
        Ok(since.elapsed() > WATCH_PERIOD && has_interrupted(py, "help_until")?)
    }

    /// False if another is at it, or a call has been left to the thread.
    fn settle_all(this: &Bound<'_, Self>, call: &Call<'_>, by_waiter: bool) -> PyResult<bool> {
        let (py, tracker, turn) = (this.py(), this.get(), Some(Instant::now()));
        let others = *lock(&tracker.turn);
        if let Some(since) = others
            && (by_waiter || !tracker.must_take_over(py, since)? || *lock(&tracker.turn) != others)
        {
            tracker.thread_was_refused.fetch_or(!by_waiter, Relaxed);
            return Ok(false);
        }
        *lock(&tracker.turn) = turn;
        let has_turn = || *lock(&tracker.turn) == turn;
        let settle = || {
            let ended = call.run(|deadline| tracker.inner.ended(deadline))?;
            lock(&tracker.due).extend(ended);
            while has_turn() {
                let first = lock(&tracker.due).front().map(|tag| tag.clone_ref(py));
                let Some(tag) = first else { return Ok(true) };
                if by_waiter && !tracker.watched.bind(py).is_empty()
                    || !this.call_method1(intern!(py, "_settle"), (&tag, by_waiter))?.is_truthy()?
                {
                    break;
                }
                // If the line has been cleared meanwhile, nothing is wanted any more.
                let _settled = has_turn().then(|| lock(&tracker.due).pop_front());
            }
            Ok(false)
        };
        let outcome = settle();
        lock(&tracker.turn).take_if(|it| Some(*it) == turn);
        if tracker.thread_was_refused.swap(false, Relaxed) || !matches!(outcome, Ok(true)) {
            tracker.inner.wake();
        }
        outcome
    }

    fn settle_until(
        this: &Bound<'_, Self>,
        is_ready: &Bound<'_, PyAny>,
        call: &Call<'_>,
        deadline: &Deadline<'_>,
    ) -> PyResult<()> {
        let inner = &this.get().inner;
        inner.stop_listening();
        loop {
            let seen = inner.stamp();
            if !Self::settle_all(this, call, true)?
                || is_ready.call0()?.is_truthy()?
                || !call.check(inner.await_answer(seen, deadline))?
            {
                return Ok(());
            }
        }
    }
}

#[pymethods]
impl Tracker {
    #[new]
    #[pyo3(signature = (service, *_args))]
    fn new(service: &Bound<'_, Channel>, _args: Unused<'_>) -> PyResult<Self> {
        let receipts = Channel::receipts(service)?;
        let (py, service) = (service.py(), Channel::opened(service)?);
        Ok(Self {
            inner: Call::new(py).run(|deadline| kind!(service, Service).tracker(deadline))?,
            due: Mutex::default(),
            watched: PySet::empty(py)?.unbind(),
            turn: None.into(),
            thread_was_refused: false.into(),
            has_waiter: false.into(),
            waiter_left_at: Instant::now().into(),
            receipts,
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.watched)?;
        self.due
            .try_lock()
            .iter()
            .flat_map(|due| due.iter())
            .try_for_each(|tag| visit.call(tag))?;
        self.inner.visit_tags(|tag| visit.call(tag))
    }

    fn __clear__(&self) {
        self.clear();
    }

    /// Stops following every call.
    fn clear(&self) {
        self.inner.clear();
        let _dropped_unlocked = std::mem::take(&mut *lock(&self.due));
    }

    fn fileno(&self) -> i32 {
        self.inner.fd()
    }

    /// Makes the descriptor readable.
    fn wake(&self) {
        self.inner.wake();
    }

    /// Has a waiter look again at what it waits for.
    fn announce(&self) {
        self.inner.announce();
    }

    /// Has the thread hear of each answer at once again, after a waiter has taken them. True if it
    /// has some to catch up on.
    fn listen(&self) -> bool {
        self.inner.listen()
    }

    /// How many calls are not settled yet.
    fn count(&self) -> usize {
        self.inner.count() + lock(&self.due).len()
    }

    fn add(&self, call: &Pending, tag: Py<PyAny>) {
        self.inner.add(&call.inner, tag);
    }

    /// Has a tag settled in its turn, as if a call of its had just ended.
    fn add_ended(&self, tag: Py<PyAny>) {
        lock(&self.due).push_back(tag);
        self.inner.wake();
    }

    /// Its tag, or `None` if it was no longer followed.
    fn remove(&self, call: &Pending) -> Option<Py<PyAny>> {
        self.inner.remove(&call.inner)
    }

    fn busy_pids(&self) -> Vec<u32> {
        self.inner.busy_pids()
    }

    fn withdraw_all(&self) -> Vec<Py<PyAny>> {
        self.inner.withdraw_all()
    }

    /// For the thread, when the descriptor is readable and every `WATCH_PERIOD`: settles the calls that
    /// have ended. False if a waiter is at that.
    fn settle(this: &Bound<'_, Self>) -> PyResult<bool> {
        let tracker = this.get();
        if !tracker.has_waiter.load(Relaxed)
            && lock(&tracker.waiter_left_at).elapsed() > WATCH_PERIOD
        {
            tracker.inner.listen();
        }
        tracker.inner.take_ring();
        let outcome = Self::settle_all(this, &Call::new(this.py()), false);
        if tracker.has_waiter.load(Relaxed) {
            tracker.inner.announce();
        }
        outcome
    }

    /// Calls `wait`, which waits for calls to end in some other way, so that the report has its time.
    #[pyo3(signature = (wait, *args))]
    fn timed<'py>(
        &self,
        wait: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        crate::runtime::daemons::guard_thread();
        let began = self.receipts.map(|side| (side, side.begin_long_wait()));
        let outcome = wait.call1(args);
        began.inspect(|&(side, began)| side.end_long_wait(began, side));
        outcome
    }

    /// For a service's only caller: settles calls until `is_ready()`, or as long as no thread is needed.
    /// Returns what is left of the timeout.
    fn settle_while_waiting(
        this: &Bound<'_, Self>,
        is_ready: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Option<f64>> {
        let tracker = this.get();
        let mut call = Call::timed(this.py(), true, timeout)?;
        call.meter = tracker.receipts;
        if !tracker.watched.bind(this.py()).is_empty()
            || tracker.inner.is_inherited()
            || tracker.has_waiter.swap(true, Relaxed)
        {
            return Ok(timeout);
        }
        let deadline = call.deadline();
        let outcome = Self::settle_until(this, is_ready, &call, &deadline);
        tracker.has_waiter.store(false, Relaxed);
        *lock(&tracker.waiter_left_at) = Instant::now();
        outcome.map(|()| deadline.remaining().map(|left| left.as_secs_f64()))
    }
}
