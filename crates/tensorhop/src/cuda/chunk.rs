//! The chunks of device or pinned memory that this process has mapped.
//!
//! A device chunk's descriptor is parked with the heap, and keeps the memory alive while any block
//! in it is held. A pinned chunk is a block of the heap, so that it is registered once and is never
//! punched while registered. Every process maps a chunk once, and keeps the mapping until it has been
//! idle for a while. Values that have many readers are seen through a second, read-only mapping.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::capture;
use super::device::{self, Gpu};
use super::idle::{self, IfBusy};
use super::lease::{Lease, MemorySpace};
use super::mapping::{DeviceMapping, Protection, Registration};
use super::trigger::Trigger;
use crate::deadline::{Deadline, SLICE};
use crate::error::{Error, Result};
use crate::heap::kind::Kind;
use crate::heap::layout::{Bins, DeviceMemory};
use crate::heap::{Heap, Hold};
use crate::report::OrReport;
use crate::shm::fields::{Shared, U32, U64};
use crate::sys::{
    self,
    fork::PerProcess,
    mapping::{HUGE_PAGE, Mapping, page_size},
};

pub(super) const IDLE_MS: u64 = 2000;

/// Pinned memory follows it in the same block, from the next page on.
#[repr(C)]
struct ChunkBody {
    bins: Bins,
    len: U64,
    uuid: [U64; 2],
    class: U32,
}

/// The view of a block in a pinned chunk.
#[repr(C)]
pub(crate) struct PinHint {
    pub(crate) by_whom: U32,
}

impl PinHint {
    pub(crate) const EVERY_RECEIVER: u32 = 0;
    /// A receiver that does not use CUDA yet leaves it pageable.
    pub(crate) const USERS_OF_CUDA: u32 = 1;
    /// See [`Class::Batches`].
    pub(crate) const NOBODY: u32 = 2;
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for ChunkBody {}
// SAFETY: the same.
unsafe impl Shared for PinHint {}

pub(crate) fn pin_hint(lease: &Lease) -> &PinHint {
    lease.hold().block().view()
}

/// With the second mapping that it is of, if any.
type Registered = (Registration, Option<Mapping>);

enum Access {
    Device(DeviceMapping),
    Pinned { offset: u64, registration: OnceLock<Option<Registered>>, registering: Mutex<()> },
}

/// Which blocks a chunk is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Ordinary,
    /// Large pinned blocks have chunks to themselves, so that a small one which is kept, such as a
    /// batch's labels, keeps no batch's room from being used again.
    Large,
    /// Blocks that arrive pageable, and can then be had pinned with no copy. For that, such a chunk is
    /// registered at a second address.
    Batches,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Purpose {
    pub(super) space: MemorySpace,
    pub(super) class: Class,
}

impl ChunkBody {
    fn class(&self) -> Class {
        [Class::Ordinary, Class::Large, Class::Batches][self.class.get().min(2) as usize]
    }
}

pub(super) struct Chunk {
    // Declared first, so that it is undone before the hold goes.
    access: Access,
    hold: Hold,
    purpose: Purpose,
    address: usize,
    pub(super) len: u64,
    /// Whether this process allocates in it.
    is_own: AtomicBool,
    used_at: AtomicU64,
    /// For how many milliseconds waiting calls have seen it idle.
    seen_idle: AtomicU64,
}

/// By heap, protection and block.
type Chunks = BTreeMap<(u64, Protection, u32), Arc<Chunk>>;

static CHUNKS: PerProcess<Mutex<Chunks>> = PerProcess::new();

impl Chunk {
    fn new(hold: Hold, len: u64, mapping: Option<DeviceMapping>) -> Result<Arc<Self>> {
        let protection = mapping.as_ref().map_or(Protection::ReadWrite, |it| it.protection);
        let (space, address, access) = match mapping {
            Some(mapping) => {
                (MemorySpace::Device(mapping.gpu.index), mapping.address, Access::Device(mapping))
            }
            None => {
                let offset =
                    (hold.offset() + size_of::<ChunkBody>() as u64).next_multiple_of(page_size());
                if offset.saturating_add(len) > hold.offset() + hold.size() {
                    return Err(Error::Corrupt("a pinned chunk is larger than its block"));
                }
                let address = hold.address()? + (offset - hold.offset()) as usize;
                let (registration, registering) = Default::default();
                (MemorySpace::Pinned, address, Access::Pinned { offset, registration, registering })
            }
        };
        hold.keep_from_children();
        let class = hold.body::<ChunkBody>(Kind::CHUNK)?.class();
        let (purpose, used_at) = (Purpose { space, class }, sys::millis().into());
        let key = (hold.heap().id(), protection, hold.index());
        let (is_own, seen_idle) = Default::default();
        let fresh =
            Arc::new(Self { access, hold, purpose, address, len, is_own, used_at, seen_idle });
        // Another thread may have mapped it meanwhile. `fresh` is then dropped outside the lock.
        let known = sys::lock(CHUNKS.get()).entry(key).or_insert_with(|| fresh.clone()).clone();
        Ok(known)
    }

