//! Messages that travel as tickets, over somebody else's transport.
//!
//! A ticket keeps its message until it is spent, which its receiver does only once all has gone
//! well, so a passing error loses nothing.
//!
//! The ticket of one shared tensor is `[Ticket][Origin][manifest]`. The last two hold nothing.
//! They open the tensor again after the ticket is spent, for as long as any process has its memory,
//! so that one pickle serves any number of receivers.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::address::Name;
use super::names::{self, Offer};
use super::ticket::{self, Keeper, Ticket};
use crate::cuda::{self, fence::FENCES_PAGE};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::layout::BlockId;
use crate::heap::{Heap, Hold, joined, registry};
use crate::message::body::{Reader, Token, malformed};
use crate::message::fences;
use crate::message::header::Header;
use crate::message::manifest::{Parsed, Part};
use crate::message::open::{self, Audience, Contents, Delivery};
use crate::message::seal::{self, Draft, SealOptions};
use crate::report::OrReport;
use crate::sys::{self, fork::PerProcess};
use crate::tensor::memory::Memory;

/// Where a shared tensor's memory is.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Origin {
    /// The memory's heap, which need not be the ticket's, and the sender's serial there.
    heap: u64,
    sender: u64,
    block: u64,
    /// The block of the ticket's heap that the fence lies in, if there is one.
    fence_page: u64,
}

/// The heaps that this process offers to unrelated processes with one of its tickets, each with its id
/// and this process's serial.
static OFFERS: PerProcess<Mutex<Vec<(u64, u32, Offer)>>> = PerProcess::new();

fn offer(heap: &Arc<Heap>) -> Result<()> {
    let (id, serial, mut offers) = (heap.id(), heap.serial()?, sys::lock(OFFERS.get()));
    if !offers.iter().any(|offer| (offer.0, offer.1) == (id, serial)) {
        offers.retain(|offer| joined::find(offer.0).is_some());
        // Its relatives have the heap already, so the ticket is still of use if this fails. An abstract name
        // never waits.
        let name = Name::Member { heap: id, serial };
        let made = Offer::new(&name, false, (heap, BlockId(0)), &Deadline::immediate())
            .or_report("unrelated programs cannot unpickle this process's shared tensors");
        offers.extend(made.map(|offer| (id, serial, offer)));
    }
    Ok(())
}

/// The heap with this id. A stranger gets it from the member with this serial.
fn reach(heap: u64, serial: u32, deadline: &Deadline<'_>) -> Result<Arc<Heap>> {
    if let Some(known) = joined::find(heap) {
        return Ok(known);
    }
    Ok(names::ask(&Name::Member { heap, serial }, deadline)?.ok_or_else(ticket::stale)?.heap)
}

/// Issues a ticket for the block that `hold` is on.
pub fn issue(hold: &Hold, keeper: Keeper<'_>, deadline: &Deadline<'_>) -> Result<Ticket> {
    if matches!(keeper, Keeper::Sender) {
        offer(hold.heap())?;
    }
    Ticket::issue(hold, keeper, deadline)
}

/// Takes over the hold that a ticket stands for.
pub fn redeem(ticket: &Ticket, deadline: &Deadline<'_>) -> Result<Hold> {
    ticket.redeem_in(&*reach(ticket.heap(), ticket.issuer(), deadline)?, deadline)
}

/// Seals a message, and returns its ticket.
///
/// # Safety
/// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
pub unsafe fn send(
    draft: &Draft<'_>,
    keeper: Keeper<'_>,
    deadline: &Deadline<'_>,
) -> Result<Vec<u8>> {
    let heap: Arc<Heap> = match keeper {
        Keeper::Sender => registry::home()?,
        Keeper::Anchor(anchor) => anchor.heap().clone(),
        Keeper::Child(child_keeper) => child_keeper.heap().clone(),
    };
    // SAFETY: the caller's.
    let message = unsafe { seal::seal(&heap, draft, SealOptions::default(), deadline)? };
    let tail = origin_and_manifest(&message, draft, keeper)?;
    Ok([issue(&message, keeper, deadline)?.to_bytes(), &tail].concat())
}

