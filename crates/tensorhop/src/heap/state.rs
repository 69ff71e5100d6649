//! What one process keeps of a heap. The other files of this folder add the behaviour.

use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::copies::overlay_windows::Overlays;
use super::descriptors::socket_pair::SocketPair;
use super::holds::local::LocalHolds;
use super::layout::MAX_ARENAS;
use super::tables::Tables;
use crate::error::{Error, Result, bytes};
use crate::shm::region::Region;
use crate::sys::fork::Guarded;
use crate::sys::janitor::Chore;
use crate::sys::kept::Kept;
use crate::sys::mapping::{Access, HUGE_PAGE, Mapping, page_size};
use crate::sys::sparse::SparseMapping;
use crate::sys::{memfd, pages};

/// The name of the `memfd`, by which `tensorhop top` finds heaps.
pub(crate) const FILE_NAME: &str = "tensorhop-heap";
/// The steps that a long job takes before it lets go of a lock.
pub(crate) const BATCH: usize = 256;

/// Requests from this size on go to the common arena, and get huge pages. They are too slow to contend
/// for its lock, and there every process can use the warm memory that another left.
pub(crate) const LARGE_BLOCK: u64 = 4 << 20;

/// One bit of a word for each.
pub(super) const DOORBELLS: usize = u32::BITS as usize;

/// This process's membership of a heap.
pub struct Heap {
    pub(super) tables: Tables,
    pub(super) this: Weak<Self>,
    pub(super) parking: SocketPair,
    pub(super) doorbells: Guarded<[Option<Arc<Kept>>; DOORBELLS]>,
    /// This process's byte of the file, and its seat. A fork changes both. Serial 0 is not a member.
    pub(super) serial: AtomicU32,
    pub(super) seat: AtomicUsize,
    /// Keeps the byte locked.
    pub(super) presence: Guarded<Option<Mapping>>,
    /// The arena that this process allocates in, once it has chosen one.
    pub(super) own_arena: AtomicUsize,
    pub(super) local_holds: Guarded<LocalHolds>,
    /// For each arena, the mapping through which blocks that arrived by copy are seen.
    pub(super) views: Guarded<[Option<SparseMapping>; MAX_ARENAS]>,
    pub(super) overlays: Guarded<Overlays>,
    /// The header's count of punches, as it was when `mapped.rs` last acted on it in each way.
    pub(super) punches_at_unmap: AtomicU32,
    pub(super) punches_at_invalidation: AtomicU32,
    pub(super) warm_history: WarmHistory,
    /// The janitor's work on heaps, and whether a call has left it to look for the dead.
    pub(super) chore: &'static Chore,
    pub(super) wants_reaping: AtomicBool,
    pub(super) shrinker: Guarded<Option<fn(&Heap)>>,
    /// How many processes had been reaped when the janitor last called that.
    pub(super) endings_at_shrink: AtomicU64,
}

/// What this process remembers of a heap's warm memory. A race between threads costs no more than
/// one look at the cgroup too many or too few.
pub(super) struct WarmHistory {
    /// The least that was warm in each arena since the last look.
    pub(super) low_water: [AtomicU64; MAX_ARENAS],
    pub(super) allowance: AtomicU64,
    pub(super) looked_at: AtomicU64,
    /// All the bytes that the heap had ever committed, at the last look.
    pub(super) grown: AtomicU64,
    /// When the heap's size was last added up.
    pub(super) sized_at: AtomicU64,
}

impl Default for WarmHistory {
    fn default() -> Self {
        let (allowance, looked_at, grown, sized_at) = Default::default();
        Self { low_water: std::array::from_fn(|_| 0.into()), allowance, looked_at, grown, sized_at }
    }
}

impl Deref for Heap {
    type Target = Tables;

    #[inline]
    fn deref(&self) -> &Tables {
        &self.tables
    }
}

impl Heap {
    /// A description of the file that carries no lock, so that probes through it see every member's.
    pub(super) fn file(&self) -> Result<BorrowedFd<'_>> {
        self.mapping.file().get()
    }

    /// What another process needs to join: the file, then the two ends of the parking socket.
    pub fn descriptors(&self) -> Result<[BorrowedFd<'_>; 3]> {
        Ok([self.file()?, self.parking.sender.get()?, self.parking.receiver.get()?])
    }

    /// Whether this process is a member. A child whose parent could not register it is not.
    pub(crate) fn is_joined(&self) -> bool {
        self.serial.load(Relaxed) != 0
    }

    /// Has an allocation that waits for room call `shrink` now and then, as Linux calls a shrinker.
    /// It frees what the heap's user keeps in its own blocks and no longer needs. The janitor calls it too,
    /// after a process has ended.
    pub(crate) fn set_shrinker(&self, shrink: fn(&Self)) {
        *self.shrinker.lock() = Some(shrink);
    }

    /// A further shared mapping of the huge pages that `bytes` lie in. One that was cut would take 512
    /// page faults to map, and not one.
    pub(crate) fn map_again(&self, bytes: Range<u64>) -> Result<Mapping> {
        let around = bytes.start / HUGE_PAGE * HUGE_PAGE..bytes.end.next_multiple_of(HUGE_PAGE);
        Mapping::new(self.file()?, around, Access::Shared)
    }

    pub(super) fn populate(&self, range: Range<u64>) -> Result<()> {
        populate(self, range)
    }

    /// Backs the pages that a structure lies in.
    pub(super) fn populate_under<T>(&self, value: &T) -> Result<()> {
        let start = self.offset_of(value);
        self.populate(start..start + size_of::<T>() as u64)
    }
}

/// Backs the mapped pages of a range with memory, so that touching it cannot raise SIGBUS.
pub(super) fn populate(region: &Region, range: Range<u64>) -> Result<()> {
    let range = range.start / page_size() * page_size()..range.end.next_multiple_of(page_size());
    let populate = if range.end - range.start >= LARGE_BLOCK {
        pages::populate_large
    } else {
        Mapping::populate
    };
    let result = match populate(&region.mapping, range.clone()) {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            match region.mapping.file().get() {
                Ok(file) => memfd::allocate(file, range.clone()),
                Err(_closed) => region.mapping.populate_one_by_one(range.clone()),
            }
        }
        other => other,
    };
    result.map_err(|error| {
        Error::OutOfMemory(format!(
            "the system refused {} of shared memory ({error}): free some memory, or lower \
             TENSORHOP_BUDGET so that senders wait sooner",
            bytes(range.end - range.start)
        ))
    })
}
