//! Memory that a GPU may be using, and its release in stream order.
//!
//! A destructor does not know which streams still read, and may run during a graph capture, which
//! a context-wide event would invalidate. So it only lists its lease. The next tensorhop call
//! outside a capture, or else the janitor, sets one mark behind all streams, and the lease ends when
//! that has passed.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::device::{self, Context};
use super::marks::{self, Mark, NOT_RELEASED, Progress};
use super::{Keepalive, capture, guard, idle};
use crate::error::Result;
use crate::heap::Hold;
use crate::report::OrReport;
use crate::sys::{self, fork::PerProcess};

const MAX_BATCHES: usize = 8;

/// Where pooled memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MemorySpace {
    /// Host memory that any process may register with the driver.
    Pinned,
    Device(u32),
}

struct Claim {
    hold: Hold,
    /// Keeps the address valid.
    _mapping: Arc<dyn Any + Send + Sync>,
    _counted: Option<Counted>,
}

/// The bytes of some dropped leases that streams may still be using. A loan counts for next to
/// nothing, since its memory is not the pool's.
#[derive(Default)]
pub(crate) struct Backlog(AtomicU64);

struct Counted(Arc<Backlog>, u64);

impl Counted {
    fn new(backlog: Arc<Backlog>, bytes: u64) -> Self {
        backlog.0.fetch_add(bytes, Relaxed);
        Self(backlog, bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

/// A hold on device or pinned memory, with its address in this process.
pub(crate) struct Lease {
    claim: Option<Claim>,
    pub(crate) space: MemorySpace,
    pub(crate) address: usize,
    pub(crate) len: u64,
    /// What it counts towards once it is dropped.
    pub(crate) backlog: Option<Arc<Backlog>>,
    /// The context that its address belongs to, if any does.
    pub(super) context: Option<Context>,
    /// Dropped at once, without waiting for the streams.
    pub(super) user: Option<Keepalive>,
}

struct Batch {
    claims: Vec<Claim>,
    mark: Mark,
    recorded_at: u64,
}

#[derive(Default)]
struct Retiring {
    unrecorded: Vec<Claim>,
    /// Since when another wait for the device has kept those from being recorded.
    held_up_since: Option<u64>,
    batches: VecDeque<Batch>,
}

static RETIRING: PerProcess<Mutex<Retiring>> = PerProcess::new();

impl Lease {
    pub(super) fn new(
        hold: Hold,
        mapping: Arc<dyn Any + Send + Sync>,
        space: MemorySpace,
        (address, len): (usize, u64),
    ) -> Self {
        if space != MemorySpace::Pinned {
            hold.keep_from_children();
        }
        let claim = Some(Claim { hold, _mapping: mapping, _counted: None });
        Self { claim, space, address, len, backlog: None, context: None, user: None }
    }

    /// Whether a reset has destroyed the memory. Another allocation may have its address by now.
    pub(crate) fn is_destroyed(&self) -> bool {
        self.context.is_some_and(|context| !context.is_alive())
    }

    pub(crate) fn hold(&self) -> &Hold {
        &self.claim.as_ref().expect("taken only on drop").hold
    }

    /// For memory that no stream will be using when the result is dropped.
    pub(crate) fn into_idle(mut self) -> impl Send + Sync + 'static {
        self.claim.take()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(mut claim) = self.claim.take() else { return };
        match (self.space, guard::check()) {
            (MemorySpace::Device(_), Err(_)) => std::mem::forget((claim, self.user.take())),
            (MemorySpace::Pinned, Err(_)) => {}
            (MemorySpace::Pinned, _) if !device::is_in_use() => {}
            _ => {
                // A child could never end the lease, and would keep the block for its whole life.
                claim.hold.keep_from_children_if_alone();
                claim._counted = self.backlog.take().map(|it| Counted::new(it, claim.hold.size()));
                sys::lock(RETIRING.get()).unrecorded.push(claim);
            }
        }
    }
}

fn mark() -> Result<Mark> {
    device::synchronise_foreign_context()?;
    // Any device with a context may be reading pinned memory, or a peer's.
    Mark::new(device::active()?)
}

/// Starts the wait for the leases dropped so far, unless a capture has been announced, or another
/// thread is holding up the driver.
pub(super) fn record() {
    let mut retiring = sys::lock(RETIRING.get());
    if retiring.unrecorded.is_empty()
        || retiring.batches.len() >= if marks::can_overlap() { MAX_BATCHES } else { 1 }
    {
        return;
    }
    let Some(_no_capture) = capture::exclude() else { return };
    // Such a mark would be void: it has to begin during this call.
    let would_be_late = !capture::are_all_announced() && marks::is_taken();
    let Some(_no_drain) = idle::unless_draining().filter(|_| !would_be_late) else {
        retiring.held_up_since.get_or_insert_with(sys::millis);
        return;
    };
    retiring.held_up_since = None;
    let mut claims = std::mem::take(&mut retiring.unrecorded);
    drop(retiring);
    let mark = mark().or_report(NOT_RELEASED);
    let mut retiring = sys::lock(RETIRING.get());
    match mark {
        Some(mark) => {
            retiring.batches.push_back(Batch { claims, mark, recorded_at: sys::millis() })
        }
        None => retiring.unrecorded.append(&mut claims),
    }
}

/// Ends the leases that no stream can reach any more. Says whether there were any.
pub(super) fn collect() -> bool {
    let mut ended = Vec::new();
    let mut retiring = sys::lock(RETIRING.get());
    while let Some(progress) = retiring.batches.front().map(|batch| batch.mark.progress())
        && progress != Progress::Pending
        && let Some(mut batch) = retiring.batches.pop_front()
    {
        match progress {
            Progress::Void => retiring.unrecorded.append(&mut batch.claims),
            _ => ended.push(batch.claims),
        }
    }
    drop(retiring);
    !ended.is_empty()
}

/// Whether any lease has been dropped since the last `record`.
pub(super) fn has_unrecorded() -> bool {
    !sys::lock(RETIRING.get()).unrecorded.is_empty()
}

/// Whether any dropped lease that has not ended is on a block that `matches`.
pub(super) fn any_is_ending(matches: impl Fn(&Hold) -> bool) -> bool {
    let retiring = sys::lock(RETIRING.get());
    let recorded = retiring.batches.iter().flat_map(|batch| &batch.claims);
    recorded.chain(&retiring.unrecorded).any(|claim| matches(&claim.hold))
}

/// Whether a recorded batch is still waiting for its streams.
pub(super) fn is_waiting() -> bool {
    !sys::lock(RETIRING.get()).batches.is_empty()
}

impl Backlog {
    /// Whether it has more than `allowed`, and is worth waiting for. Work that takes very long may
    /// itself be waiting for this process.
    pub(crate) fn exceeds(&self, allowed: u64) -> bool {
        const PATIENCE_MS: u64 = 2000;
        self.0.load(Relaxed) > allowed && {
            let retiring = sys::lock(RETIRING.get());
            let oldest = retiring.batches.front().map(|batch| batch.recorded_at);
            oldest.or(retiring.held_up_since).is_some_and(|at| sys::millis() < at + PATIENCE_MS)
        }
    }
}
