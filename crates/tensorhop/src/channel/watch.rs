//! Awaiting any number of channels through one descriptor.
//!
//! A watcher sets its [doorbell](crate::heap::descriptors::doorbells)'s bit in a channel, and tries its operation.
//! The next change clears the bits, counts a ring, and rings those doorbells. The watcher then
//! compares its channels' counts to see which have changed.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};

use crate::deadline::Deadline;
use crate::error::{Error, Result, unless_stalled};
use crate::heap::descriptors::doorbells::take_ring;
use crate::heap::holds::list::Side;
use crate::heap::{Heap, Hold};
use crate::shm::fields::U32;
use crate::sys::kept::Kept;

#[repr(C)]
pub(crate) struct Watchers {
    /// Set for good under the channel's lock, so that a channel that nobody awaits needs no fence.
    pub(super) ever: U32,
    doorbells: U32,
    rings: U32,
}

impl Watchers {
    /// Follows a change.
    pub(super) fn wake(&self, heap: &Heap) {
        // Pairs with the fence in `arm`: either this sees the bit, or the watcher sees the change.
        fence(SeqCst);
        if self.doorbells.get() != 0 {
            let doorbells = self.doorbells.0.swap(0, SeqCst);
            self.rings.0.fetch_add(1, SeqCst);
            heap.ring(doorbells);
        }
    }
}

struct Armed {
    _channel: Hold,
    /// The offset of its count of rings, and that count when it was armed.
    rings_at: u64,
    rings: u32,
}

/// A descriptor that becomes readable when one of a heap's armed channels may have changed.
pub struct Watch {
    heap: Arc<Heap>,
    epoll: Kept,
    doorbell: u32,
    armed: HashMap<u64, Armed>,
}

impl Watch {
    /// Makes one for the channels of `heap`.
    pub fn new(heap: Arc<Heap>, deadline: &Deadline<'_>) -> Result<Self> {
        let (epoll, doorbell) = heap.listen(0, deadline)?;
        Ok(Self { heap, epoll, doorbell, armed: HashMap::new() })
    }

    /// The descriptor, for an event loop.
    pub fn fd(&self) -> RawFd {
        self.epoll.number()
    }

    pub(super) fn arm(&mut self, key: u64, channel: &Hold, watchers: &Watchers) -> Result<()> {
        if !Arc::ptr_eq(&self.heap, channel.heap()) {
            return Err(Error::Invalid("a watch serves the channels of one heap".into()));
        }
        if watchers.ever.get() == 0 {
            // If its lock is stuck, the caller's timer brings it here again.
            let txn = channel.begin_list(Side::Removing, &Deadline::immediate());
            unless_stalled(txn.map(|_txn| watchers.ever.init(1)))?;
        }
        // An entry that is there keeps its count: another task may have missed a change since.
        self.armed.entry(key).or_insert_with(|| Armed {
            _channel: channel.clone(),
            rings_at: self.heap.offset_of(&watchers.rings),
            rings: watchers.rings.0.load(SeqCst),
        });
        watchers.doorbells.0.fetch_or(self.doorbell, SeqCst);
        fence(SeqCst);
        self.heap.before_sleep();
        Ok(())
    }

    /// Forgets the channel that was armed under `key`.
    pub fn disarm(&mut self, key: u64) {
        self.armed.remove(&key);
    }

    /// Makes the descriptor unreadable again, disarms the channels that have changed, and returns
    /// their keys.
    pub fn take_changed(&mut self) -> Vec<u64> {
        take_ring(&self.epoll);
        let is_same = |armed: &Armed| {
            self.heap.at::<U32>(armed.rings_at).is_ok_and(|now| now.0.load(SeqCst) == armed.rings)
        };
        self.armed.extract_if(|_, armed| !is_same(armed)).map(|(key, _)| key).collect()
    }
}
