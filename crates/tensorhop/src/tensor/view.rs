//! A description of somebody else's tensor, on its way into a message.
#![allow(missing_docs)]

use std::ops::Range;
use std::sync::Arc;

use super::dtype::DType;
use super::layout::Layout;
use super::memory::{Device, Memory};
use crate::cuda::Keepalive;
use crate::cuda::stream::Stream;
use crate::error::Result;

/// What a binding needs to rebuild the sender's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TypeTag {
    /// 0 leaves the choice to the receiver.
    pub framework: u8,
    /// The constants below, and any of the binding's own.
    pub flags: u8,
}

impl TypeTag {
    /// The tensor's owner does not let it be written.
    pub const READ_ONLY: u8 = 1;

    /// It is a part of a frozen container. Nobody writes it, so even a snapshot need not copy it.
    pub const FROZEN: u8 = 4;

    pub fn new(framework: u8, is_read_only: bool) -> Self {
        Self { framework, flags: if is_read_only { Self::READ_ONLY } else { 0 } }
    }
}

/// A tensor that tensorhop does not own.
#[derive(Clone, Debug)]
pub struct View {
    /// Of the first element.
    pub address: usize,
    pub dtype: DType,
    pub layout: Layout,
    pub device: Device,
    /// For CUDA, the stream whose queued work the receiver must see.
    pub stream: Stream,
    /// The type that it should arrive as.
    pub type_tag: TypeTag,
    /// Whether it arrives as pickle would bring it: copied even if it lies in shared memory, apart
    /// from any view that overlaps it, and [with that layout](Layout::as_pickled).
    pub by_value: bool,
}

impl View {
    /// One on its device's default stream, that goes by reference if it can.
    #[inline]
    pub fn new(address: usize, dtype: DType, layout: Layout, device: Device, tag: TypeTag) -> Self {
        let stream = Stream::default();
        Self { address, dtype, layout, device, stream, type_tag: tag, by_value: false }
    }

    /// The addresses that it reaches.
    pub fn range(&self) -> Range<usize> {
        let extent = self.layout.extent();
        let at = |distance| self.address.wrapping_add_signed(distance as isize);
        at(extent.start)..at(extent.end)
    }

    /// Whether it is [a part of a frozen container](TypeTag::FROZEN).
    pub fn is_frozen(&self) -> bool {
        self.type_tag.flags & TypeTag::FROZEN != 0
    }

    /// The shared memory that it lies in, if it does.
    pub fn shared_memory(&self) -> Option<Arc<Memory>> {
        if self.layout.is_empty() { None } else { Memory::containing(self.range()) }
    }
}

/// Keeps views readable. Any code may run during the waits before a copy, and take a
/// view's memory away, so nothing is read before `while_readable` has vouched for it.
pub trait Sources {
    /// Calls `copy`, during which every view must stay readable. If one no longer is, it fails
    /// instead.
    fn while_readable(&self, copy: &mut dyn FnMut() -> Result<()>) -> Result<()>;
    /// Something that keeps the CUDA views' memory allocated, for copies that are still queued.
    fn keep(&self) -> Keepalive;
}
