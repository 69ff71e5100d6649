//! The borrower's side of a loan: opening the lender's allocation, and closing it again.
//!
//! An idle mapping holds its last loan, since freeing memory that another process has open is undefined.
//! So closing soon gives the lender its memory back, but opening costs as much as a hundred messages.
//! A few idle mappings therefore stay for a moment. One whose loan has come here before stays for as
//! long as the lender keeps that tensor anyway, as a trainer does its weights.
//!
//! Closing [waits for the device](super::idle), so a busy process puts it off. That is bounded: with too
//! much put off, it closes all before it opens another, or else after a second.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::device::{self, Context, Gpu};
use super::driver::IpcHandle;
use super::idle::{self, IfBusy};
use super::lease::{Lease, MemorySpace};
use super::loan::{self, LOAN, LoanBody, SUCCESSOR, length};
use super::mailbox::{Mailbox, Question};
use super::mapping::{DeviceMapping, IpcMapping, Protection};
use super::trigger::Trigger;
use super::{Keepalive, capture, chunk};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::layout::BlockId;
use crate::heap::{Heap, Hold};
use crate::shm::fields::U64;
use crate::sys::{self, fork::PerProcess};

/// Mappings that no tensor uses stay open up to this many bytes, and for this long.
const CACHED_BYTES: u64 = 128 << 20;
const CACHED_MS: u64 = 1000;
/// How often the regular ones are looked through, unless they are few.
const REVIEW_MS: u64 = 250;
const FEW: usize = 32;
/// How much may wait for an idle device, and for how long more than that may.
const PUT_OFF_BYTES: u64 = 256 << 20;
const PUT_OFF_MS: u64 = 1000;

/// How long even a call without time to wait gives a lender to send the descriptors of pages.
const LENDER_PATIENCE: Duration = Duration::from_secs(5);

enum Mapping {
    Ipc(IpcMapping),
    Pages(DeviceMapping),
}

impl Mapping {
    /// With the context that it belongs to, if any.
    fn address(&self) -> Result<(usize, Option<Context>)> {
        match self {
            Self::Ipc(mapping) => Ok((mapping.address, Some(mapping.context))),
            Self::Pages(mapping) => mapping.grant_peers().map(|()| (mapping.address, None)),
        }
    }
}

/// A mapping of one whole allocation.
struct Borrowed {
    // Declared first, so that it is closed before the hold goes.
    mapping: Mapping,
    usage: Mutex<Usage>,
    size: u64,
    /// False if its first loan filled the allocation, so that no other could come from there.
    is_worth_caching: bool,
    used_at: AtomicU64,
}

#[derive(Default)]
struct Usage {
    leases: usize,
    /// Kept only while there is no lease. Each of those holds a loan, and any one keeps the allocation.
    last_loan: Option<Hold>,
}

impl Borrowed {
    /// Whether it holds memory that the lender wants back.
    fn keeps_from_lender(&self) -> bool {
        sys::lock(&self.usage).last_loan.as_ref().is_some_and(|it| !loan::is_kept_by_lender(it))
    }
}

/// One lease's use of a mapping, until the streams have finished with it.
struct Use(Arc<Borrowed>, Option<Hold>);

impl Use {
    fn new(borrowed: Arc<Borrowed>, loan: Hold) -> Self {
        let mut usage = sys::lock(&borrowed.usage);
        usage.leases += 1;
        let _dropped_outside_the_lock = usage.last_loan.take();
        drop(usage);
        Self(borrowed, Some(loan))
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut usage = sys::lock(&self.0.usage);
        usage.leases -= 1;
        if usage.leases == 0 {
            usage.last_loan = self.1.take();
        }
    }
}

/// Counts in a loan's `users`, until the program drops its tensor.
struct User(Hold);

impl Drop for User {
    fn drop(&mut self) {
        let _ = self.0.body::<LoanBody>(LOAN).map(|body| body.users.0.fetch_sub(1, Relaxed));
    }
}

/// Names an allocation. An address alone would not do: allocators reuse them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key {
    heap: u64,
    lender: u32,
    buffer_id: u64,
    /// The lender's addresses. Loans that start in the same page may end in different ones, and the
    /// driver does not promise each page of a reserved range an id of its own.
    start: u64,
    size: u64,
    /// This process's, so that nothing is used again that a reset has closed.
    context_id: u64,
}

