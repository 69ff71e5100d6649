//! Spreading work on much memory over a few threads.
//!
//! The caller takes pieces like any helper, so the work never depends on a helper getting a core.
//! Helpers end when they have been idle for a moment.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use super::fork::PerProcess;
use super::limits::cores;

/// A few helpers are worth waking for any job. Each further one needs this much to repay its start,
/// and memory bandwidth runs out before the cores of a large machine do.
const FEW: usize = 3;
const BYTES_PER_HELPER: usize = 32 << 20;
const MOST: usize = 15;
const HELPER_IDLES: Duration = Duration::from_secs(1);

struct Job {
    /// The caller's closure, which is gone once all pieces are done.
    work: *const (dyn Fn(usize) + Sync),
    pieces: usize,
    next: AtomicUsize,
    done: AtomicUsize,
    caller: Thread,
}

// SAFETY: the closure is `Sync`, and is only called.
unsafe impl Send for Job {}
// SAFETY: the same.
unsafe impl Sync for Job {}

#[derive(Default)]
struct Board {
    job: Option<Arc<Job>>,
    helpers: usize,
}

static BOARD: PerProcess<(Mutex<Board>, Condvar)> = PerProcess::new();

impl Job {
    fn has_work(&self) -> bool {
        self.next.load(Relaxed) < self.pieces
    }

    /// Takes pieces until none is left. Says whether it finished the last.
    fn work(&self) -> bool {
        let pieces = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed));
        let mut count = 0;
        for piece in pieces.take_while(|&piece| piece < self.pieces) {
            // SAFETY: `share_out` does not return until every piece that was taken is done.
            unsafe { (*self.work)(piece) };
            count += 1;
        }
        // Releases what the pieces wrote to the caller's acquire in `share_out`.
        count != 0 && self.done.fetch_add(count, AcqRel) + count == self.pieces
    }
}

fn help() {
    let (board, posted) = BOARD.get();
    loop {
        let is_idle = |board: &mut Board| !board.job.as_ref().is_some_and(|job| job.has_work());
        let waited = posted.wait_timeout_while(super::lock(board), HELPER_IDLES, is_idle);
        let (mut board, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            board.helpers -= 1;
            return;
        }
        let job = board.job.clone();
        drop(board);
        job.filter(|job| job.work()).inspect(|job| job.caller.unpark());
    }
}

/// Calls `work` with each number below `pieces`, which cover about `bytes` in all.
///
/// # Safety
/// `work` must not panic, since helpers would go on using it.
pub(super) unsafe fn share_out(pieces: usize, bytes: usize, work: &(dyn Fn(usize) + Sync)) {
    let wanted = (bytes / BYTES_PER_HELPER).clamp(FEW, MOST).min(cores().min(pieces).max(1) - 1);
    if wanted == 0 {
        return (0..pieces).for_each(work);
    }
    // SAFETY: only the lifetime changes, and the wait below outlasts every call.
    let work = unsafe {
        std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(work)
    };
    let (next, done) = Default::default();
    let job = Arc::new(Job { work, pieces, next, done, caller: std::thread::current() });
    {
        let (board, posted) = BOARD.get();
        let mut board = super::lock(board);
        board.job = Some(job.clone());
        (0..wanted.min(board.helpers)).for_each(|_| posted.notify_one());
        while board.helpers < wanted && super::threads::spawn("tensorhop-copy", help).is_ok() {
            board.helpers += 1;
        }
    }
    job.work();
    while job.done.load(Acquire) != pieces {
        std::thread::park();
    }
}
