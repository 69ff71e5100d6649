//! Which arena a process allocates in.
//!
//! Each process that allocates has an arena to itself, as far as they go round. Only it and those
//! who free its blocks then take that lock, so unrelated streams share no lock and no cache line.
//! One that finds its arena's lock stuck moves to another. Arena 0 has no tenant: it is for large
//! blocks, and for what does not fit elsewhere.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::layout::BLOCK_BITS;
use crate::heap::state::Heap;
use crate::heap::txn::ArenaTxn;
use crate::shm::txn::Wait;

pub(in crate::heap) const NO_ARENA: usize = usize::MAX;
pub(super) const COMMON_ARENA: usize = 0;
/// Longer than a running owner keeps a lock, and long enough to find that one has died.
pub(in crate::heap) const BEFORE_GOING_ELSEWHERE: Wait<'_> = Wait::For(Duration::from_millis(4));

impl ArenaTxn<'_> {
    /// Whether new blocks should go to the common arena, to leave this table's room to holds: each
    /// forked child needs one on every block. A table that `ulimit -v` has made small leaves more.
    #[inline]
    pub(super) fn has_enough_blocks(&self) -> bool {
        let capacity = self.heap.capacity(self.number);
        let most = if capacity == 1 << BLOCK_BITS { capacity / 16 } else { capacity / 256 };
        self.arena.spare_block.get() == 0
            && self.number != COMMON_ARENA
            && u64::from(self.arena.block_count.get()) >= most
    }
}

impl Heap {
    /// Gives pages to the arenas up to this one. Nobody looks at those that are not in use.
    fn bring_into_use(&self, number: usize) -> Result<()> {
        let used = &self.header().arenas_used;
        for fresh in used.get() as usize..=number {
            self.populate_under(self.arena(fresh)?)?;
            used.0.fetch_max(fresh as u32 + 1, AcqRel);
        }
        Ok(())
    }

    /// Begins a transaction that allocates in any arena, after freeing what waits to be freed there.
    #[inline]
    pub(super) fn begin_allocating(&self, number: usize, wait: Wait<'_>) -> Result<ArenaTxn<'_>> {
        self.bring_into_use(number)?;
        let mut txn = self.begin(number, wait)?;
        txn.format_if_new()?;
        txn.free_dropped()?;
        // An allocation takes no other arena's lock to release those.
        if txn.has_passed_on {
            self.chore.request();
        }
        Ok(txn)
    }

    /// Begins one in this process's own arena. It waits only if no arena's lock is free.
    #[inline]
    pub(crate) fn begin_in_own_arena(&self, deadline: &Deadline<'_>) -> Result<ArenaTxn<'_>> {
        let stuck = self.own_arena.load(Relaxed);
        if stuck != NO_ARENA {
            match self.begin_allocating(stuck, BEFORE_GOING_ELSEWHERE) {
                Err(Error::Stalled) => {}
                Ok(txn) if txn.has_enough_blocks() => {
                    drop(txn);
                    return self.begin_allocating(COMMON_ARENA, deadline.into());
                }
                other => return other,
            }
        }
        let chosen = self.choose_arena(stuck)?;
        self.own_arena.store(chosen, Relaxed);
        self.begin_allocating(chosen, deadline.into())
    }

    #[cold]
    fn choose_arena(&self, stuck: usize) -> Result<usize> {
        let (serial, count) = (self.serial()?, self.arena_count());
        if count == 1 {
            return Ok(COMMON_ARENA);
        }
        if let Ok(left) = self.arena(stuck) {
            let _ = left.tenant.0.compare_exchange(serial, 0, Relaxed, Relaxed);
        }
        loop {
            let used = self.arenas().count().max(1);
            let others = self.arenas().skip(1).filter(|&(number, _)| number != stuck);
            let mut usable: Vec<_> = others.filter(|(_, arena)| arena.lock.is_free()).collect();
            // Fresh pages are slow, so a worker takes over the memory of one that has ended.
            usable.sort_by_cached_key(|(_, arena)| std::cmp::Reverse(arena.warm.free.get()));
            for &(number, arena) in &usable {
                let tenant = arena.tenant.get();
                if (tenant == 0 || tenant == serial || !self.is_alive(tenant))
                    && arena.tenant.0.compare_exchange(tenant, serial, Relaxed, Relaxed).is_ok()
                {
                    return Ok(number);
                }
            }
            if used == count {
                usable.sort_unstable_by_key(|&(number, _)| number);
                let shared = usable.get(serial as usize % usable.len().max(1));
                return Ok(shared.map_or(COMMON_ARENA, |&(number, _)| number));
            }
            self.bring_into_use(used)?;
        }
    }
}
