//! Waiting for a lock, a semaphore or a notification.
//!
//! A channel's waiter naps when it keeps losing, since any reader will do for a message. Here every
//! waiter needs its turn, so it competes as in `sem_wait`: it tries at each wake-up, at once, and
//! without first waiting for the GIL, which the thread that released may keep until it takes again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::Hold;
use crate::heap::members::status::Operation;
use crate::shm::signal::Signal;
use crate::sys;
use crate::waiting::Sleeper;

/// Calls `attempt` until it gives something, or the time is up. What it gives is always returned:
/// signal handlers run only after an attempt that failed.
pub(super) fn until<T: Send>(
    hold: &Hold,
    operation: Operation,
    signal: &Signal,
    deadline: &Deadline<'_>,
    attempt: impl Fn() -> Result<Option<T>> + Sync,
) -> Result<Option<T>> {
    let mut sleeper = Sleeper::on(hold, operation);
    while let Some(slice) = deadline.slice() {
        let compete = |slice: Duration| {
            let (began, mut slept_on) = (Instant::now(), None);
            loop {
                let stamp = signal.listen();
                let (outcome, left) = (attempt(), slice.saturating_sub(began.elapsed()));
                // A sleep that ended with no change was timed out, or cut short by a signal.
                if !matches!(outcome, Ok(None)) || left.is_zero() || slept_on == Some(stamp) {
                    return outcome;
                }
                signal.sleep_listening(stamp, left);
                slept_on = Some(stamp);
            }
        };
        let outcome = deadline.detach(|| sleeper.sleep(slice, compete));
        if !matches!(outcome, Ok(None)) {
            return outcome;
        }
        deadline.check_signals()?;
    }
    Ok(sleeper.time_out())
}

/// Allows a look for the dead, which costs system calls, once in each tick of the coarse clock.
#[derive(Default)]
pub(super) struct Throttle(AtomicU64);

impl Throttle {
    pub(super) fn is_due(&self) -> bool {
        let now = sys::millis();
        self.0.load(Relaxed) != now && self.0.swap(now, Relaxed) != now
    }
}
