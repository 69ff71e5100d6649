//! When CUDA memory goes back. What is safe depends on the moment: the janitor must do nothing
//! that a graph capture forbids unless it would know of one, and `put` nothing that waits for the
//! device.
#![allow(unsafe_code)]

use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::idle::Occasion;
use super::{borrowing, capture, chunk, device, fence, guard, lease, loan, marks};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::{Heap, joined};
use crate::report::{self, NOT_FREED, OrReport};
use crate::sys::{self, fork::PerProcess, janitor::Chore};

static ACTIVE: AtomicBool = AtomicBool::new(false);

/// Held while the janitor works here, and true once the process is exiting: a framework's
/// allocator must not be called while its static objects are destroyed.
static IS_EXITING: PerProcess<Mutex<bool>> = PerProcess::new();

static HAS_FINISHED: PerProcess<AtomicBool> = PerProcess::new();

static CHORE: Chore = Chore::new(|| {
    let is_exiting = sys::lock(IS_EXITING.get());
    if *is_exiting {
        return false;
    }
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
    let any_mapping_is_idle = knows_captures && borrowing::shed(Occasion::Janitor);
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
        | chunk::shed(Occasion::Janitor)
});

/// Notes that there is something to look after.
pub(super) fn activate() {
    extern "C" fn at_exit() {
        let _ = std::panic::catch_unwind(|| report_loss(finish()));
        marks::stop_waiting();
        // The janitor may be stuck behind an interpreter that has ended, and then does nothing more.
        for _ in 0..100 {
            if let Ok(mut is_exiting) = IS_EXITING.get().try_lock() {
                *is_exiting = true;
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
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
pub(crate) fn during_call() {
    #[cold]
    fn work() {
        let any_ended = lease::collect();
        // First, since a look at the device would take an older driver's one thread from it.
        lease::record();
        if any_ended || borrowing::is_review_due() {
            borrowing::shed(Occasion::Call);
        }
        fence::collect(false);
        loan::collect(4);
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
    shed(Occasion::Wait);
    lease::is_waiting()
}

/// What it does when the program asks what it holds.
pub(crate) fn when_asked() {
    if !ACTIVE.load(Relaxed) {
        return;
    }
    // An idle device passes a mark in far less than this, even one that an older driver leaves to
    // another thread.
    let patience = Duration::from_millis(if marks::can_overlap() { 2 } else { 20 });
    let (began, mut is_last_try) = (Instant::now(), false);
    during_call();
    while !is_last_try && (lease::is_waiting() || lease::has_unrecorded() || marks::is_taken()) {
        std::thread::sleep(Duration::from_micros(200));
        is_last_try = began.elapsed() >= patience;
        during_call();
    }
    shed(Occasion::Request);
}

fn shed(occasion: Occasion) {
    borrowing::shed(occasion);
    chunk::shed(occasion);
    fence::shed(occasion);
}

/// Gives back all that can be, after an allocation has failed.
pub(super) fn reclaim(heap: &Arc<Heap>) {
    during_call();
    fence::collect(true);
    loan::collect(usize::MAX);
    borrowing::shed(Occasion::Shortage);
    heap.reap(&Deadline::immediate()).or_report(NOT_FREED);
    chunk::shed(Occasion::Shortage);
    heap.prune_parked(&Deadline::immediate()).or_report(NOT_FREED);
}

/// Makes this process's messages independent of it, as it must before a clean exit. It runs by
/// itself from `exit`, but not from `_exit`.
pub fn finish() -> Result<()> {
    // Pairs with the load in `after_send`: either that sees this, or this sees its message.
    HAS_FINISHED.get().store(true, SeqCst);
    if guard::check().is_err() || !device::is_in_use() {
        return Ok(());
    }
    if fence::any_outstanding() {
        device::synchronise_all();
        fence::abandon_failed();
        // A library's own context may be gone by now, so it is not entered, only given time.
        let began = Instant::now();
        while fence::any_outstanding() && began.elapsed() < Duration::from_secs(30) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    joined::all().iter().map(loan::rescue).fold(Ok(()), Result::and)
}

/// There is no later turn, so even a stopped peer is a failure, and it is logged at once.
fn report_loss(finished: Result<()>) {
    if let Err(error) = finished {
        report::report("CUDA tensors that this process sent may be lost with it", &error);
        report::log_reports();
    }
}

/// Other threads may still send after `finish`, so from then on each send finishes too. The message
/// has been delivered, so a failure is only reported.
pub fn after_send(deadline: &Deadline<'_>) {
    if HAS_FINISHED.get().load(SeqCst) {
        report_loss(deadline.detach(finish));
    }
}
