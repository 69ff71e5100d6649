//! What one end of a pipe, or of a Unix socket, can learn about the other.
#![allow(unsafe_code)]

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::net::{AddressFamily, SendFlags, SocketType, sockopt};

use super::spin::Spinner;

/// More bytes than this cannot be written until somebody reads. `None` for any other descriptor, and
/// for one whose writes would give up instead of waiting.
pub(crate) fn capacity(fd: BorrowedFd<'_>) -> Option<usize> {
    if fcntl_getfl(fd).ok()?.contains(OFlags::NONBLOCK) {
        return None;
    }
    let waits = || {
        sockopt::socket_type(fd) == Ok(SocketType::STREAM)
            && sockopt::socket_timeout(fd, sockopt::Timeout::Send) == Ok(None)
    };
    match sockopt::socket_domain(fd) {
        // A write that finds room may add one more packet, of up to half the buffer.
        Ok(AddressFamily::UNIX) if waits() => {
            sockopt::socket_send_buffer_size(fd).ok().map(|n| n / 2 * 3)
        }
        Ok(_) => None,
        Err(_) => rustix::pipe::fcntl_getpipe_size(fd).ok(),
    }
}

/// Whether some of what was written is unread, and somebody could still read it.
pub(crate) fn has_unread(fd: BorrowedFd<'_>) -> bool {
    let mut unread: libc::c_int = 0;
    // Only a write shows that a socket's reader has shut its side down. This one sends nothing.
    let is_socket = match rustix::net::send(fd, &[], SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
        Err(Errno::PIPE) => return false,
        other => other.is_ok(),
    };
    let request = if is_socket { libc::TIOCOUTQ } else { libc::FIONREAD };
    // SAFETY: both requests write one `int`, or fail and write nothing.
    unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut unread) };
    // With no events asked for, only an error or a hang-up is reported.
    let mut watched = [PollFd::new(&fd, PollFlags::empty())];
    unread > 0 && !matches!(poll(&mut watched, Some(&Default::default())), Ok(1..))
}

fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Default::default())) != Ok(0)
}

/// Spins until there is something to read, if that has lately paid on this thread.
pub fn spin_until_readable(fd: BorrowedFd<'_>) {
    thread_local!(static SPINNER: Spinner = Spinner::default());
    SPINNER.with(|spinner| spinner.spin(Duration::MAX, || is_readable(fd)));
}

/// Reads what is there already, or none of it on an older kernel. `None` if a read would wait.
pub fn read_without_waiting(fd: BorrowedFd<'_>, room: &mut [u8]) -> std::io::Result<Option<usize>> {
    match preadv2(fd, &mut [IoSliceMut::new(room)], u64::MAX, ReadWriteFlags::NOWAIT) {
        Ok(count) => Ok(Some(count)),
        Err(Errno::AGAIN) => Ok(None),
        Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL | Errno::PERM) => {
            Ok(is_readable(fd).then_some(0))
        }
        Err(other) => Err(other.into()),
    }
}
