//! Sealing: turning views and a body into a message block that owns all that it needs.
//!
//! Nobody else can see the message until it is handed to a channel, so a death at any step leaves
//! only blocks that the dead process holds.
#![allow(unsafe_code)]

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::bridge;
use super::header::{MESSAGE, MessageView};
use super::manifest::{self, Counts, Located, MAX_TENSORS, Part, Writer};
use crate::cuda;
use crate::cuda::device::Gpu;
use crate::cuda::fence::{self, Fence};
use crate::cuda::stream::Stream;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::Kind;
use crate::heap::layout::ALIGN;
use crate::heap::{Heap, Hold};
use crate::tensor::memory::{Device, Memory};
use crate::tensor::plan::Plan;
use crate::tensor::share::{self, Pinning};
use crate::tensor::view::{Sources, View};

/// Small copies share a block up to this size, which is all that one kept tensor can pin.
const PACKED_BYTES: u64 = 64 << 10;
const DEVICE_ALIGN: u64 = 256;

/// What a message is made from.
pub struct Draft<'a> {
    /// The tensors that the body refers to, by index.
    pub views: &'a [View],
    /// See [`Token`](super::body::Token).
    pub body: &'a [u8],
    /// What owns the views' memory.
    pub sources: &'a dyn Sources,
}

/// How the tensors of a channel travel.
#[derive(Clone, Copy, Default)]
pub(crate) struct SealOptions<'a> {
    /// Copy even the shared ones, unless they are frozen.
    pub(crate) snapshot: bool,
    pub(crate) pinning: Pinning,
    /// Count only what is copied, and this much for the message itself.
    pub(crate) copies_plus: Option<u64>,
    /// Called with the bytes that the message counts for before any memory is taken for it, and with
    /// how many of those go by reference.
    pub(crate) admit: Option<&'a dyn Fn(u64, u64) -> Result<()>>,
}

/// The parts of a message, while they are being collected.
#[derive(Default)]
struct Contents {
    parts: SmallVec<[Part; 2]>,
    /// How many attachments have a place so far.
    places: u32,
    /// The place and the block of each that needs a new hold. Something else holds it until then.
    to_attach: SmallVec<[(u32, u32); 2]>,
    shared: SmallVec<[Arc<Memory>; 1]>,
    bridges: Vec<Arc<bridge::Bridge>>,
    /// The part of each shared memory by its address, beyond the first.
    part_at: Option<FxHashMap<usize, usize>>,
    /// The streams whose queued work the receiver waits for.
    lanes: SmallVec<[(u32, Stream); 1]>,
}

impl Contents {
    fn next_place(&mut self) -> u32 {
        self.places += 1;
        self.places - 1
    }

    fn attach(&mut self, block: u32) -> u32 {
        let place = self.next_place();
        self.to_attach.push((place, block));
        place
    }

    fn add(&mut self, part: Part) -> usize {
        self.parts.push(part);
        self.parts.len() - 1
    }

    fn nowhere(&mut self, device: Device) -> Result<usize> {
        Ok(self.add(Part::Nowhere(match device {
            Device::Cpu => None,
            Device::Cuda(index) => Some(Gpu::at(index)?.uuid),
        })))
    }

    fn refer_to(
        &mut self,
        heap: &Arc<Heap>,
        memory: Arc<Memory>,
        deadline: &Deadline<'_>,
    ) -> Result<usize> {
        let known = self.part_at.as_ref().and_then(|parts| parts.get(&memory.address()));
        if let Some(&part) = known {
            return Ok(part);
        }
        let (hold, len) = (memory.hold().expect("shared memory is held"), memory.size());
        let part = if Arc::ptr_eq(hold.heap(), heap) {
            Part::Shared { attachment: self.attach(hold.index()), len }
        } else {
            let bridge = bridge::between(heap, hold.heap(), deadline)?;
            let attachment = self.attach(bridge.hold.index());
            self.bridges.push(bridge);
            Part::Foreign { attachment, len, block: hold.id().0 }
        };
        let part = self.add(part);
        // A message of one tensor needs no map, and the receiver merges a part that is named twice.
        if !self.shared.is_empty() {
            self.part_at.get_or_insert_default().insert(memory.address(), part);
        }
        self.shared.push(memory);
        Ok(part)
    }
}

/// The blocks that a plan's spans are packed into; and each span's block, and offset in it.
type Packing = (SmallVec<[(Device, u64); 2]>, SmallVec<[(usize, u64); 2]>);

