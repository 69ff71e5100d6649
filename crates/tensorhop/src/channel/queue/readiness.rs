//! An eventfd that is readable while a queue has a message, for `select` and its kin. It is made and
//! parked when first asked for, so other queues make no system call for it.
//!
//! It becomes readable before the step that adds a message commits, and unreadable only after the step
//! that takes the last one has. So no death leaves a message unannounced. One can leave an empty queue
//! readable, until the reader that this wakes finds nothing, or asks for the descriptor again.

use std::os::fd::BorrowedFd;

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::descriptors::doorbells::{make_readable, new_eventfd};
use crate::shm::fields::U32;
use crate::sys::fault_point;
use crate::sys::kept::Kept;

#[repr(C)]
pub(super) struct ReadinessState {
    pub(super) is_wanted: U32,
    eventfd: U32,
}

const UNREADABLE: u32 = 0;
const READABLE: u32 = 1;
/// From before the system call until after it, so that the next process repeats one that a death cut short.
const UNKNOWN: u32 = 2;

impl ReadinessState {
    #[inline]
    pub(super) fn is_unreadable(&self) -> bool {
        self.eventfd.get() == UNREADABLE
    }
}

pub(super) struct Readiness(Kept);

impl Readiness {
    pub(super) fn obtain(channel: &Hold, deadline: &Deadline<'_>) -> Result<Self> {
        let mut parked =
            channel.heap().fetch_or_park(channel.id(), vec![new_eventfd()?], deadline)?;
        Kept::marked(parked.pop().ok_or(Error::Corrupt("a parked descriptor is missing"))?)
            .map(Self)
    }

    pub(super) fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.get()
    }

    /// Call this under the queue's lock.
    pub(super) fn set(&self, state: &ReadinessState, is_readable: bool) {
        let wanted = if is_readable { READABLE } else { UNREADABLE };
        if state.eventfd.get() == wanted {
            return;
        }
        state.eventfd.init(UNKNOWN);
        fault_point();
        let outcome = match is_readable {
            true => make_readable(&self.0),
            false => self.fd().map(|fd| _ = rustix::io::read(fd, &mut [0; 8])),
        };
        fault_point();
        if outcome.is_ok() {
            state.eventfd.init(wanted);
        }
    }
}
