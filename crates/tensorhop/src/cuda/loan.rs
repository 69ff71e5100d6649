//! Loans: a live `cudaMalloc` allocation, shared where it lies.
//!
//! The lender keeps the memory allocated until its own hold on the loan is the last. The other side
//! is in `borrowing.rs`.
//!
//! A loan cannot be opened once its lender is gone, so at a clean exit the lender copies those
//! still on their way into the pool. The loan then owns a hold on that successor.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use super::device::Gpu;
use super::driver::{IpcHandle, call};
use super::lease::{Lease, Place};
use super::stream::{Pointer, Stream};
use super::{Keepalive, pool, start_upkeep};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::kind::{IS_DEVICE_MEMORY, Kind, OWNS_ATTACHMENTS};
use crate::heap::layout::{BlockId, DeviceMemory, IS_MEMBER, arena_of_block};
use crate::heap::members::membership::MemberId;
use crate::heap::{Heap, Hold};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::txn::Wait;
use crate::sys::{self, fork::PerProcess};

pub(crate) const LOAN: Kind = Kind::new(7, IS_DEVICE_MEMORY | OWNS_ATTACHMENTS);
/// The place of a loan's one attachment.
pub(super) const SUCCESSOR: u32 = 0;

#[repr(C)]
pub(super) struct LoanBody {
    _attachments: [U32; 2],
    /// Where what is lent starts: in the allocation, and in the lender's address space.
    pub(super) offset: U64,
    pub(super) address: U64,
    pub(super) allocation_size: U64,
    pub(super) buffer_id: U64,
    lender: U64,
    pub(super) lender_serial: U32,
    /// Set when the lender exits.
    pub(super) is_closed: U32,
    /// Set when the lender has dropped its own tensor, and so wants the memory back.
    is_dropped: U32,
    /// A bit for each process that has opened it, by its serial. A clash only keeps a mapping open.
    pub(super) borrowers: U64,
    /// In milliseconds.
    pub(super) made_at: U64,
    pub(super) uuid: [U64; 2],
    pub(super) handle: [U64; 8],
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for LoanBody {}

pub(super) fn length(loan: &Hold) -> u64 {
    loan.block().view::<DeviceMemory>().bytes.get()
}

/// The lender's side, for as long as its own tensor lives.
struct Lent(Option<(Hold, Keepalive)>);

#[derive(Default)]
struct Loans {
    handles: HashMap<u64, IpcHandle>,
    has_lent: bool,
    /// Loans that only others may still hold.
    returning: VecDeque<(Hold, Keepalive)>,
}

static LOANS: PerProcess<Mutex<Loans>> = PerProcess::new();

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(Ok(body)) = self.0.as_ref().map(|(loan, _)| loan.body::<LoanBody>(LOAN)) {
            body.is_dropped.init(1);
        }
        sys::lock(LOANS.get()).returning.extend(self.0.take());
        start_upkeep();
    }
}

fn export(gpu: &Gpu, pointer: &Pointer) -> Result<IpcHandle> {
    if let Some(handle) = sys::lock(LOANS.get()).handles.get(&pointer.buffer_id) {
        return Ok(*handle);
    }
    let (_current, mut handle) = (gpu.enter()?, IpcHandle([0; 64]));
    // SAFETY: the driver writes one handle.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, pointer.base))? };
    let Loans { handles, has_lent, .. } = &mut *sys::lock(LOANS.get());
    *has_lent = true;
    if handles.len() >= 4096 {
        handles.clear();
    }
    handles.insert(pointer.buffer_id, handle);
    Ok(handle)
}

