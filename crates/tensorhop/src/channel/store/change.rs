//! Changing a store, under its lock.
//!
//! A value is never freed in the step that removes it, since a reader may have pinned it just before.
//! It is *retired*, and whoever later finds that nobody has it pinned frees it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::entry::{Entry, Key};
use super::layout::{self, ROWS, Role, StoreState, TABLE, VACANT, VACATED};
use super::search::Table;
use crate::channel::base::Counters;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::layout::HoldRecord;
use crate::heap::members::membership::MemberId;
use crate::heap::{BATCH, Heap, Hold};
use crate::shm::fields::U64;
use crate::shm::txn::Wait;
use crate::sys::fault_point;

const FEWEST_SLOTS: u64 = 16;

pub(super) struct Change<'a> {
    heap: &'a Heap,
    state: &'a StoreState,
    txn: ListTxn<'a>,
    /// Declared last, so that they are released once the lock is free.
    freed: SmallVec<[Hold; 2]>,
}

/// A value in the table.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    slot: &'a U64,
    pub(super) record: u32,
    pub(super) block: u32,
    pub(super) bytes: u64,
}

fn broken() -> Error {
    Error::Corrupt("a store's list is broken")
}

impl<'a> Change<'a> {
    pub(super) fn begin<'w>(store: &'a Hold, wait: impl Into<Wait<'w>>) -> Result<Self> {
        let (state, txn) = (layout::state(store)?, store.begin_list(Side::Adding, wait)?);
        let change = Self { heap: store.heap(), state, txn, freed: SmallVec::new() };
        change.let_readers_in();
        Ok(change)
    }

    pub(super) fn counters(&self) -> &'a Counters {
        &self.state.channel.counters.0
    }

    /// Call this before a store that a reader could see.
    fn keep_readers_out(&self) {
        let version = &self.state.index.0.version;
        version.init(version.get() | 1);
        // A reader that sees a later store sees this one after its own fence.
        fence(Release);
    }

    /// Call this once such stores are committed or undone.
    fn let_readers_in(&self) {
        let version = &self.state.index.0.version;
        if version.get() % 2 == 1 {
            fault_point();
            // Releases the table and the entries to the reader that loads the version.
            version.0.store(version.get().wrapping_add(1), Release);
        }
    }

    pub(super) fn commit(&mut self) {
        self.txn.commit();
        self.let_readers_in();
    }

    pub(super) fn entry(&self, record: u32) -> Result<Entry<'a>> {
        Entry::at(self.heap, self.txn.entry(record)?.block.get())
    }

    /// The number of the put that brought a value's key into the store.
    pub(super) fn first_put(&self, record: u32) -> Result<u64> {
        Ok(self.txn.entry(record)?.tag.get())
    }

    fn search(
        &self,
        hash: u32,
        is_it: impl Fn(u32, &Entry<'_>) -> bool,
    ) -> Result<Option<Found<'a>>> {
        for candidate in Table::of(self.heap, self.state).candidates(hash) {
            let (slot, record) = candidate?;
            let (entry, block) = (self.entry(record)?, self.txn.entry(record)?.block.get());
            if is_it(record, &entry) {
                return Ok(Some(Found { slot, record, block, bytes: entry.body().bytes.get() }));
            }
        }
        Ok(None)
    }

    pub(super) fn find(&self, key: Key<'_>) -> Result<Option<Found<'a>>> {
        self.search(key.hash, |_, entry| entry.key() == key.bytes)
    }

    /// The records of a chain, which is no longer than the list.
    fn chain(
        &self,
        first: u32,
        next: fn(&HoldRecord) -> u32,
    ) -> impl Iterator<Item = Result<(u32, &'a HoldRecord)>> {
        let (mut index, mut left) = (first, self.txn.list.len.get());
        std::iter::from_fn(move || {
            let this = Some(std::mem::take(&mut index)).filter(|&this| this != 0)?;
            let record = if left == 0 { Err(broken()) } else { self.txn.entry(this) };
            Some(record.map(|record| {
                (index, left) = (next(record), left - 1);
                (this, record)
            }))
        })
    }

    /// The records of the values, in the order of eviction.
    pub(super) fn values(&self) -> impl Iterator<Item = Result<u32>> {
        let all = self.chain(self.txn.list.first.get(), |record| record.next.get());
        let values = all.filter(|it| !it.as_ref().is_ok_and(|it| Role::of(it.1) != Role::Value));
        values.map(|found| Ok(found?.0))
    }

    fn aside(&self) -> Result<SmallVec<[(u32, &'a HoldRecord); 4]>> {
        self.chain(self.state.aside.get(), |record| record.note.get() as u32).collect()
    }

    /// Adds a hold to the list's end, and commits.
    fn append(&mut self, hold: &mut Hold, role: Role, tag: u64) -> Result<()> {
        let (list, mut next_aside) = (self.txn.list, 0);
        let previous = if list.first.get() == 0 { 0 } else { list.last.get() };
        if role != Role::Value {
            next_aside = self.state.aside.get();
            self.txn.set(&self.state.aside, hold.record_index()?);
        }
        self.txn.append(hold, |record| {
            record.flags.init(previous);
            record.tag.init(tag);
            record.note.init(role.note(next_aside));
        })?;
        self.let_readers_in();
        Ok(())
    }

    /// For a record that is about to leave its place in the list. Returns the one before it.
    fn bypass(&mut self, record: &HoldRecord) -> Result<u32> {
        if record.next.get() != 0 {
            let next = self.txn.entry(record.next.get())?;
            self.txn.set(&next.flags, record.flags.get());
        }
        Ok(record.flags.get())
    }

    fn set_retired(&mut self, found: Found<'_>) -> Result<()> {
        let (record, aside) = (self.txn.entry(found.record)?, &self.state.aside);
        self.txn.set64(&record.note, Role::Retired.note(aside.get()));
        self.txn.set(aside, found.record);
        Ok(())
    }

    /// Removes a value.
    pub(super) fn retire(&mut self, found: Found<'_>) -> Result<()> {
        let counters = self.counters();
        self.keep_readers_out();
        self.set_retired(found)?;
        self.txn.set64(found.slot, VACATED);
        self.txn.add(&counters.values, -1);
        self.txn.add64(&self.state.channel.messages.bytes, (found.bytes as i64).wrapping_neg());
        Ok(())
    }

    /// The same, by its record.
    pub(super) fn retire_record(&mut self, record: u32) -> Result<()> {
        let found = self.search(self.entry(record)?.body().hash.get(), |it, _| it == record)?;
        self.retire(found.ok_or_else(broken)?)
    }

    /// One step towards room: it removes the oldest value but `spared`, or if that was read since it
    /// became the newest, and `may_spare`, makes it the newest again.
    pub(super) fn evict(&mut self, spared: Option<Found<'_>>, may_spare: bool) -> Result<()> {
        let is_spared = |it: &Result<u32>| it.as_ref().ok() == spared.as_ref().map(|it| &it.record);
        let index = self.values().find(|it| it.is_err() || !is_spared(it)).ok_or_else(broken)??;
        let (record, entry) = (self.txn.entry(index)?, self.entry(index)?);
        let was_read = &entry.body().was_read;
        if may_spare && was_read.get() != 0 && record.next.get() != 0 {
            let (previous, last) = (self.bypass(record)?, self.txn.list.last.get());
            self.txn.move_to_end(previous, index)?;
            self.txn.set(&record.flags, last);
            was_read.init(0);
        } else {
            self.retire_record(index)?;
            let dropped = &self.counters().dropped;
            self.txn.add64(dropped, 1);
        }
        self.commit();
        Ok(())
    }

    /// Gives the store an entry, in place of any `old` one, and commits. The table must have room.
    pub(super) fn insert(&mut self, entry: &mut Hold, old: Option<Found<'_>>) -> Result<()> {
        let (counters, new) = (self.counters(), Entry::at(self.heap, entry.index())?);
        let body = new.body();
        let slot = match old {
            Some(old) => old.slot,
            None => Table::of(self.heap, self.state).room_for(body.hash.get())?,
        };
        self.keep_readers_out();
        old.map(|old| self.set_retired(old)).transpose()?;
        self.txn.add(&self.state.slots_used, (slot.get() == VACANT).into());
        self.txn.set64(slot, u64::from(body.hash.get()) << 32 | u64::from(entry.record_index()?));
        self.txn.add(&counters.values, old.is_none().into());
        let more = body.bytes.get().wrapping_sub(old.map_or(0, |old| old.bytes));
        self.txn.add64(&self.state.channel.messages.bytes, more as i64);
        self.txn.add64(&counters.puts, 1);
        let first_put = old.map_or(Ok(counters.puts.get()), |old| self.first_put(old.record))?;
        self.append(entry, Role::Value, first_put)
    }

    /// The slots of the table that one more value needs. `None` if the present one will do.
    pub(super) fn slots_wanted(&self) -> Option<u64> {
        let (used, values) = (u64::from(self.state.slots_used.get()), self.counters().values.get());
        let is_crowded = 4 * (used + 1) > 3 * Table::of(self.heap, self.state).slots;
        is_crowded.then(|| (2 * (u64::from(values) + 1)).next_power_of_two().max(FEWEST_SLOTS))
    }

    /// A table with no values, for [`replace_table`](Self::replace_table).
    pub(super) fn new_table(heap: &Heap, slots: u64, deadline: &Deadline<'_>) -> Result<Hold> {
        let mut hold = heap.allocate_one(8 * slots, TABLE, deadline)?;
        // SAFETY: the block is mapped and this large, and nobody else has it yet.
        unsafe { (hold.address()? as *mut u64).write_bytes(0, slots as usize) };
        hold.release_promptly();
        Ok(hold)
    }

    fn drop_table(&mut self) -> Result<()> {
        self.keep_readers_out();
        if let Some((_, table)) = self.aside()?.iter().find(|it| Role::of(it.1) == Role::Table) {
            self.txn.set64(&table.note, Role::Retired.note(table.note.get() as u32));
        }
        Ok(())
    }

    /// Moves the values to a table with the slots that are wanted, and commits. Readers go on meanwhile.
    pub(super) fn replace_table(&mut self, block: &mut Hold) -> Result<()> {
        let word = block.offset() + u64::from((block.size() / 8).ilog2());
        let (old, new) = (Table::of(self.heap, self.state), Table::at(self.heap, word));
        for number in 0..old.slots {
            let occupant = old.slot(number)?.get();
            if occupant as u32 != 0 {
                new.room_for((occupant >> 32) as u32)?.init(occupant);
            }
        }
        self.drop_table()?;
        self.txn.set64(&self.state.index.0.table, word);
        let values = self.counters().values.get();
        self.txn.set(&self.state.slots_used, values);
        self.append(block, Role::Table, 0)
    }

    /// The maker of a key's value, unless nobody who lives is making it.
    pub(super) fn maker_of(&self, key: Key<'_>) -> Result<Option<MemberId>> {
        for (index, _) in self.aside()?.into_iter().filter(|it| Role::of(it.1) == Role::Claim) {
            let claim = self.entry(index)?;
            let maker = claim.body().maker.get();
            if claim.key() == key.bytes && maker != 0 && self.heap.is_alive(maker as u32) {
                return Ok(Some(MemberId(maker)));
            }
        }
        Ok(None)
    }

    /// Gives the store a claim, and commits.
    pub(super) fn add_claim(&mut self, claim: &mut Hold) -> Result<()> {
        self.append(claim, Role::Claim, 0)
    }

    /// The records that members have pinned.
    fn pinned(&self) -> SmallVec<[u32; 16]> {
        // Either this sees a pin, or its reader sees that the version has moved on. And either this
        // sees that a pin is gone, or its reader sees that the record is retired.
        fence(SeqCst);
        let rows = &self.state.rows[..ROWS.min(self.state.rows_used.get() as usize)];
        let rows = rows.iter().filter(|row| self.heap.has_member(MemberId(row.reader.get())));
        // Acquires a reader's last use of an entry that it has unpinned.
        let pins = rows.flat_map(|row| &row.pins).map(|pin| pin.0.load(SeqCst));
        let mut pinned: SmallVec<_> = pins.filter(|&pin| pin != 0).collect();
        pinned.sort_unstable();
        pinned
    }

    /// Commits, and frees a batch of what is of no more use. Says whether any that is retired is left.
    pub(super) fn collect(&mut self) -> Result<bool> {
        if self.counters().values.get() == 0 && self.state.index.0.table.get() != 0 {
            self.drop_table()?;
            self.txn.set64(&self.state.index.0.table, 0);
        }
        self.commit();
        let (mut pinned, mut kept, mut any_left) = (None, None::<&HoldRecord>, false);
        for (index, record) in self.aside()? {
            let is_wanted = match Role::of(record) {
                Role::Retired => {
                    let pinned = pinned.get_or_insert_with(|| self.pinned());
                    self.freed.len() >= 2 * BATCH || pinned.binary_search(&index).is_ok()
                }
                Role::Claim => {
                    self.heap.has_member(MemberId(self.entry(index)?.body().maker.get()))
                }
                Role::Table | Role::Value => true,
            };
            if is_wanted {
                (kept, any_left) = (Some(record), any_left || Role::of(record) == Role::Retired);
                continue;
            }
            let next_aside = record.note.get() as u32;
            match kept {
                Some(kept) => self.txn.set64(&kept.note, Role::of(kept).note(next_aside)),
                None => self.txn.set(&self.state.aside, next_aside),
            }
            let previous = self.bypass(record)?;
            let removed = self.txn.remove(previous, index)?;
            let mut hold = self.txn.keep(removed)?;
            hold.release_promptly();
            self.freed.push(hold);
        }
        Ok(any_left)
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.txn.roll_back();
        self.let_readers_in();
    }
}