    fn known(heap: &Heap, protection: Protection, index: u32) -> Option<Arc<Self>> {
        sys::lock(CHUNKS.get()).get(&(heap.id(), protection, index)).cloned()
    }

    fn own(self: Arc<Self>) -> Arc<Self> {
        self.is_own.store(true, Relaxed);
        self
    }

    fn free(&self) -> u64 {
        self.hold.body::<Bins>(Kind::CHUNK).map_or(0, |bins| bins.free.get())
    }

    /// Allocates blocks of these sizes, for as long as they fit.
    pub(super) fn allocate(
        self: &Arc<Self>,
        sizes: &[u64],
        deadline: &Deadline<'_>,
    ) -> Result<Vec<Lease>> {
        if sizes.first().is_none_or(|&size| size > self.free()) {
            return Ok(Vec::new());
        }
        let holds = self.hold.allocate_inside(sizes.iter().copied(), deadline)?;
        holds.into_iter().map(|hold| self.lease(hold)).collect()
    }

    /// Stops allocating in it if it is empty, so that the janitor soon takes it. Says whether it was.
    pub(super) fn give_up(&self) -> bool {
        let is_empty = self.free() == self.len;
        if is_empty {
            self.is_own.store(false, Relaxed);
            self.used_at.store(0, Relaxed);
        }
        is_empty
    }

    fn note_use(&self, now: u64) {
        self.used_at.store(now, Relaxed);
        self.seen_idle.store(0, Relaxed);
    }

    fn lease(self: &Arc<Self>, hold: Hold) -> Result<Lease> {
        if hold.offset().saturating_add(hold.size()) > self.len {
            return Err(Error::Corrupt("a block lies outside its chunk"));
        }
        if let Access::Device(mapping) = &self.access {
            mapping.grant_peers()?;
        }
        self.note_use(sys::millis());
        let extent = (self.address + hold.offset() as usize, hold.size());
        Ok(Lease::new(hold, self.clone(), self.purpose.space, extent))
    }