fn pack(plan: &Plan) -> Packing {
    let (mut blocks, mut places): Packing = Default::default();
    let mut open = None::<usize>;
    for span in &plan.spans {
        let align = if span.device == Device::Cpu { ALIGN } else { DEVICE_ALIGN };
        let size = span.size.next_multiple_of(align);
        let fits = |&block: &usize| {
            blocks[block].0 == span.device && blocks[block].1 + size <= PACKED_BYTES
        };
        let block = open.filter(fits).unwrap_or_else(|| {
            blocks.push((span.device, 0));
            blocks.len() - 1
        });
        places.push((block, blocks[block].1));
        blocks[block].1 += size;
        if size < PACKED_BYTES {
            open = Some(block);
        }
    }
    (blocks, places)
}

/// Makes a message in `heap`.
///
/// # Safety
/// The draft's sources must do what [`Sources`] asks of them.
pub(crate) unsafe fn seal(
    heap: &Arc<Heap>,
    draft: &Draft<'_>,
    options: SealOptions<'_>,
    deadline: &Deadline<'_>,
) -> Result<Hold> {
    let views = draft.views;
    if views.len() > MAX_TENSORS {
        return Err(Error::Invalid(format!(
            "a message has {} tensors, and the limit is {MAX_TENSORS}: stack them, or send several",
            views.len()
        )));
    }
    cuda::upkeep::during_call();
    // Declared here because `located` comes to borrow from it.
    let mut plan;
    let (mut contents, mut shared_bytes) = (Contents::default(), 0u64);
    let (mut located, mut to_copy) =
        (SmallVec::<[_; 2]>::with_capacity(views.len()), SmallVec::<[_; 2]>::new());
    for (index, view) in views.iter().enumerate() {
        let is_copied = view.by_value || options.snapshot && !view.is_frozen();
        let shared = if is_copied { None } else { view.shared_memory() };
        let (part, offset) = match shared {
            _ if view.layout.is_empty() => (contents.nowhere(view.device)?, 0),
            Some(memory) if memory.can_be_passed_on()? => {
                let offset = (view.address - memory.address()) as u64;
                shared_bytes += view.layout.span().min(view.layout.bytes());
                (contents.refer_to(heap, memory, deadline)?, offset)
            }
            _ => {
                to_copy.push(index);
                (0, 0)
            }
        };
        located.push(Located {
            part,
            offset,
            dtype: view.dtype,
            type_tag: view.type_tag,
            layout: &view.layout,
        });
        if let Device::Cuda(device) = view.device
            && !view.layout.is_empty()
            && !contents.lanes.contains(&(device, view.stream))
        {
            contents.lanes.push((device, view.stream));
        }
    }

    plan = Plan::new(views, &mut to_copy);
    let (blocks, places) = pack(&plan);
    let first_copied = contents.parts.len();
    let layouts = views.iter().map(|view| &view.layout);
    let len = manifest::len(contents.lanes.len(), first_copied + blocks.len(), layouts, draft.body);
    let copied = plan.spans.iter().map(|span| span.size).sum::<u64>();
    let bytes = match options.copies_plus {
        Some(each) => each + draft.body.len() as u64 + copied,
        // The larger and not the sum, so that a limit of four tensors' bytes admits four.
        None => len.max(shared_bytes + copied),
    };
    options.admit.map_or(Ok(()), |admit| admit(bytes, shared_bytes))?;
    // A tensor inside the message's block keeps all of it, so that must not be much more.
    let is_alone = contents.places == 0 && contents.lanes.is_empty() && len <= PACKED_BYTES;
    let inline = match *blocks {
        [(Device::Cpu, size)] if is_alone && options.pinning == Pinning::No => size,
        _ => 0,
    };
    let blocks = if inline == 0 { &*blocks } else { &[] };
    let attachments = contents.places + (blocks.len() + contents.lanes.len()) as u32;
    let manifest_at = inline + (4 * u64::from(attachments)).next_multiple_of(8);
    let (mut head, copies) = allocate(heap, manifest_at + len, blocks, options, deadline)?;
    let start = head.address()?;
    if inline != 0 {
        contents.add(Part::Inline);
    }
    if attachments != 0 {
        head.reserve_attachments(attachments)?;
    }
    let first_copy_place = contents.places;
    for _ in &copies {
        let attachment = contents.next_place();
        contents.add(Part::Copied { attachment });
    }
    for (span, &(block, offset)) in plan.spans.iter_mut().zip(&places) {
        span.target = copies.get(block).map_or(start, Memory::address) + offset as usize;
    }
    // SAFETY: the caller's. The targets are held, and device ones until the fences below.
    draft.sources.while_readable(&mut || unsafe { plan.execute(views, deadline) })?;
    for placement in &plan.placements {
        let (tensor, (block, offset)) = (&mut located[placement.view], places[placement.span]);
        (tensor.part, tensor.offset) = (first_copied + block, offset + placement.offset);
        tensor.layout = plan.layout(placement, views);
    }
    let mut fences = Vec::<Fence>::new();
    for (device, stream) in std::mem::take(&mut contents.lanes) {
        let (fence, block) = fence::place(heap, device, stream, deadline)?;
        fences.push(fence);
        contents.attach(block);
        cuda::upkeep::activate();
    }

    // SAFETY: the block has `len` bytes from there, and nobody else has it yet.
    let mut writer = Writer(unsafe {
        std::slice::from_raw_parts_mut((start + manifest_at as usize) as *mut u8, len as usize)
    });
    let (parts, tensors) = (contents.parts.len() as u32, located.len() as u64);
    writer.put(&Counts { len, fences: fences.len() as u32, parts, tensors });
    writer.put(&*fences);
    contents.parts.iter().for_each(|&part| writer.part(part));
    located.iter().for_each(|tensor| writer.tensor(tensor));
    writer.put(draft.body);
    let view = head.block().view::<MessageView>();
    view.manifest_at.init(manifest_at);
    view.fences.init(fences.len() as u32);
    if attachments != 0 {
        let copies = (first_copy_place..).zip(copies);
        bind(&head, &mut contents, copies, fences, draft, deadline)?;
    }
    Ok(head)
}

