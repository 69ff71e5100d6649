//! The memory under tensors, and the index of that which travels by reference.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use zerocopy::FromZeros;

use crate::cuda::chunk::PinHint;
use crate::cuda::lease::{Backlog, Lease, MemorySpace};
use crate::cuda::mapping::Protection;
use crate::cuda::{self, borrowing, chunk, guard, loan};
use crate::deadline::Deadline;
use crate::error::{Error, Result, bytes};
use crate::heap::copies::overlay::{LARGEST_KEPT, Overlay};
use crate::heap::copies::received::ReceivedBlock;
use crate::heap::copies::window::{CowBlock, Windows};
use crate::heap::kind::Kind;
use crate::heap::layout::arena_of_block;
use crate::heap::{Heap, Hold};
use crate::report::OrReport;
use crate::sys::fork::Guarded;
use crate::sys::mapping::invalidate_registrations;

/// Where a tensor lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The CUDA device with this index in the calling process.
    Cuda(u32),
}

/// Who else reads a block that came by copy.
pub(crate) enum Readers {
    One,
    Many(Windows),
}

/// Up to these sizes, a copy costs less than keeping the block, or than mapping it.
const COPIED_FOR_ONE: u64 = 1 << 10;
const COPIED_FOR_MANY: u64 = 64 << 10;

impl Readers {
    /// For a message that others read too, whose blocks can share windows.
    pub(crate) fn many_of(message: &Hold) -> Self {
        Self::many_over(message.attached_blocks().filter_map(|it| message.heap().extent(it).ok()))
    }

    /// The same for any blocks of one heap.
    pub(crate) fn many_over(extents: impl Iterator<Item = Range<u64>>) -> Self {
        Self::Many(Windows::over(
            extents.filter(|it| it.end - it.start > COPIED_FOR_MANY).collect(),
        ))
    }
}