    fn is_registered(&self) -> bool {
        self.registered().is_some()
    }
}

pub(super) fn create_on_device(
    heap: &Arc<Heap>,
    gpu: &'static Gpu,
    len: u64,
    deadline: &Deadline<'_>,
) -> Result<Arc<Chunk>> {
    let (len, (mapping, fd)) = deadline.detach(|| {
        let len = len.next_multiple_of(DeviceMapping::granularity(gpu)?);
        DeviceMapping::create(gpu, len as usize).map(|made| (len, made))
    })?;
    heap.mark_cuda_user();
    let mut hold = heap.allocate_zeroed::<ChunkBody>(Kind::DATA, deadline)?;
    hold.block().view::<DeviceMemory>().bytes.init(len);
    let body = hold.body::<ChunkBody>(Kind::DATA)?;
    body.len.init(len);
    U64::store_bytes(&body.uuid, &gpu.uuid);
    hold.make_chunk(len, deadline)?;
    heap.park(hold.id(), &[fd.as_fd()], deadline)?;
    Chunk::new(hold, len, Some(mapping)).map(Chunk::own)
}

/// What a pinned chunk's block needs beyond the chunk's own bytes.
pub(super) fn pinned_overhead() -> u64 {
    2 * page_size()
}

pub(super) fn create_pinned(
    heap: &Arc<Heap>,
    len: u64,
    class: Class,
    deadline: &Deadline<'_>,
) -> Result<Arc<Chunk>> {
    const { assert!(size_of::<ChunkBody>() <= 4096) };
    let len = len.next_multiple_of(page_size());
    let mut hold = heap.allocate_one(pinned_overhead() + len, Kind::DATA, deadline)?;
    // SAFETY: the block is mapped and larger than this, and nobody else has it yet.
    unsafe { (hold.address()? as *mut u8).write_bytes(0, size_of::<ChunkBody>()) };
    let body = hold.body::<ChunkBody>(Kind::DATA)?;
    body.len.init(len);
    body.class.init(class as u32);
    hold.make_chunk(len, deadline)?;
    Chunk::new(hold, len, None).map(Chunk::own)
}

impl Chunk {
    /// Lets other processes allocate in a pinned chunk. Its receivers have it registered already,
    /// which a loader's next workers would otherwise have them do again for chunks of their own.
    pub(super) fn offer(&self) -> Result<()> {
        self.hold.heap().list_chunk(self.hold.id())
    }
}

/// Those that this process allocates in.
pub(super) fn own(heap: &Heap, purpose: Purpose) -> Vec<Arc<Chunk>> {
    let chunks = sys::lock(CHUNKS.get());
    let key = |index| (heap.id(), Protection::ReadWrite, index);
    let of_heap = chunks.range(key(0)..=key(u32::MAX)).map(|(_, chunk)| chunk);
    of_heap
        .filter(|chunk| chunk.purpose == purpose && chunk.is_own.load(Relaxed))
        .cloned()
        .collect()
}

/// Starts to allocate in a chunk that another process has offered, if one seems to have room.
pub(super) fn adopt(
    heap: &Heap,
    purpose: Purpose,
    size: u64,
    deadline: &Deadline<'_>,
) -> Result<Option<Arc<Chunk>>> {
    for id in heap.listed_chunks(size) {
        let body = heap.block(id.index()).and_then(|block| heap.body::<ChunkBody>(block));
        if body.is_ok_and(|body| body.class() == purpose.class)
            && !Chunk::known(heap, Protection::ReadWrite, id.index())
                .is_some_and(|chunk| chunk.is_own.load(Relaxed))
            && let Some(hold) = heap.hold_by_id(id, deadline)?
            && hold.block().view::<DeviceMemory>().bytes.get() == 0
        {
            let len = hold.body::<ChunkBody>(Kind::CHUNK)?.len.get();
            let chunk = Chunk::new(hold, len, None)?;
            if chunk.purpose == purpose {
                return Ok(Some(chunk.own()));
            }
        }
    }
    Ok(None)
}

/// Maps the chunk that a received block lies in, unless it is mapped already. The `protection` is for
/// device memory.
pub(crate) fn open(hold: Hold, protection: Protection, deadline: &Deadline<'_>) -> Result<Lease> {
    let index = hold.block().chunk.get();
    if let Some(chunk) = Chunk::known(hold.heap(), protection, index) {
        return chunk.lease(hold);
    }
    let heap = hold.heap().clone();
    let chunk = hold.begin(deadline)?.hold(index)?;
    let body = chunk.body::<ChunkBody>(Kind::CHUNK)?;
    let (len, uuid) = (body.len.get(), U64::load_bytes(&body.uuid));
    let mut mapping = None;
    if chunk.block().view::<DeviceMemory>().bytes.get() != 0 {
        let gpu = deadline.detach(|| Gpu::with_uuid(uuid))?;
        let fd = descriptor(&chunk, deadline)?;
        heap.mark_cuda_user();
        mapping = Some(deadline.detach(|| {
            let mut mapping = DeviceMapping::reserve(gpu, len as usize, protection)?;
            mapping.import(fd.as_fd(), len as usize).map(|()| mapping)
        })?);
    }
    Chunk::new(chunk, len, mapping)?.lease(hold)
}

fn descriptor(chunk: &Hold, deadline: &Deadline<'_>) -> Result<OwnedFd> {
    let fd = chunk.heap().fetch(chunk.id(), deadline)?.pop();
    fd.ok_or(Error::Corrupt("a chunk has no descriptor"))
}

/// The device chunk that is mapped at `address` with this protection.
pub(super) fn at(address: usize, protection: Protection) -> Option<Arc<Chunk>> {
    let chunks = sys::lock(CHUNKS.get());
    let found = chunks.iter().find(|(key, chunk)| {
        key.1 == protection
            && chunk.purpose.space != MemorySpace::Pinned
            && (address.wrapping_sub(chunk.address) as u64) < chunk.len
    });
    found.map(|(_, chunk)| chunk.clone())
}

/// Whether `address` is in a value that has many readers, and so is mapped read-only.
pub fn is_read_only(address: usize) -> bool {
    at(address, Protection::ReadOnly).is_some()
}

fn chunk_of(lease: &Lease) -> Option<Arc<Chunk>> {
    Chunk::known(lease.hold().heap(), Protection::ReadWrite, lease.hold().block().chunk.get())
}

impl Chunk {
    pub(super) fn descriptor(&self, deadline: &Deadline<'_>) -> Result<OwnedFd> {
        descriptor(&self.hold, deadline)
    }

