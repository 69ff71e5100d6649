//! Waiting until a sender's streams have written a message's CUDA tensors.

use std::time::{Duration, Instant};

use crate::cuda::fence::Fence;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::heap::tables::Tables;

#[cold]
pub(super) fn never_written() -> Error {
    Error::Gone(
        "the sender of a CUDA tensor was killed before its stream had written it, or one of its \
         kernels failed, so that message is lost. Later messages are unaffected."
            .into(),
    )
}

/// Fails unless the sender's streams have reached all of `fences`.
#[inline]
pub(crate) fn check_fences(tables: &Tables, fences: &[Fence]) -> Result<()> {
    for fence in fences {
        if !fence.has_succeeded(tables)? {
            return Err(never_written());
        }
    }
    Ok(())
}

/// The first of `fences` that its stream has yet to reach.
pub(crate) fn first_pending(
    tables: &Tables,
    fences: impl Iterator<Item = Result<Fence>>,
) -> Result<Option<Fence>> {
    for fence in fences {
        let fence = fence?;
        if fence.is_pending(tables)? {
            return Ok(Some(fence));
        }
    }
    Ok(None)
}

/// Why a wait for a fence ended.
#[derive(PartialEq)]
pub(crate) enum Waited {
    /// It may have landed; look again.
    Progress,
    SenderDied,
    TimedOut,
}

/// Waits a little for a GPU, which cannot wake a futex. The whole wait `began` earlier.
pub(crate) fn await_fence(
    heap: &Heap,
    fence: Fence,
    began: Instant,
    deadline: &Deadline<'_>,
) -> Result<Waited> {
    const SPIN: Duration = Duration::from_micros(400);
    if began.elapsed() < SPIN && deadline.slice().is_some() {
        deadline.pause(|| {
            while matches!(fence.is_pending(heap), Ok(true)) && began.elapsed() < SPIN {
                std::hint::spin_loop();
            }
        })?;
    }
    Ok(if !fence.is_pending(heap)? {
        Waited::Progress
    } else if !heap.is_alive(fence.sender) {
        Waited::SenderDied
    } else if deadline.back_off(began.elapsed())? {
        Waited::Progress
    } else {
        Waited::TimedOut
    })
}

/// Waits until no fence is `pending`, or one never will land. False on timeout.
pub(crate) fn await_fences(
    heap: &Heap,
    pending: impl Fn() -> Result<Option<Fence>>,
    deadline: &Deadline<'_>,
) -> Result<bool> {
    let mut began = None;
    while let Some(fence) = pending()? {
        match await_fence(heap, fence, *began.get_or_insert_with(Instant::now), deadline)? {
            Waited::Progress => {}
            Waited::SenderDied => break,
            Waited::TimedOut => return Ok(false),
        }
    }
    Ok(true)
}
