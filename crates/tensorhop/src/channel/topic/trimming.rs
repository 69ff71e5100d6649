//! Freeing the messages that no subscription needs, and closing the subscriptions of the dead.

use std::time::Duration;

use smallvec::SmallVec;

use super::layout::TopicState;
use crate::channel::base::{Channel, ChannelKind};
use crate::error::Result;
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::{BATCH, Hold};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;
use crate::sys;

/// How often a topic's users look for dead subscribers, all of them together.
pub(super) const PROBE_PERIOD: Duration = Duration::from_millis(40);
/// Long enough to take the lock from a dead owner. What a stopped one holds up is done at a later probe.
const BRIEFLY: Wait<'_> = Wait::For(Duration::from_millis(4));

/// Messages that have left the list. Drop them only after the lock.
pub(super) type Unneeded = SmallVec<[Hold; 1]>;

/// Takes a batch of the messages that nobody needs out of the list.
#[inline]
pub(super) fn unlist(state: &TopicState, txn: &mut ListTxn<'_>) -> Unneeded {
    let mut unneeded = Unneeded::new();
    while unneeded.len() < BATCH && state.has_unneeded() {
        let removed = txn.remove_first().and_then(|removed| txn.keep(removed));
        let Some(message) = removed.or_report(NOT_FREED) else { break };
        unneeded.push(message);
    }
    unneeded
}

/// Frees such a batch, and any that follow it.
#[inline]
pub(super) fn free(topic: &Channel, state: &TopicState, unneeded: Unneeded) {
    if unneeded.len() == BATCH {
        drop(unneeded);
        trim(topic, state);
    }
}

/// Frees all that nobody needs, and has publishers look for room again.
pub(super) fn trim(topic: &Channel, state: &TopicState) {
    while let Some(mut txn) = topic.hold().begin_list(Side::Removing, BRIEFLY).or_report(NOT_FREED)
    {
        let unneeded = unlist(state, &mut txn);
        topic.finish(txn);
        if unneeded.len() < BATCH {
            break;
        }
    }
    state.channel.room.0.notify(u32::MAX);
}

/// Closes the subscriptions of the dead, and finishes what any death has left. It makes a system call for
/// each subscription.
pub(super) fn probe(topic: &Channel, state: &TopicState) {
    state.probed_at.init(sys::millis());
    let mut has_closed = false;
    for slot in state.open_slots() {
        let owner = slot.owner();
        has_closed |= owner.0 != 0 && !topic.heap().is_alive(owner.0 as u32) && slot.close(owner);
    }
    if has_closed || state.has_unneeded() || !state.channel.messages.lock.is_free() {
        trim(topic, state);
    }
}

/// The same, unless somebody did so lately.
#[inline]
pub(super) fn probe_if_due(topic: &Channel, state: &TopicState) {
    if sys::millis().abs_diff(state.probed_at.get()) >= PROBE_PERIOD.as_millis() as u64 {
        probe(topic, state);
    }
}

/// The same, for a caller that has no handle.
pub(crate) fn reclaim(topic: &Hold) -> Result<()> {
    probe(&Channel::attach(topic.clone(), ChannelKind::Topic)?, TopicState::of(topic)?);
    Ok(())
}
