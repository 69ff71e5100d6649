//! Virtual memory management. A handle is a `memfd` whose name tells importers its device.

use std::fs::File;
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use crate::abi::*;
use crate::entry::{State, call, export};
use crate::memory::{Charge, Kind, Region, span};
use crate::{device, os};

const GRAIN: usize = 2 << 20;
const POSIX_FD: u32 = 1;

#[derive(Clone)]
pub struct Handle {
    file: Arc<File>,
    size: usize,
    device: i32,
    pub exportable: bool,
    /// An import is charged to the process that created it.
    _charge: Option<Arc<Charge>>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: u32,
    id: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32_metadata: usize,
    flags: [u8; 8],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Access {
    location: Location,
    flags: i32,
}

impl State {
    fn located(&mut self, location: Location) -> Result<i32> {
        ensure(location.kind == 1, INVALID_VALUE)?; // DEVICE
        self.device(location.id).map(|_| location.id)
    }

    fn handle(&mut self, id: usize) -> Result<&Handle> {
        self.context()?;
        self.context_on(self.memory.handles.get(&id).ok_or(INVALID_VALUE)?.device)?;
        Ok(&self.memory.handles[&id])
    }

    fn add_handle(&mut self, out: Ptr<usize>, handle: Handle) -> Result {
        let id = self.new_id();
        out.set(id).map(|()| _ = self.memory.handles.insert(id, handle))
    }