/// The message's block and those for its copies. The host's come together or not at all.
fn allocate(
    heap: &Arc<Heap>,
    head: u64,
    blocks: &[(Device, u64)],
    options: SealOptions<'_>,
    deadline: &Deadline<'_>,
) -> Result<(Hold, SmallVec<[Memory; 1]>)> {
    let in_heap =
        blocks.partition_point(|block| block.0 == Device::Cpu && options.pinning == Pinning::No);
    let mut wanted: SmallVec<[_; 2]> = smallvec![(head, MESSAGE)];
    wanted.extend(blocks[..in_heap].iter().map(|&(_, size)| (size, Kind::DATA)));
    let mut holds = heap.allocate(&wanted, deadline)?.into_iter();
    let head = holds.next().expect("one hold for each block");
    let mut copies: SmallVec<[_; 1]> = holds.map(Memory::in_heap).collect::<Result<_>>()?;
    if in_heap < blocks.len() {
        copies.extend(share::allocate(heap, &blocks[in_heap..], options.pinning, deadline)?);
    }
    Ok((head, copies))
}

/// Makes the message the owner of its attachments. Each of the `copies` comes with its place.
fn bind(
    head: &Hold,
    contents: &mut Contents,
    copies: impl Iterator<Item = (u32, Memory)>,
    fences: Vec<Fence>,
    draft: &Draft<'_>,
    deadline: &Deadline<'_>,
) -> Result<()> {
    let heap = head.heap();
    let (mut on_device, mut pinned, mut given) = (Vec::new(), Vec::new(), Ok(()));
    for (place, copy) in copies {
        match copy.into_hold() {
            Ok(hold) => given = given.and_then(|()| head.attach_hold(place, hold)),
            Err(pooled) => {
                let block = pooled.hold().expect("allocated memory is held").index();
                contents.to_attach.push((place, block));
                match pooled.device() {
                    Device::Cpu => pinned.push(pooled.into_idle()),
                    Device::Cuda(_) => on_device.push(pooled.into_idle()),
                }
            }
        }
    }
    let bound = given.and_then(|()| head.attach_blocks(&contents.to_attach, deadline));
    // The copies go on, whether or not the message is ever delivered.
    if !on_device.is_empty() {
        fence::keep_until(heap, fences, Box::new((on_device, draft.sources.keep())));
    }
    bound?;
    let foreign = contents.shared.iter().filter_map(|memory| memory.hold());
    let foreign = foreign.filter(|hold| !Arc::ptr_eq(hold.heap(), heap));
    foreign
        .zip(&contents.bridges)
        .try_for_each(|(hold, bridge)| bridge.keep(hold, head.id(), deadline))
}
