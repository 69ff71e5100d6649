//! The steps by which dropped memory goes back: leases end behind the streams, then the mappings that
//! they used are closed, and then lenders get their allocations back. `upkeep.rs` says when.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use super::mailbox::{MAILBOX, Mailbox, Question};
use super::trigger::Trigger;
use super::{borrowing, capture, chunk, fence, lease, loan, marks};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::Heap;
use crate::heap::layout::{BlockId, IS_MEMBER};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;
use crate::sys::fork::PerProcess;

/// How long each side waits for its own streams when loans are called in. Work that takes longer may
/// itself be waiting for the other side.
const STREAMS_PATIENCE: Duration = Duration::from_secs(1);

/// True once the process is exiting. Background threads have it locked for reading while they work:
/// neither the driver nor a framework's allocator may be called while its static objects are destroyed.
static IS_EXITING: PerProcess<RwLock<bool>> = PerProcess::new();

/// Locked for reading by a thread that may have taken memory off one list and not yet finished with it.
/// Nobody waits to lock it for writing, so a thread may have it twice.
static RELEASING: PerProcess<RwLock<()>> = PerProcess::new();

pub(super) fn begin() -> RwLockReadGuard<'static, ()> {
    RELEASING.get().read().unwrap_or_else(PoisonError::into_inner)
}

/// Looks at the lists while they are complete. `None` if another thread is at work on them.
fn while_quiet<T>(look: impl FnOnce() -> T) -> Option<T> {
    RELEASING.get().try_write().ok().map(|_alone| look())
}

pub(super) fn unless_exiting() -> Option<RwLockReadGuard<'static, bool>> {
    IS_EXITING.get().read().ok().filter(|is_exiting| !**is_exiting)
}

pub(super) fn stop_background_work() {
    // A thread may be stuck behind an interpreter that has ended, and then does nothing more.
    for _ in 0..100 {
        if let Ok(mut is_exiting) = IS_EXITING.get().try_write() {
            *is_exiting = true;
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A little of each step, none of which waits for the device.
pub(super) fn advance() {
    let (_releasing, any_ended) = (begin(), lease::collect());
    // First, since a look at the device would take an older driver's one thread from it.
    lease::record();
    if any_ended || borrowing::is_review_due() {
        borrowing::shed(Trigger::Call);
    }
    fence::collect(false);
    loan::collect(4);
}

/// Repeats `step` for as long as something `is_pending`, up to `patience`.
fn repeat(step: impl Fn(), mut is_pending: impl FnMut() -> bool, patience: Duration) {
    let (began, mut is_last_try) = (Instant::now(), false);
    step();
    while !is_last_try && is_pending() {
        std::thread::sleep(Duration::from_micros(200));
        is_last_try = began.elapsed() >= patience;
        step();
    }
}

/// Ends the dropped leases, if the devices are idle.
pub(super) fn settle() {
    // An idle device passes a mark in far less than this, even one that an older driver leaves to
    // another thread.
    let patience = Duration::from_millis(if marks::can_overlap() { 2 } else { 20 });
    let is_pending = || lease::is_waiting() || lease::has_unrecorded() || marks::is_taken();
    repeat(advance, is_pending, patience);
}

pub(super) fn shed(trigger: Trigger) {
    let _releasing = begin();
    borrowing::shed(trigger);
    chunk::shed(trigger);
    fence::shed(trigger);
}

/// Gives back all that can be, after an allocation has failed.
pub(super) fn reclaim(heap: &Arc<Heap>) {
    let _releasing = begin();
    advance();
    fence::collect(true);
    loan::collect(usize::MAX);
    borrowing::shed(Trigger::Shortage);
    heap.reap(&Deadline::immediate()).or_report(NOT_FREED);
    chunk::shed(Trigger::Shortage);
    heap.prune_parked(&Deadline::immediate()).or_report(NOT_FREED);
}

/// Whether it is worth waiting for a lease of this process on a loan that all borrowers have dropped.
fn has_finished_loan() -> bool {
    capture::exclude().is_some() && lease::any_is_ending(loan::is_finished_with)
}

/// What a borrower does, on a background thread, when a lender calls in its loans.
pub(super) fn give_back_loans(heap: &Heap) {
    if !capture::are_all_announced() {
        return;
    }
    let step = || {
        let _releasing = begin();
        lease::collect();
        lease::record();
    };
    repeat(step, || while_quiet(has_finished_loan) != Some(false), STREAMS_PATIENCE);
    borrowing::close_those_dropped_by_lenders();
    repeat(|| {}, || while_quiet(|| {}).is_none(), STREAMS_PATIENCE);
    heap.free_everything(Wait::For(STREAMS_PATIENCE)).or_report(NOT_FREED);
}

/// The lender's own steps. Returns the loans that only their borrowers' releases keep out.
fn take_back_loans() -> Vec<(Arc<Heap>, u32)> {
    let step = || {
        let _releasing = begin();
        lease::collect();
        lease::record();
        fence::collect(false);
        loan::collect(usize::MAX);
    };
    let mut overdue = None;
    let is_pending = || {
        overdue = while_quiet(|| loan::overdue().filter(|_| !has_finished_loan())).flatten();
        overdue.is_none()
    };
    repeat(step, is_pending, STREAMS_PATIENCE);
    overdue.or_else(loan::overdue).unwrap_or_default()
}

/// Gets back the memory of the loans that this process and all their borrowers have dropped.
pub(super) fn call_in_loans(deadline: &Deadline<'_>) -> Result<()> {
    let mut by_heap = HashMap::<_, (_, BTreeSet<_>)>::new();
    for (heap, loan) in deadline.detach(take_back_loans) {
        by_heap.entry(heap.id()).or_insert((heap, BTreeSet::new())).1.insert(loan);
    }
    for (heap, loans) in by_heap.values() {
        // A stopped borrower never answers.
        ask_holders(heap, loans, &deadline.for_at_most(2 * STREAMS_PATIENCE))?;
        deadline.detach(take_back_loans);
    }
    Ok(())
}

/// Has the other processes that hold any of `loans` give back what they have dropped.
fn ask_holders(heap: &Heap, loans: &BTreeSet<u32>, deadline: &Deadline<'_>) -> Result<()> {
    let (mut holders, mut listening) = (BTreeSet::new(), Vec::new());
    for (owner, index) in heap.holds().filter(|&(owner, _)| owner != heap.member()) {
        let Ok(block) = heap.block(index) else { continue };
        holders.extend(loans.contains(&index).then_some(owner));
        listening.extend(block.is(MAILBOX).then(|| (owner, BlockId::of(index, block))));
    }
    let mut mailboxes = Vec::new();
    for (owner, id) in listening.into_iter().filter(|(owner, _)| holders.contains(owner)) {
        mailboxes.extend(Mailbox::open(heap, id, owner & !IS_MEMBER, deadline)?);
    }
    let asked = mailboxes.iter().map(|mailbox| mailbox.ask(Question::GIVE_BACK));
    asked.collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|it| it.reply(deadline).map(drop))
}