    /// The mappings that make up a range exactly.
    fn mappings(&mut self, start: usize, size: usize) -> Result<Vec<Range<usize>>> {
        let (mut found, mut next, end) = (Vec::new(), start, span(start, size)?.end);
        loop {
            // Such memory outlives a reset, and can then be unmapped with no context.
            let device = self.memory.find(next).map(|region| region.context.device);
            let primary = device.and_then(|device| self.devices[device as usize].primary);
            let range = match primary.map(|id| self.contexts[&id].life) {
                Some(None) => self.memory.regions.get(&next).ok_or(INVALID_VALUE)?.range.clone(),
                _ => self.whole(next, |kind| matches!(kind, Kind::Mapped { .. }))?,
            };
            next = range.end;
            found.push(range);
            if next >= end {
                return ensure(next == end, INVALID_VALUE).map(|()| found);
            }
        }
    }
}

export! {
    fn cuMemGetAllocationGranularity(out: Ptr<usize>, of: Ptr<Properties>, _: u32) = |s| {
        s.located(of.get()?.location)?;
        out.set(GRAIN)
    };

    fn cuMemCreate(out: Ptr<usize>, size: usize, with: Ptr<Properties>, flags: u64) = |s| {
        let Properties { kind, handle_types, location, .. } = with.get()?;
        let device = s.located(location)?;
        s.context_on(device)?;
        ensure(kind == 1 && flags == 0, INVALID_VALUE)?; // PINNED
        ensure(size > 0 && size.is_multiple_of(GRAIN), INVALID_VALUE)?;
        ensure(handle_types <= POSIX_FD, NOT_SUPPORTED)?;
        let _charge = Some(s.charge(device, size)?);
        let file = os::memfd(&format!("fake-cuda-{}", s.device(device)?.physical), size)?;
        let exportable = handle_types != 0;
        s.add_handle(out, Handle { file: file.into(), size, device, exportable, _charge })
    };

    fn cuMemRetainAllocationHandle(out: Ptr<usize>, address: usize) = |s| {
        let Some(Region { kind: Kind::Mapped { handle, .. }, .. }) = s.region(address)? else {
            return Err(INVALID_VALUE);
        };
        let handle = handle.clone();
        s.add_handle(out, handle)
    };

    fn cuMemRelease(id: usize) = |s| {
        s.handle(id)?;
        s.memory.handles.remove(&id);
        Ok(())
    };

    fn cuMemExportToShareableHandle(out: Ptr<i32>, id: usize, to: u32, flags: u64) = |s| {
        let handle = s.handle(id)?;
        ensure(handle.exportable && to == POSIX_FD && flags == 0, INVALID_VALUE)?;
        ensure(!out.is_null(), INVALID_VALUE)?;
        out.set(handle.file.try_clone().or(Err(OPERATING_SYSTEM))?.into_raw_fd())
    };

    fn cuMemImportFromShareableHandle(out: Ptr<usize>, fd: usize, from: u32) = |s| {
        s.context()?;
        ensure(from == POSIX_FD, NOT_SUPPORTED)?;
        let path = format!("/proc/self/fd/{fd}");
        let physical = std::fs::read_link(&path).ok().and_then(|link| {
            link.to_str()?.strip_prefix("/memfd:fake-cuda-")?.split(' ').next()?.parse().ok()
        });
        let device = s.ordinal(physical.ok_or(INVALID_VALUE)?)?;
        s.context_on(device)?;
        let file = File::options().read(true).write(true).open(path).or(Err(OPERATING_SYSTEM))?;
        let size = file.metadata().or(Err(OPERATING_SYSTEM))?.len() as usize;
        let handle = Handle { file: file.into(), size, device, exportable: false, _charge: None };
        s.add_handle(out, handle)
    };

    fn cuMemAddressReserve(
        out: Ptr<usize>,
        size: usize,
        alignment: usize,
        _hint: usize,
        flags: u64,
    ) = |s| {
        s.context()?;
        ensure(size > 0 && size.is_multiple_of(GRAIN) && flags == 0, INVALID_VALUE)?;
        ensure(alignment.count_ones() <= 1 && !out.is_null(), INVALID_VALUE)?;
        let start = os::reserve(size, alignment.max(GRAIN))?;
        s.memory.reservations.push(start..start + size);
        out.set(start)
    };

    fn cuMemAddressFree(start: usize, size: usize) = |s| {
        let range = span(start, size)?;
        let index = s.memory.reservations.iter().position(|r| *r == range).ok_or(INVALID_VALUE)?;
        ensure(!s.memory.overlaps(&range), INVALID_VALUE)?;
        s.memory.reservations.swap_remove(index);
        os::unreserve(start, size);
        Ok(())
    };

    fn cuMemMap(start: usize, size: usize, offset: usize, id: usize, flags: u64) = |s| {
        let range = span(start, size)?;
        let reserved = s.memory.reservations.iter().any(|r| r.start <= start && range.end <= r.end);
        let vacant = reserved && !s.memory.overlaps(&range);
        let handle = s.handle(id)?;
        ensure(vacant && start.is_multiple_of(GRAIN) && flags == 0, INVALID_VALUE)?;
        ensure(offset == 0 && size == handle.size, NOT_SUPPORTED)?;
        os::map(start, size, libc::PROT_NONE, &handle.file)?;
        let kind = Kind::Mapped { handle: handle.clone(), peers: Vec::new() };
        s.add_region(range, libc::PROT_NONE, kind)
    };

    fn cuMemUnmap(start: usize, size: usize) = |s| {
        let mappings = s.mappings(start, size)?;
        s.check_idle(start..start + size)?;
        mappings.iter().try_for_each(|range| s.remove_region(range))?;
        os::unmap(start, size)
    };

    fn cuMemSetAccess(start: usize, size: usize, list: Ptr<Access>, count: usize) = |s| {
        s.mappings(start, size)?;
        ensure(count > 0, INVALID_VALUE)?;
        for index in 0..count {
            // NONE, READ and READWRITE have the values of `mprotect`'s flags.
            let Access { location, flags } = list.at(index)?;
            ensure(matches!(flags, 0 | 1 | 3), INVALID_VALUE)?;
            let device = s.located(location)?;
            let is_own = device == s.context()?.device;
            ensure(is_own || device::are_peers(), INVALID_DEVICE)?;
            ensure(is_own || !s.refuses_peers, TOO_MANY_PEERS)?;
            if is_own {
                s.check_idle(start..start + size)?;
                os::protect(start, size, flags)?;
            }
            for (_, region) in s.memory.regions.range_mut(start..start + size) {
                match &mut region.kind {
                    Kind::Mapped { peers, .. } if !is_own => peers.push(device),
                    _ => region.protection = flags,
                }
            }
        }
        Ok(())
    };
}
