//! The bytes of a shared `Value` or `Array`.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::{IS_PAYLOAD, Kind};
use crate::heap::{Hold, registry};

const STORAGE: Kind = Kind::new(21, IS_PAYLOAD);
/// Zeroing less than this is quicker than letting other threads run meanwhile.
const LONG_TO_ZERO: u64 = 1 << 20;

/// Bytes that every holder reads and writes in place, forked children too.
pub struct Storage {
    hold: Hold,
}

impl Storage {
    /// Makes at least `size` zero bytes, with no wait. `None` if the caller should find them elsewhere:
    /// if they are not to be had, or the heap cannot spare them.
    pub fn create(size: u64, runtime: &Deadline<'_>) -> Result<Option<Self>> {
        let heap = registry::home_to_share()?;
        if !heap.can_spare(size) {
            return Ok(None);
        }
        let make = || {
            let storage = Self { hold: heap.allocate_one(size, STORAGE, &Deadline::immediate())? };
            let range = storage.addresses()?;
            // SAFETY: the block is mapped and this large, and nobody else has it yet.
            unsafe { (range.start as *mut u8).write_bytes(0, range.len()) };
            Ok(storage)
        };
        match if size < LONG_TO_ZERO { make() } else { runtime.detach(make) } {
            Err(Error::Full(_) | Error::OutOfMemory(_) | Error::Stalled | Error::Gone(_)) => {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn attach(hold: Hold) -> Result<Self> {
        hold.check_kind(STORAGE).map(|()| Self { hold })
    }

    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    /// Where it is mapped, for as long as it lives.
    pub fn addresses(&self) -> Result<Range<usize>> {
        self.hold.address().map(|start| start..start + self.hold.size() as usize)
    }
}