#[derive(Default)]
struct Mappings {
    passing: HashMap<Key, Arc<Borrowed>>,
    /// Those whose loan came again. There may be thousands, so they are looked through less often.
    regular: HashMap<Key, Arc<Borrowed>>,
    unwanted: Unwanted,
}

/// The mappings that are yet to be closed.
#[derive(Default)]
struct Unwanted {
    mappings: BTreeMap<Key, Arc<Borrowed>>,
    bytes: u64,
    too_many_since: Option<u64>,
}

impl Unwanted {
    fn add(&mut self, key: Key, borrowed: Arc<Borrowed>) {
        // Two threads may have opened one allocation. The driver counts that, so this closes nothing.
        drop(self.take(&key));
        self.bytes += borrowed.size;
        self.mappings.insert(key, borrowed);
        if self.bytes > PUT_OFF_BYTES {
            self.too_many_since.get_or_insert_with(sys::millis);
        }
    }

    fn take(&mut self, key: &Key) -> Option<Arc<Borrowed>> {
        let borrowed = self.mappings.remove(key)?;
        self.bytes -= borrowed.size;
        self.too_many_since.take_if(|_| self.bytes <= PUT_OFF_BYTES);
        Some(borrowed)
    }

    fn take_any(&mut self) -> Option<Arc<Borrowed>> {
        let key = *self.mappings.first_key_value()?.0;
        self.take(&key)
    }
}

static MAPPINGS: PerProcess<Mutex<Mappings>> = PerProcess::new();
static REVIEWED_AT: AtomicU64 = AtomicU64::new(0);

impl Mappings {
    fn get(&self, key: &Key) -> Option<Arc<Borrowed>> {
        self.regular.get(key).or_else(|| self.passing.get(key)).cloned()
    }

    /// Lists a new mapping, unless another thread was quicker. Returns the one to use.
    fn add(&mut self, key: Key, fresh: &Arc<Borrowed>, is_regular: bool) -> Arc<Borrowed> {
        self.get(&key).unwrap_or_else(|| {
            let list = if is_regular { &mut self.regular } else { &mut self.passing };
            list.insert(key, fresh.clone());
            fresh.clone()
        })
    }
}

fn open_successor(loan: &Hold, deadline: &Deadline<'_>) -> Result<Option<Lease>> {
    let Some(successor) = loan.hold_attached(SUCCESSOR, deadline)? else { return Ok(None) };
    let mut lease = chunk::open(successor, Protection::ReadWrite, deadline)?;
    lease.len = lease.len.min(length(loan));
    Ok(Some(lease))
}

/// Maps the pages of a loan. `None` if its lender has gone.
fn map_pages(gpu: &'static Gpu, loan: &Hold, deadline: &Deadline<'_>) -> Result<Option<Mapping>> {
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (lender, len) = (body.lender_serial.get(), body.allocation_size.get() as usize);
    let Some(mailbox) = Mailbox::open(heap, BlockId(body.mailbox.get()), lender, deadline)? else {
        return Ok(None);
    };
    let mut mapping =
        deadline.detach(|| DeviceMapping::reserve(gpu, len, Protection::ReadWrite))?;
    let (mut patience, mut asked_since) = (deadline.with_at_least(LENDER_PATIENCE), Instant::now());
    while let Some(offset) = mapping.unfinished_from() {
        match mailbox.ask(Question::for_pages(loan.id(), offset as u64))?.reply(&patience)? {
            Some(pages) if pages.is_empty() => {
                return Err(Error::Gone(
                    "the process that lent this CUDA tensor has unmapped its memory".into(),
                ));
            }
            Some(pages) => {
                let import = |(len, fd): (u64, OwnedFd)| mapping.import(fd.as_fd(), len as usize);
                deadline.detach(|| pages.into_iter().try_for_each(import))?;
                (patience, asked_since) = (deadline.with_at_least(LENDER_PATIENCE), Instant::now());
            }
            None if !heap.is_alive(lender) || body.is_closed.get() != 0 => return Ok(None),
            // It is stopped, dying, or out of descriptors.
            None if patience.back_off(asked_since.elapsed())? => {}
            None => return Err(Error::Stalled),
        }
    }
    Ok(Some(Mapping::Pages(mapping)))
}

