//! Letting one process make a value while the others wait.
//!
//! A claim is an entry with no value, which names its maker. It ends with one store and no lock, or
//! with the maker's death, so nothing can keep a waiter from taking over.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::change::Change;
use super::entry::{Entry, Key};
use super::layout::{self, ENTRY, EntryBody};
use super::pins;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::heap::members::status::Operation;
use crate::sys::fault_point;
use crate::waiting::Sleeper;

/// How often a waiter checks that the maker is alive.
const PERIOD: Duration = Duration::from_millis(40);

/// The right to make a key's value, until this is dropped.
pub struct Claim {
    store: Hold,
    entry: Hold,
}

impl Claim {
    /// Waits until nobody else is making the key's value. `None` if the key then has one.
    pub(super) fn take(
        store: &Hold,
        key: Key<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Self>> {
        key.check_length()?;
        let (heap, changes) = (store.heap(), &layout::state(store)?.channel.arrivals.0);
        let (mut prepared, mut sleeper) =
            (None::<(Hold, Hold)>, Sleeper::on(store, Operation::Get));
        loop {
            let stamp = changes.stamp();
            let mut change = Change::begin(store, deadline)?;
            if change.find(key)?.is_some() {
                return Ok(None);
            }
            let is_claimed = change.maker_of(key)?.is_some();
            if let Some((for_list, entry)) = prepared.as_mut().filter(|_| !is_claimed) {
                entry.body::<EntryBody>(ENTRY)?.maker.init(heap.member_id()?.0);
                change.add_claim(for_list)?;
                drop(change);
                return Ok(Some(Self { store: store.clone(), entry: entry.clone() }));
            }
            drop(change);
            if !is_claimed {
                let entry = Entry::make(heap, key, None, &deadline.without_limit())?;
                prepared = Some((entry.duplicate(deadline)?, entry));
                continue;
            }
            let slice = deadline.slice().ok_or(Error::StillMaking)?.min(PERIOD);
            deadline.pause(|| sleeper.sleep(slice, |limit| changes.sleep(stamp, limit)))?;
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // In a child that the maker has forked, it is still the maker's.
        if let (Ok(body), Ok(me)) =
            (self.entry.body::<EntryBody>(ENTRY), self.store.heap().member_id())
            && body.maker.0.compare_exchange(me.0, 0, SeqCst, Relaxed).is_ok()
            && let Ok(state) = layout::state(&self.store)
        {
            fault_point();
            state.channel.arrivals.0.notify(u32::MAX);
            pins::collect_soon(&self.store);
        }
    }
}
