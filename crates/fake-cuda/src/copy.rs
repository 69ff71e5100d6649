//! Copies, fills and writes. Their ranges are checked on submission, and cannot be taken away while
//! the work is queued.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Release};

use crate::abi::*;
use crate::entry::{State, call, export};
use crate::memory::{Kind, READ, READ_WRITE, Region, span};
use crate::stream::Work;

/// The source or the destination half of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Side {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Copy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

impl Side {
    /// From the first byte of the rectangle to its last.
    fn extent(&self, width: usize, height: usize) -> Result<Range<usize>> {
        ensure(matches!(self.memory_type, 2 | 4), NOT_SUPPORTED)?; // DEVICE or UNIFIED
        let row_end = span(self.x, width)?.end;
        ensure(row_end <= self.pitch && self.pitch <= i32::MAX as usize, INVALID_VALUE)?;
        let offset = |rows: usize, bytes: usize| rows.checked_mul(self.pitch)?.checked_add(bytes);
        let start = offset(self.y, self.x).and_then(|offset| offset.checked_add(self.device));
        span(start.ok_or(INVALID_VALUE)?, offset(height - 1, width).ok_or(INVALID_VALUE)?)
    }
}

impl State {
    /// Checks that all of `range` allows `access`. Only `cuMemMap` regions run into each other.
    pub fn accessible(&mut self, range: Range<usize>, access: i32) -> Result<Range<usize>> {
        let mut next = range.start;
        let is_read_only = self.memory.find(next).is_some_and(|region| region.protection == READ);
        ensure(access == READ || !is_read_only, INVALID_VALUE)?;
        while next < range.end {
            let fits = |r: &&Region| {
                let inside = r.range.start <= range.start && range.end <= r.range.end;
                r.protection & access == access && (inside || matches!(r.kind, Kind::Mapped { .. }))
            };
            let Some(region) = self.region(next)?.filter(fits) else {
                let text =
                    format!("{} bytes at {:#x} are not accessible", range.len(), range.start);
                return self.violation(INVALID_VALUE, &text);
            };
            next = region.range.end;
        }
        Ok(range)
    }
}

export! {
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, size: usize, stream: usize) = |s| {
        let source = s.accessible(span(from, size)?, READ)?;
        let touches = vec![source, s.accessible(span(to, size)?, READ_WRITE)?];
        // SAFETY: both ranges were checked.
        let run = move || unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
        s.submit(stream, Work { touches, run: Box::new(run) })
    };

    /// Each side is checked in the context that is named for it.
    fn cuMemcpyPeerAsync(
        to: usize,
        to_context: usize,
        from: usize,
        from_context: usize,
        size: usize,
        stream: usize,
    ) = |s| {
        let touches = vec![
            s.within(from_context, |s| s.accessible(span(from, size)?, READ))?,
            s.within(to_context, |s| s.accessible(span(to, size)?, READ_WRITE))?,
        ];
        // SAFETY: both ranges were checked.
        let run = move || unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
        s.submit(stream, Work { touches, run: Box::new(run) })
    };

    fn cuMemcpy2DAsync_v2(copy: Ptr<Copy2D>, stream: usize) = |s| {
        s.stream(stream)?;
        let Copy2D { from, to, width, height } = copy.get()?;
        if width == 0 || height == 0 {
            return Ok(());
        }
        let source = s.accessible(from.extent(width, height)?, READ)?;
        let target = s.accessible(to.extent(width, height)?, READ_WRITE)?;
        let touches = vec![source.clone(), target.clone()];
        let run = move || {
            for (from, to) in source.step_by(from.pitch).zip(target.step_by(to.pitch)) {
                // SAFETY: each row lies in its checked extent.
                unsafe { ptr::copy(from as *const u8, to as *mut u8, width) };
            }
        };
        s.submit(stream, Work { touches, run: Box::new(run) })
    };

    fn cuMemcpyHtoD_v2(to: usize, from: *const u8, size: usize) = |s| {
        s.accessible(span(to, size)?, READ_WRITE)?;
        ensure(size == 0 || !from.is_null(), INVALID_VALUE)?;
        s.synchronise(0)?;
        // SAFETY: the device range was checked, and the C caller vouches for the host's.
        unsafe { ptr::copy(from, to as *mut u8, size) };
        Ok(())
    };

    fn cuMemcpyDtoH_v2(to: *mut u8, from: usize, size: usize) = |s| {
        s.accessible(span(from, size)?, READ)?;
        ensure(size == 0 || !to.is_null(), INVALID_VALUE)?;
        s.synchronise(0)?;
        // SAFETY: the device range was checked, and the C caller vouches for the host's.
        unsafe { ptr::copy(from as *const u8, to, size) };
        Ok(())
    };

    fn cuMemsetD8Async(to: usize, byte: u8, size: usize, stream: usize) = |s| {
        let touches = vec![s.accessible(span(to, size)?, READ_WRITE)?];
        // SAFETY: the range was checked.
        let run = move || unsafe { ptr::write_bytes(to as *mut u8, byte, size) };
        s.submit(stream, Work { touches, run: Box::new(run) })
    };

    fn cuStreamWriteValue64_v2(stream: usize, to: usize, value: u64, flags: u32) = |s| {
        if !matches!(s.region(to)?, Some(Region { kind: Kind::Host { .. }, .. })) {
            return s.violation(INVALID_VALUE, "the address is not registered host memory");
        }
        ensure(to.is_multiple_of(8) && flags <= 1, INVALID_VALUE)?;
        let touches = vec![s.accessible(span(to, 8)?, READ_WRITE)?];
        // Release publishes the stream's earlier work to whoever polls the word with Acquire.
        // SAFETY: the word is aligned and registered, and the C caller keeps it mapped meanwhile.
        let run = move || unsafe { AtomicU64::from_ptr(to as *mut u64) }.store(value, Release);
        s.submit(stream, Work { touches, run: Box::new(run) })
    };
}
