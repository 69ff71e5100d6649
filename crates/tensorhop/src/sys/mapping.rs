//! A mapping of a sparse file, and the pages behind it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::thread::futex;

use super::limits;
use crate::error::{During, Error, Result};

/// The size of a huge page, where ordinary ones have 4 KiB.
pub(crate) const HUGE_PAGE: u64 = 2 << 20;

pub(crate) struct Mapping {
    address: usize,
    len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    ReadOnly,
    Shared,
    /// Writes go to copies of the pages.
    Private,
}

impl Access {
    fn sharing(self) -> MapFlags {
        let sharing = if self == Self::Private { MapFlags::PRIVATE } else { MapFlags::SHARED };
        sharing | MapFlags::NORESERVE
    }

    fn protection(self) -> ProtFlags {
        if self == Self::ReadOnly { ProtFlags::READ } else { ProtFlags::READ | ProtFlags::WRITE }
    }
}

pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// A lack of address space may pass, so it is the kind of error that leaves a message in its queue.
fn refusal(error: Errno) -> Error {
    let refusal = Error::System { action: "map memory", source: error.into() };
    if error == Errno::NOMEM { Error::OutOfMemory(refusal.to_string()) } else { refusal }
}

/// Tells registration caches that these addresses may get other pages.
///
/// UCX, Open MPI and libfabric keep memory registered with a device after use, and hook the C
/// library's `madvise` and `munmap` to learn when that goes stale. They act before the kernel does.
/// The kernel refuses this call for its odd address, so the pages stay mapped for the next message.
pub(crate) fn invalidate_registrations(addresses: Range<usize>) {
    let start = addresses.start.saturating_sub(1) | 1;
    // SAFETY: the call fails with EINVAL, and changes nothing.
    unsafe { libc::madvise(start as *mut _, addresses.end - start, libc::MADV_DONTNEED) };
}

impl Mapping {
    /// Maps whole pages of a file, wherever there is room.
    pub(crate) fn new(file: BorrowedFd<'_>, part: Range<u64>, access: Access) -> Result<Self> {
        let len = (part.end - part.start) as usize;
        let hint = (len as u64 >= HUGE_PAGE).then(|| Self::find_place(len, part.start)).flatten();
        let first = Self::first_page(hint.unwrap_or(0), file, part.start, access)?;
        first.grow(len, MremapFlags::MAYMOVE)?.allow(access)
    }

    /// The same at `address`. It fails if anything is mapped there.
    pub(super) fn at(
        address: usize,
        file: BorrowedFd<'_>,
        part: Range<u64>,
        access: Access,
    ) -> Result<Self> {
        let first = Self::first_page(address, file, part.start, access)?.expect_at(address)?;
        first.grow((part.end - part.start) as usize, MremapFlags::empty())?.allow(access)
    }

    /// The same with no descriptor, for the `len` bytes that lie `distance` further on in the file
    /// than the shared page at `known`. A second mapping of that page is grown until it reaches them,
    /// in steps if address space is short.
    ///
    /// # Safety
    /// A file must be mapped at `known`, shared.
    pub(super) unsafe fn at_distance(
        address: usize,
        len: usize,
        known: usize,
        mut distance: usize,
    ) -> Result<Self> {
        let (page, mut step) = (page_size() as usize, distance.next_power_of_two());
        // SAFETY: with an old size of 0 the first mapping stays, and the kernel places the second.
        let second = unsafe { mm::mremap(known as *mut _, 0, page, MremapFlags::MAYMOVE) };
        let mut first = Self { address: second.map_err(refusal)? as usize, len: page };
        first.unlock();
        while distance != 0 {
            let next = step.min(distance);
            match first.resize(next + page, MremapFlags::MAYMOVE) {
                Ok(()) => (first, distance) = (first.split_off(next as u64), distance - next),
                Err(_) if step as u64 > HUGE_PAGE => step /= 2,
                Err(error) => return Err(refusal(error)),
            }
        }
        let place = Self::reserve(address, page).map_err(refusal)?.expect_at(address)?;
        place.replace(first)?;
        place.grow(len, MremapFlags::empty())
    }

    /// Zeroed memory of no file.
    pub(crate) fn anonymous(len: u64, access: Access) -> Result<Self> {
        let (len, nowhere) = (len as usize, std::ptr::null_mut());
        // SAFETY: the kernel picks a range that nothing else uses.
        let start =
            unsafe { mm::mmap_anonymous(nowhere, len, access.protection(), access.sharing()) };
        Ok(Self { address: start.map_err(refusal)? as usize, len })
    }

    /// # Safety
    /// Nothing else may own the addresses that the result is used for, or that it has when dropped.
    pub(super) unsafe fn from_raw(address: usize, len: u64) -> Self {
        Self { address, len: len as usize }
    }

