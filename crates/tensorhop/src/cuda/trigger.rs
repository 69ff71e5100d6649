//! The moments at which memory is given back. Each kind of memory decides from this what may go.

use super::idle::IfBusy;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trigger {
    /// A `put`, a `get` or an allocation.
    Call,
    /// A call that is about to sleep.
    Wait,
    Janitor,
    /// The program has asked what it holds.
    Request,
    /// An allocation has failed, so all that is not in use goes.
    Shortage,
}

impl Trigger {
    /// What it does about a busy device, unless the memory is overdue.
    pub(super) fn if_busy(self) -> IfBusy {
        match self {
            Self::Call | Self::Wait => IfBusy::SkipAndPause,
            Self::Janitor | Self::Request => IfBusy::Skip,
            Self::Shortage => IfBusy::Wait,
        }
    }
}
