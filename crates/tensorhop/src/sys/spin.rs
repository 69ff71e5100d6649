//! Spinning before a sleep, for as long as that has lately paid. A process that sleeps at once takes
//! several times as long to answer, but spinning fails when the peer is slow or needs this very core.
//!
//! Where others want the time, a spin lasts only about as long as the system calls of a sleep would.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::crowding::is_time_scarce;

const THRIFTY_SPIN: Duration = Duration::from_micros(10);
const LONGEST_SPIN: Duration = Duration::from_micros(120);
/// After this many failed spins in a row, only one wait in `RETRY_EVERY` spins.
const TOLERATED_FAILURES: u32 = 3;
const RETRY_EVERY: u32 = 32;

#[derive(Default)]
pub(crate) struct Spinner {
    failures: AtomicU32,
}

impl Spinner {
    pub(crate) fn will_spin(&self) -> bool {
        let failures = self.failures.load(Relaxed);
        failures < TOLERATED_FAILURES || failures.is_multiple_of(RETRY_EVERY)
    }

    /// Polls `is_done` for at most `limit`, and says whether it came true.
    pub(crate) fn spin(&self, limit: Duration, is_done: impl Fn() -> bool) -> bool {
        let mut has_paid = false;
        if self.will_spin() {
            let began = Instant::now();
            let spin_until = |end: Duration| {
                std::iter::from_fn(|| (began.elapsed() < end.min(limit)).then(&is_done))
                    .any(|it| it)
            };
            has_paid = spin_until(THRIFTY_SPIN) || (!is_time_scarce() && spin_until(LONGEST_SPIN));
        }
        let failures = self.failures.load(Relaxed).wrapping_add(1);
        self.failures.store(if has_paid { 0 } else { failures }, Relaxed);
        has_paid
    }
}
