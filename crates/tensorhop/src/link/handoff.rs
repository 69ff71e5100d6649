//! A large message beside a pipe, for a reader that may know nothing of the heap.
//!
//! The writer seals the message, and writes only the start of it to the pipe, with a ticket. A reader
//! that is a member of the heap *claims* the message by redeeming that ticket, and reads the last byte
//! of the start only afterwards. So when the writer finds the pipe empty and the ticket still good, the
//! reader is some other program. It then redeems the ticket itself, and writes the rest. Only one of
//! the two can redeem it, so they always agree on whether the rest follows.
//!
//! The writer waits for one of those outcomes, as it would for a reader of more than the pipe holds.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::ticket::{Keeper, Ticket};
use crate::deadline::{Backoff, Deadline, SLICE};
use crate::error::{Error, Result};
use crate::heap::{Heap, Hold, joined, registry};
use crate::message::header::Header;
use crate::message::open::{Audience, Contents, Delivery};
use crate::message::seal::{self, Draft, SealOptions};
use crate::sys::pipes;
use crate::waiting::Sleeper;

/// Nothing announces that a pipe has been emptied, so the writer looks this often at first.
const SHORTEST_SLEEP: Duration = Duration::from_micros(500);

/// The writer's side.
pub struct Handoff {
    heap: Arc<Heap>,
    /// For the start of the message.
    pub ticket: Ticket,
}

impl Handoff {
    /// Whether writing `len` bytes to `fd` would wait for a reader anyway.
    pub fn suits(fd: BorrowedFd<'_>, len: usize) -> bool {
        pipes::capacity(fd).is_some_and(|capacity| len > capacity)
    }

    /// Seals a message. With an `anchor`, it can be claimed even after this process has died. `None`
    /// if the heap cannot spare the room, so that it has to go through the pipe.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn new(
        draft: &Draft<'_>,
        anchor: Option<&Hold>,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Self>> {
        let begin = || {
            let heap = anchor.map_or_else(registry::home, |anchor| Ok(anchor.heap().clone()))?;
            if !heap.can_spare(draft.views.iter().map(|view| view.layout.span()).sum()) {
                return Ok(None);
            }
            let options = SealOptions { snapshot: true, ..SealOptions::default() };
            // SAFETY: the caller's.
            let message = unsafe { seal::seal(&heap, draft, options, deadline)? };
            let keeper = anchor.map_or(Keeper::Sender, Keeper::Anchor);
            Ok(Some(Self { ticket: Ticket::issue(&message, keeper, deadline)?, heap }))
        };
        begin().or_else(
            |error| if matches!(error, Error::Interrupted) { Err(error) } else { Ok(None) },
        )
    }

    /// Waits after the start has been written to `fd`. False if the rest must be written too.
    pub fn await_claim(&self, fd: BorrowedFd<'_>, deadline: &Deadline<'_>) -> Result<bool> {
        let (claims, mut sleeper) = (self.ticket.claims(&self.heap), Sleeper::unshown(&self.heap));
        let (mut backoff, mut has_slept) = (Backoff::between(SHORTEST_SLEEP, SLICE), false);
        loop {
            let stamp = claims.stamp();
            if !self.ticket.is_good(&self.heap, deadline)? {
                return Ok(true);
            }
            // Not at first: the start has only just been written.
            if std::mem::replace(&mut has_slept, true) && !pipes::has_unread(fd) {
                return self.withdraw(deadline).map(|was_withdrawn| !was_withdrawn);
            }
            deadline.pause(|| sleeper.sleep(backoff.next_pause(), |it| claims.sleep(stamp, it)))?;
        }
    }

    /// Frees the message. False if it has been claimed.
    pub fn withdraw(&self, deadline: &Deadline<'_>) -> Result<bool> {
        match self.ticket.redeem_in(&self.heap, deadline) {
            Err(Error::Gone(_)) => Ok(false),
            other => other.map(|_| true),
        }
    }
}

/// The message that a handoff's ticket stands for. `None` if the rest of it is to be read from the pipe.
pub fn claim(ticket: &[u8], deadline: &Deadline<'_>) -> Result<Option<Contents>> {
    let Ok(ticket) = Ticket::parse(ticket) else { return Ok(None) };
    let Some(heap) = joined::find(ticket.heap()) else { return Ok(None) };
    let message = match ticket.redeem_in(&heap, deadline) {
        Err(Error::Gone(_)) => return Ok(None),
        other => other?,
    };
    ticket.claims(&heap).notify(u32::MAX);
    heap.watch_if_large();
    Delivery::new(message, Header::default(), Audience::OneReceiver).open(deadline).map(Some)
}
