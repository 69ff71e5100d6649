//! Making tensors that travel by reference.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::dtype::DType;
use super::handle::{Tensor, dims};
use super::layout::Layout;
use super::memory::{Device, Memory, Readers};
use super::plan::{Plan, Span};
use super::view::{Sources, TypeTag, View};
use crate::cuda::chunk::PinHint;
use crate::cuda::device::Gpu;
use crate::cuda::lease::{Lease, MemorySpace};
use crate::cuda::mapping::Protection;
use crate::cuda::{self, Keepalive, chunk, loan, pool};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::Kind;
use crate::heap::{Heap, registry};

/// What to do about pinning host memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Pinning {
    /// Ordinary memory.
    #[default]
    No,
    /// Memory that its receivers pin. This process needs no CUDA.
    ByReceiver,
    /// The same, pinned here too.
    Now,
    /// Pinned here, and by those receivers that use CUDA already. The others get no context for it.
    WhereInUse,
    /// Pageable memory, which a receiver can [have pinned](pinned_twin) while the heap can spare that.
    OnRequest,
}

/// Allocates memory of each size. Those of one device must be next to each other.
pub(crate) fn allocate(
    heap: &Arc<Heap>,
    wanted: &[(Device, u64)],
    pinning: Pinning,
    deadline: &Deadline<'_>,
) -> Result<SmallVec<[Memory; 1]>> {
    let mut memories = SmallVec::new();
    // A request that fails may still have made a chunk.
    let in_pool = |space, sizes: Vec<_>| {
        pool::allocate(heap, space, &sizes, deadline).inspect_err(|_| cuda::upkeep::activate())
    };
    for group in wanted.chunk_by(|a, b| a.0 == b.0) {
        let sizes = group.iter().map(|&(_, size)| size);
        match group[0].0 {
            Device::Cpu if pinning == Pinning::No => {
                let blocks: SmallVec<[_; 2]> = sizes.map(|size| (size, Kind::DATA)).collect();
                for hold in heap.allocate(&blocks, deadline)? {
                    memories.push(Memory::in_heap(hold)?);
                }
            }
            Device::Cpu if pinning == Pinning::OnRequest => {
                for size in sizes {
                    memories.push(match pool::allocate_batch(heap, size, deadline)? {
                        Some(lease) => pinned(lease, pinning, deadline)?,
                        None => Memory::in_heap(heap.allocate_one(size, Kind::DATA, deadline)?)?,
                    });
                }
            }
            Device::Cpu => {
                for lease in in_pool(MemorySpace::Pinned, sizes.collect())? {
                    memories.push(pinned(lease, pinning, deadline)?);
                }
            }
            Device::Cuda(index) => {
                let space = MemorySpace::Device(Gpu::at(index)?.index);
                let leases = in_pool(space, sizes.collect())?;
                memories.extend(leases.into_iter().map(Memory::in_pool));
            }
        }
    }
    Ok(memories)
}

fn pinned(lease: Lease, pinning: Pinning, deadline: &Deadline<'_>) -> Result<Memory> {
    chunk::pin_hint(&lease).by_whom.init(match pinning {
        Pinning::WhereInUse => PinHint::USERS_OF_CUDA,
        Pinning::OnRequest => PinHint::NOBODY,
        _ => PinHint::EVERY_RECEIVER,
    });
    match pinning {
        Pinning::Now => chunk::pin(&lease, deadline)?,
        Pinning::WhereInUse => chunk::pin_if_cuda_is_in_use(&lease, deadline),
        _ => {}
    }
    Ok(Memory::in_pool(lease))
}

/// A contiguous shared tensor, with whatever bytes its memory had before.
pub fn empty(
    shape: &[i64],
    dtype: DType,
    device: Device,
    pinning: Pinning,
    deadline: &Deadline<'_>,
) -> Result<Tensor> {
    let layout = Layout::contiguous(shape, dtype.size())?;
    if let Device::Cuda(index) = device {
        if pinning == Pinning::Now {
            return Err(Error::Invalid(
                "only CPU memory can be pinned: leave out pin_memory".into(),
            ));
        }
        Gpu::at(index)?;
    }
    cuda::upkeep::during_call();
    let memory = match layout.span() {
        0 => Arc::new(Memory::nothing(device)),
        size => allocate(&registry::home()?, &[(device, size)], pinning, deadline)?
            .remove(0)
            .cut_to(size)?
            .into_shared(),
    };
    Tensor::new(memory, 0, dtype, layout, TypeTag::default())
}