    /// After `mlockall(MCL_FUTURE)` a new mapping is locked, which would fill every hole, or be
    /// refused for its size. So it starts as one page without access, and is unlocked first.
    fn first_page(hint: usize, file: BorrowedFd<'_>, offset: u64, access: Access) -> Result<Self> {
        let (len, closed) = (page_size() as usize, ProtFlags::empty());
        // SAFETY: the kernel picks a range that nothing else uses, which is the hinted one if it can.
        let start =
            unsafe { mm::mmap(hint as *mut _, len, closed, access.sharing(), file, offset) };
        let first = Self { address: start.map_err(refusal)? as usize, len };
        first.unlock();
        Ok(first)
    }

    fn reserve(hint: usize, len: usize) -> rustix::io::Result<Self> {
        let flags = Access::Private.sharing();
        // SAFETY: the kernel picks a range that nothing else uses.
        let start = unsafe { mm::mmap_anonymous(hint as *mut _, len, ProtFlags::empty(), flags) };
        Ok(Self { address: start? as usize, len })
    }

    fn expect_at(self, address: usize) -> Result<Self> {
        let taken = || io::Error::other("another library has mapped memory in the heap's range");
        (self.address == address).then_some(self).ok_or_else(taken).during("map the heap")
    }

    /// Only for a new mapping, which nothing points into yet.
    fn resize(&mut self, len: usize, flags: MremapFlags) -> rustix::io::Result<()> {
        // SAFETY: the range is ours, and the kernel extends it only over addresses that are free.
        self.address =
            unsafe { mm::mremap(self.address as *mut _, self.len, len, flags)? } as usize;
        self.len = len;
        Ok(())
    }

    fn grow(mut self, len: usize, flags: MremapFlags) -> Result<Self> {
        self.resize(len, flags).map_err(refusal).map(|()| self)
    }

    fn allow(self, access: Access) -> Result<Self> {
        self.protect(access.protection()).map(|()| self)
    }

    fn protect(&self, protection: ProtFlags) -> Result<()> {
        let flags = MprotectFlags::from_bits_retain(protection.bits());
        // SAFETY: the range is ours, and no Rust reference points into one that loses access.
        unsafe { mm::mprotect(self.address as *mut _, self.len, flags) }.map_err(refusal)
    }

    /// Makes any access a fault.
    pub(crate) fn forbid(&self) -> Result<()> {
        self.protect(ProtFlags::empty())
    }

    /// A free address that lies as far past a huge page's start as `offset` does in its file, without
    /// which the kernel neither makes nor maps huge pages.
    fn find_place(len: usize, offset: u64) -> Option<usize> {
        let slack = HUGE_PAGE as usize;
        let room = Self::reserve(0, len + slack).ok()?;
        Some(room.address + (offset as usize).wrapping_sub(room.address) % slack)
    }

    /// Moves a mapping of the same length into this one's place, in one step for all threads.
    pub(crate) fn replace(&self, other: Self) -> Result<()> {
        let (from, to) = (other.address as *mut _, self.address as *mut _);
        assert_eq!(self.len, other.len);
        invalidate_registrations(self.addresses());
        // SAFETY: both ranges are ours, and their bytes are only seen through raw pointers.
        unsafe { mm::mremap_fixed(from, self.len, self.len, MremapFlags::MAYMOVE, to) }
            .during("replace a mapping")?;
        std::mem::forget(other);
        Ok(())
    }

    /// Puts a private mapping of the same pages, which start at `offset` of `file`, in this one's
    /// place. It is made elsewhere and then moved, because a failed `MAP_FIXED` may leave a gap.
    pub(crate) fn make_private(&self, file: BorrowedFd<'_>, offset: u64) -> Result<()> {
        let private = Access::Private;
        match Self::new(file, offset..offset + self.len(), private) {
            // In place it needs no further address space, and the kernel checks that limit first.
            // It would skip `ulimit -d`, and might fail on strict overcommit only after unmapping.
            Err(_)
                if limits::address_space().is_some()
                    && !limits::has_limit_on_private_memory_alone() =>
            {
                let (here, flags) = (self.address as *mut _, private.sharing() | MapFlags::FIXED);
                invalidate_registrations(self.addresses());
                // SAFETY: the range is ours, and every address keeps the value that it had.
                unsafe { mm::mmap(here, self.len, private.protection(), flags, file, offset) }
                    .map_err(refusal)
                    .map(drop)
            }
            other => self.replace(other?),
        }
    }

    /// Cuts it after `len` bytes, which are whole pages, and returns the rest.
    pub(crate) fn split_off(&mut self, len: u64) -> Self {
        let rest = Self { address: self.address + len as usize, len: self.len - len as usize };
        self.len = len as usize;
        rest
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }

    pub(crate) fn len(&self) -> u64 {
        self.len as u64
    }

    fn unlock(&self) {
        self.unlock_range(0..self.len());
    }

    fn unlock_range(&self, range: Range<u64>) {
        // SAFETY: the range is ours, and no byte changes.
        let unlock = |start| unsafe { mm::munlock(start, (range.end - range.start) as usize) };
        let _ = self.start_of(&range).and_then(unlock);
    }

