//! What channels have in common: a list of messages under its own lock, signals, and perhaps a name.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use super::queue::limits::Note;
use super::queue::readiness::{Level, LevelState};
use super::waiting::{Target, Waiter};
use super::watch::{Watch, Watchers};
use crate::cuda::lease::Backlog;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::kind::{HAS_LABEL, Kind, OWNS_LIST};
use crate::heap::layout::HoldList;
use crate::heap::members::status::Operation;
use crate::heap::usage::Label;
use crate::heap::{Heap, Hold, registry};
use crate::link::names::Offer;
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::signal::Signal;
use crate::sys::fork::Gate;

pub(crate) const QUEUE: Kind = Kind::new(11, OWNS_LIST | HAS_LABEL);
pub(crate) const LATEST: Kind = Kind::new(12, OWNS_LIST | HAS_LABEL);
pub(crate) const STORE: Kind = Kind::new(22, OWNS_LIST | HAS_LABEL);
pub(crate) const SERVICE: Kind = Kind::new(25, OWNS_LIST | HAS_LABEL);

/// Senders and receivers each spin on a cache line that only the other side's progress changes.
#[repr(C, align(64))]
pub(crate) struct CacheLine<T>(pub(crate) T);

#[repr(C)]
pub(crate) struct State {
    pub(crate) messages: HoldList,
    pub(crate) label: Label,
    /// What it belongs to, if its maker said.
    pub(crate) origin: [U64; 8],
    pub(crate) counters: CacheLine<Counters>,
    /// What seldom changes.
    pub(crate) settings: CacheLine<Settings>,
    pub(crate) arrivals: CacheLine<Signal>,
    pub(crate) room: CacheLine<Signal>,
    /// Announces that a queue with a limit has fallen to half of it.
    pub(crate) running_low: CacheLine<Signal>,
    pub(crate) note: CacheLine<Note>,
    pub(crate) unfinished: U64,
    pub(crate) all_done: Signal,
}

#[repr(C)]
pub(crate) struct Counters {
    pub(crate) dropped: U64,
    /// What its messages count for, if it has a limit on that.
    pub(crate) bytes: U64,
    /// These two are for a store, whose list has more than its values.
    pub(crate) puts: U64,
    pub(crate) values: U32,
}

#[repr(C)]
pub(crate) struct Settings {
    pub(crate) maxbytes: U64,
    pub(crate) maxsize: U32,
    pub(crate) flags: U32,
    pub(crate) is_shut_down: U32,
    level: LevelState,
    watchers: Watchers,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for State {}

/// A process's handle on a channel.
pub struct Channel {
    // Declared first, so that the name goes before the block.
    pub(super) offer: Option<Offer>,
    /// Whether it was found by its name.
    pub(super) was_joined: bool,
    hold: Hold,
    level: OnceLock<Level>,
    waiters: [Waiter; 2],
    pub(super) reply_waiter: Waiter,
    /// Of the tensors taken through this handle, if the channel has a limit on bytes.
    pub(super) backlog: Arc<Backlog>,
}

/// Which of a channel's signals a call waits on.
#[derive(Clone, Copy)]
pub(crate) enum Awaiting {
    Arrival,
    Room,
    AllDone,
}

pub(super) fn describe(kind: Kind) -> &'static str {
    match kind {
        QUEUE => "a Queue",
        LATEST => "a Latest",
        STORE => "a Store",
        _ => "a Service",
    }
}

impl Channel {
    /// Makes one in the home heap, with no name. Its body is a `T` of zeros, which starts with a `State`.
    pub(super) fn make<T>(kind: Kind, deadline: &Deadline<'_>) -> Result<Self> {
        let hold = registry::home_to_share()?.allocate_zeroed::<T>(kind, deadline)?;
        let channel = Self::attach(hold, kind)?;
        let in_list = offset_of!(State, messages.len);
        let (noun, item_noun, count_at) = match kind {
            QUEUE => ("queue", "messages", in_list),
            LATEST => ("latest value", "messages", in_list),
            STORE => ("store", "values", offset_of!(State, counters.0.values)),
            _ => ("service", "calls", in_list),
        };
        channel.state().label.init(noun, item_noun, count_at);
        Ok(channel)
    }

