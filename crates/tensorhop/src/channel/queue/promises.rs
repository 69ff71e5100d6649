//! Counting the messages that senders keep for later, so that every process knows of them.
//!
//! Each sender has its own count, which lapses when it dies. It changes under the queue's lock.

use super::handle::{Promised, Promises, Queue};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::holds::list::{ListTxn, Side};

impl Queue {
    fn promisers(&self) -> impl Iterator<Item = &Promised> {
        let Promises { used, all } = &self.state().promises;
        all.iter().take(used.get() as usize).filter(|it| it.count.get() != 0)
    }

    fn own_promises(&self) -> Result<Option<&Promised>> {
        let serial = self.channel.heap().serial()?;
        Ok(self.promisers().find(|it| it.serial.get() == serial))
    }

    fn depth_with_promises(&self) -> u32 {
        let living = self.promisers().filter(|it| self.channel.heap().is_alive(it.serial.get()));
        living.fold(self.depth(), |sum, it| sum.saturating_add(it.count.get()))
    }

    #[inline]
    pub(super) fn is_promised_away(&self) -> bool {
        self.channel.maxsize() != 0
            && self.promisers().next().is_some()
            && self.depth_with_promises() >= self.channel.maxsize()
    }

    /// [`size`](Self::size), with the messages that living senders have promised.
    pub fn size_with_promises(&self, deadline: &Deadline<'_>) -> Result<u32> {
        if self.state().promises.used.get() == 0 {
            return self.size(deadline);
        }
        self.count_locked(Self::depth_with_promises, deadline)
    }

    /// Counts a message that this process will put with [`Turn::promised`](crate::raw::Turn::promised).
    /// False if that would pass `maxsize`.
    pub fn promise(&self, deadline: &Deadline<'_>) -> Result<bool> {
        let (mut txn, heap) = (self.channel.begin(Side::Adding, deadline)?, self.channel.heap());
        if self.channel.maxsize() != 0 && self.depth_with_promises() >= self.channel.maxsize() {
            return Ok(false);
        }
        let Promises { used, all } = &self.state().promises;
        let is_free = |it: &Promised| it.count.get() == 0 || !heap.is_alive(it.serial.get());
        if let Some(own) = self.own_promises()? {
            txn.add(&own.count, 1);
        } else if let Some(index) = all.iter().position(is_free) {
            txn.set(&all[index].serial, heap.serial()?);
            txn.set(&all[index].count, 1);
            txn.set(used, used.get().max(index as u32 + 1));
        }
        txn.commit();
        Ok(true)
    }

    /// Takes back `count` of this process's promises.
    pub fn withdraw(&self, count: u32, deadline: &Deadline<'_>) -> Result<()> {
        let mut txn = self.channel.begin(Side::Adding, deadline)?;
        self.end_promises(&mut txn, count)?;
        txn.commit();
        Ok(())
    }

    pub(super) fn end_promises(&self, txn: &mut ListTxn<'_>, count: u32) -> Result<()> {
        if let Some(own) = self.own_promises()? {
            txn.set(&own.count, own.count.get().saturating_sub(count));
        }
        Ok(())
    }
}
