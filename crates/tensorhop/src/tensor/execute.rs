//! Making the copies of a plan, on the host and on CUDA streams.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::copy;
use super::memory::Device;
use super::plan::{Plan, Source, Span};
use super::view::View;
use crate::cuda::gather::{Gather, Kernel};
use crate::cuda::stream::OpenStream;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::sys::bulk;

/// A copy of more than this for each span, or than the second in all, lets the caller's other
/// threads run. That costs a binding some work for each tensor, which small ones would not repay.
const BRIEF_SPAN_BYTES: u64 = 256 << 10;
const BRIEF_BYTES: u64 = 16 << 20;
const BRIEF_DRIVER_CALLS: usize = 512;
/// A launch costs less than this many of the driver's copies.
const LAUNCH_CALLS: usize = 4;
/// Neighbours usually lie in allocations of at least this size, and no copy of the driver's spans two.
const ALLOCATION_BYTES: u64 = 2 << 20;

/// The spans of one stream.
struct Lane<'a> {
    device: u32,
    spans: &'a [Span],
    kernel: Option<Kernel>,
    /// About how many driver calls it takes.
    calls: usize,
}

impl Plan {
    /// Copies the host's spans, and queues the copies of the others.
    ///
    /// # Safety
    /// The views must be readable and the targets writable, until their streams have passed.
    pub(crate) unsafe fn execute(&self, views: &[View], deadline: &Deadline<'_>) -> Result<()> {
        let (host, device) =
            self.spans.split_at(self.spans.partition_point(|s| s.device == Device::Cpu));
        let host_bytes = host.iter().map(|span| span.size).sum::<u64>();
        let lanes: SmallVec<[_; 1]> = (device.chunk_by(Span::has_lane_of))
            .filter_map(|spans| Lane::new(spans, views, deadline))
            .collect();
        // SAFETY: the caller's.
        let run = || unsafe {
            copy_on_host(host, host_bytes, views);
            lanes.iter().try_for_each(|lane| lane.queue(views))
        };
        let is_brief = host_bytes <= BRIEF_BYTES.min(BRIEF_SPAN_BYTES * host.len() as u64)
            && lanes.iter().all(|lane| lane.calls <= BRIEF_DRIVER_CALLS && !lane.must_finish());
        if is_brief { run() } else { deadline.detach(run) }
    }
}

/// Copies host spans, of `total` bytes in all.
///
/// # Safety
/// The views that the spans come from must be readable, and their targets writable.
unsafe fn copy_on_host(spans: &[Span], total: u64, views: &[View]) {
    let ranges = spans.iter().filter_map(|span| match &span.source {
        &Source::Whole { address, lead } => Some(bulk::Move {
            to: span.target + lead as usize,
            from: address,
            len: (span.size - lead) as usize,
        }),
        Source::Gathered(view, layout) => {
            // SAFETY: the caller's.
            unsafe {
                copy::on_host((span.target, layout), (views[*view].address, &views[*view].layout))
            };
            None
        }
    });
    // SAFETY: the caller's.
    unsafe { bulk::copy(ranges, total as usize) };
}

impl<'a> Lane<'a> {
    fn new(spans: &'a [Span], views: &[View], deadline: &Deadline<'_>) -> Option<Self> {
        let Device::Cuda(device) = spans[0].device else { return None };
        let calls_for = |run: &[Span]| match &run[0].source {
            // The driver is slow on short rows, however few calls they take.
            Source::Gathered(view, layout) => {
                copy::driver_calls(layout, &views[*view].layout).max(LAUNCH_CALLS)
            }
            Source::Whole { .. } => run
                .len()
                .min(run.iter().map(|span| span.size).sum::<u64>().div_ceil(ALLOCATION_BYTES)
                    as usize),
        };
        let calls = spans.chunk_by(Span::is_followed_by).map(calls_for).sum();
        let may_launch = calls >= LAUNCH_CALLS && spans[0].stream.suits_kernel();
        let kernel = may_launch.then(|| Kernel::instead_of(calls, device, deadline)).flatten();
        let calls = if kernel.is_some() { spans.len().div_ceil(16) } else { calls };
        Some(Self { device, spans, kernel, calls })
    }

