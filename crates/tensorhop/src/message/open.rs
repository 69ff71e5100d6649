//! Opening: turning a message that was taken into tensors and a body.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;
use zerocopy::FromBytes;

use super::body::{Reader, malformed};
use super::bridge;
use super::fences::{await_fences, check_fences, first_pending, never_written};
use super::header::{Header, MESSAGE, MessageView};
use super::manifest::{Counts, Parsed, Part};
use crate::cuda::device::Gpu;
use crate::cuda::fence::Fence;
use crate::cuda::lease::Backlog;
use crate::cuda::loan::LOAN;
use crate::cuda::mapping::Protection;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::layout::{Block, BlockId, arena_of_block};
use crate::heap::{Heap, Hold};
use crate::sys::fork::Gate;
use crate::tensor::handle::Tensor;
use crate::tensor::memory::{Device, Memory, Readers};

/// A message that this process holds. It can be opened again after a failure.
pub struct Delivery {
    head: Hold,
    /// As its channel had it.
    pub header: Header,
    /// The attachments that were taken from it, by their places, in order.
    taken: Vec<(u32, Hold)>,
    audience: Audience,
    /// What its device and pinned tensors count towards once they are dropped.
    pub(crate) backlog: Option<Arc<Backlog>>,
}

/// Who may open a message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    OneReceiver,
    /// Any number, each of whom may write to its CPU tensors.
    Several,
    /// The same, but its CUDA tensors are read-only.
    Stored,
    /// Any number, to whom its tensors are read-only.
    Everybody,
}

/// An opened message's tensors and body.
pub struct Contents {
    /// In the order of the sender's views.
    pub tensors: SmallVec<[Tensor; 1]>,
    manifest: ManifestBytes,
    body_start: usize,
}

type ManifestBytes = SmallVec<[u8; 256]>;

impl Contents {
    /// Parses a manifest, has `check` look at its fences, and has `open` map each of its parts.
    #[inline]
    pub(crate) fn new(
        manifest: ManifestBytes,
        is_published: bool,
        check: impl FnOnce(&[Fence]) -> Result<()>,
        mut open: impl FnMut(Part) -> Result<Arc<Memory>>,
    ) -> Result<Self> {
        let parsed = Parsed::new(&manifest)?;
        check(&parsed.fences)?;
        let mut memories = SmallVec::<[_; 2]>::with_capacity(parsed.parts.len());
        for &part in &parsed.parts {
            memories.push(open(part)?);
        }
        let (body_start, mut tensors) =
            (manifest.len() - parsed.body.len(), SmallVec::with_capacity(parsed.tensors.len()));
        for at in parsed.tensors {
            let mut tensor = Tensor::new(
                memories[at.part].clone(),
                at.offset,
                at.dtype,
                at.layout,
                at.type_tag,
            )?;
            tensor.is_published = is_published;
            tensors.push(tensor);
        }
        Ok(Self { tensors, manifest, body_start })
    }

    /// Those of its tensors and of its body.
    #[inline]
    pub fn bytes(&self) -> u64 {
        let tensors: u64 = self.tensors.iter().map(|tensor| tensor.layout.bytes()).sum();
        tensors + self.body().0.len() as u64
    }

    /// Reads the body from its start.
    pub fn body(&self) -> Reader<'_> {
        Reader(&self.manifest[self.body_start..])
    }
}

/// Copies a structure out of a message's manifest, `skip` bytes in.
fn peek<T: FromBytes>(heap: &Heap, message: u32, skip: u64) -> Result<T> {
    let block = heap.block(message)?;
    if !block.is(MESSAGE) {
        return Err(malformed());
    }
    let skip = block.view::<MessageView>().manifest_at.get().saturating_add(skip);
    heap.read_in(block, skip)
}

/// Only this copy is used, so nothing can change between a check and a use.
///
/// # Safety
/// The `size` bytes of the message's block must be mapped at `address`.
#[inline]
unsafe fn copy_manifest_at(message: &Block, address: usize, size: u64) -> Result<ManifestBytes> {
    let manifest_at = message.view::<MessageView>().manifest_at.get();
    let room = size.saturating_sub(manifest_at);
    if !message.is(MESSAGE) || room < size_of::<Counts>() as u64 {
        return Err(malformed());
    }
    let start = (address + manifest_at as usize) as *const u8;
    // SAFETY: the source is inside the block, any bytes are `Counts`, and the vector has the room.
    unsafe {
        let len = start.cast::<Counts>().read_unaligned().len;
        if len > room {
            return Err(malformed());
        }
        let mut manifest = ManifestBytes::with_capacity(len as usize);
        start.copy_to_nonoverlapping(manifest.as_mut_ptr(), len as usize);
        manifest.set_len(len as usize);
        Ok(manifest)
    }
}

