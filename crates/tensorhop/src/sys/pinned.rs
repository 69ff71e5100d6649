//! Finding out whether a device may be using the pages behind an address.
//!
//! A device keeps the pages that were registered with it, whatever is mapped there later. There is no
//! one place to ask. Linux counts those of RDMA in `VmPin`, but does not say where they are. An io_uring
//! lists its buffers in `fdinfo`, and CUDA's driver answers page by page. Nothing shows the pages of
//! direct I/O that is under way, but it needs a descriptor with `O_DIRECT`.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_uint};
use std::ops::Range;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::mapping::page_size;

pub(crate) const CUDA_DRIVER: &str = "libcuda.so.1";
const MEMORY_TYPE: c_uint = 2;

type PointerAttributes =
    unsafe extern "C" fn(c_uint, *const c_uint, *const *mut c_uint, usize) -> c_uint;

/// The NVIDIA driver, if some library has loaded it.
pub(crate) fn loaded_cuda_driver() -> Option<Library> {
    // SAFETY: `RTLD_NOLOAD` only finds a library that is already loaded.
    unsafe { Library::open(Some(CUDA_DRIVER), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// `None` if that cannot be read.
fn has_pinned_pages() -> Option<bool> {
    let status = std::fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    Some(pinned.is_some_and(|size| size.split_whitespace().next() != Some("0")))
}

fn is_for_direct_io(fd: &OsStr) -> bool {
    // SAFETY: the command takes no argument, and is harmless for any number.
    let flags = |fd| unsafe { libc::fcntl(fd, libc::F_GETFL) };
    let flags = fd.to_str().and_then(|fd| fd.parse().ok()).map(flags);
    flags.is_some_and(|flags| flags >= 0 && flags & libc::O_DIRECT != 0)
}

/// The fixed buffers of this process's io_urings. `None` if they could not be listed, or if a disk may
/// be writing to any page right now.
fn fixed_buffers() -> Option<Vec<Range<usize>>> {
    let buffer = |line: &str| {
        let (address, len) = line.split_once(": 0x")?.1.split_once('/')?;
        let start = usize::from_str_radix(address, 16).ok()?;
        Some(start..start + len.parse::<usize>().ok()?)
    };
    let mut buffers = Vec::new();
    for fd in std::fs::read_dir("/proc/self/fd").ok()? {
        let fd = fd.ok().filter(|fd| !is_for_direct_io(&fd.file_name()))?;
        if std::fs::read_link(fd.path()).is_ok_and(|it| it.as_os_str() == "anon_inode:[io_uring]") {
            let info = std::fs::read(Path::new("/proc/self/fdinfo").join(fd.file_name())).ok()?;
            let info = String::from_utf8_lossy(&info);
            buffers.extend(info.split_once("\nUserBufs:")?.1.lines().filter_map(buffer));
        }
    }
    Some(buffers)
}

/// What is known of this process's pinned pages.
pub(crate) struct Pinned {
    /// `None` if any page may be.
    ranges: Option<Vec<Range<usize>>>,
    cuda: Option<(PointerAttributes, Library)>,
}

impl Pinned {
    pub(crate) fn now() -> Self {
        let cuda = loaded_cuda_driver().and_then(|driver| {
            // SAFETY: that is the function's signature.
            let ask = *unsafe { driver.get::<PointerAttributes>("cuPointerGetAttributes") }.ok()?;
            Some((ask, driver))
        });
        Self {
            ranges: if has_pinned_pages() == Some(false) { fixed_buffers() } else { None },
            cuda,
        }
    }

    /// Whether any of these bytes may be pinned.
    pub(crate) fn may_include(&self, addresses: Range<usize>) -> bool {
        let overlaps = |it: &Range<usize>| it.start < addresses.end && addresses.start < it.end;
        if self.ranges.as_ref().is_none_or(|ranges| ranges.iter().any(overlaps)) {
            return true;
        }
        let memory_type = |address| {
            let (ask, mut found) = (self.cuda.as_ref()?.0, 0);
            // SAFETY: the driver writes one number, which is 0 for memory that it does not know. It
            // needs no context, and fails without initialising itself if nobody has.
            let status = unsafe { ask(1, &MEMORY_TYPE, &(&raw mut found), address) };
            (status == 0).then_some(found)
        };
        let last = addresses.clone().next_back();
        let probes = addresses.step_by(page_size() as usize).chain(last);
        probes.map_while(memory_type).any(|found| found != 0)
    }
}
