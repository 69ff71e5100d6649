//! Transactions on one arena.
//!
//! No thread has two of the heap's locks at once, other than an arena's inside the parking lock. A
//! job that spans arenas is a series of steps, and between them this process owns what is on the
//! way, so that its death loses nothing.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;

use super::alloc::trimming::TrimAfterwards;
use super::kind::Kind;
use super::layout::Arena;
use super::state::Heap;
use crate::error::Result;
use crate::shm::txn::{Txn, Wait};

pub(crate) struct ArenaTxn<'a> {
    pub(crate) heap: &'a Heap,
    pub(super) arena: &'a Arena,
    pub(super) number: usize,
    /// Whether it has given this process holds in other arenas to release.
    pub(super) has_passed_on: bool,
    txn: Txn<'a>,
    /// Declared last, so that it is dropped once the lock is free.
    trim_afterwards: TrimAfterwards<'a>,
}

impl Heap {
    /// Begins a transaction on an arena that is in use.
    #[inline]
    pub(crate) fn begin<'w>(
        &self,
        number: usize,
        wait: impl Into<Wait<'w>>,
    ) -> Result<ArenaTxn<'_>> {
        let arena = self.arena(number)?;
        let side = usize::from(number != self.own_arena.load(Relaxed));
        let txn = Txn::begin(self, &arena.lock, &arena.logs, side, wait.into())?;
        self.map_records(number)?;
        let trim_afterwards = TrimAfterwards::new(self, number, arena);
        Ok(ArenaTxn { heap: self, arena, number, has_passed_on: false, txn, trim_afterwards })
    }
}

impl ArenaTxn<'_> {
    /// Gives an arena that has never been used its one cold extent, which is then its first record.
    pub(super) fn format_if_new(&mut self) -> Result<()> {
        if self.arena.block_count.get() == 0 {
            self.first_extent(&self.arena.cold, Kind::COLD, 0, self.heap.data_of(self.number)?)?;
            self.commit();
        }
        Ok(())
    }
}

impl<'a> Deref for ArenaTxn<'a> {
    type Target = Txn<'a>;

    #[inline]
    fn deref(&self) -> &Txn<'a> {
        &self.txn
    }
}

impl DerefMut for ArenaTxn<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.txn
    }
}

impl Drop for ArenaTxn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.txn.roll_back();
        self.arena.claimed.init(self.arena.committed.get());
        self.trim_afterwards.note_freed();
    }
}
