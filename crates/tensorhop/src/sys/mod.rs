//! What tensorhop needs from Linux.

pub(crate) mod address_space;
pub(crate) mod beacon;
pub(crate) mod borrowers;
pub(crate) mod bulk;
pub(crate) mod cgroup;
mod crowding;
pub(crate) mod descriptors;
pub(crate) mod fork;
pub(crate) mod futex;
mod helpers;
pub(crate) mod holes;
pub(crate) mod janitor;
pub(crate) mod kept;
pub(crate) mod libraries;
pub(crate) mod limits;
pub(crate) mod liveness;
pub(crate) mod mapping;
pub(crate) mod memfd;
pub(crate) mod name_lock;
pub(crate) mod openmp;
pub(crate) mod pagemap;
pub(crate) mod pages;
pub(crate) mod parent_death;
mod parent_only;
pub(crate) mod pinned;
pub(crate) mod pipes;
pub(crate) mod probe_child;
pub(crate) mod socket;
pub(crate) mod sparse;
pub(crate) mod spin;
pub(crate) mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::time::{ClockId, clock_gettime};

/// Milliseconds on a clock that is cheap to read and common to all processes.
pub(crate) fn millis() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// Microseconds, on a clock that costs a little more.
pub(crate) fn micros() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

/// Whether this is the thread that the process began with. A fork does not change the answer.
pub(crate) fn is_main_thread() -> bool {
    thread_local!(static IS_MAIN: bool = rustix::thread::gettid() == rustix::process::getpid());
    IS_MAIN.with(|is_main| *is_main)
}

pub(crate) fn random() -> std::io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Starts fetching a cache line, `for_writing` or only for reading. It is a hint, so any address will
/// do.
#[inline]
#[allow(unsafe_code, unused_variables, unused_macros)]
pub(crate) fn prefetch(address: usize, for_writing: bool) {
    macro_rules! hint {
        ($instruction:literal) => {
            // SAFETY: none of these faults or changes anything.
            unsafe { std::arch::asm!($instruction, in(reg) address, options(nostack, readonly)) }
        };
    }
    #[cfg(target_arch = "x86_64")]
    if for_writing {
        hint!("prefetchw [{}]")
    } else {
        hint!("prefetcht0 [{}]")
    }
    #[cfg(target_arch = "aarch64")]
    if for_writing { hint!("prfm pstl1keep, [{}]") } else { hint!("prfm pldl1keep, [{}]") }
}

/// Locks a mutex whose data stays valid across a panic.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A place where this project's tests can kill the process. It is empty in every other build.
#[inline(always)]
pub(crate) fn fault_point() {
    #[cfg(all(test, not(loom)))]
    crate::tests::faults::reached();
}
