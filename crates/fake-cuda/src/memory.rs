//! The table of mapped memory; plain allocations, host registration and pointer queries.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Weak};

use crate::abi::*;
use crate::context::Context;
use crate::entry::{State, call, export};
use crate::{os, vmm};

pub const READ: i32 = libc::PROT_READ;
pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Bytes that count against a device for as long as a handle or a mapping keeps this.
pub struct Charge {
    device: i32,
    size: usize,
}

pub enum Kind {
    Allocated {
        file: File,
        _charge: Arc<Charge>,
    },
    /// With the other devices that have been given access.
    Mapped {
        handle: vmm::Handle,
        peers: Vec<i32>,
    },
    Opened {
        inode: u64,
        count: usize,
    },
    Host {
        portable: bool,
    },
}

pub struct Region {
    pub range: Range<usize>,
    pub context: Context,
    pub protection: i32,
    pub kind: Kind,
    id: usize,
}

#[derive(Default)]
pub struct Memory {
    /// Disjoint, by start.
    pub regions: BTreeMap<usize, Region>,
    pub reservations: Vec<Range<usize>>,
    pub handles: HashMap<usize, vmm::Handle>,
    charges: Vec<Weak<Charge>>,
    /// Address space of freed allocations, which the next one that fits takes.
    spare: Vec<Range<usize>>,
}

pub fn span(start: usize, size: usize) -> Result<Range<usize>> {
    Ok(start..start.checked_add(size).ok_or(INVALID_VALUE)?)
}

impl Memory {
    /// Takes away all that belongs to a context.
    pub fn forget(&mut self, context: usize) -> Result {
        let survives = |(_, region): &(usize, Region)| {
            region.context.id != context || matches!(region.kind, Kind::Mapped { .. })
        };
        let (kept, gone) = std::mem::take(&mut self.regions).into_iter().partition(survives);
        self.regions = kept;
        for (start, region) in gone {
            if !matches!(region.kind, Kind::Host { .. }) {
                os::unmap(start, region.range.len())?;
                self.spare.push(region.range);
            }
        }
        Ok(())
    }

    pub fn find(&self, address: usize) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.range.contains(&address).then_some(region)
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.regions.range(..range.end).next_back().is_some_and(|(_, r)| r.range.end > range.start)
    }
}

impl State {
    pub fn charge(&mut self, device: i32, size: usize) -> Result<Arc<Charge>> {
        self.memory.charges.retain(|charge| charge.strong_count() > 0);
        let charges = self.memory.charges.iter().filter_map(Weak::upgrade);
        let used: usize = charges.filter(|c| c.device == device).map(|c| c.size).sum();
        ensure(size <= self.device(device)?.capacity - used, OUT_OF_MEMORY)?;
        let charge = Arc::new(Charge { device, size });
        self.memory.charges.push(Arc::downgrade(&charge));
        Ok(charge)
    }

    pub fn add_region(&mut self, range: Range<usize>, protection: i32, kind: Kind) -> Result {
        let (context, id) = (self.context()?, self.new_id());
        self.memory.regions.insert(range.start, Region { range, context, protection, kind, id });
        Ok(())
    }

    /// The region around `address`, if any, once the current context has proved fit to touch it.
    pub fn region(&mut self, address: usize) -> Result<Option<&Region>> {
        let device = self.context()?.device;
        match self.memory.find(address) {
            None | Some(Region { kind: Kind::Host { portable: true }, .. }) => {}
            Some(Region { kind: Kind::Mapped { peers, .. }, .. }) if peers.contains(&device) => {}
            Some(&Region { context, .. }) => _ = self.context_on(context.device)?,
        }
        Ok(self.memory.find(address))
    }

    /// The range of the region that starts at `start`, if it is of the `wanted` kind.
    pub fn whole(&mut self, start: usize, wanted: fn(&Kind) -> bool) -> Result<Range<usize>> {
        let region = self.region(start)?.filter(|r| r.range.start == start && wanted(&r.kind));
        Ok(region.ok_or(INVALID_VALUE)?.range.clone())
    }

    pub fn remove_region(&mut self, range: &Range<usize>) -> Result {
        self.check_idle(range.clone())?;
        self.memory.regions.remove(&range.start);
        Ok(())
    }
}

