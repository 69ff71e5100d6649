//! Freeing what the dead have left inside channels, which the heap's reaper knows nothing of.

use super::base::{Channel, SERVICE, STORE};
use super::{service, store};
use crate::error::Result;
use crate::heap::Hold;
use crate::heap::members::tidying;
use crate::report::{NOT_FREED, OrReport};
use crate::sys::fork::Gate;

fn tidy(channel: &Hold) -> Result<()> {
    match channel.block().kind() {
        SERVICE => service::handle::prune(channel),
        STORE => store::pins::collect(channel).map(drop),
        _ => Ok(()),
    }
}

/// Has this process's heaps do that too, when they run short.
pub(super) fn install() {
    let _gate = Gate::enter();
    tidying::HOW.get_or_init(|| tidy);
}

impl Channel {
    /// Frees what the dead held in it and in its heap, for a process that makes no other call.
    pub fn tidy(&self) {
        self.heap().tidy().or_report(NOT_FREED);
        tidy(self.hold()).or_report(NOT_FREED);
    }
}
