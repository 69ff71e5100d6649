//! Streams, copies on them, and what the driver knows about a pointer.
#![allow(unsafe_code)]

use std::ops::Range;

use super::device::{Current, Gpu, gpus};
use super::driver::{Copy2d, Handle, INVALID_VALUE, Plane, attempt, call, check_status, status};
use super::guard;
use crate::error::{Error, Result};

/// A stream, with the context that it belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    /// 0 stands for the device's primary context.
    pub(super) context: Handle,
    pub(super) handle: Handle,
    /// Whether the memory reaches past its allocation. The driver's copies check that, and a kernel
    /// does not.
    is_suspect: bool,
    /// Whether it stands in for the stream that the memory's owner works on, which is unknown.
    is_stand_in: bool,
}

impl Stream {
    /// A stream of a primary context. 0 is the default stream.
    pub fn of_primary(handle: usize) -> Self {
        Self { handle, ..Self::default() }
    }

    /// A stream of whichever context `address` was allocated in, and the device of that memory.
    /// `extent` is the bytes around that address that are to be read.
    pub fn of_pointer(address: usize, extent: Range<i64>, handle: usize) -> Result<(u32, Self)> {
        let pointer = Pointer::inspect(address)?;
        let gpu = Gpu::at(pointer.device)?;
        let is_primary = gpu.is_active() && gpu.primary()? == pointer.context;
        let offset = address.wrapping_sub(pointer.base) as i64;
        let is_suspect = offset.saturating_add(extent.start) < 0
            || offset.saturating_add(extent.end) as u64 > pointer.size;
        let context = if is_primary { 0 } else { pointer.context };
        Ok((gpu.index, Self { context, handle, is_suspect, is_stand_in: false }))
    }

    /// For memory whose owner does not say which stream it works on. Nothing then orders its next
    /// write behind a copy on this one, so the copy is finished before the call returns.
    pub fn as_stand_in(self) -> Self {
        Self { is_stand_in: true, ..self }
    }

    /// See [`as_stand_in`](Self::as_stand_in).
    pub fn is_stand_in(self) -> bool {
        self.is_stand_in
    }

    /// Whether the gather kernel may run on it.
    pub(crate) fn suits_kernel(self) -> bool {
        self.context == 0 && !self.is_suspect
    }

    /// Makes the stream's context current, to queue work on it.
    pub(crate) fn open(self, device: u32) -> Result<OpenStream> {
        let current = match self.context {
            0 => Gpu::at(device)?.enter()?,
            context => Current::enter(context)?,
        };
        let mut capturing = 0;
        // SAFETY: the driver writes one integer.
        unsafe { call!(cuStreamIsCapturing(self.handle, &mut capturing))? };
        if capturing != 0 {
            return Err(Error::Invalid(
                "a CUDA tensor cannot be sent or shared while its stream is capturing a graph: \
                 do that before or after the capture"
                    .into(),
            ));
        }
        Ok(OpenStream { handle: self.handle, _current: current })
    }
}

pub(crate) struct OpenStream {
    pub(super) handle: Handle,
    _current: Current,
}

/// Rows of a strided copy: how many, and the distance between them on each side.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) count: usize,
    pub(crate) from_pitch: usize,
    pub(crate) to_pitch: usize,
}