    pub(crate) fn attach(hold: Hold, kind: Kind) -> Result<Self> {
        hold.heap().set_shrinker(super::reclaim::in_all_channels);
        hold.body::<State>(kind)?;
        hold.heap().at::<State>(hold.offset())?;
        Ok(Self {
            offer: None,
            was_joined: false,
            hold,
            level: OnceLock::new(),
            waiters: Default::default(),
            reply_waiter: Waiter::default(),
            backlog: Arc::default(),
        })
    }

    /// Tells `tensorhop top` what it belongs to, unless another made it. A long text is cut short.
    pub fn set_origin(&self, origin: &str) {
        if !self.was_joined {
            U64::store_text(&self.state().origin, origin);
        }
    }

    /// The hold on its block, for a ticket.
    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    #[inline]
    pub(crate) fn heap(&self) -> &Arc<Heap> {
        self.hold.heap()
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        self.heap().at(self.hold.offset()).expect("checked when it was attached")
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.state().settings.0
    }

    /// Calls `attempt` until it gives something, or the time is up.
    #[inline]
    pub(crate) fn wait<T>(
        &self,
        on: Awaiting,
        deadline: &Deadline<'_>,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (signal, side, operation) = match on {
            Awaiting::Arrival => (&self.state().arrivals.0, 0, Operation::Get),
            Awaiting::Room => (&self.state().room.0, 1, Operation::Put),
            Awaiting::AllDone => (&self.state().all_done, 1, Operation::Join),
        };
        let running_low = matches!(on, Awaiting::Room).then(|| &self.state().running_low.0);
        let target = Target {
            heap: self.heap(),
            signal,
            shown: (operation, self.hold.index()),
            running_low,
        };
        self.waiters[side].until(&target, deadline, attempt)
    }

    fn obtain_level(&self, deadline: &Deadline<'_>) -> Result<&Level> {
        if let Some(level) = self.level.get() {
            return Ok(level);
        }
        let level = Level::obtain(&self.hold, deadline)?;
        let _gate = Gate::enter();
        Ok(self.level.get_or_init(|| level))
    }

    /// Begins a change, having first fetched the level if anybody uses it.
    #[inline]
    pub(crate) fn begin(&self, side: Side, deadline: &Deadline<'_>) -> Result<ListTxn<'_>> {
        loop {
            let txn = self.hold.begin_list(side, deadline)?;
            if self.settings().level.is_wanted.get() == 0 || self.level.get().is_some() {
                return Ok(txn);
            }
            drop(txn);
            self.obtain_level(deadline)?;
        }
    }

    /// Ends a committed change, and tells those who wait on a descriptor.
    #[inline]
    pub(crate) fn finish(&self, txn: ListTxn<'_>) {
        let settings = self.settings();
        if let Some(level) = self.level.get() {
            level.set(&settings.level, txn.list.len.get() != 0);
        }
        let is_awaited = settings.watchers.ever.get() != 0;
        drop(txn);
        if is_awaited {
            settings.watchers.wake(self.heap());
        }
    }

    /// A descriptor that is readable exactly while the queue has a message.
    pub fn level(&self, deadline: &Deadline<'_>) -> Result<BorrowedFd<'_>> {
        let (level, state) = (self.obtain_level(deadline)?, &self.settings().level);
        let txn = self.hold.begin_list(Side::Removing, deadline)?;
        state.is_wanted.init(1);
        level.set(state, txn.list.len.get() != 0);
        level.fd()
    }

    /// Has `watch` report the next change under `key`. Try the operation once more before waiting.
    pub fn arm(&self, watch: &mut Watch, key: u64) -> Result<()> {
        watch.arm(key, &self.hold, &self.settings().watchers)
    }
}
