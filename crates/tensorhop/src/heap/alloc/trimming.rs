//! Under a cgroup's limit, giving freed memory back before the call that freed it returns.
//!
//! The kernel cannot take warm pages, so a program that drops tensors and at once allocates as
//! much privately would be killed before the janitor came. So a transaction that frees memory is
//! followed, on its thread and outside the lock, by a trim of what exceeds an allowance.
//!
//! The allowance is a share of the least headroom seen since the heap last grew. It is the least,
//! because each trim adds headroom: a long run of small releases would otherwise keep more than
//! the program had to spare before them. Growth shows that the pages are wanted, and starts afresh.
//!
//! Destructors come here, so the lock is waited for only for a moment, and then the janitor does
//! the rest.
//! The steps are those of any trim, and a death between them leaves the same.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::layout::Arena;
use crate::heap::state::Heap;
use crate::shm::txn::Wait;
use crate::sys::fork::{Hooks, PerProcess};
use crate::sys::{self, cgroup};

/// Warm memory that is never trimmed.
pub(in crate::heap) const KEPT_WARM: u64 = 4 << 20;
const MOMENT: Wait<'_> = Wait::For(Duration::from_millis(20));
/// One part in this many of the headroom may stay warm.
const SHARE: u64 = 4;
/// Warm memory must rise by this much to matter. A stream of small messages takes what it frees,
/// and never gets there.
const RISE: u64 = 4 << 20;
/// How long an allowance is believed, so that a stream of large messages seldom reads a file.
const BELIEVED_FOR_MS: u64 = 20;

/// How many threads of this process are shedding.
static AT_WORK: PerProcess<AtomicU32> = PerProcess::new();

thread_local! {
    /// Set while this thread sheds, which takes transactions of its own, and while it forks, when
    /// its holds must stay as they were copied for the child.
    static IS_BARRED: Cell<bool> = const { Cell::new(false) };
}

/// To be registered before any hook that makes a transaction.
pub(in crate::heap) static HOOKS: Hooks = Hooks {
    prepare: || IS_BARRED.set(true),
    parent: || IS_BARRED.set(false),
    child: || IS_BARRED.set(false),
};

/// Runs `work`, which frees memory only to take it again at once.
pub(super) fn barred<T>(work: impl FnOnce() -> T) -> T {
    let was_barred = IS_BARRED.replace(true);
    let outcome = work();
    IS_BARRED.set(was_barred);
    outcome
}

/// Whether a thread is shedding. The janitor then keeps away: if it took the lock, that thread
/// would return before the memory has.
pub(in crate::heap) fn is_under_way() -> bool {
    AT_WORK.get().load(Relaxed) != 0
}

/// The part of a transaction that sheds, when it is dropped after the lock.
pub(in crate::heap) struct TrimAfterwards<'a> {
    heap: &'a Heap,
    number: usize,
    arena: &'a Arena,
    /// The warm bytes and the head of the dying list as they were at the start.
    before: (u64, u32),
    has_freed: bool,
    is_due: bool,
}

impl<'a> TrimAfterwards<'a> {
    #[inline]
    pub(in crate::heap) fn new(heap: &'a Heap, number: usize, arena: &'a Arena) -> Self {
        let before = (arena.warm.free.get(), arena.dying.get());
        Self { heap, number, arena, before, has_freed: false, is_due: false }
    }

    /// Notes what the transaction did. The lock must still be held, so that it is nobody else's.
    #[inline]
    pub(in crate::heap) fn note_freed(&mut self) {
        let (warm_before, dying_before) = self.before;
        let (warm, dying) = (self.arena.warm.free.get(), self.arena.dying.get());
        self.has_freed = warm > warm_before;
        if cgroup::is_limited() {
            let lowest = &self.heap.warm_history.low_water[self.number];
            let low_water = lowest.load(Relaxed).min(warm_before).min(warm);
            lowest.store(low_water, Relaxed);
            let has_more_to_free = dying != 0 && (self.has_freed || dying != dying_before);
            self.is_due = has_more_to_free || self.has_freed && warm - low_water >= RISE;
        }
    }
}

impl Drop for TrimAfterwards<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_due {
            self.heap.shed_after_release(self.arena);
        }
        if self.has_freed {
            self.heap.watch_if_large();
        }
    }
}

impl Heap {
    #[cold]
    fn shed_after_release(&self, arena: &Arena) {
        let history = &self.warm_history;
        let is_allowed = arena.dying.get() == 0
            && self.warm() <= history.allowance.load(Relaxed)
            && sys::millis().abs_diff(history.looked_at.load(Relaxed)) < BELIEVED_FOR_MS;
        if !is_allowed && self.shed().is_err() {
            self.chore.request();
        }
    }

    /// Gives back the warm memory that the cgroup has no room for.
    pub(in crate::heap) fn shed(&self) -> Result<()> {
        if IS_BARRED.replace(true) {
            return Ok(());
        }
        AT_WORK.get().fetch_add(1, Relaxed);
        let result = self.trim_to_allowance();
        AT_WORK.get().fetch_sub(1, Relaxed);
        IS_BARRED.set(false);
        result
    }

    fn trim_to_allowance(&self) -> Result<()> {
        // A dropped queue frees only its first messages in the transaction that releases it.
        let freed = self.free_everything(MOMENT);
        if let Some(allowance) = self.renew_allowance() {
            self.trim(self.warm().saturating_sub(allowance), MOMENT, &Deadline::immediate())?;
        }
        for (number, arena) in self.arenas() {
            self.warm_history.low_water[number].store(arena.warm.free.get(), Relaxed);
        }
        freed
    }

    /// Looks at the cgroup, and says how much may stay warm. `None` where there is no limit.
    fn renew_allowance(&self) -> Option<u64> {
        let warm_history = &self.warm_history;
        let mut allowance = (cgroup::headroom()? / SHARE).max(KEPT_WARM);
        // Read in this order, a trim by somebody else cannot pass for growth.
        let grown = self.returned().1.saturating_add(self.committed());
        if grown <= warm_history.grown.fetch_max(grown, Relaxed) {
            allowance = allowance.min(warm_history.allowance.load(Relaxed));
        }
        warm_history.allowance.store(allowance, Relaxed);
        warm_history.looked_at.store(sys::millis(), Relaxed);
        Some(allowance)
    }
}
