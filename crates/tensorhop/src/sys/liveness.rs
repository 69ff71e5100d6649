//! Telling whether a process lives. Only proof counts as death, since taking the living for dead
//! would free their memory and break their locks.
//!
//! A process locks one byte of a file, through an open file description of its own. The kernel
//! drops the lock with the description's last reference. Once that reference is a mapping which
//! forks do not copy, the lock lasts exactly as long as the address space.
//!
//! A process that has closed its descriptors can neither take such a lock nor test one. Then a pid
//! stands in. That is weaker, as an `exec` goes unseen, but it can still prove a death.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags};

use super::kept::Kept;
use super::mapping::{Access, Mapping, page_size};
use crate::error::{During, Result};

fn request(file: BorrowedFd<'_>, command: i32, byte: u32) -> io::Result<libc::flock> {
    // SAFETY: `flock` is plain data, and both commands take a pointer to one.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, byte.into(), 1);
        match libc::fcntl(file.as_raw_fd(), command, &mut lock) {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Locks `byte` for as long as `description` exists. False if another description has it.
pub(crate) fn claim(description: BorrowedFd<'_>, byte: u32) -> Result<bool> {
    match request(description, libc::F_OFD_SETLK, byte) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            Err(io::Error::other("this sandbox has no OFD locks: upgrade it, if it is gVisor"))
        }
        other => other.map(|_| true),
    }
    .during("lock a byte of the heap")
}

/// Ties a description to this address space, until the result is dropped.
pub(crate) fn tie_to_address_space(description: OwnedFd) -> Result<Mapping> {
    let page = Mapping::new(description.as_fd(), 0..page_size(), Access::ReadOnly)?;
    page.set_inherited(0..page_size(), false).during("keep a page from forks")?;
    Ok(page)
}

/// Whether `byte` is locked. `None` if this process cannot tell.
pub(crate) fn is_claimed(file: &Kept, byte: u32) -> Option<bool> {
    let lock = request(file.get().ok()?, libc::F_OFD_GETLK, byte).ok()?;
    Some(lock.l_type != libc::F_UNLCK as _)
}

/// Tells a parent whether its fork has made a child, which a fork handler is not told. It is a segment of
/// System V shared memory, since that takes no descriptor and the kernel counts who has it attached.
pub(crate) struct ForkToken {
    id: libc::c_int,
    address: usize,
}

impl ForkToken {
    pub(crate) fn new() -> Option<Self> {
        // SAFETY: the kernel picks the address. Once removed, the segment goes with its last user.
        unsafe {
            let id = Some(libc::shmget(libc::IPC_PRIVATE, 1, 0o600)).filter(|&id| id >= 0)?;
            let address = libc::shmat(id, std::ptr::null(), libc::SHM_RDONLY) as usize;
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            (address != usize::MAX).then(|| Self { id, address })
        }
    }

    /// Whether it is certain that no other process has it.
    pub(crate) fn is_only_here(&self) -> bool {
        // SAFETY: the structure is plain data, which the call fills in.
        unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            libc::shmctl(self.id, libc::IPC_STAT, &mut status) == 0 && status.shm_nattch == 1
        }
    }
}

impl Drop for ForkToken {
    fn drop(&mut self) {
        // SAFETY: nothing points into it.
        unsafe { libc::shmdt(self.address as *const _) };
    }
}

/// The number of this process's PID namespace, or 0 if that is not known.
pub(crate) fn pid_namespace() -> u32 {
    rustix::fs::stat("/proc/self/ns/pid").map_or(0, |it| it.st_ino.try_into().unwrap_or(0))
}

/// Whether the process that had `pid` in this one's namespace is known to have ended. Another that has
/// got the pid since can only hide that.
pub(crate) fn has_ended(pid: u32) -> bool {
    let Some(pid) = pid.try_into().ok().and_then(Pid::from_raw) else { return false };
    // A zombie still has its pid. Its descriptor is readable once all its threads have ended.
    let is_zombie = |fd: OwnedFd| {
        let mut fds = [PollFd::new(&fd, PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::default())).is_ok()
            && fds[0].revents().contains(PollFlags::IN)
    };
    process::test_kill_process(pid) == Err(Errno::SRCH)
        || process::pidfd_open(pid, PidfdFlags::empty()).is_ok_and(is_zombie)
}
