//! When CUDA memory goes back. What is safe depends on the moment: the janitor must do nothing
//! that a graph capture forbids unless it would know of one, and `put` nothing that waits for the
//! device.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::trigger::Trigger;
use super::{
    answering, borrowing, capture, chunk, device, exit, fence, guard, lease, loan, marks, release,
};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::report::OrReport;
use crate::sys::janitor::Chore;

static ACTIVE: AtomicBool = AtomicBool::new(false);

static CHORE: Chore = Chore::new(|| {
    let Some(_running) = release::unless_exiting() else { return false };
    let _releasing = release::begin();
    // Memory that a killed receiver held comes back only through reaping.
    crate::heap::upkeep::CHORE.request();
    if device::is_in_use() {
        device::relax_capture_mode();
    }
    let knows_captures = capture::are_all_announced();
    if knows_captures {
        lease::record();
    }
    lease::collect();
    let any_mapping_is_idle = knows_captures && borrowing::shed(Trigger::Janitor);
    let any_to_release = any_mapping_is_idle || (knows_captures && lease::has_unrecorded());
    let any_outstanding = fence::any_outstanding();
    if any_outstanding {
        fence::abandon_failed();
    }
    any_outstanding
        | any_to_release
        | lease::is_waiting()
        | fence::collect(true)
        | loan::collect(usize::MAX)
        | chunk::shed(Trigger::Janitor)
        | answering::shed()
});

/// Notes that there is something to look after. Whoever makes or drops a lease, or places a fence,
/// calls this.
pub(crate) fn activate() {
    extern "C" fn at_exit() {
        let _ = std::panic::catch_unwind(|| exit::report_loss(exit::finish()));
        marks::stop_waiting();
        release::stop_background_work();
    }
    if !ACTIVE.load(Relaxed) && !ACTIVE.swap(true, Relaxed) {
        // SAFETY: the handler is a plain function. It runs before those of the driver, which
        // registered its own earlier.
        unsafe { libc::atexit(at_exit) };
    }
    CHORE.request();
}

/// The share of the work that every `put`, `get` and allocation does.
#[inline]
pub fn during_call() {
    #[cold]
    fn work() {
        release::advance();
        CHORE.request();
    }
    if ACTIVE.load(Relaxed) {
        work();
    }
}

/// What a process does before it sleeps. Says whether to look again soon.
pub(crate) fn before_sleep() -> bool {
    if !ACTIVE.load(Relaxed) {
        return false;
    }
    during_call();
    release::shed(Trigger::Wait);
    lease::is_waiting()
}

/// What it does when the program asks what it holds.
pub(crate) fn when_asked() {
    if ACTIVE.load(Relaxed) {
        release::settle();
        release::shed(Trigger::Request);
        CHORE.request();
    }
}

/// Gets back now the memory of the loans that this process and all their borrowers have dropped.
pub fn call_in_loans(deadline: &Deadline<'_>) -> Result<()> {
    if !ACTIVE.load(Relaxed) || guard::check().is_err() {
        return Ok(());
    }
    CHORE.request();
    match release::call_in_loans(deadline) {
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        // The caller may be `torch.cuda.empty_cache`, which needs nothing that could be lacking here.
        other => other.or_report("lent CUDA memory comes back only later"),
    };
    Ok(())
}