    fn must_finish(&self) -> bool {
        self.spans[0].stream.is_stand_in()
    }

    /// # Safety
    /// As for [`Span::queue`], for each span.
    unsafe fn queue(&self, views: &[View]) -> Result<()> {
        let stream = self.spans[0].stream.open(self.device)?;
        // SAFETY: the caller's.
        let queued = unsafe { self.queue_on(&stream, views) };
        // Even after an error, since some of the copies may have been queued.
        if self.must_finish() { queued.and(stream.synchronise()) } else { queued }
    }

    /// # Safety
    /// That of [`queue`](Self::queue).
    unsafe fn queue_on(&self, stream: &OpenStream, views: &[View]) -> Result<()> {
        let mut runs = self.spans.chunk_by(Span::is_followed_by);
        // SAFETY: the caller's.
        unsafe {
            let Some(kernel) = self.kernel else {
                return runs.try_for_each(|run| queue_run(run, stream, views));
            };
            let mut gather = Gather::new(kernel, stream);
            runs.try_for_each(|run| gather_run(run, &mut gather, views))?;
            gather.launch()
        }
    }
}

/// # Safety
/// As for [`queue_run`].
unsafe fn gather_run(run: &[Span], gather: &mut Gather<'_>, views: &[View]) -> Result<()> {
    let (first, last) = (&run[0], &run[run.len() - 1]);
    match &first.source {
        &Source::Whole { address, lead } => {
            let start = first.target + lead as usize;
            // SAFETY: the caller's, since both ranges are made of the spans alone.
            unsafe { gather.add(start, address, last.target + last.size as usize - start, &[]) }
        }
        Source::Gathered(view, layout) => {
            let (start, view) =
                (first.target + layout.extent().start.unsigned_abs() as usize, &views[*view]);
            // SAFETY: the caller's. Such a span is a run by itself.
            unsafe { copy::by_kernel(gather, (start, layout), (view.address, &view.layout)) }
        }
    }
}

/// Queues spans that follow each other as one copy, since a driver call costs more than a small
/// one. Tensors that were allocated together usually do.
///
/// # Safety
/// As for [`Span::queue`], for each span. Each must be followed by the next: see `is_followed_by`.
unsafe fn queue_run(run: &[Span], stream: &OpenStream, views: &[View]) -> Result<()> {
    let [first @ Span { source: Source::Whole { address, .. }, .. }, .., last] = run else {
        // SAFETY: the caller's.
        return run.iter().try_for_each(|span| unsafe { span.queue(stream, views) });
    };
    let len = last.target + last.size as usize - first.target;
    // SAFETY: the caller's, since both ranges are made of the spans alone.
    unsafe {
        if stream.try_copy(first.target, *address, len)? {
            return Ok(());
        }
        // Somewhere in the run, one allocation of the driver's ends and the next begins.
        let (front, back) = run.split_at(run.len() / 2);
        queue_run(front, stream, views).and_then(|()| queue_run(back, stream, views))
    }
}

impl Span {
    /// Whether `next` starts where this ends, both where it is and where it goes.
    fn is_followed_by(&self, next: &Self) -> bool {
        let (&Source::Whole { address, lead: 0 }, &Source::Whole { address: second, lead: 0 }) =
            (&self.source, &next.source)
        else {
            return false;
        };
        address + self.size as usize == second && self.target + self.size as usize == next.target
    }

    /// # Safety
    /// Its source and target must be device memory that stays allocated until `stream` has passed.
    unsafe fn queue(&self, stream: &OpenStream, views: &[View]) -> Result<()> {
        match &self.source {
            // SAFETY: the caller's.
            &Source::Whole { address, lead } => unsafe {
                stream.copy(self.target + lead as usize, address, (self.size - lead) as usize)
            },
            Source::Gathered(view, layout) => {
                let first = self.target + layout.extent().start.unsigned_abs() as usize;
                // SAFETY: the caller's.
                unsafe {
                    copy::on_stream(
                        stream,
                        (first, layout),
                        (views[*view].address, &views[*view].layout),
                    )
                }
            }
        }
    }
}
