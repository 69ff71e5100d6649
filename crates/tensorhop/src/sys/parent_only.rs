//! Descriptors that a forked child does not keep.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use super::fork::{self, Gate, Guarded, Hooks};
use super::kept::{above_standard_streams, identity};
use crate::error::Result;

/// With each number, its file, since the program may close it and use the number again.
type Open = (RawFd, Option<(u64, u64)>);

static OPEN: Guarded<Vec<Open>> = Guarded::new(Vec::new());
static HOOKS: Hooks = Hooks {
    prepare: || {},
    parent: || {},
    // The owner of each sees that the process has forked, and does not close it again.
    child: || OPEN.lock().drain(..).for_each(close),
};

fn close((fd, file): Open) {
    // SAFETY: inspecting any number is harmless, and the entry owns one that still has its file.
    unsafe {
        if identity(BorrowedFd::borrow_raw(fd)).ok() == file {
            rustix::io::close(fd);
        }
    }
}

pub(crate) struct ParentOnly {
    fd: Option<OwnedFd>,
    file: Option<(u64, u64)>,
    generation: u32,
}

impl ParentOnly {
    /// The gate must have been entered before `fd` was opened.
    pub(crate) fn new(fd: OwnedFd, _gate: &Gate) -> Result<Self> {
        let fd = above_standard_streams(fd)?;
        fork::register(&HOOKS);
        let file = identity(fd.as_fd()).ok();
        OPEN.lock().push((fd.as_raw_fd(), file));
        Ok(Self { fd: Some(fd), file, generation: fork::generation() })
    }

    /// Whether its number still names it, and so it may be used.
    pub(crate) fn is_open(&self) -> bool {
        !self.is_of_parent() && identity(self.as_fd()).ok() == self.file
    }

    /// Whether a fork has closed it.
    pub(crate) fn is_of_parent(&self) -> bool {
        self.generation != fork::generation()
    }
}

impl AsFd for ParentOnly {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("taken only on drop").as_fd()
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        let (mut open, fd) = (OPEN.lock(), self.fd.take().expect("it is dropped once"));
        let entry = (fd.into_raw_fd(), self.file);
        if !self.is_of_parent() {
            open.retain(|&other| other != entry);
            close(entry);
        }
    }
}
