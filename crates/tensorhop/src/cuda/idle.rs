//! Finding a moment for the driver calls that wait for the device: closing a loan, and unpinning.
//!
//! Each returns only when all the work of the context has ended, and until then no other thread can
//! launch a kernel, queue a copy or record an event (measured on driver 580). That work may take
//! seconds, or be a collective that waits for this process's next message. So they are made when the
//! devices have nothing to do, unless the memory is needed back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use super::device::gpus;
use super::marks;
use crate::sys;
use crate::sys::fork::PerProcess;

/// Who is giving memory back.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// A `put`, a `get` or an allocation.
    Call,
    /// A call that is about to sleep.
    Wait,
    Janitor,
    /// The program has asked what it holds.
    Request,
    /// Memory is needed back, so any that is not in use goes, even if that waits for the device.
    Shortage,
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
pub(super) fn permit(occasion: Occasion) -> Option<Permit> {
    if occasion == Occasion::Shortage {
        let _guard = DRAINING.get().write().unwrap_or_else(PoisonError::into_inner);
        return Some(Permit::Forced { _guard });
    }
    // An older driver answers through another thread, which then spins until the device is done.
    // The patience is short, because work that is launched during it goes unseen.
    let (patience_us, pause_ms) = if marks::can_overlap() { (200, 20) } else { (1000, 500) };
    let is_hurried = matches!(occasion, Occasion::Call | Occasion::Wait);
    if is_hurried && sys::millis() < NEXT_LOOK.load(Relaxed) {
        return None;
    }
    let _guard = unless_draining()?;
    // Pinned memory belongs to every context, and a loan to those of its device's peers.
    let active = gpus().ok()?.iter().filter(|gpu| gpu.is_active()).collect();
    if marks::fall_idle(active, Duration::from_micros(patience_us)) {
        return Some(Permit::Idle { _guard });
    }
    if is_hurried {
        NEXT_LOOK.store(sys::millis() + pause_ms, Relaxed);
    }
    None
}
