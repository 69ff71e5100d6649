//! What a clean exit does so that no message goes with the process.
//!
//! It waits until its streams have written what was sent. And since a loan cannot be opened without
//! its lender, it copies those still on their way into the pool. The loan then owns a hold on that
//! *successor*.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lease::MemorySpace;
use super::loan::{self, LOAN, LoanBody, SUCCESSOR};
use super::stream::Stream;
use super::{device, fence, guard, pool};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::layout::{BlockId, IS_MEMBER};
use crate::heap::{Heap, Hold, joined};
use crate::report;
use crate::sys::{self, fork::PerProcess};

static HAS_FINISHED: PerProcess<AtomicBool> = PerProcess::new();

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
    joined::all().iter().map(rescue).fold(Ok(()), Result::and)
}

/// There is no later turn, so even a stopped peer is a failure, and it is logged at once.
pub(super) fn report_loss(finished: Result<()>) {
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

/// Ends this process's lending, and gives every loan that is still on its way a successor.
fn rescue(heap: &Arc<Heap>) -> Result<()> {
    if !loan::has_lent_in(heap) {
        return Ok(());
    }
    // Two threads would each give a loan a successor.
    static ONE_AT_A_TIME: PerProcess<Mutex<()>> = PerProcess::new();
    let _alone = sys::lock(ONE_AT_A_TIME.get());
    let (me, deadline) = (heap.serial()?, Deadline::immediate());
    let processes = heap.seats().iter().filter(|seat| seat.pid.get() != 0);
    let processes: HashSet<_> = processes.map(|seat| seat.serial() | IS_MEMBER).collect();
    let (mut held, mut in_transit) = (HashSet::new(), HashSet::new());
    for (owner, index) in heap.holds() {
        let Some(block) = heap.block(index).ok().filter(|block| block.is(LOAN)) else { continue };
        // A lender holds each of its loans.
        held.extend((owner == heap.member()).then(|| BlockId::of(index, block)));
        in_transit.extend((!processes.contains(&owner)).then_some(index));
    }
    let mut loans = Vec::new();
    for id in held {
        if let Some(loan) = heap.hold_by_id(id, &deadline)?
            && let Ok(body) = loan.body::<LoanBody>(LOAN)
            && body.lender_serial.get() == me
        {
            body.is_closed.init(1);
            // Closed or not: another thread may have been sending it when it was closed.
            if in_transit.contains(&id.index())
                && body.is_intact()
                && loan.attached(SUCCESSOR)?.is_none()
            {
                loans.push(loan);
            }
        }
    }
    if !loans.is_empty() {
        device::synchronise_all();
    }
    // One that fails, for want of memory, is no reason to lose the others.
    loans.iter().map(|loan| give_successor(loan, &deadline)).fold(Ok(()), Result::and)
}

fn give_successor(loan: &Hold, deadline: &Deadline<'_>) -> Result<()> {
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (gpu, len) = (body.gpu()?, loan::length(loan));
    let copy = pool::allocate(heap, MemorySpace::Device(gpu.index), &[len], deadline)?.remove(0);
    let stream = Stream::default().open(gpu.index)?;
    // SAFETY: both are held until the stream has been waited for.
    unsafe { stream.copy(copy.address, body.address.get() as usize, len as usize)? };
    stream.synchronise()?;
    loan.attach_blocks(&[(SUCCESSOR, copy.hold().index())], deadline)
}
