//! Whether others want the processor time that this process uses.
//!
//! The kernel counts how often it has taken a core from a thread that could have gone on. With nobody
//! else to run, that hardly happens. With a rival, it happens at the end of each time slice.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{cgroup, limits, millis};

/// A thread is judged by at least this much of its processor time.
const SAMPLE_MICROS: u64 = 20_000;
/// The most processor time between two preemptions of a thread that has a rival. Slices last up to 4 ms.
const RIVAL_MICROS: u64 = 5_000;
const THREAD_LOOK_MS: u64 = 20;
const QUOTA_LOOK_MS: u64 = 250;
/// For this long after a cgroup has used up its quota, that counts as scarce.
const QUOTA_SCARCE_MS: u64 = 2000;

/// What a thread or a process has used.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) micros: u64,
    pub(super) preemptions: u64,
}

impl Usage {
    /// `who` is as for `getrusage`.
    pub(super) fn of(who: libc::c_int) -> Self {
        let usage = limits::usage(who);
        let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
        let preemptions = usage.ru_nivcsw as u64;
        Self { micros: micros(usage.ru_utime) + micros(usage.ru_stime), preemptions }
    }

    /// The counts begin again in a forked child, where this then gives all that the child has used.
    pub(super) fn since(self, earlier: Self) -> Self {
        let micros = self.micros.checked_sub(earlier.micros);
        let both = micros.zip(self.preemptions.checked_sub(earlier.preemptions));
        both.map_or(self, |(micros, preemptions)| Self { micros, preemptions })
    }

    /// Whether it was preempted at least once for every so many microseconds.
    pub(super) fn is_preempted_every(self, micros: u64) -> bool {
        self.preemptions * micros >= self.micros
    }
}

fn thread_has_a_rival(now: u64) -> bool {
    thread_local!(static LAST: Cell<(u64, Usage, bool)> = Cell::default());
    let (looked_at, before, had_rival) = LAST.get();
    if now < looked_at + THREAD_LOOK_MS {
        return had_rival;
    }
    let usage = Usage::of(libc::RUSAGE_THREAD);
    LAST.set(match usage.since(before) {
        sample if sample.micros < SAMPLE_MICROS => (now, before, had_rival),
        sample => (now, usage, sample.is_preempted_every(RIVAL_MICROS)),
    });
    LAST.get().2
}

/// What a process knows of its cgroups' quota.
struct Quota {
    looked_at: AtomicU64,
    throttlings: AtomicU64,
    scarce_until: AtomicU64,
}

impl Quota {
    const fn new() -> Self {
        let throttlings = AtomicU64::new(u64::MAX);
        Self { looked_at: AtomicU64::new(0), throttlings, scarce_until: AtomicU64::new(0) }
    }

    fn is_scarce(&self, now: u64, throttlings: impl FnOnce() -> u64) -> bool {
        if now >= self.looked_at.load(Relaxed) + QUOTA_LOOK_MS {
            self.looked_at.store(now, Relaxed);
            let count = throttlings();
            if self.throttlings.swap(count, Relaxed) < count {
                self.scarce_until.store(now + QUOTA_SCARCE_MS, Relaxed);
            }
        }
        now < self.scarce_until.load(Relaxed)
    }
}

/// Whether time that this thread wastes is lost to others, for want of a core or of quota.
pub(super) fn is_time_scarce() -> bool {
    static QUOTA: Quota = Quota::new();
    let now = millis();
    thread_has_a_rival(now) || QUOTA.is_scarce(now, cgroup::throttlings)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::time::{Duration, Instant};

    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

    use super::*;

    #[test]
    fn a_quota_is_scarce_only_for_a_while_after_it_has_run_out() {
        let quota = Quota::new();
        assert!(!quota.is_scarce(1000, || 7), "those came before this process");
        assert!(!quota.is_scarce(1001, || unreachable!("the files were read just now")));
        assert!(quota.is_scarce(2000, || 8));
        assert!(quota.is_scarce(1000 + QUOTA_SCARCE_MS, || 8));
        assert!(!quota.is_scarce(2000 + QUOTA_SCARCE_MS, || 8));
    }

    #[test]
    fn a_thread_notices_a_rival_for_its_core() {
        let (mut core, is_over) = (CpuSet::new(), AtomicBool::new(false));
        core.set(sched_getcpu());
        let compete = || {
            sched_setaffinity(None, &core).unwrap();
            let began = Instant::now();
            assert!(!thread_has_a_rival(millis()), "a new thread has too short a past");
            while !is_over.load(Relaxed) && !thread_has_a_rival(millis()) {
                assert!(began.elapsed() < Duration::from_secs(30));
            }
            is_over.store(true, Relaxed);
        };
        std::thread::scope(|threads| _ = [threads.spawn(compete), threads.spawn(compete)]);
    }
}
