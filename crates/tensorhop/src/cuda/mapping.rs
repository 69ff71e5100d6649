//! Making memory reachable from a GPU: mapped device chunks, opened loans, registered host pages.
//! Each is undone on drop, in its own device's context. Nothing may still be using it by then.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::device::{Context, Gpu, gpus};
use super::driver::{Access, IpcHandle, POSIX_FD, Properties, attempt, call};
use crate::error::{During, Error, Result};
use crate::report::OrReport;
use crate::sys::{self, mapping::Mapping};

/// What a mapping of device memory allows, as `CUmemAccess_flags`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protection {
    /// The driver refuses a copy into it, and a kernel that writes to it faults.
    ReadOnly = 1,
    ReadWrite = 3,
}

/// Device memory that can be passed as descriptors, and outlives the process that made it.
pub(super) struct DeviceMapping {
    pub(super) gpu: &'static Gpu,
    pub(super) address: usize,
    len: usize,
    /// How much of that, from the start, has memory behind it.
    mapped: usize,
    pub(super) protection: Protection,
    /// Whether some device that could reach it has yet to be given access.
    lacks_a_peer: AtomicBool,
}

/// The driver's reference to physical memory. A mapping has one of its own.
struct Allocation(u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handle is the driver's, and released once.
        let _ = unsafe { call!(cuMemRelease(self.0)) };
    }
}

impl Allocation {
    fn export(&self) -> Result<OwnedFd> {
        let mut fd = -1;
        // SAFETY: the pointer is to a local, and a successful export gives a new descriptor.
        unsafe {
            call!(cuMemExportToShareableHandle(&mut fd, self.0, POSIX_FD, 0))?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }
}

/// A descriptor of the physical memory that some library has mapped at `address`.
pub(super) fn export(gpu: &'static Gpu, address: usize) -> Result<OwnedFd> {
    let (_current, mut handle) = (gpu.enter()?, 0);
    // SAFETY: the driver checks the address, and writes one handle.
    unsafe { call!(cuMemRetainAllocationHandle(&mut handle, address))? };
    Allocation(handle).export()
}

impl DeviceMapping {
    /// What a size must be a multiple of.
    pub(super) fn granularity(gpu: &'static Gpu) -> Result<u64> {
        let (_current, mut size) = (gpu.enter()?, 0);
        // SAFETY: both pointers are to locals.
        unsafe {
            call!(cuMemGetAllocationGranularity(&mut size, &Properties::exportable(gpu.handle), 0))?
        };
        Ok(size as u64)
    }

    pub(super) fn create(gpu: &'static Gpu, len: usize) -> Result<(Self, OwnedFd)> {
        let (_current, mut handle) = (gpu.enter()?, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemCreate(&mut handle, len, &Properties::exportable(gpu.handle), 0))? };
        let allocation = Allocation(handle);
        let mut mapping = Self::reserve(gpu, len, Protection::ReadWrite)?;
        let fd = allocation.export()?;
        mapping.append(&allocation, len).map(|()| (mapping, fd))
    }

    /// Addresses for `len` bytes, which can be used once all of them have been imported.
    pub(super) fn reserve(gpu: &'static Gpu, len: usize, protection: Protection) -> Result<Self> {
        let (_current, mut address) = (gpu.enter()?, 0);
        // SAFETY: the driver writes one address.
        unsafe { call!(cuMemAddressReserve(&mut address, len, 0, 0, 0))? };
        Ok(Self { gpu, address, len, mapped: 0, protection, lacks_a_peer: true.into() })
    }

    /// The number of bytes that have been imported, or `None` if that is all of them.
    pub(super) fn unfinished_from(&self) -> Option<usize> {
        (self.mapped < self.len).then_some(self.mapped)
    }

    /// Maps the next `len` bytes.
    pub(super) fn import(&mut self, fd: BorrowedFd<'_>, len: usize) -> Result<()> {
        let (_current, mut handle) = (self.gpu.enter()?, 0);
        // SAFETY: for this handle type the descriptor itself stands in the pointer's place.
        unsafe {
            call!(cuMemImportFromShareableHandle(&mut handle, fd.as_raw_fd() as usize, POSIX_FD))?
        };
        self.append(&Allocation(handle), len)
    }

    fn append(&mut self, allocation: &Allocation, len: usize) -> Result<()> {
        if len == 0 || len > self.len - self.mapped {
            return Err(Error::Corrupt("device memory has another size than was stated"));
        }
        // SAFETY: maps into a part of the reserved range that is still vacant.
        unsafe { call!(cuMemMap(self.address + self.mapped, len, 0, allocation.0, 0))? };
        self.mapped += len;
        if self.mapped < self.len {
            return Ok(());
        }
        self.grant(self.gpu).and_then(|()| self.grant_peers())
    }

