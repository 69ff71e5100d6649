//! Files that live in memory alone.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;

use super::mapping::{HUGE_PAGE, page_size};

pub(crate) fn create(name: &str) -> io::Result<OwnedFd> {
    Ok(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
}

/// Sets the size for good, so that no mapping can come to reach past the end.
pub(crate) fn fix_size(file: BorrowedFd<'_>, len: u64) -> io::Result<()> {
    fs::ftruncate(file, len)?;
    Ok(fs::fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?)
}

pub(crate) fn size_and_start<const N: usize>(file: BorrowedFd<'_>) -> io::Result<(u64, [u8; N])> {
    let mut start = [0; N];
    rustix::io::pread(file, &mut start, 0)?;
    Ok((fs::fstat(file)?.st_size as u64, start))
}

/// Gives a range's pages back to the system.
pub(crate) fn punch(file: BorrowedFd<'_>, range: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fs::fallocate(file, flags, range.start, range.end - range.start)?)
}

/// Gives whole pages to a range, without mapping them.
///
/// An older kernel undoes the whole call when a signal arrives. So after each, the pieces shrink,
/// until they fit between two ticks of any timer.
pub(crate) fn allocate(file: BorrowedFd<'_>, mut range: Range<u64>) -> io::Result<()> {
    let mut piece = HUGE_PAGE;
    while !range.is_empty() {
        let len = piece.min(range.end - range.start);
        match fs::fallocate(file, FallocateFlags::empty(), range.start, len) {
            Err(Errno::INTR) => piece = (piece / 2).max(page_size()),
            other => range.start += other.map(|()| len)?,
        }
    }
    Ok(())
}
