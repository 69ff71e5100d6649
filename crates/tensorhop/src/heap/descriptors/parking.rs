//! Descriptors that outlive the process that made them, with no daemon.
//!
//! They are parked on a [`SocketPair`] of which every member has both ends, one record to each block that
//! needs any. A pair holds only about 400 records on most machines, and searching it takes time. So
//! past `IN_FIRST_PAIR`, records go to further pairs, whose ends are parked on the first.

use std::collections::HashSet;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::socket_pair::{OVERFLOW_PAIRS, SocketPair, borrow_all};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::layout::{BlockId, arena_of_block};
use crate::heap::state::Heap;
use crate::shm::txn::{Locked, Wait};

const IN_FIRST_PAIR: usize = 128;

/// An id that is no block's, for a record that lasts as long as the heap. The first are the socket pairs'.
pub(super) fn lasting_id(number: u32) -> BlockId {
    BlockId(u64::from(number) << 32)
}

fn pair_id(record: BlockId) -> BlockId {
    lasting_id(record.index() % OVERFLOW_PAIRS)
}

impl Heap {
    /// Parks descriptors for as long as the block `id` exists.
    pub(crate) fn park(
        &self,
        id: BlockId,
        fds: &[BorrowedFd<'_>],
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let _locked = self.lock_parking(deadline)?;
        self.park_locked(id, fds)
    }

    /// The descriptors parked for `id`. If there are none yet, `offered` become those.
    pub(crate) fn fetch_or_park(
        &self,
        id: BlockId,
        offered: Vec<OwnedFd>,
        deadline: &Deadline<'_>,
    ) -> Result<Vec<OwnedFd>> {
        let _locked = self.lock_parking(deadline)?;
        let may_be_there = id.index() == 0 || self.block(id.index())?.has_parked.get() != 0;
        if may_be_there && let Some(parked) = self.find(id)? {
            return Ok(parked);
        }
        self.park_locked(id, &borrow_all(&offered))?;
        Ok(offered)
    }

    /// The descriptors parked for a block that the caller holds.
    pub(crate) fn fetch(&self, id: BlockId, deadline: &Deadline<'_>) -> Result<Vec<OwnedFd>> {
        let _locked = self.lock_parking(deadline)?;
        self.find(id)?.ok_or(Error::Corrupt("a parked descriptor is missing"))
    }

    /// Closes the descriptors of blocks that have died.
    pub(crate) fn prune_parked(&self, deadline: &Deadline<'_>) -> Result<()> {
        self.lock_parking(deadline).and_then(|_locked| self.prune_locked())
    }

    fn lock_parking(&self, deadline: &Deadline<'_>) -> Result<Locked<'_>> {
        let locked = Locked::acquire(&self.header().parking_lock, self, deadline.into())?;
        if locked.dead_owner.is_some() {
            self.header().parking_is_stale.init(1);
        }
        Ok(locked)
    }

    fn park_locked(&self, id: BlockId, fds: &[BorrowedFd<'_>]) -> Result<()> {
        if id.index() == 0 {
            return self.parking.add(id, fds);
        }
        if self.header().parking_is_stale.get() != 0 {
            self.prune_locked()?;
        }
        self.block(id.index())?.has_parked.init(1);
        if self.parking.len()? < IN_FIRST_PAIR {
            return self.parking.add(id, fds);
        }
        if let Some(pair) = self.pair(pair_id(id))? {
            return pair.add(id, fds);
        }
        let pair = SocketPair::new()?;
        self.parking.add(pair_id(id), &[pair.sender.get()?, pair.receiver.get()?])?;
        pair.add(id, fds)
    }

    fn search(
        &self,
        pair: &SocketPair,
        wanted: Option<BlockId>,
    ) -> Result<(Option<Vec<OwnedFd>>, HashSet<BlockId>)> {
        pair.search(wanted, |id| {
            if id.index() == 0 || self.exists(id) {
                return Ok(true);
            }
            // A block can look dead in a step that is then undone, so confirm under the lock.
            match self.begin(arena_of_block(id.index()), Wait::BARELY) {
                Err(Error::Stalled) => {
                    self.header().parking_is_stale.init(1);
                    Ok(true)
                }
                other => other.map(|_txn| self.exists(id)),
            }
        })
    }

    fn pair(&self, id: BlockId) -> Result<Option<SocketPair>> {
        let Some(ends) = self.search(&self.parking, Some(id))?.0 else { return Ok(None) };
        let Ok([sender, receiver]) = <[OwnedFd; 2]>::try_from(ends) else {
            return Err(Error::Corrupt("a parked descriptor is missing"));
        };
        SocketPair::from_ends(sender, receiver).map(Some)
    }

    fn find(&self, id: BlockId) -> Result<Option<Vec<OwnedFd>>> {
        let (found, seen) = self.search(&self.parking, Some(id))?;
        if found.is_some() || !seen.contains(&pair_id(id)) {
            return Ok(found);
        }
        let Some(pair) = self.pair(pair_id(id))? else { return Ok(None) };
        Ok(self.search(&pair, Some(id))?.0)
    }

    fn prune_locked(&self) -> Result<()> {
        let stale = &self.header().parking_is_stale;
        stale.init(0);
        let prune = || {
            let (_, seen) = self.search(&self.parking, None)?;
            for id in (0..OVERFLOW_PAIRS).map(lasting_id).filter(|id| seen.contains(id)) {
                self.pair(id)?.map(|pair| self.search(&pair, None)).transpose()?;
            }
            Ok(())
        };
        prune().inspect_err(|_| stale.init(1))
    }
}
