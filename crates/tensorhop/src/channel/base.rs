//! What channels have in common: a list of messages under its own lock, signals, and perhaps a name.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::Arc;

use super::watch::{Watch, Watchers};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::holds::list::{ListTxn, Side};
use crate::heap::kind::{HAS_LABEL, Kind, OWNS_LIST};
use crate::heap::layout::HoldList;
use crate::heap::members::status::Operation;
use crate::heap::usage::Label;
use crate::heap::{Heap, Hold, registry};
use crate::link::names::Offer;
use crate::shm::fields::{Shared, U32, U64};
use crate::shm::signal::Signal;
use crate::waiting::{Target, Waiter};

pub(crate) const QUEUE: Kind = Kind::new(11, OWNS_LIST | HAS_LABEL);
pub(crate) const LATEST: Kind = Kind::new(12, OWNS_LIST | HAS_LABEL);
pub(crate) const STORE: Kind = Kind::new(22, OWNS_LIST | HAS_LABEL);
pub(crate) const SERVICE: Kind = Kind::new(25, OWNS_LIST | HAS_LABEL);
pub(crate) const TOPIC: Kind = Kind::new(31, OWNS_LIST | HAS_LABEL);

/// The kinds of channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ChannelKind {
    Queue,
    Latest,
    Store,
    Service,
    Topic,
}

impl ChannelKind {
    pub(crate) fn of(block: Kind) -> Result<Self> {
        let found = [Self::Queue, Self::Latest, Self::Store, Self::Service, Self::Topic];
        let found = found.into_iter().find(|kind| kind.block() == block);
        found.ok_or(Error::Corrupt("a block is of the wrong kind"))
    }

    fn block(self) -> Kind {
        [QUEUE, LATEST, STORE, SERVICE, TOPIC][self as usize]
    }

    /// What `tensorhop top` and `stats` call it.
    pub fn name(self) -> &'static str {
        ["queue", "latest", "store", "service", "topic"][self as usize]
    }
}

/// What one kind of channel supplies. [`Open`](crate::raw::Open) builds its constructors from that.
pub trait ChannelType: Sized {
    /// Its kind.
    const KIND: ChannelKind;
    /// What its maker chooses.
    type Options: Copy;

    /// Refuses options that make no sense together.
    fn check(_options: Self::Options) -> Result<()> {
        Ok(())
    }

    /// Makes a channel that has no name yet, in this process's home heap.
    fn make(options: Self::Options, deadline: &Deadline<'_>) -> Result<Channel>;

    /// A handle on a channel of this kind.
    fn new(channel: Channel) -> Result<Self>;
}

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
}

#[repr(C)]
pub(crate) struct Counters {
    pub(crate) dropped: U64,
    /// These two are for a store, whose list has more than its values.
    pub(crate) puts: U64,
    pub(crate) values: U32,
}

#[repr(C)]
pub(crate) struct Settings {
    pub(crate) maxbytes: U64,
    pub(crate) maxsize: U32,
    pub(crate) is_shut_down: U32,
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
    /// The address of its `State`, which each call needs many times.
    state: usize,
    waiters: [Waiter; 2],
}

/// Which of a channel's signals a call waits on.
#[derive(Clone, Copy)]
pub(crate) enum Awaiting {
    Arrival,
    Room,
}

impl Channel {
    /// Makes one in the home heap. Its body is a `T` of zeros, which starts with a `State`.
    pub(super) fn make<T>(kind: ChannelKind, deadline: &Deadline<'_>) -> Result<Self> {
        let hold = registry::home_to_share()?.allocate_zeroed::<T>(kind.block(), deadline)?;
        let (channel, in_list) = (Self::attach(hold, kind)?, offset_of!(State, messages.len));
        let (noun, item_noun, count_at) = match kind {
            ChannelKind::Queue => ("queue", "messages", in_list),
            ChannelKind::Latest => ("latest value", "messages", in_list),
            ChannelKind::Store => ("store", "values", offset_of!(State, counters.0.values)),
            ChannelKind::Service => ("service", "calls", in_list),
            ChannelKind::Topic => ("topic", "messages", in_list),
        };
        channel.state().label.init(noun, item_noun, count_at);
        Ok(channel)
    }

    pub(super) fn attach(hold: Hold, kind: ChannelKind) -> Result<Self> {
        hold.body::<State>(kind.block())?;
        let state = std::ptr::from_ref(hold.heap().at::<State>(hold.offset())?) as usize;
        Ok(Self { offer: None, was_joined: false, hold, state, waiters: Default::default() })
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
        // SAFETY: it was mapped for good, and the hold keeps the heap.
        unsafe { &*(self.state as *const State) }
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.state().settings.0
    }

    /// The most messages or calls that may wait. 0 is no limit.
    #[inline]
    pub fn maxsize(&self) -> u32 {
        self.settings().maxsize.get()
    }

    /// 0 is no limit.
    #[inline]
    pub fn maxbytes(&self) -> u64 {
        self.settings().maxbytes.get()
    }

    /// What its messages count for. A queue counts them only if it has a limit on that.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.state().messages.bytes.get()
    }

    /// Calls `attempt` until it gives something, or the time is up.
    #[inline]
    pub(crate) fn wait<T>(
        &self,
        on: Awaiting,
        deadline: &Deadline<'_>,
        attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let State { arrivals, room, running_low, .. } = self.state();
        let (signal, operation, running_low) = match on {
            Awaiting::Arrival => (&arrivals.0, Operation::Get, None),
            Awaiting::Room => (&room.0, Operation::Put, Some(&running_low.0)),
        };
        let target = Target { running_low, ..Target::new(&self.hold, signal, operation) };
        self.waiters[on as usize].until(&target, deadline, attempt)
    }

    /// Begins a change.
    #[inline]
    pub(crate) fn begin(&self, side: Side, deadline: &Deadline<'_>) -> Result<ListTxn<'_>> {
        self.hold.begin_list(side, deadline)
    }

    /// Ends a committed change, and tells the event loops that await one.
    #[inline]
    pub(crate) fn finish(&self, txn: ListTxn<'_>) {
        let watchers = &self.settings().watchers;
        let is_awaited = watchers.ever.get() != 0;
        drop(txn);
        if is_awaited {
            watchers.wake(self.heap());
        }
    }

    /// Has `watch` report the next change under `key`. Try the operation once more before waiting.
    pub fn arm(&self, watch: &mut Watch, key: u64) -> Result<()> {
        watch.arm(key, &self.hold, &self.settings().watchers)
    }
}
