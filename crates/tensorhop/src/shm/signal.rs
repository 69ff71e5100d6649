//! Waking processes that wait for a change.
//!
//! The word is `changes << 1 | SLEEPERS`. A waiter reads it, finds its condition false, and sleeps
//! unless the word has moved on. There is no count of sleepers for a kill to falsify: the bit is
//! cleared when a wake-up finds nobody. A process killed while it owes or holds a wake-up delays
//! the others by one sleep, which is always bounded.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, fence};

use crate::sys::futex::Futex;

const SLEEPERS: u32 = 1;

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Signal(Futex);

impl Signal {
    /// Read this before testing the condition. It acquires what `notify` released.
    #[inline]
    pub(crate) fn stamp(&self) -> u32 {
        self.0.word.load(Acquire) & !SLEEPERS
    }

    /// Sleeps unless there was a change since `stamp`.
    pub(crate) fn sleep(&self, stamp: u32, timeout: Duration) {
        if self.0.word.fetch_or(SLEEPERS, Relaxed) & !SLEEPERS == stamp {
            self.0.wait(stamp | SLEEPERS, timeout);
        }
    }

    /// Announces a change to those that have not fallen asleep yet.
    #[inline]
    fn advance(&self) {
        self.0.word.fetch_add(2, AcqRel);
    }

    /// Announces a change, and wakes at most `count` sleepers.
    #[inline]
    pub(crate) fn notify(&self, count: u32) {
        if self.0.word.fetch_add(2, AcqRel) & SLEEPERS != 0 && self.0.wake(count) == 0 {
            self.0.word.fetch_and(!SLEEPERS, Relaxed);
            // Whoever fell asleep between those two steps has to set the bit again.
            self.0.wake(u32::MAX);
        }
    }

    /// Like `stamp`, for a signal that is raised with `notify_listener`. Read it before testing the
    /// condition, and pass it to `sleep_listening`.
    pub(crate) fn listen(&self) -> u32 {
        let word = self.0.word.fetch_or(SLEEPERS, SeqCst);
        // Either the test that follows sees a change, or the one who made that sees the bit.
        fence(SeqCst);
        word | SLEEPERS
    }

    /// Sleeps unless there was a change since `listen`.
    pub(crate) fn sleep_listening(&self, word: u32, timeout: Duration) {
        self.0.wait(word, timeout);
    }

    /// Wakes one sleeper, and writes nothing if nobody listens. The change must have been `SeqCst`.
    #[inline]
    pub(crate) fn notify_listener(&self) {
        // loom gives fences their full strength, and not accesses.
        #[cfg(loom)]
        fence(SeqCst);
        if self.0.word.load(SeqCst) & SLEEPERS != 0 {
            self.wake_listener();
        }
    }

    #[cold]
    fn wake_listener(&self) {
        self.0.word.fetch_add(2, SeqCst);
        if self.0.wake(1) == 0 {
            // Changes go unannounced while the bit is clear, so clearing it counts as one.
            let clear = |word: u32| Some((word | SLEEPERS).wrapping_add(1));
            let _ = self.0.word.fetch_update(SeqCst, SeqCst, clear);
            self.0.wake(u32::MAX);
        }
    }
}

/// Set while one of a signal's waiters spins or has been woken, and so is about to look. Nobody else need
/// be woken then, which spares a system call for each message of a stream. So a waiter that has taken a
/// message and leaves others must [`call`](Self::call) in its turn.
///
/// It is cleared before each sleep, and before the look that follows a spin or a sleep. One that is killed
/// before it has cleared it delays the others by one sleep.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Lookout(AtomicU32);

impl Lookout {
    /// Announces a change, and wakes up to `count` sleepers unless somebody is about to look.
    #[inline]
    pub(crate) fn call(&self, signal: &Signal, count: u32) {
        signal.advance();
        // If this sees it set, the swap that clears it acquires the change.
        if self.0.swap(1, SeqCst) == 0 {
            signal.notify(count);
        }
    }

    pub(crate) fn set(&self, is_set: bool) {
        self.0.swap(is_set.into(), SeqCst);
    }
}
