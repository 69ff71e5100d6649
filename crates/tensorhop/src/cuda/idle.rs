//! Finding a moment for the driver calls that wait for the device: closing a loan, and unpinning.
//!
//! Each returns only when all the work of the context has ended, and until then no other thread can
//! launch a kernel, queue a copy or record an event (measured on driver 580). That work may take
//! seconds, or be a collective that waits for this process's next message. So they are made when the
//! devices have nothing to do, unless the memory is needed back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use super::{device, marks};
use crate::sys;
use crate::sys::fork::PerProcess;

/// What to do if a device has work.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfBusy {
    /// Put the call off.
    Skip,
    /// The same, and do not even look for a while: looking takes time that a `put` or `get` lacks.
    SkipAndPause,
    /// Make the call, which then waits for that work.
    Wait,
}

/// Locked for writing by a thread that may be waiting for the device in one of those calls.
static DRAINING: PerProcess<RwLock<()>> = PerProcess::new();
/// When calls may look again, after one of them has found a device busy.
static NEXT_LOOK: AtomicU64 = AtomicU64::new(0);

/// Permission to make such a call, while this lives.
pub(super) enum Permit {
    Idle { _guard: RwLockReadGuard<'static, ()> },
    Forced { _guard: RwLockWriteGuard<'static, ()> },
}

/// While the result lives, recording an event does not wait behind a forced call. `None` during one.
pub(super) fn unless_draining() -> Option<RwLockReadGuard<'static, ()>> {
    DRAINING.get().try_read().ok()
}

/// `None` if a device is busy, and that call can be put off. The caller must keep captures from
/// starting. What another thread launches after this has looked is still waited for.
pub(super) fn permit(if_busy: IfBusy) -> Option<Permit> {
    if if_busy == IfBusy::Wait {
        let _guard = DRAINING.get().write().unwrap_or_else(PoisonError::into_inner);
        return Some(Permit::Forced { _guard });
    }
    // An older driver answers through another thread, which then spins until the device is done.
    // The patience is short, because work that is launched during it goes unseen.
    let (patience_us, pause_ms) = if marks::can_overlap() { (200, 20) } else { (1000, 500) };
    let is_hurried = if_busy == IfBusy::SkipAndPause;
    if is_hurried && sys::millis() < NEXT_LOOK.load(Relaxed) {
        return None;
    }
    let _guard = unless_draining()?;
    // Pinned memory belongs to every context, and a loan to those of its device's peers.
    if marks::fall_idle(device::active().ok()?, Duration::from_micros(patience_us)) {
        return Some(Permit::Idle { _guard });
    }
    if is_hurried {
        NEXT_LOOK.store(sys::millis() + pause_ms, Relaxed);
    }
    None
}