    fn start_of(&self, range: &Range<u64>) -> rustix::io::Result<*mut c_void> {
        if range.start > range.end || range.end > self.len() {
            return Err(Errno::FAULT);
        }
        Ok(self.address.wrapping_add(range.start as usize) as *mut _)
    }

    fn advise(&self, range: Range<u64>, advice: Advice) -> rustix::io::Result<()> {
        let start = self.start_of(&range)?;
        // SAFETY: the range is inside the mapping, whose bytes are only ever seen as atomics or
        // through raw pointers, so no advice can break a Rust reference.
        unsafe { mm::madvise(start, (range.end - range.start) as usize, advice) }
    }

    /// Backs the range with pages and maps them, so that writing there cannot raise SIGBUS.
    /// `InvalidInput` means a kernel older than 5.14.
    pub(crate) fn populate(&self, range: Range<u64>) -> io::Result<()> {
        Ok(self.advise(range, Advice::LinuxPopulateWrite)?)
    }

    /// The first word of each of these whole pages.
    fn first_words(&self, range: Range<u64>) -> io::Result<impl Iterator<Item = &AtomicU32>> {
        let start = self.start_of(&range)?;
        let offsets = (0..(range.end - range.start) as usize).step_by(page_size() as usize);
        // SAFETY: each word is aligned and inside the mapping.
        Ok(offsets.map(move |offset| unsafe { AtomicU32::from_ptr(start.byte_add(offset).cast()) }))
    }

    /// The same for whole pages on any kernel, with a system call for each. To look up a futex, the
    /// kernel faults its page in, and returns an error where a write would raise SIGBUS. A sleeper
    /// that wakes looks again.
    pub(crate) fn populate_one_by_one(&self, range: Range<u64>) -> io::Result<()> {
        for word in self.first_words(range)? {
            futex::wake(word, futex::Flags::empty(), 1)?;
        }
        Ok(())
    }

    /// Gives a private mapping its own copy of whole pages, so that it no longer follows the file.
    /// Other threads may write there meanwhile.
    pub(crate) fn make_copies(&self, range: Range<u64>) -> io::Result<()> {
        match self.populate(range.clone()) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                for word in self.first_words(range)? {
                    // If this fails, another thread has written the page.
                    let value = word.load(Relaxed);
                    let _ = word.compare_exchange(value, value, Relaxed, Relaxed);
                }
                Ok(())
            }
            other => other,
        }
    }

    /// A core dump leaves out a private mapping of a file unless that has copied a page, so this
    /// copies the one at `offset`.
    pub(crate) fn include_in_core_dumps(&self, offset: u64) {
        let _ = self.make_copies(offset..offset + page_size());
    }

    /// Replaces the pages of a range with huge ones that have the same bytes. Each must have a page.
    pub(super) fn collapse(&self, range: Range<u64>) -> io::Result<()> {
        const MADV_COLLAPSE: i32 = 25;
        let start = self.start_of(&range)?;
        // SAFETY: the range is inside the mapping, and every address keeps its value.
        match unsafe { libc::madvise(start, (range.end - range.start) as usize, MADV_COLLAPSE) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Gives advice that drops pages, which the kernel refuses where `mlockall` has locked them.
    fn drop_pages(&self, range: Range<u64>, advice: Advice) -> rustix::io::Result<()> {
        match self.advise(range.clone(), advice) {
            Err(Errno::INVAL) => {
                self.unlock_range(range.clone());
                self.advise(range, advice)
            }
            other => other,
        }
    }

    /// Gives the range's pages back to the system, in every process, and says whether the system has
    /// a way to do that. gVisor has none, so there they stay, with their bytes, until they are reused.
    pub(crate) fn punch(&self, range: Range<u64>) -> io::Result<bool> {
        match self.drop_pages(range, Advice::LinuxRemove) {
            Err(Errno::NOSYS) => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }

    /// Whether the file has the page that starts at `offset` in memory, mapped here or not.
    pub(super) fn has_page(&self, offset: u64) -> bool {
        let mut state = 0;
        // SAFETY: the kernel writes one byte for the one page, and reads nothing there.
        let ask = |start| unsafe { libc::mincore(start, 1, &raw mut state) } == 0;
        self.start_of(&(offset..offset + 1)).is_ok_and(ask) && state & 1 == 1
    }

    /// Frees the copies that writes to a private mapping have made of these pages.
    pub(crate) fn discard_copies(&self, range: Range<u64>) -> io::Result<()> {
        let start = self.start_of(&range)? as usize;
        invalidate_registrations(start..start + (range.end - range.start) as usize);
        Ok(self.drop_pages(range, Advice::LinuxDontNeed)?)
    }

    /// Says whether a forked child gets the range.
    pub(crate) fn set_inherited(&self, range: Range<u64>, inherited: bool) -> io::Result<()> {
        Ok(self
            .advise(range, if inherited { Advice::LinuxDoFork } else { Advice::LinuxDontFork })?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len != 0 {
            // SAFETY: the range is ours, and whatever points into it keeps it alive. The call goes
            // through the C library, so that registration caches see it.
            unsafe { libc::munmap(self.address as *mut _, self.len) };
        }
    }
}