/// Opens a loan's allocation. `None` if its lender has gone.
fn map(gpu: &'static Gpu, loan: &Hold, deadline: &Deadline<'_>) -> Result<Option<Arc<Borrowed>>> {
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (lender, size) = (body.lender_serial.get(), body.allocation_size.get());
    if !heap.is_alive(lender) {
        return Ok(None);
    }
    heap.mark_cuda_user();
    deadline.detach(close_if_too_many);
    let mapping = if body.mailbox.get() != 0 {
        map_pages(gpu, loan, deadline)?
    } else {
        let handle = IpcHandle(U64::load_bytes(&body.handle));
        match deadline.detach(|| IpcMapping::open(gpu, handle)) {
            Err(error) if heap.is_alive(lender) && body.is_closed.get() == 0 => return Err(error),
            opened => opened.ok().map(Mapping::Ipc),
        }
    };
    let (is_worth_caching, (usage, used_at)) = (length(loan) <= size / 2, Default::default());
    Ok(mapping
        .map(|mapping| Arc::new(Borrowed { mapping, usage, size, is_worth_caching, used_at })))
}

pub(crate) fn open(loan: Hold, deadline: &Deadline<'_>) -> Result<Lease> {
    if let Some(successor) = open_successor(&loan, deadline)? {
        return Ok(successor);
    }
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (offset, len) = (body.offset.get(), length(&loan));
    let connect = || body.gpu().and_then(Gpu::context);
    let has_context = device::is_in_use() && body.gpu()?.is_active();
    let Context { gpu, id: context_id } =
        if has_context { connect()? } else { deadline.detach(connect)? };
    let (space, lender) = (MemorySpace::Device(gpu.index), body.lender_serial.get());
    let serial = heap.serial()?;
    if lender == serial {
        if !body.is_intact() {
            return Err(Error::Gone("this CUDA tensor went with a reset of its device".into()));
        }
        let address = body.address.get() as usize;
        return Ok(Lease::new(loan, Arc::new(()), space, (address, len)));
    }
    let (buffer_id, size) = (body.buffer_id.get(), body.allocation_size.get());
    let start = body.address.get().wrapping_sub(offset);
    let key = Key { heap: heap.id(), lender, buffer_id, start, size, context_id };
    let known = sys::lock(MAPPINGS.get()).get(&key);
    let borrowed = match known {
        Some(borrowed) => borrowed,
        None => {
            let put_off = sys::lock(MAPPINGS.get()).unwanted.take(&key);
            let mapped = if put_off.is_some() { put_off } else { map(gpu, &loan, deadline)? };
            let Some(fresh) = mapped else {
                return open_successor(&loan, deadline)?.ok_or_else(|| lender_is_gone(body));
            };
            let me = 1 << (serial % u64::BITS);
            let came_before = body.borrowers.0.fetch_or(me, Relaxed) & me != 0;
            // Tensors that live for less than a review's period would pile up between reviews.
            let is_old = sys::millis() >= body.made_at.get().saturating_add(REVIEW_MS);
            let is_regular = came_before && is_old && capture::are_all_announced();
            sys::lock(MAPPINGS.get()).add(key, &fresh, is_regular)
        }
    };
    borrowed.used_at.store(sys::millis(), Relaxed);
    let used = Use::new(borrowed, loan.clone());
    if offset.saturating_add(len) > used.0.size {
        return Err(Error::Corrupt("a loan lies outside its allocation"));
    }
    let (start, context) = used.0.mapping.address()?;
    body.users.0.fetch_add(1, Relaxed);
    body.was_received.init(1);
    let user: Keepalive = Box::new(User(loan.clone()));
    let mut lease = Lease::new(loan, Arc::new(used), space, (start + offset as usize, len));
    (lease.context, lease.user) = (context, Some(user));
    Ok(lease)
}

pub(super) fn has_any_in(heap: &Heap) -> bool {
    let Mappings { passing, regular, unwanted } = &*sys::lock(MAPPINGS.get());
    let mut keys = passing.keys().chain(regular.keys()).chain(unwanted.mappings.keys());
    keys.any(|key| key.heap == heap.id())
}

