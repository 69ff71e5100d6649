//! Tickets: a hold that travels as a few bytes, and passes to whoever redeems it.
#![allow(missing_docs)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicU32,
    Ordering::{Relaxed, SeqCst},
};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::{Kind, OWNS_TICKETS};
use crate::heap::layout::{HoldRecord, IS_MEMBER, Owned, VERSION, arena_of_hold};
use crate::heap::members::membership::Proxy;
use crate::heap::txn::ArenaTxn;
use crate::heap::{Heap, Hold, registry};
use crate::shm::signal::Signal;

const ANCHOR: Kind = Kind::new(10, OWNS_TICKETS);
/// Set in every secret, and in no other tag.
const IS_TICKET: u64 = 1 << 63;

/// Names a hold that waits to be redeemed.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ticket {
    version: u32,
    record: u32,
    heap: u64,
    /// Also in the record's tag, which is cleared when the hold moves or goes.
    secret: u64,
}

/// What keeps a ticket valid until it is redeemed.
#[derive(Clone, Copy)]
pub enum Keeper<'a> {
    /// This process.
    Sender,
    /// An [`anchor`], which lasts while any process holds it.
    Anchor(&'a Hold),
    /// A child that is being started.
    Child(&'a ChildKeeper),
}

/// Keeps tickets alive between a parent and the child that it starts, as long as either has its
/// descriptor.
pub struct ChildKeeper {
    heap: Arc<Heap>,
    proxy: Proxy,
}

impl ChildKeeper {
    pub fn new(heap: Arc<Heap>, deadline: &Deadline<'_>) -> Result<Self> {
        Ok(Self { proxy: heap.proxy(deadline)?, heap })
    }

    /// Stands in for the first of the heap's descriptors.
    pub fn description(&self) -> &OwnedFd {
        &self.proxy.description
    }

    pub fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }
}

/// Makes a block whose only job is to keep tickets.
pub fn anchor(deadline: &Deadline<'_>) -> Result<Hold> {
    registry::home_to_share()?.allocate_bare(ANCHOR, deadline)
}

impl Ticket {
    /// Issues a ticket for the block that `hold` is on, which must be in the keeper's heap.
    pub fn issue(hold: &Hold, keeper: Keeper<'_>, deadline: &Deadline<'_>) -> Result<Self> {
        static ISSUED: AtomicU32 = AtomicU32::new(0);
        let heap = hold.heap();
        let mut txn = hold.begin(deadline)?;
        let (keepers_heap, owner) = match keeper {
            Keeper::Sender => (heap, heap.member()),
            Keeper::Anchor(anchor) => (anchor.heap(), anchor.index()),
            Keeper::Child(child_keeper) => (&child_keeper.heap, child_keeper.proxy.owner()),
        };
        if !Arc::ptr_eq(heap, keepers_heap) {
            return Err(Error::Invalid("a ticket's keeper must be in the ticket's heap".into()));
        }
        if let Keeper::Anchor(anchor) = keeper {
            // Another lock guards the anchor, so no undo covers this. It may only ever be too high.
            anchor.block().view::<Owned>().count.0.fetch_add(1, SeqCst);
        }
        let record = txn.attach(owner, hold.index())?;
        let count = ISSUED.fetch_add(1, Relaxed);
        let secret = IS_TICKET | u64::from(heap.serial()?) << 32 | u64::from(count);
        txn.set64(&heap.hold(record)?.tag, secret);
        txn.commit();
        Ok(Self { version: VERSION, record, heap: heap.id(), secret })
    }

    pub fn to_bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    /// Reads the ticket at the start of `bytes`, and returns the rest too.
    pub(crate) fn split_off(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let (ticket, rest) = bytes.split_at(bytes.len().min(size_of::<Self>()));
        Self::parse(ticket).map(|ticket| (ticket, rest))
    }

    /// Reads a ticket from bytes, which may be anything.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        match u32::read_from_prefix(bytes) {
            Ok((theirs, _)) if theirs != VERSION => Err(Error::Layout { ours: VERSION, theirs }),
            _ => Self::read_from_bytes(bytes).map_err(|_| Error::Corrupt("a ticket is malformed")),
        }
    }

    /// The id of its heap.
    pub(crate) fn heap(&self) -> u64 {
        self.heap
    }

    /// The serial of the process that issued it.
    pub(crate) fn issuer(&self) -> u32 {
        ((self.secret & !IS_TICKET) >> 32) as u32
    }

    /// Begins a transaction on the ticket's hold, unless that has been redeemed or has gone with its
    /// keeper.
    fn begin<'a>(
        &self,
        heap: &'a Heap,
        deadline: &Deadline<'_>,
    ) -> Result<Option<(ArenaTxn<'a>, &'a HoldRecord)>> {
        let arena = arena_of_hold(self.record);
        if self.secret & IS_TICKET == 0 || heap.arenas().nth(arena).is_none() {
            return Ok(None);
        }
        // First, since that maps the record or fails.
        let txn = heap.begin(arena, deadline)?;
        let record = heap.used_hold(self.record).filter(|it| it.tag.get() == self.secret);
        Ok(record.map(|record| (txn, record)))
    }

    /// Whether it can still be redeemed.
    pub(super) fn is_good(&self, heap: &Heap, deadline: &Deadline<'_>) -> Result<bool> {
        self.begin(heap, deadline).map(|begun| begun.is_some())
    }

    /// The signal that a handoff's reader raises when it has claimed the ticket.
    pub(super) fn claims<'a>(&self, heap: &'a Heap) -> &'a Signal {
        let claims = &heap.header().claims;
        &claims[self.record as usize % claims.len()]
    }

    /// A new hold on the ticket's block, if the ticket is still good. It stays so.
    pub(crate) fn look(&self, heap: &Heap, deadline: &Deadline<'_>) -> Result<Option<Hold>> {
        let begun = self.begin(heap, deadline)?;
        begun.map(|(mut txn, record)| txn.hold(record.block.get())).transpose()
    }

    /// Takes the hold over.
    pub(crate) fn redeem_in(&self, heap: &Heap, deadline: &Deadline<'_>) -> Result<Hold> {
        let (mut txn, record) = self.begin(heap, deadline)?.ok_or_else(stale)?;
        let keeper = record.owner.get();
        let hold = txn.claim(self.record)?;
        if keeper & IS_MEMBER == 0 {
            // The anchor's record is still there: a sweep would need this lock before freeing it.
            heap.block(keeper)?.view::<Owned>().count.0.fetch_sub(1, SeqCst);
        }
        Ok(hold)
    }
}

pub(crate) fn stale() -> Error {
    Error::Gone(
        "the ticket for a shared tensor is stale: it was already used or its sender has exited, \
         and no process has the tensor, or the frozen container, any more. Keep that in the \
         sender until every \
         receiver has unpickled it, or use a queue or pipe of tensorhop.multiprocessing, where a \
         message outlives its sender."
            .into(),
    )
}
