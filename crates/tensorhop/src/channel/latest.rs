//! One value, many readers. The list has only the newest message, and a reader adds a hold of its
//! own, so publishing is one step however many read, and no version changes under its reader.
#![allow(unsafe_code)]

use std::time::Duration;

use super::base::{Awaiting, Channel, ChannelKind, ChannelType, State};
use crate::cuda;
use crate::deadline::{Backoff, Deadline, SLICE};
use crate::error::{Error, Result};
use crate::heap::holds::list::Side;
use crate::heap::layout::BlockId;
use crate::message::header::Header;
use crate::message::open::{Audience, Delivery};
use crate::message::seal::{self, Draft, SealOptions};
use crate::shm::txn::Wait;

/// The newest of a series of messages in any form.
pub struct Latest(pub Channel);

impl ChannelType for Latest {
    const KIND: ChannelKind = ChannelKind::Latest;
    type Options = ();

    fn make((): (), deadline: &Deadline<'_>) -> Result<Channel> {
        Channel::make::<State>(Self::KIND, deadline)
    }

    fn new(channel: Channel) -> Result<Self> {
        Ok(Self(channel))
    }
}

impl Latest {
    /// The newest version; 0 before the first.
    pub fn version(&self) -> u64 {
        self.0.state().messages.appended.get()
    }

    /// Replaces the value with a snapshot, and returns its version.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn publish(&self, draft: &Draft<'_>, deadline: &Deadline<'_>) -> Result<u64> {
        let options = SealOptions { snapshot: true, ..SealOptions::default() };
        // SAFETY: the caller's.
        let mut message = unsafe { seal::seal(self.0.heap(), draft, options, deadline)? };
        let mut txn = self.0.begin(Side::Adding, deadline)?;
        let previous = txn.first()?.map(|_| txn.remove_first()).transpose()?;
        let version = self.version().wrapping_add(1);
        let header = Header { sequence: version, ..Header::default() };
        txn.append(&mut message, |record| header.write(record))?;
        let previous = previous.map(|removed| txn.keep(removed)).transpose()?;
        self.0.finish(txn);
        self.0.state().arrivals.0.notify(u32::MAX);
        drop(previous);
        Ok(version)
    }

    /// Waits for a version after `newer_than`.
    pub fn get(&self, newer_than: u64, deadline: &Deadline<'_>) -> Result<(u64, Delivery)> {
        let heap = self.0.heap();
        cuda::upkeep::during_call();
        heap.watch_if_large();
        let mut backoff = Backoff::default();
        let attempt = || {
            // An undone step only ever takes a version away, so none is missed without the lock.
            while self.version() > newer_than {
                let txn = self.0.begin(Side::Removing, deadline)?;
                let Some(record) = txn.first()?.filter(|_| self.version() > newer_than) else {
                    break;
                };
                let (header, index) = (Header::read(record), record.block.get());
                let id = BlockId::of(index, heap.block(index)?);
                drop(txn);
                // A newer version may come from another arena, so a stuck one is not waited for long.
                let held = match deadline.slice() {
                    Some(_) => heap.hold_by_id(id, Wait::For(Duration::from_millis(4))),
                    None => heap.hold_by_id(id, deadline),
                };
                match held {
                    Ok(Some(message)) => {
                        let delivery = Delivery::new(message, header, Audience::Everybody);
                        return Ok(Some((header.sequence, delivery)));
                    }
                    Ok(None) if self.version() == header.sequence => {
                        return Err(Error::Corrupt("a published value is missing"));
                    }
                    // It has been replaced.
                    Ok(None) => {}
                    Err(Error::Stalled) => {
                        if !backoff.sleep(deadline)? && backoff.waited() > SLICE {
                            return Err(Error::Stalled);
                        }
                    }
                    Err(other) => return Err(other),
                }
            }
            Ok(None)
        };
        match self.0.wait(Awaiting::Arrival, deadline, attempt) {
            Ok(Some((version, delivery))) if delivery.await_streams(deadline)? => {
                Ok((version, delivery))
            }
            Ok(_) | Err(Error::Stalled) => Err(Error::Empty),
            Err(other) => Err(other),
        }
    }
}
