//! Long-lived descriptors, which the program may close behind our back, as daemons do after a fork.
//! A number may then name another file, which must be neither used nor closed.
//!
//! Most files are told apart by their inode. But every eventfd and epoll has the same one, so ours
//! also carry a mark, and each that is kept retires any earlier one of its number.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::fork::Guarded;
use crate::error::{During, Result};

/// The mark is a description's signal for asynchronous input, which these files never send.
const MARK: libc::c_int = 61;
pub(super) const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;

/// For each number, the flag that retires the marked descriptor which had it last.
static MARKED: Guarded<BTreeMap<RawFd, Arc<AtomicBool>>> = Guarded::new(BTreeMap::new());

pub(crate) struct Kept {
    fd: Option<OwnedFd>,
    identity: (u64, u64),
    /// Only a marked one has this.
    is_retired: Option<Arc<AtomicBool>>,
}

/// A file's device and inode numbers.
pub(super) fn identity(fd: BorrowedFd<'_>) -> rustix::io::Result<(u64, u64)> {
    rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino))
}

/// A process that was started with a standard stream closed still writes to its number.
pub(super) fn above_standard_streams(fd: OwnedFd) -> Result<OwnedFd> {
    if fd.as_raw_fd() > libc::STDERR_FILENO {
        return Ok(fd);
    }
    rustix::io::fcntl_dupfd_cloexec(&fd, libc::STDERR_FILENO + 1).during("keep a descriptor")
}

impl Kept {
    pub(crate) fn new(fd: OwnedFd) -> Result<Self> {
        let fd = above_standard_streams(fd)?;
        let identity = identity(fd.as_fd()).during("inspect a descriptor")?;
        Ok(Self { identity, fd: Some(fd), is_retired: None })
    }

    /// For an eventfd or an epoll.
    pub(crate) fn marked(fd: OwnedFd) -> Result<Self> {
        let (mut kept, is_retired) = (Self::new(fd)?, Arc::new(AtomicBool::new(false)));
        let number = kept.number();
        // SAFETY: the command takes an integer.
        if unsafe { libc::fcntl(number, F_SETSIG, MARK) } != 0 {
            return Err(io::Error::last_os_error()).during("mark a descriptor");
        }
        if let Some(earlier) = MARKED.lock().insert(number, is_retired.clone()) {
            earlier.store(true, Relaxed);
        }
        kept.is_retired = Some(is_retired);
        Ok(kept)
    }

    /// The number that it was given, whatever that names now.
    pub(crate) fn number(&self) -> RawFd {
        self.fd.as_ref().expect("taken only on drop").as_raw_fd()
    }

    pub(crate) fn get(&self) -> Result<BorrowedFd<'_>> {
        let has_mark = |is_retired: &Arc<AtomicBool>| {
            // SAFETY: the command takes no argument.
            !is_retired.load(Relaxed) && unsafe { libc::fcntl(self.number(), F_GETSIG) } == MARK
        };
        let is_ours = |fd: &BorrowedFd<'_>| {
            identity(*fd) == Ok(self.identity) && self.is_retired.as_ref().is_none_or(has_mark)
        };
        let fd = self.fd.as_ref().map(AsFd::as_fd).filter(is_ours);
        fd.ok_or_else(|| io::Error::other("this process closed it; leave inherited ones open"))
            .during("use one of tensorhop's descriptors")
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.get().is_err() {
            let _ = self.fd.take().map(IntoRawFd::into_raw_fd);
        }
    }
}
