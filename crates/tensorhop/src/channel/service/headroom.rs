//! Leaving room on the heap for replies. Otherwise requests would fill it, and no call could end.

use super::backlog::Backlog;
use super::layout::CallBody;
use crate::deadline::{Backoff, Deadline};
use crate::error::{Error, Result, bytes};
use crate::heap::holds::list::Side;
use crate::message::seal::Draft;
use crate::sys;
use crate::tensor::memory::{Device, Memory};
use crate::tensor::view::View;

/// Replies that need less than this in all are not worth a look at how full the heap is.
const FEW_BYTES: u64 = 1 << 20;
/// This many of the calls that wait stand for all of them.
const SAMPLE: u32 = 256;

/// About what a message will take of the heap.
fn copied_bytes(draft: &Draft<'_>) -> u64 {
    let is_copied = |view: &&View| {
        view.device == Device::Cpu
            && (view.by_value || !Memory::containing(view.range()).is_some_and(|it| it.is_shared()))
    };
    let spans = draft.views.iter().filter(is_copied).map(|view| view.layout.span());
    spans.fold(draft.body.len() as u64, u64::saturating_add)
}

fn waiting_bytes(backlog: &Backlog, deadline: &Deadline<'_>) -> Result<u64> {
    let txn = backlog.channel.begin(Side::Adding, deadline)?;
    let (waiting, mut index, mut sum) = (txn.list.len.get(), txn.list.first.get(), 0u64);
    for _ in 0..waiting.min(SAMPLE) {
        let record = txn.entry(index)?;
        let body = backlog.body_at(record.block.get())?;
        sum = sum.saturating_add(body.get::<CallBody>()?.request_bytes.get());
        index = record.next.get();
    }
    Ok((sum / u64::from(waiting.clamp(1, SAMPLE))).saturating_mul(waiting.into()))
}

/// Holds a request back until the heap has room for it, and for a reply as large as each request that
/// waits or runs. Returns its size, or 0 if no call waits.
#[inline]
pub(super) fn await_headroom(
    backlog: &Backlog,
    draft: &Draft<'_>,
    deadline: &Deadline<'_>,
) -> Result<u64> {
    if backlog.waiting() == 0 {
        return Ok(0);
    }
    let (size, heap, mut backoff) = (copied_bytes(draft), backlog.heap(), Backoff::default());
    let own = size.saturating_mul(3);
    loop {
        let (waiting, budget) = (u64::from(backlog.waiting()), heap.header().budget.get());
        // If the others are no larger, this is the most that is needed.
        let guess = size.saturating_mul(waiting).saturating_add(own);
        let fits = |need| need <= heap.room();
        // One that can never fit is refused by the allocator.
        if waiting == 0
            || guess < FEW_BYTES
            || size > budget
            || fits(guess)
            || backlog.is_shut_down()
            || backlog.servers() == 0
            || fits(waiting_bytes(backlog, deadline)?.saturating_add(own))
        {
            return Ok(size);
        }
        // A server may be waiting for this very call to fill its batch.
        backlog.state().held_back_at.init(sys::millis());
        backlog.channel.state().arrivals.0.notify(1);
        if !backoff.sleep(deadline)? {
            return Err(Error::Full(format!(
                "the heap, of {}, needs the room that it has left for the replies to {waiting} calls \
                 that wait",
                bytes(budget)
            )));
        }
    }
}
