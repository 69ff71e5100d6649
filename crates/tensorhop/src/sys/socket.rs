//! Unix sockets that a forked child does not keep. It would not answer on them, and so would keep a
//! name from ever being used again.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::fork::Gate;
use super::parent_only::ParentOnly;
use crate::error::{During, Result};

pub(crate) struct Socket(ParentOnly);

impl Socket {
    /// One that does not block.
    pub(crate) fn new(kind: SocketType) -> Result<Self> {
        let (gate, flags) = (Gate::enter(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let fd = net::socket_with(AddressFamily::UNIX, kind, flags, None);
        Self::adopt(fd.during("create a socket")?, &gate)
    }

    /// Two that are connected to each other.
    pub(crate) fn pair() -> Result<(Self, Self)> {
        let (gate, flags) = (Gate::enter(), SocketFlags::CLOEXEC);
        let (one, other) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)
            .during("create a socket")?;
        Ok((Self::adopt(one, &gate)?, Self::adopt(other, &gate)?))
    }

    /// The gate must have been entered before `fd` was opened.
    pub(crate) fn adopt(fd: OwnedFd, gate: &Gate) -> Result<Self> {
        ParentOnly::new(fd, gate).map(Self)
    }

    /// Through libc, because a peer in another PID namespace has pid 0, which rustix's type forbids.
    pub(crate) fn has_peer_of_same_user(&self) -> bool {
        let mut who = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (fd, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&who) as libc::socklen_t);
        let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        // SAFETY: `who` is plain data of `len` bytes.
        let status =
            unsafe { libc::getsockopt(fd, level, option, (&raw mut who).cast(), &mut len) };
        status == 0 && who.uid == geteuid().as_raw()
    }
}

impl Deref for Socket {
    type Target = ParentOnly;

    fn deref(&self) -> &ParentOnly {
        &self.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Waits until one can be read. Says whether one has been shut down or closed instead.
pub(crate) fn await_any<const N: usize>(sockets: [&Socket; N], timeout: Option<Duration>) -> bool {
    let mut fds = sockets.map(|socket| PollFd::new(socket, PollFlags::IN));
    let _ = poll(&mut fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
    fds.iter().any(|fd| fd.revents().contains(PollFlags::HUP))
        || !sockets.iter().all(|socket| socket.is_open())
}