/// Shared copies of `views`. Those that overlap still do. CUDA copies are complete for every stream
/// when this returns. `pinning` is asked for each range of host memory, by its address.
///
/// # Safety
/// `sources` must do what [`Sources`] asks of them.
pub unsafe fn copies(
    views: &[View],
    pinning: impl Fn(usize) -> Pinning,
    sources: &dyn Sources,
    deadline: &Deadline<'_>,
) -> Result<Vec<Tensor>> {
    let heap = registry::home()?;
    cuda::upkeep::during_call();
    let mut chosen: SmallVec<[_; 2]> =
        (0..views.len()).filter(|&i| !views[i].layout.is_empty()).collect();
    let mut plan = Plan::new(views, &mut chosen);
    let pinning_of = |span: &Span| match span.device {
        Device::Cpu => pinning(span.source_address(views)),
        _ => Pinning::No,
    };
    let wanted: SmallVec<[_; 2]> =
        plan.spans.iter().map(|span| (pinning_of(span), (span.device, span.size))).collect();
    let (mut allocated, mut memories) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new());
    for alike in wanted.chunk_by(|a, b| a.0 == b.0) {
        let sizes: SmallVec<[_; 2]> = alike.iter().map(|&(_, size)| size).collect();
        allocated.extend(allocate(&heap, &sizes, alike[0].0, deadline)?);
    }
    for (memory, span) in allocated.into_iter().zip(&mut plan.spans) {
        span.target = memory.address();
        memories.push(memory.cut_to(span.size)?.into_shared());
    }
    // SAFETY: the caller's. The targets' leases end only behind every stream.
    sources.while_readable(&mut || unsafe { plan.execute(views, deadline) })?;
    for lane in plan.spans.chunk_by(Span::has_lane_of) {
        let (Device::Cuda(index), stream) = (lane[0].device, lane[0].stream) else { continue };
        deadline.detach(|| stream.open(index)?.synchronise())?;
    }
    plan.placements.sort_unstable_by_key(|placement| placement.view);
    let mut placements = plan.placements.iter().peekable();
    let copy_of = |(index, view): (usize, &View)| match placements.next_if(|p| p.view == index) {
        Some(placed) => {
            let (memory, layout) =
                (memories[placed.span].clone(), plan.layout(placed, views).clone());
            Tensor::new(memory, placed.offset, view.dtype, layout, view.type_tag)
        }
        None => Tensor::like(view, Arc::new(Memory::nothing(view.device)), 0),
    };
    views.iter().enumerate().map(copy_of).collect()
}

/// Shares a CUDA view where it lies. `None` if its allocator does not allow that.
///
/// # Safety
/// The view's memory must stay allocated for as long as `owner` lives.
pub unsafe fn lend(
    view: &View,
    owner: Keepalive,
    deadline: &Deadline<'_>,
) -> Result<Option<Tensor>> {
    let (heap, start) = (registry::home()?, view.range().start);
    let mailbox = || cuda::answering::listen(&heap, deadline);
    let lease = loan::lend(&heap, (start, view.layout.span()), owner, mailbox, deadline)?;
    let offset = (view.address - start) as u64;
    lease.map(|lease| Tensor::like(view, Memory::in_pool(lease).into_shared(), offset)).transpose()
}

/// Tensors on the bytes of shared `views` that nobody will write again, through which no write reaches
/// another process. Nothing large is copied. If other processes read those bytes too, host memory is
/// copied on write, and device memory is read-only.
pub fn private_views(
    views: &[View],
    has_other_readers: bool,
    deadline: &Deadline<'_>,
) -> Result<Vec<Tensor>> {
    let protection = if has_other_readers { Protection::ReadOnly } else { Protection::ReadWrite };
    let not_shared = || Error::Invalid("the tensor must come from tensorhop.empty".into());
    let mut listed = Vec::new();
    for view in views {
        let shared = view.shared_memory().ok_or_else(not_shared)?;
        let hold = shared.hold().filter(|it| it.block().is(Kind::DATA)).ok_or_else(not_shared)?;
        listed.push((hold.duplicate(deadline)?, (view.address - shared.address()) as u64));
    }
    if !listed.is_sorted_by(|a, b| Arc::ptr_eq(a.0.heap(), b.0.heap())) {
        return Err(Error::Invalid("the tensors must come from one process".into()));
    }
    let extents = listed.iter().filter_map(|(hold, _)| hold.heap().extent(hold.block()).ok());
    let mut readers = if has_other_readers { Readers::many_over(extents) } else { Readers::One };
    let open = |((hold, offset), view): (_, &View)| {
        let memory = Memory::open_copy(hold, &mut readers, protection, deadline)?;
        Tensor::like(view, Arc::new(memory), offset)
    };
    listed.into_iter().zip(views).map(open).collect()
}

/// The same tensor in pinned memory that is not shared, with no copy. `None` unless it was made
/// [for that](Pinning::OnRequest) and no other process has it. A sender drops its tensor just after it has
/// sent it, so this waits for that, for a part of the time that a copy would take.
pub fn pinned_twin(view: &View, deadline: &Deadline<'_>) -> Result<Option<Tensor>> {
    const NAP: Duration = Duration::from_micros(50);
    const BYTES_PER_NAP: u64 = 1 << 20;
    let Some(memory) = view.shared_memory() else { return Ok(None) };
    let Some(lease) = memory.lease().and_then(|lease| chunk::pinned_twin(lease, deadline)) else {
        return Ok(None);
    };
    let is_alone = || {
        // The message that brought it may not have been released yet.
        lease.hold().heap().before_sleep();
        // Its own hold, and that of the tensor whose twin it is.
        lease.hold().block().refs.get() == 2
    };
    let is_alone = deadline.detach(|| {
        // The caller's thread may never sleep in another call.
        cuda::upkeep::before_sleep();
        (0..memory.size() / BYTES_PER_NAP)
            .take_while(|_| !is_alone())
            .for_each(|_| std::thread::sleep(NAP));
        is_alone()
    });
    let offset = (view.address - memory.address()) as u64;
    is_alone.then(|| Tensor::like(view, Arc::new(Memory::in_pool(lease)), offset)).transpose()
}

impl Tensor {
    /// A contiguous tensor that travels by reference. Its values are whatever its memory held last.
    pub fn shared(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        empty(&dims(shape), dtype, device, Pinning::No, &Deadline::after(None))
    }
}