    fn grant(&self, to: &Gpu) -> Result<()> {
        let access = Access::new(to.handle, self.protection as u32);
        // SAFETY: the whole range is mapped.
        unsafe { call!(cuMemSetAccess(self.address, self.len, &access, 1)) }
    }

    /// Gives access to each device that can reach this one. Enabling peer access does not cover such
    /// memory, and a framework's copy between peers may be a kernel on the other one.
    ///
    /// A device that this process does not use may be full, or one peer too many, and that must not
    /// stop it. So that one is tried again with each later tensor, and is an error once it is in use.
    pub(super) fn grant_peers(&self) -> Result<()> {
        if !self.lacks_a_peer.load(Relaxed) {
            return Ok(());
        }
        let (_current, mut lacks_a_peer) = (self.gpu.enter()?, false);
        for peer in gpus()?.iter().filter(|peer| peer.index != self.gpu.index) {
            if !peer.can_reach(self.gpu)? {
                continue;
            }
            let granted = self.grant(peer).map_err(|error| {
                let text = format!(
                    "CUDA device {} cannot be given access to memory on device {}. Make room on \
                     it, or hide it with CUDA_VISIBLE_DEVICES. The cause: {error}",
                    peer.index, self.gpu.index
                );
                // A message that fails with the first stays in its queue.
                if error.is_transient() { Error::OutOfMemory(text) } else { Error::Cuda(text) }
            });
            match peer.is_active() {
                true => granted?,
                false => lacks_a_peer |= granted.or_report("an unused GPU lacks access").is_none(),
            }
        }
        self.lacks_a_peer.store(lacks_a_peer, Relaxed);
        Ok(())
    }
}

impl Drop for DeviceMapping {
    fn drop(&mut self) {
        // These calls need no context, so none is made for them after a reset.
        let _current = self.gpu.is_active().then(|| self.gpu.enter());
        // SAFETY: these are the ranges that were mapped and reserved.
        unsafe {
            if self.mapped != 0 {
                let _ = call!(cuMemUnmap(self.address, self.mapped));
            }
            let _ = call!(cuMemAddressFree(self.address, self.len));
        }
    }
}

/// Another process's `cudaMalloc` allocation.
pub(super) struct IpcMapping {
    pub(super) context: Context,
    pub(super) address: usize,
}

impl IpcMapping {
    pub(super) fn open(gpu: &'static Gpu, handle: IpcHandle) -> Result<Self> {
        let (_current, mut address) = (gpu.enter()?, 0);
        // SAFETY: the driver checks the handle. The flag, LAZY_ENABLE_PEER_ACCESS, is required.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, 1))? };
        Ok(Self { context: gpu.context()?, address })
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        if let Some(_current) = self.context.enter() {
            // SAFETY: closes what `open` opened.
            let _ = unsafe { call!(cuIpcCloseMemHandle(self.address)) };
        }
    }
}

/// Pages of a heap that every context can read and write directly. Their block must be held for
/// longer than this lives: pages punched out meanwhile would be replaced for the CPU alone.
pub(super) struct Registration {
    context: Mutex<Context>,
    address: usize,
}

/// `None` on a platform that cannot register them.
fn register(gpu: &'static Gpu, mapping: &Mapping, pages: Range<u64>) -> Result<Option<Context>> {
    let (_current, address) = (gpu.enter()?, mapping.address() + pages.start as usize);
    let len = (pages.end - pages.start) as usize;
    // SAFETY: the driver checks the range. The flags are PORTABLE and DEVICEMAP.
    if !unsafe { attempt!(cuMemHostRegister_v2(address, len, 3))? } {
        return Ok(None);
    }
    // A forked child still reads these pages, whatever advice the driver gave on them.
    let kept = mapping.set_inherited(pages, true).during("keep pinned pages across forks");
    // SAFETY: undoes the call above.
    kept.inspect_err(|_| _ = unsafe { call!(cuMemHostUnregister(address)) })?;
    gpu.context().map(Some)
}

impl Registration {
    /// `None` on a platform that cannot register them.
    pub(super) fn new(
        gpu: &'static Gpu,
        mapping: &Mapping,
        pages: Range<u64>,
    ) -> Result<Option<Self>> {
        let address = mapping.address() + pages.start as usize;
        Ok(register(gpu, mapping, pages)?.map(|it| Self { context: it.into(), address }))
    }

    /// Whether a reset has undone it.
    pub(super) fn has_lapsed(&self) -> bool {
        !sys::lock(&self.context).is_alive()
    }

    /// Registers the same pages again, after it has lapsed.
    pub(super) fn renew(&self, mapping: &Mapping, pages: Range<u64>) -> Result<()> {
        if let Some(context) = register(Gpu::any()?, mapping, pages)? {
            *sys::lock(&self.context) = context;
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(_current) = sys::lock(&self.context).enter() {
            // SAFETY: undoes `register`.
            let _ = unsafe { call!(cuMemHostUnregister(self.address)) };
        }
    }
}
