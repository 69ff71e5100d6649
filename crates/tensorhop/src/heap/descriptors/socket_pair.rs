//! A socket pair with descriptors waiting in it, in records that each have a block's id.
//!
//! Only the first record can be read, so a search moves records from the front to the back, appending
//! before it drops. A death in between leaves a duplicate, never a loss.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};

use crate::error::{During, Error, Result};
use crate::heap::layout::BlockId;
use crate::sys::descriptors;
use crate::sys::fault_point;
use crate::sys::kept::Kept;

/// What the kernel charges the socket's buffer for a record, rounded up.
const RECORD_COST: usize = 1024;
/// How many a heap can have, besides its first.
pub(super) const OVERFLOW_PAIRS: u32 = 32;

pub(super) fn borrow_all(fds: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    fds.iter().map(AsFd::as_fd).collect()
}

pub(in crate::heap) struct SocketPair {
    pub(in crate::heap) sender: Kept,
    pub(in crate::heap) receiver: Kept,
}

impl SocketPair {
    pub(in crate::heap) fn new() -> Result<Self> {
        let (sender, receiver) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .during("create the heap's socket of parked descriptors")?;
        // The kernel grants as much of this as `net.core.wmem_max` allows.
        let _ = sockopt::set_socket_send_buffer_size(&sender, 2 << 20);
        Self::from_ends(sender, receiver)
    }

    pub(in crate::heap) fn from_ends(sender: OwnedFd, receiver: OwnedFd) -> Result<Self> {
        for end in [&sender, &receiver] {
            rustix::io::fcntl_setfd(end, rustix::io::FdFlags::CLOEXEC)
                .during("keep a descriptor")?;
        }
        Ok(Self { sender: Kept::new(sender)?, receiver: Kept::new(receiver)? })
    }

    pub(in crate::heap) fn len(&self) -> Result<usize> {
        let bytes = rustix::io::ioctl_fionread(self.receiver.get()?);
        Ok(bytes.during("count parked descriptors")? as usize / size_of::<BlockId>())
    }

    pub(in crate::heap) fn add(&self, id: BlockId, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let buffer = sockopt::socket_send_buffer_size(self.sender.get()?);
        // Searches need room for the record that they move, and for duplicates.
        let most = (buffer.during("size the socket of parked descriptors")? / RECORD_COST)
            .saturating_sub(8);
        if self.len()? >= most {
            return Err(Error::OutOfMemory(format!(
                "the heap already keeps about {} CUDA chunks, links to other heaps and queues' \
                 descriptors: raise the sysctl net.core.wmem_max, which limits them",
                most * OVERFLOW_PAIRS as usize
            )));
        }
        self.append(id, fds)
    }

    fn append(&self, id: BlockId, fds: &[BorrowedFd<'_>]) -> Result<()> {
        descriptors::send(self.sender.get()?, &id.0.to_ne_bytes(), fds).during("park a descriptor")
    }

    fn first(&self) -> Result<(BlockId, Vec<OwnedFd>)> {
        let mut id = [0; 8];
        let (_, fds) =
            descriptors::peek(self.receiver.get()?, &mut id).during("fetch a parked descriptor")?;
        Ok((BlockId(u64::from_ne_bytes(id)), fds))
    }

    /// Goes round until it finds `wanted`, dropping the records that are not needed. Also returns the
    /// ids that it passed.
    pub(super) fn search(
        &self,
        wanted: Option<BlockId>,
        is_needed: impl Fn(BlockId) -> Result<bool>,
    ) -> Result<(Option<Vec<OwnedFd>>, HashSet<BlockId>)> {
        let mut seen = HashSet::new();
        for _ in 0..self.len()? {
            let (id, fds) = self.first()?;
            if Some(id) == wanted {
                return Ok((Some(fds), seen));
            }
            if is_needed(id)? && seen.insert(id) {
                self.append(id, &borrow_all(&fds))?;
            }
            fault_point();
            net::recv(self.receiver.get()?, &mut [0; 8], RecvFlags::DONTWAIT)
                .during("drop a parked descriptor")?;
        }
        Ok((None, seen))
    }
}