fn lender_is_gone(body: &LoanBody) -> Error {
    let cause = match body.is_closed.get() {
        0 => "the process that lent this CUDA tensor was killed",
        _ => "the process that lent this CUDA tensor exited",
    };
    Error::Gone(format!(
        "{cause} before it was received, and its memory went with it. To survive that, allocate \
         with tensorhop.empty, or send a tensor that is not shared through tensorhop.Queue."
    ))
}

/// Whether a mapping may have gone idle since the last look at all of them.
pub(super) fn is_review_due() -> bool {
    sys::millis() >= REVIEWED_AT.load(Relaxed) + REVIEW_MS
}

/// Closes the unwanted mappings for as long as that is permitted. Says whether any is left. The caller
/// must keep captures from starting.
fn close_unwanted(if_busy: IfBusy) -> bool {
    while !sys::lock(MAPPINGS.get()).unwanted.mappings.is_empty() {
        let Some(_permit) = idle::permit(if_busy) else { return true };
        let next = sys::lock(MAPPINGS.get()).unwanted.take_any();
        drop(next);
    }
    false
}

fn close_if_too_many() {
    let are_too_many = sys::lock(MAPPINGS.get()).unwanted.too_many_since.is_some();
    if are_too_many && let Some(_no_capture) = capture::exclude() {
        close_unwanted(IfBusy::Wait);
    }
}

/// Closes the idle mappings whose memory their lenders want back, even if that waits for the device.
pub(super) fn close_those_dropped_by_lenders() {
    let Some(_no_capture) = capture::exclude() else { return };
    let mut mappings = sys::lock(MAPPINGS.get());
    let Mappings { passing, regular, unwanted } = &mut *mappings;
    let goes =
        |_: &Key, it: &mut Arc<Borrowed>| Arc::strong_count(it) == 1 && it.keeps_from_lender();
    let going = passing.extract_if(goes).chain(regular.extract_if(goes));
    going.for_each(|(key, borrowed)| unwanted.add(key, borrowed));
    let is_needed = unwanted.mappings.values().any(|it| it.keeps_from_lender());
    drop(mappings);
    if is_needed {
        close_unwanted(IfBusy::Wait);
    }
}

/// Closes the mappings that no tensor uses, beyond what the cache keeps. Says whether any that no
/// tensor uses may be left.
pub(super) fn shed(trigger: Trigger) -> bool {
    let Some(_no_capture) = capture::exclude() else { return true };
    let (now, mut cached) = (sys::millis(), 0);
    // Only the janitor would close a regular mapping in a process that makes no further call.
    let has_janitor = capture::are_all_announced();
    let mut mappings = sys::lock(MAPPINGS.get());
    let Mappings { passing, regular, unwanted } = &mut *mappings;
    if trigger == Trigger::Shortage || is_review_due() || regular.len() <= FEW {
        REVIEWED_AT.store(now, Relaxed);
        let may_stay = trigger != Trigger::Shortage && has_janitor;
        passing.extend(regular.extract_if(|_, it| !may_stay || it.keeps_from_lender()));
    }
    // A program asks before a capture that nobody announces, so that nothing is left to do during it.
    let may_cache = !matches!(trigger, Trigger::Shortage | Trigger::Request);
    let goes = |_: &Key, borrowed: &mut Arc<Borrowed>| {
        if Arc::strong_count(borrowed) > 1 {
            return false;
        }
        let is_fresh = now < borrowed.used_at.load(Relaxed) + CACHED_MS;
        let stays = may_cache
            && is_fresh
            && borrowed.is_worth_caching
            && cached + borrowed.size <= CACHED_BYTES;
        cached += if stays { borrowed.size } else { 0 };
        !stays
    };
    passing.extract_if(goes).for_each(|(key, borrowed)| unwanted.add(key, borrowed));
    let is_overdue = unwanted.too_many_since.is_some_and(|since| now >= since + PUT_OFF_MS);
    let any_stays = cached != 0 || !regular.is_empty();
    drop(mappings);
    // A call that does not sleep may have a lock that the device's work needs, such as the GIL.
    let may_wait = trigger == Trigger::Janitor || !has_janitor && trigger != Trigger::Call;
    let must_close = is_overdue && may_wait;
    close_unwanted(if must_close { IfBusy::Wait } else { trigger.if_busy() }) || any_stays
}
