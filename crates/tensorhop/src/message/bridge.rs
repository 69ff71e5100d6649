//! Sending a shared tensor through a channel of another heap.
//!
//! A bridge is a block of the channel's heap, which such messages hold. Parked under it are the
//! far heap's descriptors, one of which is a proxy member's. That proxy holds the tensors, each for
//! as long as its message exists. When the bridge dies the descriptor is closed, and the proxy is
//! reaped like any dead member, so nothing depends on the sender.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::Kind;
use crate::heap::layout::{BlockId, arena_of_hold};
use crate::heap::{BATCH, Heap, Hold, joined};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::fields::U64;
use crate::sys::{self, fork::PerProcess, janitor::Chore};

/// Its view is the far heap's id.
const BRIDGE: Kind = Kind::new(9, 0);
/// Bridges, and heaps joined through one, are kept this long for the next message.
const IDLE_MS: u64 = 2000;
/// The most heaps that are kept so, since each takes three descriptors.
const MAX_VISITED: usize = 8;

pub(crate) struct Bridge {
    pub(crate) hold: Hold,
    far: Arc<Heap>,
    /// The owner word of the proxy's holds.
    proxy: u32,
    /// Those holds' records, oldest first, each with the message that it is for.
    kept: Mutex<VecDeque<(u32, BlockId)>>,
    used_at: AtomicU64,
}

#[derive(Default)]
struct Cache {
    bridges: Vec<Arc<Bridge>>,
    visited: Vec<(Arc<Heap>, u64)>,
}

static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new();

static CHORE: Chore = Chore::new(|| {
    let (now, bridges) = (sys::millis(), sys::lock(CACHE.get()).bridges.clone());
    let is_spent = |bridge: &Arc<Bridge>| {
        bridge.sweep(true, &Deadline::immediate()).or_report(NOT_FREED) == Some(0)
    };
    let spent: Vec<_> = bridges.into_iter().filter(is_spent).collect();
    let mut cache = sys::lock(CACHE.get());
    cache.bridges.retain(|b| {
        now < b.used_at.load(Relaxed) + IDLE_MS || !spent.iter().any(|s| Arc::ptr_eq(s, b))
    });
    cache.visited.retain(|(_, used_at)| now < used_at + IDLE_MS);
    !cache.bridges.is_empty() || !cache.visited.is_empty()
});

/// This process's bridge from `near` to `far`.
pub(crate) fn between(
    near: &Arc<Heap>,
    far: &Arc<Heap>,
    deadline: &Deadline<'_>,
) -> Result<Arc<Bridge>> {
    let joins = |bridge: &&Arc<Bridge>| {
        Arc::ptr_eq(bridge.hold.heap(), near) && Arc::ptr_eq(&bridge.far, far)
    };
    if let Some(bridge) = sys::lock(CACHE.get()).bridges.iter().find(joins) {
        bridge.used_at.store(sys::millis(), Relaxed);
        return Ok(bridge.clone());
    }
    let (proxy, hold) = (far.proxy(deadline)?, near.allocate_bare(BRIDGE, deadline)?);
    hold.block().view::<U64>().init(far.id());
    hold.keep_from_children();
    let [_, sender, receiver] = far.descriptors()?;
    near.park(hold.id(), &[proxy.description.as_fd(), sender, receiver], deadline)?;
    let bridge = Arc::new(Bridge {
        hold,
        far: far.clone(),
        proxy: proxy.owner(),
        kept: Mutex::default(),
        used_at: sys::millis().into(),
    });
    sys::lock(CACHE.get()).bridges.push(bridge.clone());
    CHORE.request();
    Ok(bridge)
}

impl Bridge {
    /// Holds a block of the far heap for as long as `message` exists in the near one.
    pub(crate) fn keep(
        &self,
        block: &Hold,
        message: BlockId,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        self.sweep(false, deadline)?;
        let mut txn = block.begin(deadline)?;
        let record = txn.attach(self.proxy, block.index())?;
        txn.commit();
        drop(txn);
        sys::lock(&self.kept).push_back((record, message));
        Ok(())
    }

    /// Drops the holds of messages that are gone: the oldest, or `thoroughly` all. Returns how
    /// many are left.
    fn sweep(&self, thoroughly: bool, deadline: &Deadline<'_>) -> Result<usize> {
        let count = sys::lock(&self.kept).len();
        for _ in 0..count {
            let Some((record, message)) = sys::lock(&self.kept).pop_front() else { break };
            match self.release_if_gone(record, message, deadline) {
                Ok(true) => {}
                Ok(false) if thoroughly => sys::lock(&self.kept).push_back((record, message)),
                stopped => {
                    sys::lock(&self.kept).push_front((record, message));
                    stopped?;
                    break;
                }
            }
        }
        Ok(sys::lock(&self.kept).len())
    }

    fn release_if_gone(
        &self,
        record: u32,
        message: BlockId,
        deadline: &Deadline<'_>,
    ) -> Result<bool> {
        // A message that was being freed comes back if the process doing that is killed.
        if !self.hold.heap().is_freed_for_good(message) {
            return Ok(false);
        }
        let mut txn = self.far.begin(arena_of_hold(record), deadline)?;
        if self.far.hold(record)?.owner.get() == self.proxy {
            txn.detach(record)?;
            txn.free_dying(BATCH)?;
        }
        Ok(true)
    }
}

/// Holds a block on the far side of a bridge that came in a message.
pub(crate) fn cross(bridge: &Hold, block: BlockId, deadline: &Deadline<'_>) -> Result<Hold> {
    bridge.check_kind(BRIDGE)?;
    let far = match joined::find(bridge.block().view::<U64>().get()) {
        Some(far) => far,
        None => Heap::join(bridge.heap().fetch(bridge.id(), deadline)?, deadline)?,
    };
    let _left = {
        let visited = &mut sys::lock(CACHE.get()).visited;
        visited.retain(|(heap, _)| !Arc::ptr_eq(heap, &far));
        visited.push((far.clone(), sys::millis()));
        (visited.len() > MAX_VISITED).then(|| visited.remove(0))
    };
    CHORE.request();
    far.hold_by_id(block, deadline)?.ok_or(Error::Corrupt("a message names a block that is gone"))
}
