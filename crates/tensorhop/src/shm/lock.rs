//! A lock that outlives its owner.
//!
//! The word is 0 when free, else `serial << 1 | SLEEPERS`, where `serial` names the owning
//! process. A waiter that finds the owner dead puts its own serial in the word, and must then
//! repair what the owner left. If it dies too, the next waiter does the same.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::sys::futex::Futex;

const SLEEPERS: u32 = 1;
const SPINS: u32 = if cfg!(loom) { 1 } else { 400 };

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Lock(Futex);

impl Lock {
    /// Takes the lock if it is free or comes free at once. A caller that has `slept` may have used
    /// up a wake-up, so it passes one on when it unlocks.
    #[inline]
    pub(crate) fn try_lock(&self, serial: u32, slept: bool) -> bool {
        let mine = serial << 1 | u32::from(slept);
        // Acquires the state that `unlock` released.
        let take = || self.0.word.compare_exchange(0, mine, Acquire, Relaxed).is_ok();
        take()
            || (0..SPINS).any(|_| {
                std::hint::spin_loop();
                self.is_free() && take()
            })
    }

    /// Sleeps until the lock is released or `timeout` passes. Returns the owner, if the same one
    /// has it before and after.
    pub(crate) fn sleep(&self, timeout: Duration) -> Option<u32> {
        let mark = |word| (word != 0).then_some(word | SLEEPERS);
        let word = self.0.word.fetch_update(Relaxed, Relaxed, mark).ok()? | SLEEPERS;
        self.0.wait(word, timeout);
        (self.0.word.load(Relaxed) == word).then_some(word >> 1)
    }

    /// Takes the lock from an owner known to be `dead`. False if another waiter was first.
    pub(crate) fn take_over(&self, dead: u32, serial: u32) -> bool {
        let swap = |word| (word >> 1 == dead).then_some(serial << 1 | SLEEPERS);
        self.0.word.fetch_update(Acquire, Relaxed, swap).is_ok()
    }

    /// Undoes `take_over`, for one that cannot make the repair. The next waiter tries.
    pub(crate) fn leave_to(&self, dead: u32) {
        self.0.word.store(dead << 1 | SLEEPERS, Release);
        self.0.wake(1);
    }

    #[inline]
    pub(crate) fn unlock(&self) {
        if self.0.word.swap(0, Release) & SLEEPERS != 0 {
            self.0.wake(1);
        }
    }

    /// Has a model's waiters wake to look at an owner that will never unlock.
    #[cfg(loom)]
    pub(crate) fn time_out_on(&self, owner: u32) {
        self.0.expire(owner << 1 | SLEEPERS);
    }

    /// If it is not, all that the process did under the lock is visible.
    pub(crate) fn is_held_by(&self, serial: u32) -> bool {
        let word = self.0.word.load(Acquire);
        word != 0 && word >> 1 == serial
    }

    #[inline]
    pub(crate) fn is_free(&self) -> bool {
        self.0.word.load(Relaxed) == 0
    }
}
