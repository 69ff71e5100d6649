//! Waiting on a signal: a brief spin, for as long as spinning has lately paid, then sleep.
//!
//! A waiter that finds others keeping a busy channel going naps on a timer instead, since waking it for
//! each message, or its spinning beside them, would cost more than the message. Receivers do that
//! only where there are far more processes than cores, because their latency matters. Senders always
//! do: they wait only when a full queue stands between their message and its receiver anyway.
//!
//! One that keeps losing messages to other waiters naps too, briefly: they would all fight for the lock.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::cuda;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::Heap;
use crate::heap::members::status::{Operation, ShownWait};
use crate::shm::signal::Signal;
use crate::sys::{self, futex::Futex};

const LONGEST_SPIN: Duration = Duration::from_micros(120);
/// After this many failed spins in a row, only one wait in `RETRY_EVERY` spins.
const TOLERATED_FAILURES: u32 = 3;
const RETRY_EVERY: u32 = 32;
/// The sleep of a process that has CUDA memory to give back as soon as its streams allow.
const SHORT_SLEEP: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(1500);
/// For each race lost in one call, beyond the first and up to eight.
const LOSERS_NAP: Duration = Duration::from_micros(30);
/// A channel is busy while others handle a change at least this often.
const BUSY_MICROS: u32 = 50;

/// What a call waits on.
pub(crate) struct Target<'a> {
    pub(crate) heap: &'a Heap,
    pub(crate) signal: &'a Signal,
    /// For `tensorhop top`, with the index of the block.
    pub(crate) shown: (Operation, u32),
    /// For a sender: what ends its nap early, once the others no longer keep the queue supplied.
    pub(crate) running_low: Option<&'a Signal>,
}

/// One process's experience of waiting on one channel.
#[derive(Default)]
pub(crate) struct Waiter {
    /// Spinning fails when the peer is slow, or needs this very core.
    failures: AtomicU32,
    /// The signal's stamp and the time when this process last had to wait, and its calls since.
    /// Threads may lose each other's updates, which only blurs an estimate.
    last_stamp: AtomicU32,
    last_micros: AtomicU32,
    calls: AtomicU32,
}

impl Waiter {
    /// Whether, since this process last waited, others kept a busy channel going without it.
    fn is_surplus(&self, stamp: u32) -> bool {
        let (now, mine) = (sys::micros() as u32, self.calls.swap(0, Relaxed));
        let elapsed = now.wrapping_sub(self.last_micros.swap(now, Relaxed));
        let others =
            (stamp.wrapping_sub(self.last_stamp.swap(stamp, Relaxed)) / 2).saturating_sub(mine);
        others > mine.saturating_mul(2).max(2) && elapsed / others < BUSY_MICROS
    }

    fn spin(&self, signal: &Signal, stamp: u32, limit: Duration) -> bool {
        let failures = self.failures.load(Relaxed);
        let mut changed = false;
        if failures < TOLERATED_FAILURES || failures.is_multiple_of(RETRY_EVERY) {
            let began = Instant::now();
            while !changed && began.elapsed() < limit.min(LONGEST_SPIN) {
                changed = (0..16).any(|_| {
                    std::hint::spin_loop();
                    signal.stamp() != stamp
                });
            }
        }
        self.failures.store(if changed { 0 } else { failures.wrapping_add(1) }, Relaxed);
        changed
    }

    /// Calls `attempt` until it gives something, or the time is up.
    #[inline]
    pub(crate) fn until<T>(
        &self,
        &Target { heap, signal, shown, running_low }: &Target<'_>,
        deadline: &Deadline<'_>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (mut may_spin, mut display, mut losses, mut previous) = (true, None, 0u32, None);
        // The first attempt leaves the signal's cache line with the other side, which writes it.
        let mut stamp = None;
        loop {
            if let Some(done) = attempt()? {
                self.calls.store(self.calls.load(Relaxed).wrapping_add(1), Relaxed);
                return Ok(Some(done));
            }
            let Some(slice) = deadline.slice() else {
                if let Some(display) = display {
                    ShownWait::time_out(display);
                }
                return Ok(None);
            };
            let Some(seen) = stamp else {
                stamp = Some(signal.stamp());
                continue;
            };
            let has_lost = previous.replace(seen).is_some_and(|previous| previous != seen);
            losses = if has_lost { losses + 1 } else { 0 };
            may_spin = deadline.pause(|| {
                if (running_low.is_some() || heap.is_crowded()) && self.is_surplus(seen) {
                    match running_low {
                        Some(signal) => signal.sleep(signal.stamp(), slice.min(NAP)),
                        None => Futex::default().wait(0, slice.min(NAP)),
                    }
                    return false;
                }
                if losses > 1 {
                    Futex::default().wait(0, slice.min(LOSERS_NAP * losses.min(8)));
                    return true;
                }
                if may_spin && self.spin(signal, seen, slice) {
                    return true;
                }
                display.get_or_insert_with(|| ShownWait::new(heap, shown.0, shown.1));
                heap.before_sleep();
                signal.sleep(
                    seen,
                    if cuda::upkeep::before_sleep() { slice.min(SHORT_SLEEP) } else { slice },
                );
                false
            })?;
            stamp = Some(signal.stamp());
        }
    }
}
