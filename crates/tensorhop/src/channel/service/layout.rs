//! A service's bytes, and a call's.
//!
//! The service's list has the calls that wait, oldest first. A server takes one out and becomes its
//! `taker` in one step. From there the call's `phase` moves by compare-and-swap, so that it ends once:
//!
//! ```text
//! Waiting ── server ──▶ Running ── server ──▶ Replied, Raised or NoMemory
//!    │ ◀── caller, if the taker is gone ── │
//!    └────── caller ──▶ Abandoned ◀────────┘        Waiting ── anybody ──▶ ShutDown
//! ```
//!
//! A server abandons a call whose time has run out, in case its caller is too busy to.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::roster::Roster;
use crate::channel::base::{CacheLine, State};
use crate::error::Result;
use crate::heap::Hold;
use crate::heap::kind::{IS_PAYLOAD, Kind, OWNS_ATTACHMENTS};
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::signal::{Lookout, Signal};
use crate::sys::fault_point;

pub(super) const CALL: Kind = Kind::new(26, IS_PAYLOAD | OWNS_ATTACHMENTS);
/// The places of a call's attachments.
pub(super) const REQUEST: u32 = 0;
pub(super) const REPLY: u32 = 1;
/// In `taker`: the server has stopped serving, though its process may be alive.
pub(super) const HAS_LEFT: u64 = u64::MAX;

#[repr(C)]
pub(crate) struct ServiceState {
    pub(super) channel: State,
    /// Announces the end of a call that has a doorbell.
    pub(super) answers: CacheLine<Signal>,
    pub(super) lookout: CacheLine<Lookout>,
    /// While this is set, servers ring no doorbell: the service's only caller waits on `answers`.
    pub(super) is_quiet: U32,
    /// No call with a later sequence number has ever left the list.
    pub(super) taken_up_to: U64,
    /// When the list was last searched for calls that nobody waits for, in milliseconds.
    pub(super) pruned_at: U64,
    /// When a caller was last held back for the heap's sake, in milliseconds.
    pub(super) held_back_at: U64,
    /// About how many calls that nobody waits for have been left in it since that search.
    pub(super) abandoned: U32,
    pub(super) retries: U32,
    pub(super) pins: U32,
    pub(crate) roster: Roster,
}

#[repr(C)]
pub(super) struct CallBody {
    _attachments: [U32; 2],
    phase: U32,
    /// Announces its end, that its taker has left, or that its reply has been taken.
    pub(super) changed: Signal,
    /// These two are `MemberId`s. The second is 0 while it is in the list, whose lock guards it.
    pub(super) caller: U64,
    pub(super) taker: U64,
    /// These two are in microseconds. The second is 0 for never.
    pub(super) made_at: U64,
    pub(super) expires_at: U64,
    /// In microseconds too. Only a call that has a doorbell gets it.
    pub(super) answered_at: U64,
    /// About what its request takes of the heap, or 0 if no other call waited.
    pub(super) request_bytes: U64,
    /// These two are set when it starts. The slot is `u32::MAX` for none.
    pub(super) takers_pid: U32,
    pub(super) takers_slot: U32,
    /// How many servers have died while they ran it.
    pub(super) deaths: U32,
    /// The bit of the doorbell that its caller listens to, or 0.
    pub(super) doorbell: U32,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for ServiceState {}
// SAFETY: the same.
unsafe impl Shared for CallBody {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Waiting,
    Running,
    Replied,
    Raised,
    /// The heap had no room for its reply, or for an account of that.
    NoMemory,
    ShutDown,
    Abandoned,
}

impl CallBody {
    #[inline]
    pub(super) fn of(call: &Hold) -> Result<&Self> {
        call.body(CALL)
    }

    /// It acquires the reply that `advance` released.
    #[inline]
    pub(super) fn phase(&self) -> Phase {
        use Phase::*;
        let number = self.phase.0.load(Acquire).min(Abandoned as u32);
        [Waiting, Running, Replied, Raised, NoMemory, ShutDown, Abandoned][number as usize]
    }

    /// False if it is no longer at `from`.
    #[inline]
    pub(super) fn advance(&self, from: Phase, to: Phase) -> bool {
        fault_point();
        let swapped = self.phase.0.compare_exchange(from as u32, to as u32, AcqRel, Acquire);
        fault_point();
        swapped.is_ok()
    }
}
