//! Loans: a live allocation, shared where it lies.
//!
//! The lender keeps the memory allocated until its own hold on the loan is the last. The other side
//! is in `borrowing.rs`.
//!
//! Memory from `cudaMalloc` is opened through a handle in the loan. Memory from `cuMemMap`, such as
//! PyTorch's expandable segments and tensorhop's own pool, is a row of *pages*, each a physical
//! allocation with a descriptor of its own. The borrower asks the lender's mailbox for those.
//!
//! Either way a loan cannot be opened once its lender is gone: see `exit.rs`.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::Gpu;
use super::driver::{IpcHandle, POSIX_FD, call};
use super::lease::{Lease, MemorySpace};
use super::mailbox::{PAGES_PER_REPLY, Reply};
use super::mapping::{self, Protection};
use super::stream::{self, Pointer};
use super::{Keepalive, chunk};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::kind::{IS_DEVICE_MEMORY, Kind, OWNS_ATTACHMENTS};
use crate::heap::layout::{BlockId, DeviceMemory, arena_of_block};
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
    /// The allocation is all the pages that it touches, if it is made of pages.
    pub(super) allocation_size: U64,
    /// Of the allocation, or of the first page.
    pub(super) buffer_id: U64,
    /// The lender's mailbox if it is made of pages. Otherwise 0, and there is a `handle`.
    pub(super) mailbox: U64,
    lender: U64,
    pub(super) lender_serial: U32,
    /// Set when the lender exits.
    pub(super) is_closed: U32,
    /// Set when the lender has dropped its own tensor, and so wants the memory back.
    is_dropped: U32,
    /// Set once another process has received it.
    pub(super) was_received: U32,
    /// How many tensors other processes have on it. A killed one's are never taken off.
    pub(super) users: U32,
    /// A bit for each process that has opened it, by its serial. A clash only keeps a mapping open.
    pub(super) borrowers: U64,
    /// In milliseconds.
    pub(super) made_at: U64,
    pub(super) uuid: [U64; 2],
    pub(super) handle: [U64; 8],
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for LoanBody {}

impl LoanBody {
    pub(super) fn gpu(&self) -> Result<&'static Gpu> {
        Gpu::with_uuid(U64::load_bytes(&self.uuid))
    }

    /// For its lender. False after a reset, when the address may be another allocation's.
    pub(super) fn is_intact(&self) -> bool {
        Pointer::inspect(self.address.get() as usize)
            .is_ok_and(|it| it.buffer_id == self.buffer_id.get())
    }
}

pub(super) fn length(loan: &Hold) -> u64 {
    loan.block().view::<DeviceMemory>().bytes.get()
}

/// The lender's side, for as long as its own tensor lives.
struct Lent(Option<(Hold, Keepalive)>);

#[derive(Default)]
struct Loans {
    handles: HashMap<u64, IpcHandle>,
    /// The ids of the heaps that it has lent in.
    heaps: HashSet<u64>,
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
    }
}

fn export(gpu: &'static Gpu, pointer: &Pointer) -> Result<IpcHandle> {
    if let Some(handle) = sys::lock(LOANS.get()).handles.get(&pointer.buffer_id) {
        return Ok(*handle);
    }
    let (_current, mut handle) = (gpu.enter()?, IpcHandle([0; 64]));
    // SAFETY: the driver writes one handle.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, pointer.base))? };
    let handles = &mut sys::lock(LOANS.get()).handles;
    if handles.len() >= 4096 {
        handles.clear();
    }
    handles.insert(pointer.buffer_id, handle);
    Ok(handle)
}

/// The addresses of the page at `address`. `None` if that cannot be passed as a descriptor.
fn page_at(address: usize) -> Option<Range<usize>> {
    // ALLOWED_HANDLE_TYPES, MEMPOOL_HANDLE, MAPPING_SIZE and MAPPING_BASE_ADDR.
    let [types, mempool, size, start] = stream::attributes(address, [14, 17, 18, 19]).ok()?;
    // The driver does not export what was imported, but a chunk's descriptor is parked.
    let has_descriptor = types & u64::from(POSIX_FD) != 0 && mempool == 0
        || chunk::at(address, Protection::ReadWrite).is_some();
    Some(start as usize..start.saturating_add(size) as usize)
        .filter(|page| has_descriptor && page.contains(&address))
}

/// The addresses of all the pages that `bytes` touch, if each can be passed as a descriptor.
fn pages_around(gpu: &'static Gpu, bytes: Range<usize>) -> Option<Range<usize>> {
    // A platform may refuse to export, whatever the pages say.
    static HAS_EXPORTED: AtomicBool = AtomicBool::new(false);
    let mut pages = page_at(bytes.start).filter(|_| !chunk::is_read_only(bytes.start))?;
    while pages.end < bytes.end {
        pages.end = page_at(pages.end)?.end;
    }
    if !HAS_EXPORTED.load(Relaxed) && chunk::at(pages.start, Protection::ReadWrite).is_none() {
        mapping::export(gpu, pages.start).ok()?;
        HAS_EXPORTED.store(true, Relaxed);
    }
    Some(pages)
}