    fn registered(&self) -> Option<&Registered> {
        let Access::Pinned { registration, .. } = &self.access else { return None };
        registration.get()?.as_ref()
    }

    /// Where this process has it pinned.
    fn pinned_at(&self) -> Option<usize> {
        let (_, second) = self.registered().filter(|it| !it.0.has_lapsed())?;
        Some(
            second
                .as_ref()
                .map_or(self.address, |it| it.address() + self.address % HUGE_PAGE as usize),
        )
    }

    /// On a platform that cannot, the chunk stays pageable.
    fn register(&self, deadline: &Deadline<'_>) -> Result<()> {
        let Access::Pinned { offset, registration, registering } = &self.access else {
            return Ok(());
        };
        let lapsed = || self.registered().filter(|it| it.0.has_lapsed());
        if registration.get().is_some() && lapsed().is_none() {
            return Ok(());
        }
        let (heap, pages) = (self.hold.heap(), *offset..offset + self.len);
        let in_second = offset % HUGE_PAGE..offset % HUGE_PAGE + self.len;
        deadline.detach(|| {
            let _alone = sys::lock(registering);
            if let Some((registration, second)) = lapsed() {
                return match second {
                    Some(second) => registration.renew(second, in_second),
                    None => registration.renew(&heap.mapping, pages),
                };
            }
            if registration.get().is_none() {
                let is_apart = self.purpose.class == Class::Batches;
                let second = is_apart.then(|| heap.map_again(pages.clone())).transpose()?;
                let (mapping, pages) =
                    second.as_ref().map_or((&*heap.mapping, pages), |it| (it, in_second));
                let made = Registration::new(Gpu::any()?, mapping, pages)?;
                let why = || Error::Cuda("the driver refuses to register shared memory".into());
                let made =
                    made.ok_or_else(why).or_report("tensors cannot be pinned where they lie");
                let _ = registration.set(made.map(|made| (made, second)));
                heap.mark_cuda_user();
            }
            Ok(())
        })
    }
}

pub(crate) fn is_pinned(lease: &Lease) -> bool {
    let start = chunk_of(lease).and_then(|chunk| chunk.pinned_at());
    start.is_some_and(|start| lease.address == start + lease.hold().offset() as usize)
}

/// Registers the chunk of a pinned lease with the driver, if this process has not yet.
pub(crate) fn pin(lease: &Lease, deadline: &Deadline<'_>) -> Result<()> {
    chunk_of(lease).map_or(Ok(()), |chunk| chunk.register(deadline))
}

/// The same block at a pinned address, with a hold of its own, if it is a [batch](Class::Batches) and CUDA
/// is in use.
pub(crate) fn pinned_twin(lease: &Lease, deadline: &Deadline<'_>) -> Option<Lease> {
    let is_fit =
        |chunk: &Arc<Chunk>| chunk.purpose.class == Class::Batches && device::has_context();
    let chunk = chunk_of(lease).filter(is_fit)?;
    let hold = chunk.register(deadline).and_then(|()| lease.hold().duplicate(deadline));
    let hold = hold.or_report("a batch could not be pinned where it lies")?;
    let address = chunk.pinned_at()? + hold.offset() as usize;
    Some(Lease::new(hold, chunk, MemorySpace::Pinned, (address, lease.len)))
}

/// The same, unless that would initialise CUDA or make a context, which the program did not ask for.
pub(crate) fn pin_if_cuda_is_in_use(lease: &Lease, deadline: &Deadline<'_>) {
    if device::has_context() {
        pin(lease, deadline).or_report("a tensor that was pinned is in pageable memory now");
    }
}

impl Chunk {
    fn may_go(self: &Arc<Self>, trigger: Trigger, now: u64, watched: u64) -> bool {
        // A registered chunk's blocks may be on their way here, behind a slow consumer.
        let expects_more = self.is_own.load(Relaxed) || self.is_registered();
        if Arc::strong_count(self) > 1 || expects_more && self.free() != self.len {
            self.note_use(now);
            return false;
        }
        let idle = match trigger {
            Trigger::Shortage => return true,
            Trigger::Janitor if self.is_registered() => return false,
            // After a pause, as between two epochs, a registered chunk is about to be needed again.
            // So the time in which the program made no call does not count.
            Trigger::Wait if self.is_registered() => {
                self.seen_idle.fetch_add(watched, Relaxed) + watched
            }
            _ => now.saturating_sub(self.used_at.load(Relaxed)),
        };
        idle >= IDLE_MS
    }
}

/// Lets go of the chunks that have not been used for a while. Says whether any is left.
pub(super) fn shed(trigger: Trigger) -> bool {
    static WAITED_AT: AtomicU64 = AtomicU64::new(0);
    let Some(_no_capture) = capture::exclude() else { return true };
    let (now, mut chunks) = (sys::millis(), sys::lock(CHUNKS.get()));
    let since_last =
        || now.saturating_sub(WAITED_AT.swap(now, Relaxed)).min(SLICE.as_millis() as u64);
    let watched = if trigger == Trigger::Wait { since_last() } else { 0 };
    let (mut shed, mut registered) = (Vec::new(), Vec::new());
    chunks.retain(|&key, chunk| match chunk.may_go(trigger, now, watched) {
        true if chunk.is_registered() => {
            registered.push((key, !chunk.hold.heap().can_spare(0)));
            true
        }
        goes => {
            shed.extend(goes.then(|| chunk.clone()));
            !goes
        }
    });
    drop(chunks);
    drop(shed);
    for (key, is_needed) in registered {
        if let Some(_permit) =
            idle::permit(if is_needed { IfBusy::Wait } else { trigger.if_busy() })
        {
            let mut chunks = sys::lock(CHUNKS.get());
            let is_due = chunks.get(&key).is_some_and(|chunk| chunk.may_go(trigger, now, 0));
            let gone = is_due.then(|| chunks.remove(&key));
            drop(chunks);
            drop(gone);
        }
    }
    !sys::lock(CHUNKS.get()).is_empty()
}
