//! Waiting on a signal: a brief spin, for as long as spinning has lately paid, then sleep.
//!
//! A waiter that finds others keeping a busy channel going naps on a timer instead, since waking it for
//! each message, or its spinning beside them, would cost more than the message. Receivers do that
//! only where there are far more processes than cores, because their latency matters. Senders always
//! do: they wait only when a full queue stands between their message and its receiver anyway. Nobody does
//! on the way of a call, whose caller would stand still meanwhile.
//!
//! One that keeps losing messages to other waiters naps too, briefly: they would all fight for the lock.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::cuda;
use crate::deadline::{Deadline, SLICE};
use crate::error::Result;
use crate::heap::members::status::{Operation, ShownWait};
use crate::heap::{Heap, Hold};
use crate::shm::signal::{Lookout, Signal};
use crate::sys::{self, futex::Futex, spin::Spinner};

/// The sleep of a process that has CUDA memory to give back as soon as its streams allow.
const SHORT_SLEEP: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(1500);
/// For each race lost in one call, beyond the first and up to eight.
const LOSERS_NAP: Duration = Duration::from_micros(30);
/// A channel is busy while others handle a change at least this often.
const BUSY_MICROS: u32 = 50;

/// The sleeps of one call. Before each, it does the housekeeping that an idle process owes.
pub(crate) struct Sleeper<'a> {
    heap: &'a Heap,
    /// What `tensorhop top` is to show from the first sleep on, with the index of the block.
    to_show: Option<(Operation, u32)>,
    shown: Option<ShownWait<&'a Heap>>,
}

impl<'a> Sleeper<'a> {
    #[inline]
    pub(crate) fn on(block: &'a Hold, operation: Operation) -> Self {
        Self { to_show: Some((operation, block.index())), ..Self::unshown(block.heap()) }
    }

    #[inline]
    pub(crate) fn unshown(heap: &'a Heap) -> Self {
        Self { heap, to_show: None, shown: None }
    }

    /// Gives `sleep` the time that it may take, which is at most `limit`. Call it outside the runtime.
    pub(crate) fn sleep<T>(&mut self, limit: Duration, sleep: impl FnOnce(Duration) -> T) -> T {
        if let Some((operation, block)) = self.to_show.take() {
            self.shown = Some(ShownWait::new(self.heap, operation, block));
        }
        self.heap.before_sleep();
        sleep(if cuda::upkeep::before_sleep() { limit.min(SHORT_SLEEP) } else { limit })
    }

    /// Ends a wait that got nothing.
    pub(crate) fn time_out<T>(self) -> Option<T> {
        self.shown.map(ShownWait::time_out).and(None)
    }
}

/// What a call waits on.
pub(crate) struct Target<'a> {
    pub(crate) block: &'a Hold,
    pub(crate) signal: &'a Signal,
    pub(crate) operation: Operation,
    /// For a sender: what ends its nap early, once the others no longer keep the queue supplied.
    pub(crate) running_low: Option<&'a Signal>,
    /// For the servers of a service.
    pub(crate) lookout: Option<&'a Lookout>,
    /// Shorter than usual for a condition that may also change unannounced.
    pub(crate) longest_sleep: Duration,
}

impl<'a> Target<'a> {
    #[inline]
    pub(crate) fn new(block: &'a Hold, signal: &'a Signal, operation: Operation) -> Self {
        Self { block, signal, operation, running_low: None, lookout: None, longest_sleep: SLICE }
    }
}

/// How one process's waits on one signal have gone lately.
#[derive(Default)]
pub(crate) struct Waiter {
    spinner: Spinner,
    /// The signal's stamp and the time when this process last had to wait, and its calls since.
    /// Threads may lose each other's updates, which only blurs an estimate.
    last_stamp: AtomicU32,
    last_micros: AtomicU32,
    calls: AtomicU32,
}

impl Waiter {
    /// Whether, since this process last waited, others kept a busy channel going without it.
    fn is_not_needed(&self, stamp: u32) -> bool {
        let (now, mine) = (sys::micros() as u32, self.calls.swap(0, Relaxed));
        let elapsed = now.wrapping_sub(self.last_micros.swap(now, Relaxed));
        let others =
            (stamp.wrapping_sub(self.last_stamp.swap(stamp, Relaxed)) / 2).saturating_sub(mine);
        others > mine.saturating_mul(2).max(2) && elapsed / others < BUSY_MICROS
    }

    /// Calls `attempt` until it gives something, or the time is up.
    #[inline]
    pub(crate) fn until<T>(
        &self,
        &Target { block, signal, operation, running_low, lookout, longest_sleep }: &Target<'_>,
        deadline: &Deadline<'_>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (heap, mut sleeper) = (block.heap(), Sleeper::on(block, operation));
        let (mut may_spin, mut losses, mut previous) = (true, 0u32, None);
        // The first attempt leaves the signal's cache line with the other side, which writes it.
        let mut stamp = None;
        let may_nap = lookout.is_none() && operation != Operation::Call;
        let look_out = |is_set| lookout.inspect(|lookout| lookout.set(is_set));
        loop {
            if let Some(done) = attempt()? {
                self.calls.store(self.calls.load(Relaxed).wrapping_add(1), Relaxed);
                return Ok(Some(done));
            }
            let Some(slice) = deadline.slice() else {
                return Ok(sleeper.time_out());
            };
            let Some(seen) = stamp else {
                stamp = Some(signal.stamp());
                continue;
            };
            let has_lost = previous.replace(seen).is_some_and(|previous| previous != seen);
            losses = if has_lost { losses + 1 } else { 0 };
            let paused = deadline.pause(|| {
                if (running_low.is_some() || may_nap && heap.is_crowded())
                    && self.is_not_needed(seen)
                {
                    match running_low {
                        Some(signal) => signal.sleep(signal.stamp(), slice.min(NAP)),
                        None => Futex::default().wait(0, slice.min(NAP)),
                    }
                    return false;
                }
                if losses > 1 {
                    look_out(false);
                    Futex::default().wait(0, slice.min(LOSERS_NAP * losses.min(8)));
                    return true;
                }
                let has_changed = |_| {
                    std::hint::spin_loop();
                    signal.stamp() != seen
                };
                look_out(may_spin && self.spinner.will_spin());
                if may_spin && self.spinner.spin(slice, || (0..16).any(has_changed)) {
                    return true;
                }
                look_out(false);
                sleeper.sleep(slice.min(longest_sleep), |limit| signal.sleep(seen, limit));
                false
            });
            // Also if it was interrupted: the others would sleep through every change meanwhile.
            look_out(false);
            may_spin = paused?;
            stamp = Some(signal.stamp());
        }
    }
}