#[inline]
pub(crate) fn copy_manifest(message: &Hold) -> Result<ManifestBytes> {
    // SAFETY: a block is mapped while it is held.
    unsafe { copy_manifest_at(message.block(), message.address()?, message.size()) }
}

/// The same for a message that the caller keeps with no hold.
#[inline]
fn copy_kept_manifest(heap: &Heap, message: &Block) -> Result<ManifestBytes> {
    let extent = heap.extent(message)?;
    let size = extent.end - extent.start;
    // SAFETY: it is borrowed until the end of the statement.
    unsafe { copy_manifest_at(message, heap.borrow(extent)?.address, size) }
}

/// Opens a message that `keeper` keeps, with no lock and no hold. All its tensors must be copies in
/// the heap's own memory, and each may then keep `keeper`.
pub(crate) fn open_kept(
    heap: &Arc<Heap>,
    message: u32,
    keeper: &Arc<impl Any + Send + Sync>,
) -> Result<Contents> {
    let privately = |index: u32, len: Option<u64>| {
        let extent = heap.extent(heap.block(index)?)?;
        let end = len.map_or(extent.end, |len| extent.end.min(extent.start.saturating_add(len)));
        Memory::privately(heap, arena_of_block(index), extent.start..end, || keeper.clone())
    };
    let inline = heap.block(message)?.view::<MessageView>().manifest_at.get();
    let open = |part| match part {
        Part::Inline => privately(message, Some(inline)).map(Arc::new),
        Part::Copied { attachment } => {
            let record = heap.attachment_of(message, attachment)?.ok_or_else(malformed)?;
            privately(record.block.get(), None).map(Arc::new)
        }
        Part::Nowhere(uuid) => nowhere(uuid),
        Part::Shared { .. } | Part::Foreign { .. } => Err(malformed()),
    };
    Contents::new(copy_kept_manifest(heap, heap.block(message)?)?, false, |_| Ok(()), open)
}

/// The memory of a tensor without elements.
pub(crate) fn nowhere(uuid: Option<[u8; 16]>) -> Result<Arc<Memory>> {
    let gpu = uuid.map(Gpu::with_uuid).transpose()?;
    Ok(Arc::new(Memory::nothing(gpu.map_or(Device::Cpu, |gpu| Device::Cuda(gpu.index)))))
}

/// A fence of the message that its sender's stream has not reached. Damage is left for `open` to
/// report, since a message that can never be taken would block its queue.
pub(crate) fn pending_fence(heap: &Heap, message: u32) -> Result<Option<Fence>> {
    let at = |index: u32| size_of::<Counts>() as u64 + u64::from(index) * size_of::<Fence>() as u64;
    let look = || {
        if heap.block(message)?.view::<MessageView>().fences.get() == 0 {
            return Ok(None);
        }
        let count = peek::<Counts>(heap, message, 0)?.fences;
        first_pending(heap, (0..count).map(|index| peek(heap, message, at(index))))
    };
    match look() {
        Err(Error::Corrupt(_)) => Ok(None),
        other => other,
    }
}

/// [`Delivery::await_streams`] for a message that the caller keeps.
pub(crate) fn await_streams_of(heap: &Heap, message: u32, deadline: &Deadline<'_>) -> Result<bool> {
    await_fences(heap, || pending_fence(heap, message), deadline)
}

impl Delivery {
    #[inline]
    pub(crate) fn new(head: Hold, header: Header, audience: Audience) -> Self {
        Self { head, header, taken: Vec::new(), audience, backlog: None }
    }

    /// Waits until the sender's streams have reached the message, or never will. False on timeout.
    pub(crate) fn await_streams(&self, deadline: &Deadline<'_>) -> Result<bool> {
        await_streams_of(self.head.heap(), self.head.index(), deadline)
    }

