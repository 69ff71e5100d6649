//! Making and joining heaps, and choosing the one in which this process makes new things.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::alloc::arena_choice::NO_ARENA;
use super::alloc::trimming;
use super::copies::received;
use super::descriptors::socket_pair::SocketPair;
use super::layout::MAX_ARENAS;
use super::members::{exit, fork};
use super::state::{FILE_NAME, Heap, populate};
use super::tables::Tables;
use super::{joined, upkeep};
use crate::deadline::Deadline;
use crate::error::{During, Error, Result};
use crate::sys::descriptors;
use crate::sys::fork::{Gate, Guarded};
use crate::sys::kept::Kept;
use crate::sys::limits::machine_memory;
use crate::sys::mapping::Access;
use crate::sys::{self, cgroup, memfd};

const BUDGET_VARIABLE: &str = "TENSORHOP_BUDGET";

static HOME: Guarded<Option<Arc<Heap>>> = Guarded::new(None);

impl Heap {
    /// Makes a heap that commits at most `budget` bytes of data, or less under `ulimit -f`.
    pub(crate) fn create(budget: u64) -> Result<Arc<Self>> {
        let file = Kept::new(memfd::create(FILE_NAME).during("create the heap")?)?;
        let tables = Tables::create(file, budget, populate)?;
        tables.header().id.init(sys::random().during("draw a random number")?);
        Self::enter(tables, SocketPair::new()?, &Deadline::after(None))
    }

    /// Joins the heap that another process's [`descriptors`](Self::descriptors) stand for.
    pub(crate) fn join(fds: Vec<OwnedFd>, deadline: &Deadline<'_>) -> Result<Arc<Self>> {
        let Ok([given, sender, receiver]) = <[OwnedFd; 3]>::try_from(fds) else {
            return Err(Error::Corrupt("a heap came without its descriptors"));
        };
        // The given description may carry a proxy's lock, which a mapping would keep alive.
        let file = descriptors::reopen(given.as_fd())?;
        let tables = Tables::open(Kept::new(file)?, Access::Shared)?;
        if let Some(known) = joined::find(tables.id()) {
            return Ok(known);
        }
        Self::enter(tables, SocketPair::from_ends(sender, receiver)?, deadline)
    }

    fn enter(tables: Tables, parking: SocketPair, deadline: &Deadline<'_>) -> Result<Arc<Self>> {
        // A process that only receives must also know of a limit by its first release.
        cgroup::limit();
        exit::watch();
        received::watch_forks();
        sys::fork::register(&trimming::HOOKS);
        let heap = Arc::new_cyclic(|this| Self {
            tables,
            this: this.clone(),
            parking,
            doorbells: Guarded::default(),
            serial: 0.into(),
            seat: usize::MAX.into(),
            presence: Guarded::default(),
            own_arena: NO_ARENA.into(),
            local_holds: Guarded::default(),
            views: Guarded::new([const { None }; MAX_ARENAS]),
            overlays: Guarded::default(),
            punches_at_unmap: 0.into(),
            punches_at_invalidation: 0.into(),
            warm_history: Default::default(),
            chore: &upkeep::CHORE,
            wants_reaping: false.into(),
            shrinker: Guarded::default(),
            endings_at_shrink: 0.into(),
        });
        {
            // A fork in between would copy the description, and keep this process's byte locked.
            let _gate = Gate::enter();
            heap.take_serial()?;
            fork::watch(&heap);
        }
        heap.take_own_seat(deadline)?;
        Ok(joined::admit(heap))
    }
}

/// The heap for new queues and tensors. The first call makes it, unless one was inherited.
pub fn home() -> Result<Arc<Heap>> {
    // A child that could not be registered can make nothing in the one that it inherited.
    if let Some(heap) = HOME.lock().clone().filter(|heap| heap.is_joined()) {
        return Ok(heap);
    }
    let heap = Heap::create(budget()?)?;
    let mut home = HOME.lock();
    let _inherited = home.take_if(|heap| !heap.is_joined());
    Ok(home.get_or_insert(heap).clone())
}

/// The same, for something that other processes are to get. If this one has closed the heap's
/// descriptors, as a daemon does, no child could join that any more, so this makes a new home.
pub fn home_to_share() -> Result<Arc<Heap>> {
    let heap = home()?;
    if heap.descriptors().is_ok() {
        return Ok(heap);
    }
    let _closed = HOME.lock().take_if(|home| Arc::ptr_eq(home, &heap));
    home()
}

/// The same, if there is one already.
pub fn existing_home() -> Option<Arc<Heap>> {
    HOME.lock().clone()
}

pub(crate) fn is_home(heap: &Arc<Heap>) -> bool {
    HOME.lock().as_ref().is_some_and(|home| Arc::ptr_eq(home, heap))
}

/// Joins a heap that the parent passed down. It becomes the home if there is none yet, or if it
/// is the one that the `family` shares.
pub fn inherit(fds: Vec<OwnedFd>, family: bool, deadline: &Deadline<'_>) -> Result<Arc<Heap>> {
    let heap = Heap::join(fds, deadline)?;
    let mut home = HOME.lock();
    if family || home.is_none() {
        *home = Some(heap.clone());
    }
    Ok(heap)
}

/// The budget that a new heap would get.
pub fn budget() -> Result<u64> {
    let text = std::env::var_os(BUDGET_VARIABLE).unwrap_or_default();
    let size = text.as_encoded_bytes().trim_ascii();
    if size.is_empty() {
        return Ok(cgroup::limit().unwrap_or_else(machine_memory) / 4 * 3);
    }
    let parsed = parse_size::parse_size(size).ok();
    parsed.filter(|&budget| budget >= 1 << 20).ok_or_else(|| {
        Error::Invalid(format!(
            "{BUDGET_VARIABLE} is {text:?}: set it to a size of at least 1MiB, such as 512MiB or 8GiB"
        ))
    })
}
