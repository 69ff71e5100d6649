//! Legacy IPC. A handle names the exporter's descriptor in `/proc`, so it dies with the exporter or
//! the buffer. The inode tells a recycled descriptor or pid from the original.

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use crate::abi::*;
use crate::entry::{call, export};
use crate::memory::{Kind, READ_WRITE, Region};
use crate::os;

const MAGIC: u64 = u64::from_le_bytes(*b"fakecuda");

#[repr(C)]
#[derive(Clone, Copy)]
struct Handle {
    magic: u64,
    pid: u32,
    fd: i32,
    filesystem: u64,
    inode: u64,
    physical: u8,
    unused: [u8; 31],
}

const _: () = assert!(size_of::<Handle>() == 64);

impl Handle {
    fn open(&self) -> Option<(File, usize)> {
        let same = |found: &Metadata| (found.dev(), found.ino()) == (self.filesystem, self.inode);
        let path = format!("/proc/{}/fd/{}", self.pid, self.fd);
        // Look before opening too: opening some other file could block.
        std::fs::metadata(&path).ok().filter(same)?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        let size = file.metadata().ok().filter(same)?.len();
        Some((file, size as usize))
    }
}

export! {
    fn cuIpcGetMemHandle(out: Ptr<Handle>, address: usize) = |s| {
        let device = s.context()?.device;
        let physical = s.device(device)?.physical;
        let Some(Region { kind: Kind::Allocated { file, .. }, .. }) = s.region(address)? else {
            return Err(INVALID_VALUE);
        };
        let metadata = file.metadata().or(Err(OPERATING_SYSTEM))?;
        let (pid, fd) = (std::process::id(), file.as_raw_fd());
        let (filesystem, inode) = (metadata.dev(), metadata.ino());
        out.set(Handle { magic: MAGIC, pid, fd, filesystem, inode, physical, unused: [0; 31] })
    };

    fn cuIpcOpenMemHandle_v2(out: Ptr<usize>, handle: Handle, flags: u32) = |s| {
        let context = s.context()?;
        ensure(handle.magic == MAGIC && flags <= 1 && !out.is_null(), INVALID_VALUE)?;
        ensure(handle.pid != std::process::id(), INVALID_CONTEXT)?;
        s.context_on(s.ordinal(handle.physical)?)?;
        let (file, size) = handle.open().ok_or(INVALID_HANDLE)?;
        for region in s.memory.regions.values_mut() {
            if let Kind::Opened { inode, count } = &mut region.kind
                && *inode == handle.inode
            {
                ensure(region.context.id == context.id, INVALID_CONTEXT)?;
                *count += 1;
                return out.set(region.range.start);
            }
        }
        let start = os::reserve(size, 1)?;
        os::map(start, size, READ_WRITE, &file)?;
        let kind = Kind::Opened { inode: handle.inode, count: 1 };
        s.add_region(start..start + size, READ_WRITE, kind)?;
        out.set(start)
    };

    fn cuIpcCloseMemHandle(start: usize) = |s| {
        let range = s.whole(start, |kind| matches!(kind, Kind::Opened { .. }))?;
        if let Some(Region { kind: Kind::Opened { count: count @ 2.., .. }, .. }) =
            s.memory.regions.get_mut(&start)
        {
            *count -= 1;
            return Ok(());
        }
        s.drain(range.clone())?;
        s.remove_region(&range).map(|()| os::unreserve(start, range.len()))
    };
}