impl OpenStream {
    /// # Safety
    /// Both ranges must be device memory that stays allocated until the stream has passed the copy.
    pub(crate) unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, len, self.handle)) }
    }

    /// False if the driver refuses, as it does a range that spans two of its allocations.
    ///
    /// # Safety
    /// As for `copy`.
    pub(crate) unsafe fn try_copy(&self, to: usize, from: usize, len: usize) -> Result<bool> {
        // SAFETY: the caller's.
        match unsafe { status!(cuMemcpyDtoDAsync_v2(to, from, len, self.handle))? } {
            INVALID_VALUE => Ok(false),
            status => check_status("cuMemcpyDtoDAsync_v2", status).map(|()| true),
        }
    }

    /// # Safety
    /// As for `copy`, for every row.
    pub(crate) unsafe fn copy_rows(
        &self,
        to: usize,
        from: usize,
        width: usize,
        rows: Rows,
    ) -> Result<()> {
        // The driver refuses rows that overlap, pitches past `CU_DEVICE_ATTRIBUTE_MAX_PITCH`, and
        // by its own account perhaps others.
        let allowed = width..=i32::MAX as usize;
        if allowed.contains(&rows.from_pitch) && allowed.contains(&rows.to_pitch) {
            let (from, to) =
                (Plane::on_device(from, rows.from_pitch), Plane::on_device(to, rows.to_pitch));
            let copy = Copy2d { from, to, width, height: rows.count };
            // SAFETY: the caller's.
            match unsafe { status!(cuMemcpy2DAsync_v2(&copy, self.handle))? } {
                INVALID_VALUE => {}
                status => return check_status("cuMemcpy2DAsync_v2", status),
            }
        }
        (0..rows.count).try_for_each(|row| {
            // SAFETY: the caller's.
            unsafe { self.copy(to + row * rows.to_pitch, from + row * rows.from_pitch, width) }
        })
    }

    pub(crate) fn synchronise(&self) -> Result<()> {
        // SAFETY: the handle is a stream of the current context.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    /// # Safety
    /// `to` must be device memory of that size.
    pub(crate) unsafe fn upload(&self, to: usize, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { call!(cuMemcpyHtoD_v2(to, from.as_ptr().cast(), from.len()))? };
        // From pageable memory, that may return before the device has the bytes.
        self.synchronise()
    }

    /// # Safety
    /// `from` must be device memory of that size.
    pub(crate) unsafe fn download(&self, to: &mut [u8], from: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { call!(cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), from, to.len())) }
    }
}

/// Each is 0 for an address that the driver does not know.
pub(super) fn attributes<const N: usize>(address: usize, wanted: [u32; N]) -> Result<[u64; N]> {
    gpus()?;
    let mut values = [0u64; N];
    let outputs = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: no attribute is wider than 8 bytes; narrower ones fill the low ones.
    unsafe { call!(cuPointerGetAttributes(N as u32, wanted.as_ptr(), outputs.as_ptr(), address))? };
    Ok(values)
}

/// A number for an allocation that `cudaMallocAsync` has made in its device's current pool; later ones
/// get higher numbers. `None` for any other memory.
pub fn pool_allocation_id(address: usize) -> Result<Option<u64>> {
    // BUFFER_ID, DEVICE_ORDINAL and MEMPOOL_HANDLE.
    let ([id, device, pool], mut current) = (attributes(address, [7, 9, 17])?, 0);
    if pool == 0 {
        return Ok(None);
    }
    let gpu = Gpu::at(device as u32)?;
    // SAFETY: the driver writes one handle.
    let is_in_pool = unsafe { attempt!(cuDeviceGetMemPool(&mut current, gpu.handle))? };
    Ok((is_in_pool && current as u64 == pool).then_some(id))
}

/// The allocation that a device pointer lies in.
pub(super) struct Pointer {
    pub(super) context: Handle,
    pub(super) device: u32,
    /// Never reused within a process, unlike the address.
    pub(super) buffer_id: u64,
    /// Whether it is from `cudaMalloc`.
    pub(super) has_ipc_handle: bool,
    pub(super) base: usize,
    pub(super) size: u64,
}

impl Pointer {
    pub(super) fn inspect(address: usize) -> Result<Self> {
        // CONTEXT, MEMORY_TYPE, BUFFER_ID, DEVICE_ORDINAL, IS_LEGACY_CUDA_IPC_CAPABLE,
        // RANGE_START_ADDR and RANGE_SIZE.
        let [context, memory_type, buffer_id, device, has_ipc_handle, base, size] =
            attributes(address, [1, 2, 7, 9, 10, 11, 12])?;
        if memory_type == 0 {
            return Err(Error::Invalid(format!(
                "{address:#x} is not CUDA memory of this process: the array may have been freed"
            )));
        }
        let (context, base, device) = (context as Handle, base as usize, device as u32);
        Ok(Self { context, device, buffer_id, has_ipc_handle: has_ipc_handle != 0, base, size })
    }
}

/// Whether a host address is in pinned memory. Asking does not initialise CUDA.
pub fn is_pinned(address: usize) -> bool {
    const MEMORY_TYPE: u32 = 2;
    const HOST: u64 = 1;
    let mut memory_type = 0;
    let place = &raw mut memory_type;
    // SAFETY: the driver writes one integer, which is 0 for memory that it does not know.
    guard::is_usable_by_now()
        && unsafe { call!(cuPointerGetAttributes(1, &MEMORY_TYPE, &place, address)) }.is_ok()
        && memory_type == HOST
}