/// What follows the ticket. It is nothing unless the message is one tensor that was not copied.
fn origin_and_manifest(message: &Hold, draft: &Draft<'_>, keeper: Keeper<'_>) -> Result<Vec<u8>> {
    let ([view], Ok(Token::Tensor(_))) = (draft.views, Reader(draft.body).token()) else {
        return Ok(Vec::new());
    };
    let (heap, manifest) = (message.heap(), open::copy_manifest(message)?);
    let (mut origin, memory) = (Origin::default(), view.shared_memory());
    let parsed = Parsed::new(&manifest)?;
    match (&*parsed.parts, memory.as_ref().and_then(|memory| memory.hold())) {
        ([Part::Nowhere(_)], _) => {}
        ([Part::Shared { .. } | Part::Foreign { .. }], Some(hold)) => {
            if matches!(keeper, Keeper::Sender) {
                offer(hold.heap())?;
            }
            (origin.heap, origin.sender) = (hold.heap().id(), hold.heap().serial()?.into());
            origin.block = hold.id().0;
            // A fence's page is the attachment after the tensor's.
            if !parsed.fences.is_empty()
                && let Some(index) = message.attached(1)?.map(|record| record.block.get())
                && heap.block(index)?.is(FENCES_PAGE)
            {
                origin.fence_page = BlockId::of(index, heap.block(index)?).0;
            }
        }
        _ => return Ok(Vec::new()),
    }
    Ok([origin.as_bytes(), &manifest].concat())
}

/// Opens the message that a ticket from [`send`] stands for, once its sender's streams have
/// reached it. The ticket still keeps it afterwards: see [`spend`].
pub fn receive(ticket: &[u8], deadline: &Deadline<'_>) -> Result<Contents> {
    cuda::upkeep::during_call();
    let (ticket, tail) = Ticket::split_off(ticket)?;
    let heap = match reach(ticket.heap(), ticket.issuer(), deadline) {
        Err(Error::Gone(_)) => return reopen(None, tail, deadline),
        other => other?,
    };
    heap.watch_if_large();
    let Some(message) = ticket.look(&heap, deadline)? else {
        return reopen(Some(&heap), tail, deadline);
    };
    let mut delivery = Delivery::new(message, Header::default(), Audience::Several);
    if delivery.await_streams(deadline)? { delivery.open(deadline) } else { Err(Error::Empty) }
}

/// Opens the tensor of a spent ticket, which was issued in `heap`.
fn reopen(heap: Option<&Arc<Heap>>, tail: &[u8], deadline: &Deadline<'_>) -> Result<Contents> {
    let (origin, manifest) = Origin::read_from_prefix(tail).map_err(|_| ticket::stale())?;
    // A page goes only when its fences have landed, or with its process.
    if let Some(heap) = heap.filter(|_| origin.fence_page != 0)
        && let Some(_page) = heap.hold_by_id(BlockId(origin.fence_page), deadline)?
    {
        let fences = Parsed::new(manifest)?.fences;
        let pending = || fences::first_pending(heap, fences.iter().copied().map(Ok));
        if !fences::await_fences(heap, pending, deadline)? {
            return Err(Error::Empty);
        }
        fences::check_fences(heap, &fences)?;
    }
    Contents::new(
        manifest.into(),
        false,
        |_| Ok(()),
        |part| match part {
            Part::Shared { len, .. } | Part::Foreign { len, .. } => {
                let heap = reach(origin.heap, origin.sender as u32, deadline)?;
                let hold = heap.hold_by_id(BlockId(origin.block), deadline)?;
                Memory::open_shared(hold.ok_or_else(ticket::stale)?, len, deadline)
            }
            Part::Nowhere(uuid) => open::nowhere(uuid),
            Part::Inline | Part::Copied { .. } => Err(malformed()),
        },
    )
}

/// Parses a ticket and what follows it as `receive` and `reopen` do, with no heap.
pub(crate) fn parse_untrusted(bytes: &[u8]) -> Result<()> {
    let (_, tail) = Ticket::split_off(bytes)?;
    if tail.is_empty() {
        return Ok(());
    }
    let (_, manifest) = Origin::read_from_prefix(tail).map_err(|_| ticket::stale())?;
    crate::message::parse_untrusted(manifest).map(drop)
}

/// Lets go of the message that a ticket from [`send`] keeps, if it still does.
pub fn spend(ticket: &[u8], deadline: &Deadline<'_>) -> Result<()> {
    match redeem(&Ticket::split_off(ticket)?.0, deadline) {
        Ok(_) | Err(Error::Gone(_)) => Ok(()),
        Err(other) => Err(other),
    }
}
