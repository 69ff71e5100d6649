//! Keeping an entry without a lock, so that readers do not slow each other.
//!
//! A hold costs two transactions on the entry's arena, which all its readers would share. A *pin* is a
//! hazard pointer instead: a reader writes the entry's record in a row of its own, and then checks
//! that the table has not changed. A reader that has no row, or a full one, takes a hold. Pins also
//! become holds before a fork, so that the child gets them, and when the store is closed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::change::Change;
use super::entry::{Entry, Key};
use super::layout::{self, PINS_IN_A_ROW, Role, Row, StoreState};
use super::search::Table;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::layout::BlockId;
use crate::heap::members::membership::MemberId;
use crate::heap::{Heap, Hold};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::txn::Wait;
use crate::sys::fault_point;
use crate::sys::fork::{self, Guarded, Hooks};
use crate::sys::janitor::Chore;

/// A reader takes the lock after it has met this many changes in a row, as when their writer is dead.
const TRIES: usize = 200;
const BRIEF_WAIT: Wait<'_> = Wait::For(Duration::from_millis(4));

static ALL: Guarded<Vec<Weak<Pins>>> = Guarded::new(Vec::new());
static HOOKS: Hooks = Hooks { prepare: before_fork, parent: || {}, child: in_child };
/// Frees what was retired under a reader, in case that dies or cannot get the lock.
static CHORE: Chore = Chore::new(collect_everywhere);

/// What one handle on a store has pinned. It outlives the handle for as long as values do.
pub(super) struct Pins {
    pub(super) heap: Arc<Heap>,
    inner: Guarded<Inner>,
}

struct Inner {
    /// It goes when the handle is closed and nothing is pinned.
    store: Option<Hold>,
    is_closed: bool,
    /// Whether a retired entry's pin has become a hold, at a time when it could not be collected.
    owes_collection: bool,
    row: Option<usize>,
    slots: [Slot; PINS_IN_A_ROW],
    /// A bit for each slot that is not vacant.
    taken: u64,
}

#[derive(Default)]
enum Slot {
    #[default]
    Vacant,
    Pinned(BlockId),
    Held(#[allow(dead_code)] Hold),
    /// It could not become a hold for a child, so it stays for as long as this process does.
    Stuck,
}

/// An entry that stays allocated while this lives.
pub(super) struct Kept {
    pub(super) id: BlockId,
    by: KeptBy,
}

enum KeptBy {
    Pin(Arc<Pins>, usize),
    Hold(#[allow(dead_code)] Hold),
}

fn all() -> Vec<Arc<Pins>> {
    ALL.lock().iter().filter_map(Weak::upgrade).collect()
}

fn before_fork() {
    for pins in all() {
        let mut inner = pins.inner.lock();
        let held = inner.turn_into_holds((&Deadline::after(None)).into());
        if held.or_report("a forked child's values from a store may change under it").is_none() {
            let pinned = inner.slots.iter_mut().filter(|slot| matches!(slot, Slot::Pinned(_)));
            pinned.for_each(|slot| *slot = Slot::Stuck);
        }
    }
}

fn in_child() {
    all().iter().for_each(|pins| pins.inner.lock().row = None);
}

/// Frees what is of no more use in a store. Says whether any may be left.
pub(crate) fn collect(store: &Hold) -> Result<bool> {
    Change::begin(store, BRIEF_WAIT)?.collect()
}

/// The same for every store that this process has.
pub(crate) fn collect_everywhere() -> bool {
    let has_any_left = |pins: Arc<Pins>| {
        let Some(store) = pins.inner.lock().store.clone() else { return false };
        let any_left = collect(&store).or_report(NOT_FREED).unwrap_or(true);
        if any_left {
            // A pin counts until its reader has been reaped.
            pins.heap.probe_if_due();
        }
        any_left
    };
    all()
        .into_iter()
        .filter(|pins| pins.heap.is_joined())
        .map(has_any_left)
        .fold(false, |a, b| a | b)
}

/// Ends a change: it frees what it can, and leaves the rest to the janitor. The change itself has
/// happened, so a failure is only reported.
pub(super) fn finish(mut change: Change<'_>) {
    if change.collect().or_report(NOT_FREED) != Some(false) {
        CHORE.request();
    }
}

/// The same for what must not wait for the lock.
pub(super) fn collect_soon(store: &Hold) {
    Change::begin(store, Wait::BARELY).map_or_else(|_| CHORE.request(), finish);
}

impl Inner {
    fn row(&self) -> Option<&Row> {
        Some(&layout::state(self.store.as_ref()?).ok()?.rows[self.row?])
    }