/// Lends `len` bytes that `owner` keeps allocated. `None` if their allocator cannot export them.
pub(crate) fn lend(
    heap: &Arc<Heap>,
    address: usize,
    len: u64,
    owner: Keepalive,
    deadline: &Deadline<'_>,
) -> Result<Option<Lease>> {
    let pointer = Pointer::inspect(address)?;
    let (gpu, offset) = (Gpu::at(pointer.device)?, address.wrapping_sub(pointer.base) as u64);
    let fits = offset.saturating_add(len) <= pointer.size;
    if !pointer.can_be_lent || !fits || !gpu.is_active() || gpu.primary()? != pointer.context {
        return Ok(None);
    }
    // Memory that is itself borrowed, and platforms without legacy IPC, are refused here.
    let Ok(handle) = export(gpu, &pointer) else { return Ok(None) };
    heap.mark_cuda_user();
    let mut hold = heap.allocate_zeroed::<LoanBody>(LOAN, deadline)?;
    hold.reserve_attachments(1)?;
    let body = hold.body::<LoanBody>(LOAN)?;
    hold.block().view::<DeviceMemory>().bytes.init(len);
    body.made_at.init(sys::millis());
    body.offset.init(offset);
    body.address.init(address as u64);
    body.allocation_size.init(pointer.size);
    body.buffer_id.init(pointer.buffer_id);
    body.lender.init(heap.member_id()?.0);
    body.lender_serial.init(heap.serial()?);
    U64::store_bytes(&body.uuid, &gpu.uuid);
    U64::store_bytes(&body.handle, &handle.0);
    let lent = Arc::new(Lent(Some((hold.duplicate(deadline)?, owner))));
    start_upkeep();
    Ok(Some(Lease::new(hold, lent, Place::Device(gpu.index), (address, len))))
}

/// Whether a process that has not opened this loan yet still could.
pub(crate) fn can_be_opened(loan: &Hold) -> bool {
    let is_open = |body: &LoanBody| {
        body.is_closed.get() == 0 && loan.heap().has_member(MemberId(body.lender.get()))
    };
    loan.body(LOAN).is_ok_and(is_open)
}

/// Whether its lender still has the tensor, so that a hold on the loan costs no memory.
pub(super) fn is_kept_by_lender(loan: &Hold) -> bool {
    can_be_opened(loan) && loan.body::<LoanBody>(LOAN).is_ok_and(|body| body.is_dropped.get() == 0)
}

/// Gives back the memory of loans that nobody holds any more, looking at no more than `limit`.
/// Says whether any is still out.
pub(super) fn collect(limit: usize) -> bool {
    let mut returned = Vec::new();
    let mut loans = sys::lock(LOANS.get());
    let mut misses = limit.min(loans.returning.len());
    while misses > 0
        && let Some(loan) = loans.returning.pop_front()
    {
        if loan.0.block().refs.get() == 1 {
            returned.push(loan);
        } else {
            loans.returning.push_back(loan);
            misses -= 1;
        }
    }
    drop(loans);
    let still_out: Vec<_> = returned.into_iter().filter_map(end_unless_held).collect();
    let mut loans = sys::lock(LOANS.get());
    loans.returning.extend(still_out);
    !loans.returning.is_empty()
}

/// Ends a loan that nobody else holds, and otherwise gives it back. It decides under the lock,
/// because a ticket can add a hold for as long as the loan exists.
fn end_unless_held((loan, owner): (Hold, Keepalive)) -> Option<(Hold, Keepalive)> {
    let (heap, id) = (loan.heap().clone(), loan.id());
    let txn = heap.begin(arena_of_block(id.index()), Wait::BARELY).ok();
    let Some(mut txn) = txn.filter(|_| loan.block().refs.get() == 1) else {
        return Some((loan, owner));
    };
    let has_ended = txn.release(loan).or_report(NOT_FREED).is_some() && !heap.exists(id);
    drop(txn);
    if !has_ended {
        // After a fork that could not be registered, holds are permanent.
        std::mem::forget(owner);
    }
    None
}

/// Ends this process's lending, and gives every loan that is still on its way a successor.
pub(super) fn rescue(heap: &Arc<Heap>) -> Result<()> {
    if !sys::lock(LOANS.get()).has_lent {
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
            if in_transit.contains(&id.index()) && loan.attached(SUCCESSOR)?.is_none() {
                loans.push(loan);
            }
        }
    }
    if !loans.is_empty() {
        super::device::synchronise_all();
    }
    // One that fails, for want of memory, is no reason to lose the others.
    loans.iter().map(|loan| give_successor(loan, &deadline)).fold(Ok(()), Result::and)
}

fn give_successor(loan: &Hold, deadline: &Deadline<'_>) -> Result<()> {
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (gpu, len) = (Gpu::with_uuid(U64::load_bytes(&body.uuid))?, length(loan));
    let copy = pool::allocate(heap, Place::Device(gpu.index), &[len], deadline)?.remove(0);
    let stream = Stream::default().open(gpu.index)?;
    // SAFETY: both are held until the stream has been waited for.
    unsafe { stream.copy(copy.address, body.address.get() as usize, len as usize)? };
    stream.synchronise()?;
    loan.attach_blocks(&[(SUCCESSOR, copy.hold().index())], deadline)
}
