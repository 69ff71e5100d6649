//! Limits on a backlog, in messages and in bytes.
//!
//! An empty backlog takes a message of any size. Small ones could keep a large one out for ever, so the sender
//! that has waited longest reserves what it needs, and the others leave that free. A reservation takes no
//! lock, since a race only changes whose turn it is. It expires unless it is renewed, so its sender may die.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use crate::cuda;
use crate::cuda::lease::Backlog;
use crate::deadline::{Backoff, Deadline};
use crate::error::{Error, Result};
use crate::shm::fields::U64;
use crate::shm::signal::Signal;
use crate::sys;

/// Longer than any waiter sleeps.
const RESERVATION_LASTS_MS: u64 = 400;

/// How far a reader may fall behind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bound {
    /// 0 is no limit.
    pub maxsize: u32,
    /// The same for the bytes of the messages.
    pub maxbytes: u64,
    /// The oldest message makes room for a new one, whose sender then never waits.
    pub drop_oldest: bool,
}

impl Bound {
    /// `noun` is what has the bound.
    pub(super) fn check(self, noun: &str) -> Result<()> {
        if self.drop_oldest && self.maxsize == 0 && self.maxbytes == 0 {
            return Err(Error::Invalid(format!(
                "a {noun} that drops its oldest message needs a maxsize or maxbytes"
            )));
        }
        Ok(())
    }
}

/// Whether a message has a place behind `depth` others.
#[inline]
pub(super) fn has_place(maxsize: u32, depth: u64) -> bool {
    maxsize == 0 || depth < maxsize.into()
}

/// Whether one of so many `bytes` fits beside those that are `taken`.
#[inline]
pub(super) fn bytes_fit(maxbytes: u64, bytes: u64, taken: impl FnOnce() -> u64) -> bool {
    if maxbytes == 0 || bytes == 0 {
        return true;
    }
    let taken = taken();
    taken == 0 || taken.saturating_add(bytes) <= maxbytes
}

/// One message's place among those that wait for room.
#[derive(Clone, Default)]
pub struct Turn {
    /// When it first did not fit, in microseconds, or 0.
    since: Cell<u64>,
    /// 0 until they are known.
    pub(super) bytes: Cell<u64>,
    /// Whether the caller tries again and again instead of waiting, as an event loop does.
    pub(super) is_kept: bool,
    /// Whether the queue counts the message already.
    pub(super) is_promised: bool,
}

impl Turn {
    /// That of a message which was promised.
    pub fn promised() -> Self {
        Self { is_promised: true, ..Self::default() }
    }

    /// One that is kept between tries.
    pub fn kept() -> Self {
        Self { is_kept: true, ..Self::default() }
    }
}

/// The bytes that are kept free for the sender that has waited longest.
#[repr(C)]
pub(super) struct Reservation {
    /// When that sender began to wait, or 0.
    since: U64,
    bytes: U64,
    renewed_at: U64,
}

impl Reservation {
    /// What a sender that has waited longer needs.
    fn before(&self, turn: &Turn) -> Option<u64> {
        let (since, mine) = (self.since.get(), turn.since.get());
        let is_older = since != 0 && (mine == 0 || since < mine);
        (is_older && sys::millis().abs_diff(self.renewed_at.get()) < RESERVATION_LASTS_MS)
            .then(|| self.bytes.get())
    }

    /// Whether a turn's message fits beside the `queued` bytes and the reserved ones.
    #[inline]
    pub(super) fn admits(&self, turn: &Turn, maxbytes: u64, queued: impl FnOnce() -> u64) -> bool {
        let taken = || queued().saturating_add(self.before(turn).unwrap_or(0));
        bytes_fit(maxbytes, turn.bytes.get(), taken)
    }

    /// Makes or renews it, unless another sender has waited longer.
    pub(super) fn request(&self, turn: &Turn) {
        if turn.since.get() == 0 {
            turn.since.set(sys::micros());
        }
        if self.before(turn).is_none() {
            self.bytes.init(turn.bytes.get());
            self.renewed_at.init(sys::millis());
            self.since.init(turn.since.get());
        }
    }

    /// Ends it if it is this turn's, and announces the `room` that this leaves.
    #[inline]
    pub(super) fn give_up(&self, turn: &Turn, room: &Signal) {
        let since = turn.since.get();
        if since != 0 && self.since.0.compare_exchange(since, 0, Relaxed, Relaxed).is_ok() {
            room.notify(u32::MAX);
        }
    }
}

/// A sender that a stopped process has kept from the lock found no room.
pub(super) fn stalled_as_full(error: Error) -> Error {
    match error {
        Error::Stalled => Error::Full(error.to_string()),
        other => other,
    }
}

/// Keeps a receiver from running far ahead of its GPU. What it has `dropped` stays allocated until
/// its streams are done with it, so it would otherwise escape the limit on bytes.
pub(super) fn await_own_streams(
    dropped: &Backlog,
    maxbytes: u64,
    has_messages: impl Fn() -> bool,
    deadline: &Deadline<'_>,
) -> Result<()> {
    let mut backoff = Backoff::default();
    while maxbytes != 0 && dropped.exceeds(maxbytes / 4) && has_messages() {
        if !backoff.sleep(deadline)? {
            return Err(Error::Empty);
        }
        cuda::upkeep::during_call();
    }
    Ok(())
}