    /// Takes a row that is nobody's, or whose reader has been reaped.
    #[cold]
    fn take_row(&mut self, heap: &Heap, state: &StoreState) {
        let Ok(me) = heap.member_id() else { return };
        self.row = state.rows.iter().position(|row| {
            let reader = row.reader.get();
            !heap.has_member(MemberId(reader))
                && row.reader.0.compare_exchange(reader, me.0, SeqCst, Relaxed).is_ok()
        });
        if let Some(row) = self.row {
            fault_point();
            state.rows[row].pins.iter().for_each(|pin| pin.init(0));
            state.rows_used.0.fetch_max(row as u32 + 1, SeqCst);
        }
    }

    /// Clears a pin. Says whether its entry may now be waiting to be freed.
    fn unpin(&self, slot: usize) -> bool {
        let (Some(row), Some(store)) = (self.row(), &self.store) else { return false };
        let record = row.pins[slot].0.swap(0, SeqCst);
        fence(SeqCst);
        store.heap().hold(record).is_ok_and(|record| Role::of(record) == Role::Retired)
    }

    fn turn_into_holds(&mut self, wait: Wait<'_>) -> Result<()> {
        let Some(heap) = self.store.as_ref().map(|store| store.heap().clone()) else {
            return Ok(());
        };
        let mut any_is_retired = false;
        for slot in 0..PINS_IN_A_ROW {
            if let Slot::Pinned(id) = self.slots[slot] {
                self.slots[slot] = heap.hold_by_id(id, wait)?.map_or(Slot::Stuck, Slot::Held);
                any_is_retired |= self.unpin(slot);
            }
        }
        self.owes_collection |= any_is_retired;
        Ok(())
    }

    /// The hold on the store, if that is no longer needed.
    fn leave_if_done(&mut self) -> Option<Hold> {
        let needs_row = |slot: &Slot| matches!(slot, Slot::Pinned(_) | Slot::Stuck);
        if !self.is_closed || self.slots.iter().any(needs_row) {
            return None;
        }
        self.row().inspect(|row| row.reader.0.store(0, SeqCst));
        self.row = None;
        self.store.take()
    }
}

/// The result of searching the table without the lock.
enum Lookup {
    Nothing,
    Pinned(Kept),
    /// An entry that was there, and that could not be pinned.
    NotPinned(BlockId),
    TableChanged,
}

impl Pins {
    pub(super) fn new(store: &Hold) -> Arc<Self> {
        // First, so that the heap's hook finds the holds that this one makes.
        fork::register_first(&HOOKS);
        let (heap, slots) = (store.heap().clone(), std::array::from_fn(|_| Slot::Vacant));
        let inner = Inner {
            store: Some(store.clone()),
            is_closed: false,
            owes_collection: false,
            row: None,
            slots,
            taken: 0,
        };
        let pins = Arc::new(Self { heap, inner: Guarded::new(inner) });
        let mut all = ALL.lock();
        all.retain(|pins| pins.strong_count() != 0);
        all.push(Arc::downgrade(&pins));
        pins
    }

    /// Lets go of the store, unless a value that is pinned cannot be held instead.
    pub(super) fn close(&self) {
        let mut inner = self.inner.lock();
        let had_pins = inner.taken != 0;
        inner.is_closed = true;
        inner.turn_into_holds(BRIEF_WAIT).or_report(NOT_FREED);
        let store = inner.leave_if_done();
        drop(inner);
        store.filter(|_| had_pins).inspect(collect_soon);
    }

