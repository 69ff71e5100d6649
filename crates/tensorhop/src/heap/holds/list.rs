//! A list of holds with a lock of its own: what a channel keeps its messages in.
//!
//! A hold enters or leaves by a change of its owner word, so no arena's lock is needed.

use std::ops::{Deref, DerefMut};

use super::hold::Hold;
use crate::error::{Error, Result};
use crate::heap::kind::OWNS_LIST;
use crate::heap::layout::{HoldList, HoldRecord};
use crate::shm::txn::{Txn, Wait};

/// Which of a list's two logs a transaction writes.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Adding,
    Removing,
}

pub(crate) struct ListTxn<'a> {
    owner: &'a Hold,
    pub(crate) list: &'a HoldList,
    txn: Txn<'a>,
}

/// A hold that an uncommitted step has given to this process.
#[must_use]
pub(crate) struct Removed(u32);

impl Hold {
    #[inline]
    pub(crate) fn begin_list<'w>(
        &self,
        side: Side,
        wait: impl Into<Wait<'w>>,
    ) -> Result<ListTxn<'_>> {
        let heap = &**self.heap();
        if !self.block().kind().has(OWNS_LIST) {
            return Err(Error::Corrupt("a block is of the wrong kind"));
        }
        let list = self.at::<HoldList>(0)?;
        let txn = Txn::begin(heap, &list.lock, &list.logs, side as usize, wait.into())?;
        Ok(ListTxn { owner: self, list, txn })
    }
}

impl<'a> ListTxn<'a> {
    #[inline]
    pub(crate) fn entry(&self, record: u32) -> Result<&'a HoldRecord> {
        let hold = self.owner.heap().hold_and_block(record)?;
        if hold.owner.get() != self.owner.index() {
            return Err(Error::Corrupt("a list of holds is broken"));
        }
        Ok(hold)
    }

    /// The oldest hold.
    #[inline]
    pub(crate) fn first(&self) -> Result<Option<&'a HoldRecord>> {
        let first = self.list.first.get();
        (first != 0).then(|| self.entry(first)).transpose()
    }

    /// Gives a hold to the list, at its end, and commits. The `Hold` is then inert. `describe` sets
    /// the record's own fields.
    #[inline]
    pub(crate) fn append(
        &mut self,
        hold: &mut Hold,
        describe: impl FnOnce(&HoldRecord),
    ) -> Result<()> {
        let index = self.link_last(hold, describe)?;
        self.txn.add(&self.list.len, 1);
        self.finish_adding(hold, index)
    }

    /// The same, in one step with [`Self::remove_first`]. The length does not change on the way, since
    /// it is read without the lock.
    pub(crate) fn replace_first(
        &mut self,
        hold: &mut Hold,
        describe: impl FnOnce(&HoldRecord),
    ) -> Result<Removed> {
        let removed = self.unlink_first()?;
        let index = self.link_last(hold, describe)?;
        self.finish_adding(hold, index).map(|()| removed)
    }

    #[inline]
    fn link_last(&mut self, hold: &Hold, describe: impl FnOnce(&HoldRecord)) -> Result<u32> {
        let (list, (index, record)) = (self.list, hold.sole_record()?);
        record.next.init(0);
        describe(record);
        let last = list.last.get();
        let link = if list.first.get() == 0 { &list.first } else { &self.entry(last)?.next };
        self.txn.set(link, index);
        self.txn.set(&list.last, index);
        self.txn.add64(&list.appended, 1);
        Ok(index)
    }

    /// Like [`Self::append`], at its start. It does not count as appended.
    pub(crate) fn prepend(
        &mut self,
        hold: &mut Hold,
        describe: impl FnOnce(&HoldRecord),
    ) -> Result<()> {
        let (list, (index, record)) = (self.list, hold.sole_record()?);
        record.next.init(list.first.get());
        describe(record);
        if list.first.get() == 0 {
            self.txn.set(&list.last, index);
        }
        self.txn.set(&list.first, index);
        self.txn.add(&list.len, 1);
        self.finish_adding(hold, index)
    }

    #[inline]
    fn finish_adding(&mut self, hold: &mut Hold, index: u32) -> Result<()> {
        self.txn.set(&self.owner.heap().hold(index)?.owner, self.owner.index());
        self.txn.commit();
        hold.vacate();
        Ok(())
    }

    /// Gives the oldest hold to this process. There must be one. `last` means nothing once the list
    /// is empty, so it is left as it is.
    #[inline]
    pub(crate) fn remove_first(&mut self) -> Result<Removed> {
        self.unlink_first().inspect(|_| self.txn.add(&self.list.len, -1))
    }

    #[inline]
    fn unlink_first(&mut self) -> Result<Removed> {
        let (list, index) = (self.list, self.list.first.get());
        let record = self.entry(index)?;
        self.txn.set(&list.first, record.next.get());
        self.txn.set(&record.owner, self.owner.heap().member());
        Ok(Removed(index))
    }

    /// Takes a hold out of the order. `previous` is the one before it, or 0.
    fn unlink(&mut self, previous: u32, index: u32) -> Result<&'a HoldRecord> {
        let (list, record) = (self.list, self.entry(index)?);
        let link = if previous == 0 { &list.first } else { &self.entry(previous)?.next };
        if link.get() != index {
            return Err(Error::Corrupt("a list of holds is broken"));
        }
        self.txn.set(link, record.next.get());
        if record.next.get() == 0 {
            self.txn.set(&list.last, previous);
        }
        Ok(record)
    }

    /// Gives any hold to this process. `previous` is the one before it, or 0.
    pub(crate) fn remove(&mut self, previous: u32, index: u32) -> Result<Removed> {
        let record = self.unlink(previous, index)?;
        self.txn.set(&record.owner, self.owner.heap().member());
        self.txn.add(&self.list.len, -1);
        Ok(Removed(index))
    }

    /// Makes a hold the newest, which it must not be yet.
    pub(crate) fn move_to_end(&mut self, previous: u32, index: u32) -> Result<()> {
        let record = self.unlink(previous, index)?;
        let last = self.entry(self.list.last.get())?;
        self.txn.set(&last.next, index);
        self.txn.set(&record.next, 0);
        self.txn.set(&self.list.last, index);
        Ok(())
    }

    /// Commits, and makes a `Hold` of what was removed. Drop that only after this transaction, or
    /// its release would take a second lock.
    #[inline]
    pub(crate) fn keep(&mut self, removed: Removed) -> Result<Hold> {
        self.txn.commit();
        self.owner.heap().wrap(removed.0)
    }
}

impl<'a> Deref for ListTxn<'a> {
    type Target = Txn<'a>;

    #[inline]
    fn deref(&self) -> &Txn<'a> {
        &self.txn
    }
}

impl DerefMut for ListTxn<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.txn
    }
}
