//! The borrower's side of a loan: opening the lender's allocation, and closing it again.
//!
//! An open mapping holds a loan, since freeing memory that another process has open is undefined. So
//! closing soon gives the lender its memory back, but opening costs as much as a hundred messages.
//! A few idle mappings therefore stay for a moment. One whose loan has come here before stays for as
//! long as the lender keeps that tensor anyway, as a trainer does its weights.
//!
//! Closing [waits for the device](super::idle), so a busy process puts it off. That is bounded: with too
//! much put off, it closes all before it opens another, or else after a second.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::device::{self, Gpu};
use super::driver::IpcHandle;
use super::idle::{self, Occasion};
use super::lease::{Lease, Place};
use super::loan::{self, LOAN, LoanBody, SUCCESSOR, length};
use super::mapping::IpcMapping;
use super::{capture, chunk, start_upkeep};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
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

/// A mapping of one whole allocation.
struct Borrowed {
    // Declared first, so that it is closed before the hold goes.
    mapping: IpcMapping,
    loan: Hold,
    size: u64,
    /// False if the loan that it holds fills the allocation, so that no other can come from there.
    is_worth_caching: bool,
    used_at: AtomicU64,
}

/// Heap, lender and buffer id. An address would not do: allocators reuse them.
type Key = (u64, u32, u64);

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
    let mut lease = chunk::open(successor, deadline)?;
    lease.len = lease.len.min(length(loan));
    Ok(Some(lease))
}

/// Opens a loan's allocation. `None` if its lender has gone.
fn map(gpu: &'static Gpu, loan: &Hold, deadline: &Deadline<'_>) -> Result<Option<Arc<Borrowed>>> {
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (handle, size) = (IpcHandle(U64::load_bytes(&body.handle)), body.allocation_size.get());
    let (lender, hold) = (body.lender_serial.get(), loan.duplicate(deadline)?);
    heap.mark_cuda_user();
    let open = || {
        close_if_too_many();
        IpcMapping::open(gpu, handle)
    };
    let mapping = match heap.is_alive(lender).then(|| deadline.detach(open)) {
        Some(Ok(mapping)) => mapping,
        Some(Err(error)) if heap.is_alive(lender) && body.is_closed.get() == 0 => {
            return Err(error);
        }
        _ => return Ok(None),
    };
    let (is_worth_caching, used_at) = (length(loan) <= size / 2, 0.into());
    Ok(Some(Arc::new(Borrowed { mapping, loan: hold, size, is_worth_caching, used_at })))
}

pub(crate) fn open(loan: Hold, deadline: &Deadline<'_>) -> Result<Lease> {
    if let Some(successor) = open_successor(&loan, deadline)? {
        return Ok(successor);
    }
    let (heap, body) = (loan.heap(), loan.body::<LoanBody>(LOAN)?);
    let (offset, len) = (body.offset.get(), length(&loan));
    let uuid = U64::load_bytes(&body.uuid);
    let gpu = if device::is_in_use() {
        Gpu::with_uuid(uuid)?
    } else {
        deadline.detach(|| Gpu::with_uuid(uuid))?
    };
    let (place, lender) = (Place::Device(gpu.index), body.lender_serial.get());
    let serial = heap.serial()?;
    if lender == serial {
        let address = body.address.get() as usize;
        return Ok(Lease::new(loan, Arc::new(()), place, (address, len)));
    }
    let key = (heap.id(), lender, body.buffer_id.get());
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
            start_upkeep();
            sys::lock(MAPPINGS.get()).add(key, &fresh, is_regular)
        }
    };
    if offset.saturating_add(len) > borrowed.size {
        return Err(Error::Corrupt("a loan lies outside its allocation"));
    }
    borrowed.used_at.store(sys::millis(), Relaxed);
    let address = borrowed.mapping.address + offset as usize;
    Ok(Lease::new(loan, borrowed, place, (address, len)))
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
fn close_unwanted(occasion: Occasion) -> bool {
    while !sys::lock(MAPPINGS.get()).unwanted.mappings.is_empty() {
        let Some(_permit) = idle::permit(occasion) else { return true };
        let next = sys::lock(MAPPINGS.get()).unwanted.take_any();
        drop(next);
    }
    false
}

fn close_if_too_many() {
    let are_too_many = sys::lock(MAPPINGS.get()).unwanted.too_many_since.is_some();
    if are_too_many && let Some(_no_capture) = capture::exclude() {
        close_unwanted(Occasion::Shortage);
    }
}

/// Closes the mappings that no tensor uses, beyond what the cache keeps. Says whether any that no
/// tensor uses may be left.
pub(super) fn shed(occasion: Occasion) -> bool {
    let Some(_no_capture) = capture::exclude() else { return true };
    let (now, mut cached) = (sys::millis(), 0);
    // Only the janitor would close a regular mapping in a process that makes no further call.
    let has_janitor = capture::are_all_announced();
    let mut mappings = sys::lock(MAPPINGS.get());
    let Mappings { passing, regular, unwanted } = &mut *mappings;
    if occasion == Occasion::Shortage || is_review_due() || regular.len() <= FEW {
        REVIEWED_AT.store(now, Relaxed);
        let may_stay = occasion != Occasion::Shortage && has_janitor;
        passing
            .extend(regular.extract_if(|_, it| !(may_stay && loan::is_kept_by_lender(&it.loan))));
    }
    // A program asks before a capture that nobody announces, so that nothing is left to do during it.
    let may_cache = !matches!(occasion, Occasion::Shortage | Occasion::Request);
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
    let may_wait = occasion == Occasion::Janitor || !has_janitor && occasion != Occasion::Call;
    let must_close = is_overdue && may_wait;
    close_unwanted(if must_close { Occasion::Shortage } else { occasion }) || any_stays
}