    /// Looks for the `nth` entry that has this hash, in the table as it was at `version`.
    #[inline]
    fn look(self: &Arc<Self>, state: &StoreState, hash: u32, nth: usize, version: u64) -> Lookup {
        let heap = &*self.heap;
        let is_same = || {
            fence(SeqCst);
            state.index.0.version.get() == version
        };
        let record = match Table::of(heap, state).candidates(hash).nth(nth) {
            Some(Ok((_, record))) => record,
            None if is_same() => return Lookup::Nothing,
            _ => return Lookup::TableChanged,
        };
        let index = heap.hold(record).map_or(0, |record| record.block.get());
        let Ok(id) = heap.block(index).map(|block| BlockId::of(index, block)) else {
            return Lookup::TableChanged;
        };
        let mut inner = self.inner.lock();
        if inner.row.is_none() {
            inner.take_row(heap, state);
        }
        let slot = inner.taken.trailing_ones() as usize;
        let Some(pin) = inner.row.and_then(|row| state.rows[row].pins.get(slot)) else {
            return if is_same() { Lookup::NotPinned(id) } else { Lookup::TableChanged };
        };
        pin.0.store(record, SeqCst);
        fault_point();
        if !is_same() {
            // The writer that has seen this pin leaves the entry to its janitor.
            pin.0.store(0, SeqCst);
            return Lookup::TableChanged;
        }
        (inner.slots[slot], inner.taken) = (Slot::Pinned(id), inner.taken | 1 << slot);
        Lookup::Pinned(Kept { id, by: KeptBy::Pin(self.clone(), slot) })
    }

    /// The entry that has this key. `store` is the one that these pins are for.
    #[inline]
    pub(super) fn find(
        self: &Arc<Self>,
        store: &Hold,
        key: Key<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Kept>> {
        let (heap, state) = (&self.heap, layout::state(store)?);
        heap.serial()?;
        'anew: for _ in 0..TRIES {
            // Acquires what the last change released.
            let version = state.index.0.version.0.load(Acquire);
            if version % 2 == 1 {
                std::hint::spin_loop();
                continue;
            }
            for nth in 0.. {
                let kept = match self.look(state, key.hash, nth, version) {
                    Lookup::Nothing => return Ok(None),
                    Lookup::Pinned(kept) => Some(kept),
                    Lookup::NotPinned(id) => heap.hold_by_id(id, deadline)?.map(Kept::from),
                    Lookup::TableChanged => None,
                };
                let Some(kept) = kept else { continue 'anew };
                if Entry::at(heap, kept.id.index())?.key() == key.bytes {
                    return Ok(Some(kept));
                }
            }
        }
        self.find_under_lock(store, key, deadline)
    }

    #[cold]
    fn find_under_lock(
        &self,
        store: &Hold,
        key: Key<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Kept>> {
        let mut missing = None;
        loop {
            let change = Change::begin(store, deadline)?;
            let Some(found) = change.find(key)? else { return Ok(None) };
            let id = BlockId::of(found.block, self.heap.block(found.block)?);
            drop(change);
            if missing.replace(id) == Some(id) {
                return Err(crate::error::Error::Corrupt("a value of a store is missing"));
            }
            if let Some(hold) = self.heap.hold_by_id(id, deadline)? {
                return Ok(Some(hold.into()));
            }
        }
    }
}

impl From<Hold> for Kept {
    fn from(hold: Hold) -> Self {
        Self { id: hold.id(), by: KeptBy::Hold(hold) }
    }
}

impl Drop for Kept {
    #[inline]
    fn drop(&mut self) {
        let KeptBy::Pin(pins, slot) = &self.by else { return };
        let mut inner = pins.inner.lock();
        if matches!(inner.slots[*slot], Slot::Stuck) {
            return;
        }
        let was = std::mem::take(&mut inner.slots[*slot]);
        inner.taken &= !(1 << slot);
        let is_due = (matches!(was, Slot::Pinned(_)) && inner.unpin(*slot))
            | std::mem::take(&mut inner.owes_collection);
        let to_collect = is_due.then(|| inner.store.clone()).flatten();
        let _left = inner.leave_if_done();
        drop(inner);
        to_collect.inspect(collect_soon);
    }
}