/// The next few pages of a loan of this process's, from `offset` in its allocation on. There are none
/// if its allocator has unmapped them.
pub(super) fn export_pages(heap: &Heap, id: BlockId, offset: u64) -> Result<Reply> {
    let deadline = Deadline::after(Some(Duration::from_secs(1)));
    let Some(loan) = heap.hold_by_id(id, &deadline)? else { return Ok(Vec::new()) };
    let body = loan.body::<LoanBody>(LOAN)?;
    let (gpu, start) = (body.gpu()?, body.address.get().wrapping_sub(body.offset.get()));
    let end = start.saturating_add(body.allocation_size.get()) as usize;
    let (mut next, mut pages) = (start.saturating_add(offset) as usize, Vec::new());
    while next < end && pages.len() < PAGES_PER_REPLY {
        let Some(page) = page_at(next) else { break };
        let fd = match chunk::at(next, Protection::ReadWrite) {
            Some(chunk) => chunk.descriptor(&deadline)?,
            None => mapping::export(gpu, next)?,
        };
        pages.push((page.len() as u64, fd));
        next = page.end;
    }
    Ok(pages)
}

/// Lends `len` bytes that `owner` keeps allocated. `None` if their allocator cannot export them.
/// `mailbox` gives this process's own.
pub(crate) fn lend(
    heap: &Arc<Heap>,
    (address, len): (usize, u64),
    owner: Keepalive,
    mailbox: impl FnOnce() -> Result<BlockId>,
    deadline: &Deadline<'_>,
) -> Result<Option<Lease>> {
    let pointer = Pointer::inspect(address)?;
    let (gpu, end) = (Gpu::at(pointer.device)?, address.saturating_add(len as usize));
    let whole = pointer.base..pointer.base.saturating_add(pointer.size as usize);
    if address < whole.start || end > whole.end || !gpu.is_active() {
        return Ok(None);
    }
    let (allocation, handle, mailbox) = if pointer.has_ipc_handle {
        if gpu.primary()? != pointer.context {
            return Ok(None);
        }
        // Memory that is itself borrowed, and platforms without legacy IPC, are refused here.
        let Ok(handle) = export(gpu, &pointer) else { return Ok(None) };
        (whole, handle, 0)
    } else {
        let Some(pages) = pages_around(gpu, address..end) else { return Ok(None) };
        (pages, IpcHandle([0; 64]), mailbox()?.0)
    };
    sys::lock(LOANS.get()).heaps.insert(heap.id());
    heap.mark_cuda_user();
    let mut hold = heap.allocate_zeroed::<LoanBody>(LOAN, deadline)?;
    hold.reserve_attachments(1)?;
    let body = hold.body::<LoanBody>(LOAN)?;
    hold.block().view::<DeviceMemory>().bytes.init(len);
    body.made_at.init(sys::millis());
    body.offset.init((address - allocation.start) as u64);
    body.address.init(address as u64);
    body.allocation_size.init(allocation.len() as u64);
    body.mailbox.init(mailbox);
    body.buffer_id.init(pointer.buffer_id);
    body.lender.init(heap.member_id()?.0);
    body.lender_serial.init(heap.serial()?);
    U64::store_bytes(&body.uuid, &gpu.uuid);
    U64::store_bytes(&body.handle, &handle.0);
    let lent = Arc::new(Lent(Some((hold.duplicate(deadline)?, owner))));
    let mut lease = Lease::new(hold, lent, MemorySpace::Device(gpu.index), (address, len));
    lease.context = pointer.has_ipc_handle.then(|| gpu.context()).transpose()?;
    Ok(Some(lease))
}

pub(super) fn has_lent_in(heap: &Heap) -> bool {
    sys::lock(LOANS.get()).heaps.contains(&heap.id())
}

/// Whether `hold` is on a loan that other processes have received, and all have dropped again.
pub(super) fn is_finished_with(hold: &Hold) -> bool {
    let is_finished = |body: &LoanBody| body.was_received.get() != 0 && body.users.get() == 0;
    hold.body(LOAN).is_ok_and(is_finished)
}

/// The loans that this process has dropped too, but which a borrower has yet to release. `None` if
/// `collect` has work left.
pub(super) fn overdue() -> Option<Vec<(Arc<Heap>, u32)>> {
    let loans = sys::lock(LOANS.get());
    let finished = loans.returning.iter().map(|it| &it.0).filter(|loan| is_finished_with(loan));
    let is_out = |loan: &Hold| loan.block().refs.get() > 1;
    finished.map(|loan| is_out(loan).then(|| (loan.heap().clone(), loan.index()))).collect()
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
