//! An eventfd that is readable exactly while a queue has a message, for `select` and its kin. It is
//! made and parked when first asked for, so other queues make no system call for it.

use std::os::fd::BorrowedFd;

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::descriptors::doorbells::{make_readable, new_eventfd};
use crate::shm::fields::U32;
use crate::sys::kept::Kept;

#[repr(C)]
pub(super) struct ReadinessState {
    pub(super) is_wanted: U32,
    is_high: U32,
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

    /// Brings it in line, under the channel's lock. The flag never says high while the eventfd is
    /// low, so the next change makes up for a death in here.
    pub(super) fn set(&self, state: &ReadinessState, high: bool) {
        if (state.is_high.get() != 0) == high || high && make_readable(&self.0).is_err() {
            return;
        }
        state.is_high.init(high.into());
        if !high {
            let _ = self.fd().map(|fd| rustix::io::read(fd, &mut [0; 8]));
        }
    }
}