/// Aligned as blocks are.
#[repr(align(64))]
struct Aligned(#[allow(dead_code)] [u8; 64]);

enum Backing {
    /// This process's own, which may be nothing at all.
    Private(#[allow(dead_code)] Vec<u128>),
    /// A block's bytes, in the spare room of the vector.
    CopiedOut(#[allow(dead_code)] Vec<Aligned>),
    Received(ReceivedBlock),
    CopyOnWrite(CowBlock),
    /// With what keeps the bytes under it.
    Overlaid(#[allow(dead_code)] Overlay, #[allow(dead_code)] Arc<dyn Any + Send + Sync>),
    OverlaidBlock(#[allow(dead_code)] Overlay, Hold),
    Heap(Hold),
    Pool(Lease),
}

/// A range of bytes, valid while this lives.
pub struct Memory {
    address: usize,
    len: u64,
    device: Device,
    is_shared: bool,
    backing: Backing,
    /// For a binding to note what it has built on this memory.
    pub attachment: Mutex<Option<Box<dyn Any + Send>>>,
    /// For the same binding: a bit for each framework whose tensors it has built here.
    pub built_as: AtomicU8,
}

/// By first address and end. Host and device addresses never coincide.
static SHARED: Guarded<BTreeMap<(usize, usize), Weak<Memory>>> = Guarded::new(BTreeMap::new());
/// Only loans can overlap, as when both an array and a slice of it are shared. Once any have, a
/// search cannot stop at the nearest entry.
static HAS_OVERLAPS: AtomicBool = AtomicBool::new(false);
static SHARED_COUNT: AtomicUsize = AtomicUsize::new(0);

fn no_memory(len: u64) -> Error {
    Error::OutOfMemory(format!(
        "no memory for a tensor of {}: keep fewer alive, or raise ulimit -v or ulimit -d if one is set",
        bytes(len)
    ))
}

impl Memory {
    fn new(address: usize, len: u64, device: Device, backing: Backing) -> Self {
        let (attachment, built_as) = Default::default();
        Self { address, len, device, is_shared: false, backing, attachment, built_as }
    }

    pub(crate) fn nothing(device: Device) -> Self {
        Self::new(0, 0, device, Backing::Private(Vec::new()))
    }

    pub(crate) fn zeroed(len: u64) -> Result<Self> {
        let mut words =
            u128::new_vec_zeroed(len.div_ceil(16) as usize).map_err(|_| no_memory(len))?;
        Ok(Self::new(words.as_mut_ptr() as usize, len, Device::Cpu, Backing::Private(words)))
    }

    pub(crate) fn in_heap(hold: Hold) -> Result<Self> {
        Ok(Self::new(hold.address()?, hold.size(), Device::Cpu, Backing::Heap(hold)))
    }

    pub(crate) fn in_pool(lease: Lease) -> Self {
        cuda::upkeep::activate();
        let device = match lease.space {
            MemorySpace::Pinned => Device::Cpu,
            MemorySpace::Device(index) => Device::Cuda(index),
        };
        Self::new(lease.address, lease.len, device, Backing::Pool(lease))
    }

    /// The first `len` bytes of a block in the heap's own memory, as private memory.
    #[inline]
    pub(crate) fn received(hold: Hold, len: u64, readers: &mut Readers) -> Result<Self> {
        hold.extent()?;
        if len > hold.size() {
            return Err(Error::Corrupt("a tensor is larger than its block"));
        }
        let mapped = match readers {
            Readers::One if len > COPIED_FOR_ONE => {
                ReceivedBlock::new(hold).map(|it| (it.address(), Backing::Received(it)))
            }
            Readers::Many(windows) if len > COPIED_FOR_MANY => {
                // Its pages are mapped already, while a new window has to fault each one in.
                let (arena, extent) = (arena_of_block(hold.index()), hold.extent()?);
                match (len <= LARGEST_KEPT)
                    .then(|| Overlay::new(hold.heap(), arena, extent))
                    .flatten()
                {
                    Some(it) => Ok((it.address, Backing::OverlaidBlock(it, hold))),
                    None => windows.show(hold).map(|it| (it.address(), Backing::CopyOnWrite(it))),
                }
            }
            _ => Err(hold),
        };
        match mapped {
            Ok((address, backing)) => Ok(Self::new(address, len, Device::Cpu, backing)),
            // SAFETY: the block is mapped while it is held, and is this large.
            Err(hold) => unsafe { Self::copy_of(hold.heap(), hold.address()?, len) },
        }
    }

    /// Private memory with `bytes` of an arena, which `keeper` keeps as they are.
    pub(crate) fn privately(
        heap: &Arc<Heap>,
        arena: usize,
        bytes: Range<u64>,
        keeper: impl FnOnce() -> Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        // Up to this size, a copy costs less than an overlay.
        const COPIED: u64 = 32 << 10;
        let len = bytes.end.saturating_sub(bytes.start);
        match (len > COPIED).then(|| Overlay::new(heap, arena, bytes.clone())).flatten() {
            Some(it) => {
                Ok(Self::new(it.address, len, Device::Cpu, Backing::Overlaid(it, keeper())))
            }
            // SAFETY: the bytes are borrowed until the end of the statement.
            None => unsafe { Self::copy_of(heap, heap.borrow(bytes)?.address, len) },
        }
    }

    /// # Safety
    /// `source` must be the address of `len` mapped bytes of the heap.
    #[inline]
    unsafe fn copy_of(heap: &Heap, source: usize, len: u64) -> Result<Self> {
        // Reading commits pages, so a damaged size must not be believed.
        if len > 64 << 10 && len > heap.header().budget.get() {
            return Err(Error::Corrupt("a block is larger than the heap"));
        }
        let mut lines = Vec::<Aligned>::new();
        lines.try_reserve_exact(len.div_ceil(64) as usize).map_err(|_| no_memory(len))?;
        let target = lines.as_mut_ptr().cast::<u8>();
        // SAFETY: the source is the caller's business, and the vector has the room.
        unsafe { target.copy_from_nonoverlapping(source as *const u8, len as usize) };
        Ok(Self::new(target as usize, len, Device::Cpu, Backing::CopiedOut(lines)))
    }

    /// The memory of a block that came by copy. Device memory cannot be copied on write, so its readers
    /// are kept apart by its `protection`.
    pub(crate) fn open_copy(
        hold: Hold,
        readers: &mut Readers,
        protection: Protection,
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        if hold.block().is(Kind::DATA) && hold.block().chunk.get() == 0 {
            let len = hold.size();
            return Self::received(hold, len, readers);
        }
        Self::map(hold, protection, deadline)
    }

    /// The memory of a block that came in a message, where it lies.
    pub(crate) fn open(hold: Hold, deadline: &Deadline<'_>) -> Result<Self> {
        Self::map(hold, Protection::ReadWrite, deadline)
    }

    fn map(hold: Hold, protection: Protection, deadline: &Deadline<'_>) -> Result<Self> {
        if hold.block().is(loan::LOAN) {
            let heap = hold.heap().clone();
            let opened = borrowing::open(hold, deadline).inspect_err(|_| cuda::upkeep::activate());
            let memory = Self::in_pool(opened?);
            cuda::answering::listen(&heap, deadline)
                .or_report("lenders get their CUDA memory back only later");
            return Ok(memory);
        }
        if !hold.block().is(Kind::DATA) {
            return Err(Error::Corrupt("a tensor lies in a block of the wrong kind"));
        }
        if hold.block().chunk.get() == 0 {
            return Self::in_heap(hold);
        }
        let lease = chunk::open(hold, protection, deadline)?;
        cuda::upkeep::activate();
        if lease.space == MemorySpace::Pinned {
            match chunk::pin_hint(&lease).by_whom.get() {
                PinHint::NOBODY => {}
                PinHint::USERS_OF_CUDA => chunk::pin_if_cuda_is_in_use(&lease, deadline),
                // A receiver that cannot use CUDA has the same values, and no use for pinning.
                _ => {
                    if let Err(error @ Error::OutOfMemory(_)) = chunk::pin(&lease, deadline) {
                        return Err(error);
                    }
                }
            }
        }
        Ok(Self::in_pool(lease))
    }

    /// The first `len` bytes of a block that came by reference.
    pub(crate) fn open_shared(hold: Hold, len: u64, deadline: &Deadline<'_>) -> Result<Arc<Self>> {
        Ok(Self::open(hold, deadline)?.cut_to(len)?.into_shared())
    }

    /// Drops the padding that allocation added.
    pub(crate) fn cut_to(mut self, len: u64) -> Result<Self> {
        if len > self.len {
            return Err(Error::Corrupt("a tensor is larger than its block"));
        }
        self.len = len;
        Ok(self)
    }

    /// Lists the memory as shared. If it is listed already, that entry is returned instead.
    pub(crate) fn into_shared(mut self) -> Arc<Self> {
        let end = self.address + self.len as usize;
        let mut shared = SHARED.lock();
        let key = (self.address, end);
        let listed = shared.entry(key).or_default();
        let known = listed.upgrade();
        if let Some(known) = known.clone().filter(|known| !known.is_destroyed()) {
            drop(shared);
            // The other entry's hold covers whatever the streams are doing.
            drop(self.into_idle());
            return known;
        }
        self.is_shared = true;
        let memory = Arc::new(self);
        *listed = Arc::downgrade(&memory);
        let before_end = || shared.range(..(end, 0)).rev().find(|(other, _)| **other != key);
        if memory.device != Device::Cpu && before_end().is_some_and(|(other, _)| other.1 > key.0) {
            HAS_OVERLAPS.store(true, Relaxed);
        }
        SHARED_COUNT.store(shared.len(), Relaxed);
        drop(shared);
        memory
    }

    /// For memory that no stream will be using when the result is dropped.
    pub(crate) fn into_idle(mut self) -> Option<impl Send + Sync + 'static> {
        match std::mem::replace(&mut self.backing, Backing::Private(Vec::new())) {
            Backing::Pool(lease) => {
                cuda::upkeep::activate();
                Some(lease.into_idle())
            }
            _ => None,
        }
    }

    /// The shared memory that contains all of `range`.
    pub fn containing(range: Range<usize>) -> Option<Arc<Self>> {
        if SHARED_COUNT.load(Relaxed) == 0 {
            return None;
        }
        let shared = SHARED.lock();
        let nearest = shared.range(..=(range.start, usize::MAX)).rev();
        let candidates = nearest.take(if HAS_OVERLAPS.load(Relaxed) { usize::MAX } else { 1 });
        let mut around = candidates.filter(|((_, end), _)| range.end <= *end);
        let (key, found) = around.find_map(|(&key, memory)| Some((key, memory.upgrade()?)))?;
        drop(shared);
        if !found.is_destroyed() {
            return Some(found);
        }
        SHARED.lock().remove(&key);
        Self::containing(range)
    }

    /// Whether a reset of its device has destroyed it. Other memory may have its address by now.
    fn is_destroyed(&self) -> bool {
        self.lease().is_some_and(Lease::is_destroyed)
    }

    /// The first byte.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Where it lies.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether it travels by reference.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Whether a program that knows nothing of the heap may keep it for as long as it likes: it is
    /// private memory, and it leaves the heap enough room for other messages.
    pub fn may_be_kept(&self) -> bool {
        match &self.backing {
            Backing::Private(_) | Backing::CopiedOut(_) => true,
            Backing::Received(block) => block.can_be_spared(),
            Backing::CopyOnWrite(block) => block.hold().heap().can_spare(0),
            Backing::OverlaidBlock(_, hold) => hold.heap().can_spare(0),
            Backing::Overlaid(..) | Backing::Heap(_) | Backing::Pool(_) => false,
        }
    }

    /// Whether it is host memory that this process has registered with the driver.
    pub fn is_pinned(&self) -> bool {
        matches!(&self.backing, Backing::Pool(lease) if lease.space == MemorySpace::Pinned && chunk::is_pinned(lease))
    }

    pub(crate) fn lease(&self) -> Option<&Lease> {
        if let Backing::Pool(lease) = &self.backing { Some(lease) } else { None }
    }

    /// Has device or pinned memory count towards `backlog`, from its drop until its release.
    pub(crate) fn counted_in(mut self, backlog: Option<&Arc<Backlog>>) -> Self {
        if let Backing::Pool(lease) = &mut self.backing {
            lease.backlog = backlog.cloned();
        }
        self
    }

    pub(crate) fn hold(&self) -> Option<&Hold> {
        match &self.backing {
            Backing::Heap(hold) => Some(hold),
            Backing::Pool(lease) => Some(lease.hold()),
            _ => None,
        }
    }

    /// Gives up a block of the heap's own memory. Any other memory comes back.
    #[allow(clippy::result_large_err)]
    pub(crate) fn into_hold(mut self) -> Result<Hold, Self> {
        match std::mem::replace(&mut self.backing, Backing::Private(Vec::new())) {
            Backing::Heap(hold) => Ok(hold),
            other => {
                self.backing = other;
                Err(self)
            }
        }
    }

    /// Whether another process could open it. A loan whose lender is gone must be copied instead.
    pub(crate) fn can_be_passed_on(&self) -> Result<bool> {
        if self.device == Device::Cpu {
            return Ok(true);
        }
        guard::check()?;
        Ok(self
            .hold()
            .is_some_and(|hold| !hold.block().is(loan::LOAN) || loan::can_be_opened(hold)))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A registration cache is told at once of a large tensor, so that it unpins the pages. For a
        // small one a system call would be too slow, and it is told only before they can be stale.
        const WORTH_A_CALL: u64 = 1 << 20;
        let was_in_heap = matches!(
            self.backing,
            Backing::Received(_) | Backing::Overlaid(..) | Backing::OverlaidBlock(..)
        ) || self.is_shared && self.device == Device::Cpu;
        if was_in_heap && self.len >= WORTH_A_CALL {
            invalidate_registrations(self.address..self.address + self.len as usize);
        }
        if self.lease().is_some() {
            cuda::upkeep::activate();
        }
        if self.is_shared {
            let mut shared = SHARED.lock();
            // Another thread may have received the same block again meanwhile.
            let key = (self.address, self.address + self.len as usize);
            if let Entry::Occupied(listed) = shared.entry(key)
                && listed.get().strong_count() == 0
            {
                listed.remove();
            }
            SHARED_COUNT.store(shared.len(), Relaxed);
        }
    }
}