export! {
    fn cuMemAlloc_v2(out: Ptr<usize>, size: usize) = |s| {
        let device = s.context()?.device;
        ensure(size > 0 && !out.is_null(), INVALID_VALUE)?;
        s.check_capture_mode()?;
        let (_charge, file) = (s.charge(device, size)?, os::memfd("fake-cuda", size)?);
        let start = match s.memory.spare.iter().rposition(|range| range.len() >= size) {
            Some(index) => s.memory.spare.remove(index).start,
            None => os::reserve(size, 1)?,
        };
        os::map(start, size, READ_WRITE, &file)?;
        s.add_region(start..start + size, READ_WRITE, Kind::Allocated { file, _charge })?;
        out.set(start)
    };

    fn cuMemFree_v2(start: usize) = |s| {
        if start == 0 {
            return s.context().map(drop);
        }
        let range = s.whole(start, |kind| matches!(kind, Kind::Allocated { .. }))?;
        s.check_capture_mode()?;
        s.remove_region(&range)?;
        os::unmap(start, range.len()).map(|()| s.memory.spare.push(range))
    };

    fn cuMemHostRegister_v2(start: usize, size: usize, flags: u32) = |s| {
        s.context()?;
        ensure(start != 0 && size > 0 && flags < 16, INVALID_VALUE)?;
        let range = span(start, size)?;
        ensure(!s.memory.overlaps(&range), HOST_MEMORY_ALREADY_REGISTERED)?;
        let (portable, read_only) = (flags & 1 != 0, flags & 8 != 0);
        s.add_region(range, if read_only { READ } else { READ_WRITE }, Kind::Host { portable })
    };

    fn cuMemHostUnregister(start: usize) = |s| {
        s.region(start)?.ok_or(HOST_MEMORY_NOT_REGISTERED)?;
        let range = s.whole(start, |kind| matches!(kind, Kind::Host { .. }))?;
        s.drain(range.clone())?;
        s.remove_region(&range)
    };

    fn cuMemHostGetDevicePointer_v2(out: Ptr<usize>, address: usize, flags: u32) = |s| {
        let host = matches!(s.region(address)?, Some(Region { kind: Kind::Host { .. }, .. }));
        ensure(host && flags == 0, INVALID_VALUE)?;
        out.set(address)
    };

    fn cuPointerGetAttributes(
        count: u32,
        attributes: Ptr<u32>,
        outs: Ptr<Ptr<u8>>,
        address: usize,
    ) = |s| {
        let region = s.memory.find(address);
        // The range of `cuMemMap` memory is its whole reservation.
        let reserved = s.memory.reservations.iter().find(|range| range.contains(&address));
        // Nothing promises each of its pages an id of its own.
        let first = reserved.and_then(|range| s.memory.find(range.start));
        (0..count as usize).try_for_each(|index| {
            let out = outs.at(index)?;
            let wide =
                |of: &dyn Fn(&Region) -> usize| out.fill(&region.map_or(0, of).to_ne_bytes());
            let int = |of: fn(&Region) -> i32| out.fill(&region.map_or(0, of).to_ne_bytes());
            match attributes.at(index)? {
                1 => wide(&|r| if reserved.is_some() { 0 } else { r.context.id }), // CONTEXT
                2 => int(|r| if let Kind::Host { .. } = r.kind { 1 } else { 2 }), // MEMORY_TYPE
                7 => wide(&|r| first.unwrap_or(r).id), // BUFFER_ID
                8 => int(|_| 0), // IS_MANAGED
                9 => int(|r| r.context.device), // DEVICE_ORDINAL
                10 => int(|r| matches!(r.kind, Kind::Allocated { .. }).into()), // ..._IPC_CAPABLE
                11 => wide(&|r| reserved.unwrap_or(&r.range).start), // RANGE_START_ADDR
                12 => wide(&|r| reserved.unwrap_or(&r.range).len()), // RANGE_SIZE
                // ALLOWED_HANDLE_TYPES
                14 => int(|r| {
                    matches!(&r.kind, Kind::Mapped { handle, .. } if handle.exportable).into()
                }),
                17 => wide(&|_| 0),             // MEMPOOL_HANDLE
                18 => wide(&|r| r.range.len()), // MAPPING_SIZE
                19 => wide(&|r| r.range.start), // MAPPING_BASE_ADDR
                _ => Err(INVALID_VALUE),
            }
        })
    };
}