    /// The same for as long as it takes, and an error if they never will.
    pub(crate) fn await_success(&self, deadline: &Deadline<'_>) -> Result<()> {
        let heap = self.head.heap();
        self.await_streams(&deadline.without_limit())?;
        check_fences(heap, &Parsed::new(&copy_manifest(&self.head)?)?.fences)
    }

    /// Checks the message and maps its tensors.
    #[inline]
    pub fn open(&mut self, deadline: &Deadline<'_>) -> Result<Contents> {
        let Self { head, header, taken, audience, backlog } = self;
        if header.is_lost {
            return Err(never_written());
        }
        let is_alone =
            !std::mem::replace(&mut header.was_opened, true) && *audience == Audience::OneReceiver;
        let readers = if is_alone { Readers::One } else { Readers::many_of(head) };
        let protection = match audience {
            Audience::OneReceiver | Audience::Several => Protection::ReadWrite,
            Audience::Stored | Audience::Everybody => Protection::ReadOnly,
        };
        let mut opening =
            Opening { head, taken, readers, protection, backlog: backlog.as_ref(), deadline };
        let mut contents = Contents::new(
            copy_manifest(head)?,
            *audience == Audience::Everybody,
            |fences| check_fences(head.heap(), fences),
            |part| opening.part(part),
        )?;
        if *audience == Audience::Stored {
            contents.tensors.iter_mut().for_each(|it| it.is_published = it.device() != Device::Cpu);
        }
        Ok(contents)
    }

    /// Makes the message whole again, and returns a hold on it that a channel can own.
    pub(crate) fn close(&mut self, deadline: &Deadline<'_>) -> Result<Hold> {
        while let Some((place, hold)) = self.taken.last() {
            self.head.attach_blocks(&[(*place, hold.index())], deadline)?;
            self.taken.pop();
        }
        self.head.duplicate(deadline)
    }
}

struct Opening<'a> {
    head: &'a Hold,
    taken: &'a mut Vec<(u32, Hold)>,
    readers: Readers,
    /// Of its copies on a device.
    protection: Protection,
    backlog: Option<&'a Arc<Backlog>>,
    deadline: &'a Deadline<'a>,
}

impl Opening<'_> {
    #[inline]
    fn part(&mut self, part: Part) -> Result<Arc<Memory>> {
        let (deadline, backlog) = (self.deadline, self.backlog);
        let shared = |hold, len| {
            Ok(Memory::open(hold, deadline)?.counted_in(backlog).cut_to(len)?.into_shared())
        };
        match part {
            Part::Inline => {
                let len = self.head.block().view::<MessageView>().manifest_at.get();
                // One pass through the gate, for the three locks that follow.
                let _gate = matches!(self.readers, Readers::One).then(Gate::enter);
                Memory::received(self.head.clone(), len, &mut self.readers).map(Arc::new)
            }
            Part::Copied { attachment } => {
                let hold = self.attachment(attachment)?;
                Ok(Arc::new(
                    Memory::open_copy(hold, &mut self.readers, self.protection, deadline)?
                        .counted_in(backlog),
                ))
            }
            Part::Shared { attachment, len } => shared(self.attachment(attachment)?, len),
            Part::Foreign { attachment, len, block } => {
                shared(bridge::cross(&self.attachment(attachment)?, BlockId(block), deadline)?, len)
            }
            Part::Nowhere(uuid) => nowhere(uuid),
        }
    }

    /// A hold on an attachment. A message's only holder takes the message's own, which needs no lock.
    fn attachment(&mut self, place: u32) -> Result<Hold> {
        let (head, found) = (self.head, self.taken.binary_search_by_key(&place, |taken| taken.0));
        let at = match found {
            Ok(at) => return Ok(self.taken[at].1.clone()),
            Err(at) => at,
        };
        let block = head.heap().block(head.attached(place)?.ok_or_else(malformed)?.block.get())?;
        let is_alone = matches!(self.readers, Readers::One) && head.block().refs.get() == 1;
        // An exiting lender saves the loans that messages hold, so one stays there until it is open.
        if !is_alone || block.is(LOAN) {
            return head.hold_attached(place, self.deadline)?.ok_or_else(malformed);
        }
        let _gate = Gate::enter();
        let hold = head.take_attached(place)?.ok_or_else(malformed)?;
        self.taken.insert(at, (place, hold.clone()));
        Ok(hold)
    }
}
