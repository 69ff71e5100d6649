//! Asking another process about loans. The side that answers is in `answering.rs`.
//!
//! A mailbox is a bare block that its process holds, with the sending end of a socket parked for it.
//! A question is one record, and brings along a socket for its one reply. So nothing outlasts a
//! question, and either side may die or be stopped at any step: the other only sees no reply.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::deadline::Deadline;
use crate::error::{During, Result};
use crate::heap::Heap;
use crate::heap::kind::{Kind, NOT_FOR_CHILDREN};
use crate::heap::layout::BlockId;
use crate::sys::descriptors;

pub(super) const MAILBOX: Kind = Kind::new(30, NOT_FOR_CHILDREN);
/// As many as descriptors travel in one record.
pub(super) const PAGES_PER_REPLY: usize = 4;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Question {
    /// The loan whose pages are wanted. With none, the process is to give back what it has dropped.
    loan: u64,
    /// From the start of the loan's first page.
    offset: u64,
}

impl Question {
    pub(super) const GIVE_BACK: Self = Self { loan: 0, offset: 0 };

    pub(super) fn for_pages(loan: BlockId, offset: u64) -> Self {
        Self { loan: loan.0, offset }
    }

    pub(super) fn pages_wanted(self) -> Option<(BlockId, u64)> {
        (self.loan != 0).then_some((BlockId(self.loan), self.offset))
    }
}

/// The size and descriptor of each page.
pub(super) type Reply = Vec<(u64, OwnedFd)>;

pub(super) fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .during("create a socket for CUDA loans")
}

/// False if the socket has nothing to read by then, and is still open.
pub(super) fn await_record(socket: BorrowedFd<'_>, timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    poll(&mut [PollFd::new(&socket, PollFlags::IN)], timeout.as_ref()).is_ok_and(|ready| ready != 0)
}

/// Another process's mailbox.
pub(super) struct Mailbox<'a> {
    heap: &'a Heap,
    /// That process's serial.
    owner: u32,
    socket: OwnedFd,
}

/// A question that has been sent.
pub(super) struct Asked<'a> {
    mailbox: &'a Mailbox<'a>,
    reply: OwnedFd,
}

impl<'a> Mailbox<'a> {
    /// `None` if it has gone.
    pub(super) fn open(
        heap: &'a Heap,
        id: BlockId,
        owner: u32,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Self>> {
        let Some(_held) = heap.hold_by_id(id, deadline)? else { return Ok(None) };
        Ok(heap.fetch(id, deadline)?.pop().map(|socket| Self { heap, owner, socket }))
    }

    pub(super) fn ask(&self, question: Question) -> Result<Asked<'_>> {
        let (reply, theirs) = socket_pair()?;
        // If the mailbox is full or closed, `theirs` closes here, and so there is no reply.
        let _ = descriptors::send(self.socket.as_fd(), question.as_bytes(), &[theirs.as_fd()]);
        Ok(Asked { mailbox: self, reply })
    }
}

impl Asked<'_> {
    /// `None` if there is none before the deadline, or will be none.
    pub(super) fn reply(self, deadline: &Deadline<'_>) -> Result<Option<Reply>> {
        let (socket, Mailbox { heap, owner, .. }) = (self.reply.as_fd(), self.mailbox);
        loop {
            let slice = deadline.slice();
            if deadline.pause(|| await_record(socket, slice.or(Some(Duration::ZERO))))? {
                break;
            }
            // A child that it has forked keeps its sockets open.
            if slice.is_none() || !heap.is_alive(*owner) {
                return Ok(None);
            }
        }
        let mut sizes = [0u64; PAGES_PER_REPLY];
        let (len, fds) = descriptors::peek(socket, sizes.as_mut_bytes())
            .during("receive the descriptors of lent CUDA memory")?;
        Ok((len != 0).then(|| sizes.into_iter().zip(fds).collect()))
    }
}

/// Sends a reply to the socket that came with a question.
pub(super) fn reply(socket: BorrowedFd<'_>, pages: &Reply) -> Result<()> {
    let mut sizes = [0u64; PAGES_PER_REPLY];
    sizes.iter_mut().zip(pages).for_each(|(size, page)| *size = page.0);
    let fds = Vec::from_iter(pages.iter().map(|page| page.1.as_fd()));
    match descriptors::send(socket, sizes.as_bytes(), &fds) {
        // The asker has given up, or died.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        sent => sent.during("send the descriptors of lent CUDA memory"),
    }
}
