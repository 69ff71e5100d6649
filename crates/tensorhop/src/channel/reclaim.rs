//! Freeing what the dead have left inside channels, which the heap's reaper knows nothing of.

use super::base::{Channel, SERVICE, STORE, TOPIC};
use super::{service, store, topic};
use crate::error::Result;
use crate::heap::layout::BlockId;
use crate::heap::{Heap, Hold};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;

fn reclaim(channel: &Hold) -> Result<()> {
    match channel.block().kind() {
        SERVICE => service::handle::prune(channel),
        STORE => store::pins::collect(channel).map(drop),
        TOPIC => topic::trimming::reclaim(channel),
        _ => Ok(()),
    }
}

/// Does that for every channel of a heap. It goes through all blocks, so it is for a census, a shortage
/// or the end of a process.
pub(crate) fn in_all_channels(heap: &Heap) {
    for (index, block) in
        heap.blocks().filter(|(_, it)| matches!(it.kind(), SERVICE | STORE | TOPIC))
    {
        let held = heap.hold_by_id(BlockId::of(index, block), Wait::BARELY);
        held.and_then(|held| held.as_ref().map_or(Ok(()), reclaim)).or_report(NOT_FREED);
    }
}

impl Channel {
    /// Frees what the dead held in it and in its heap, for a process that makes no other call.
    pub fn tidy(&self) {
        self.heap().tidy().or_report(NOT_FREED);
        reclaim(self.hold()).or_report(NOT_FREED);
    }
}
