//! Who calls a service and who serves it, as a census and the service's callers see that.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use crate::heap::members::membership::MemberId;
use crate::heap::tables::Tables;
use crate::shm::fields::{Shared, U32, U64};

const SLOTS: usize = 1024;

#[repr(C)]
pub(crate) struct Roster {
    pub(crate) callers: Slots,
    pub(crate) servers: Slots,
}

#[repr(C)]
pub(crate) struct Slots {
    /// Those from here on were never taken.
    used: U32,
    all: [Slot; SLOTS],
}

#[repr(C)]
pub(crate) struct Slot {
    /// A `MemberId`. The slot is free if that is no member.
    pub(crate) member: U64,
    /// Those that a server is running.
    pub(crate) calls: U32,
    /// The word of a server's [beacon](crate::sys::beacon).
    pub(crate) beacon: U32,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Roster {}

impl Slot {
    pub(crate) fn shows_death(&self) -> bool {
        crate::sys::beacon::shows_death(&self.beacon.0)
    }
}

impl Slots {
    pub(crate) fn get(&self, number: usize) -> Option<&Slot> {
        self.all.get(number)
    }

    /// The number of a slot that is now `me`'s. `None` if all are taken.
    pub(crate) fn take(&self, tables: &Tables, me: MemberId) -> Option<usize> {
        let number = self.all.iter().position(|slot| {
            let member = slot.member.get();
            !tables.has_member(MemberId(member))
                && slot.member.0.compare_exchange(member, me.0, Relaxed, Relaxed).is_ok()
        })?;
        self.all[number].calls.init(0);
        self.all[number].beacon.init(0);
        self.used.0.fetch_max(number as u32 + 1, Relaxed);
        Some(number)
    }

    /// Those of members. Dead ones are included until they are reaped, unless a beacon shows it.
    pub(crate) fn taken(&self, tables: &Tables) -> impl Iterator<Item = &Slot> {
        let used = self.all.iter().take(self.used.get() as usize);
        used.filter(|slot| tables.has_member(MemberId(slot.member.get())) && !slot.shows_death())
    }
}
