//! Copying scattered and strided device memory with a kernel, in place of a driver call for each piece.
//!
//! The kernel's table is its argument, which the launch copies, so nothing has to outlive the call.
//! That has room for about a hundred tensors. It is made of 64-bit words:
//!
//! - From the start, one for each copy: its first block (32 bits), the word where its record starts
//!   (16), the log of its unit's size (8), and the number of its inner axes (8).
//! - From the end, the records: target, source, number of units, the outermost axis's step, and then
//!   the size and step of each inner axis, innermost first. Steps are in bytes of the source.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;
use std::time::Duration;

use smallvec::SmallVec;

use super::device::{Context, Gpu};
use super::driver::{Handle, call};
use super::stream::OpenStream;
use super::{capture, idle, marks};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::report::OrReport;
use crate::sys::{self, fork::PerProcess};

const PTX: &str = concat!(include_str!("gather.ptx"), "\0");
/// These three are the kernel's too.
const WORDS: usize = 510;
const THREADS: u32 = 256;
const UNITS_PER_BLOCK: u64 = 1024;
const MOST_BLOCKS: u64 = i32::MAX as u64;
/// Loading takes milliseconds, so it is put off until the kernel would have saved this many driver
/// calls. It also waits for all of the device's work, which may in turn be waiting for this message, so
/// it is done only if that ends in a moment. If not, the next try is after twice as many calls.
const LOADED_AFTER_CALLS: usize = 1000;
const MOMENT: Duration = Duration::from_millis(2);

/// The kernel, in a device's primary context.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(Handle, Context);

enum State {
    /// With the calls that it would have saved, and after how many to try.
    Unloaded {
        saved: usize,
        due: usize,
    },
    /// It is being loaded, or cannot be.
    Unavailable,
    Loaded(Kernel),
}

/// By device.
static KERNELS: PerProcess<Mutex<BTreeMap<u32, State>>> = PerProcess::new();

impl Kernel {
    /// The kernel, if it is worth having for copies that would otherwise take so many `calls`.
    pub(crate) fn instead_of(calls: usize, device: u32, deadline: &Deadline<'_>) -> Option<Self> {
        let mut kernels = sys::lock(KERNELS.get());
        let state =
            kernels.entry(device).or_insert(State::Unloaded { saved: 0, due: LOADED_AFTER_CALLS });
        let saved = match state {
            State::Loaded(kernel) if kernel.1.is_alive() => return Some(*kernel),
            State::Loaded(_) => LOADED_AFTER_CALLS,
            State::Unavailable => return None,
            State::Unloaded { saved, due } => {
                *saved = saved.saturating_add(calls);
                (*saved >= *due).then_some(*saved)?
            }
        };
        *state = State::Unavailable;
        drop(kernels);
        let kernel = deadline
            .detach(|| Self::load(device))
            .or_report("scattered CUDA tensors are copied one by one")?;
        let later = State::Unloaded { saved, due: saved.saturating_mul(2) };
        sys::lock(KERNELS.get()).insert(device, kernel.map_or(later, State::Loaded));
        kernel
    }

    /// `None` if this is no time for it.
    fn load(device: u32) -> Result<Option<Self>> {
        let gpu = Gpu::at(device)?;
        // An older driver would be left waiting for the device, into a capture that nobody announces.
        let is_idle = |_: &_| marks::can_overlap() && marks::fall_idle(vec![gpu], MOMENT);
        let Some(_guards) = capture::exclude().zip(idle::unless_draining()).filter(is_idle) else {
            return Ok(None);
        };
        let (_current, mut module, mut function) = (gpu.enter()?, 0, 0);
        // SAFETY: both texts end in a zero, and the driver writes one handle each time.
        unsafe {
            call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, c"gather".as_ptr()))?;
        }
        Ok(Some(Self(function, gpu.context()?)))
    }
}

/// Copies that are being collected. Those that [`launch`](Self::launch) has not followed may not run.
pub(crate) struct Gather<'a> {
    kernel: Kernel,
    stream: &'a OpenStream,
    table: [u64; WORDS],
    copies: u32,
    /// The word where the records start.
    records: usize,
    blocks: u64,
}

impl<'a> Gather<'a> {
    /// The stream must be of the kernel's context.
    pub(crate) fn new(kernel: Kernel, stream: &'a OpenStream) -> Self {
        Self { kernel, stream, table: [0; WORDS], copies: 0, records: WORDS, blocks: 0 }
    }

    /// Adds a copy of runs of `run` bytes, which repeat along `axes` and are written side by side.
    /// Each axis is a size and a step in the source, innermost first.
    ///
    /// # Safety
    /// Both sides must be device memory that stays allocated until the stream has passed the launch.
    pub(crate) unsafe fn add(
        &mut self,
        to: usize,
        from: usize,
        run: usize,
        axes: &[(usize, isize)],
    ) -> Result<()> {
        let odd = run % 16;
        if axes.is_empty() && odd != 0 && odd != run {
            // SAFETY: the caller's. Apart, most of it can go in wide units.
            return unsafe {
                self.add(to, from, run - odd, &[])?;
                self.add(to + run - odd, from + run - odd, odd, &[])
            };
        }
        let bits = axes.iter().fold(to | from | run | 16, |bits, &(_, step)| bits | step as usize);
        let shift = bits.trailing_zeros();
        let within_run =
            (run >> shift > 1 || axes.is_empty()).then_some((run >> shift, 1 << shift));
        let mut axes: SmallVec<[_; 4]> =
            within_run.into_iter().chain(axes.iter().copied()).collect();
        let units = axes.iter().map(|&(size, _)| size as u64).product::<u64>();
        let (_, outer_step) = axes.pop().expect("the run is one if there is no other");
        let (words, blocks) = (4 + 2 * axes.len(), units.div_ceil(UNITS_PER_BLOCK));
        if self.copies as usize + 1 + words > self.records || self.blocks + blocks > MOST_BLOCKS {
            // SAFETY: that of the earlier callers.
            unsafe { self.launch()? };
        }
        self.records -= words;
        let inner = axes.iter().flat_map(|&(size, step)| [size as u64, step as u64]);
        let record = [to as u64, from as u64, units, outer_step as u64].into_iter().chain(inner);
        self.table[self.records..].iter_mut().zip(record).for_each(|(word, value)| *word = value);
        let fields = self.records as u64 | u64::from(shift) << 16 | (axes.len() as u64) << 24;
        self.table[self.copies as usize] = self.blocks | fields << 32;
        (self.copies, self.blocks) = (self.copies + 1, self.blocks + blocks);
        Ok(())
    }

    /// Queues the copies that were added since the last launch.
    ///
    /// # Safety
    /// That of [`add`](Self::add).
    pub(crate) unsafe fn launch(&mut self) -> Result<()> {
        let (mut copies, blocks) =
            (std::mem::take(&mut self.copies), std::mem::take(&mut self.blocks));
        self.records = WORDS;
        if blocks == 0 {
            return Ok(());
        }
        let mut arguments = [self.table.as_mut_ptr().cast::<c_void>(), (&raw mut copies).cast()];
        // The driver refuses a grid that is too large.
        let (blocks, arguments) =
            (u32::try_from(blocks).unwrap_or(u32::MAX), arguments.as_mut_ptr());
        let (function, stream, no_extra) =
            (self.kernel.0, self.stream.handle, std::ptr::null_mut());
        // SAFETY: the caller's, and the arguments are those that the kernel declares.
        unsafe {
            call!(cuLaunchKernel(
                function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, no_extra
            ))
        }
    }
}
