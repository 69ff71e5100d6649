//! Freeing what the dead have left inside blocks whose insides the heap does not know, such as a
//! store's values that a dead reader had pinned. The user of such a kind says how.

use std::sync::OnceLock;

use crate::error::Result;
use crate::heap::holds::hold::Hold;
use crate::heap::kind::NEEDS_TIDYING;
use crate::heap::layout::BlockId;
use crate::heap::state::Heap;
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;

/// A process that has never had a channel leaves them to those that do.
pub(crate) static HOW: OnceLock<fn(&Hold) -> Result<()>> = OnceLock::new();

impl Heap {
    /// It goes through all blocks, so it is for a census or a shortage.
    pub(crate) fn tidy_insides(&self) {
        let Some(tidy) = HOW.get() else { return };
        for (index, block) in self.blocks().filter(|(_, block)| block.kind().has(NEEDS_TIDYING)) {
            let held = self.hold_by_id(BlockId::of(index, block), Wait::BARELY);
            held.and_then(|held| held.as_ref().map_or(Ok(()), tidy)).or_report(NOT_FREED);
        }
    }
}
