//! A message's format: `[Counts][fences][parts][tensors][body]`.
//!
//! It stands in the message's block, after its attachments or inline tensors. A part is a range of
//! memory. It names its block by its place among the message's attachments, so a message can
//! reach nothing that it does not hold. A tensor is an `Entry`, then its shape and its strides.

use std::borrow::Borrow;

use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::body::{Reader, malformed};
use crate::cuda::fence::Fence;
use crate::error::Result;
use crate::tensor::dtype::DType;
use crate::tensor::layout::{Dims, Layout, MAX_DIMENSIONS};
use crate::tensor::view::TypeTag;

/// The most tensors in one message.
pub(crate) const MAX_TENSORS: usize = 1 << 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Counts {
    /// Of the whole manifest.
    pub(crate) len: u64,
    pub(crate) fences: u32,
    pub(crate) parts: u32,
    pub(crate) tensors: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    /// The message's own block, before the manifest.
    Inline,
    Copied {
        attachment: u32,
    },
    Shared {
        attachment: u32,
        len: u64,
    },
    /// A shared block of another heap, reached through the attached bridge.
    Foreign {
        attachment: u32,
        len: u64,
        block: u64,
    },
    /// Where tensors without elements are: the host, or the device with this UUID.
    Nowhere(Option<[u8; 16]>),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PartRecord {
    kind: u32,
    attachment: u32,
    words: [u64; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    offset: u64,
    part: u32,
    dtype: DType,
    framework: u8,
    flags: u8,
    _padding: u16,
    dimensions: u32,
}

/// Where one tensor of a message lies.
pub(crate) struct Located<L> {
    pub(crate) part: usize,
    pub(crate) offset: u64,
    pub(crate) dtype: DType,
    pub(crate) type_tag: TypeTag,
    pub(crate) layout: L,
}

/// Writes manifests to a block.
pub(crate) struct Writer<'a>(pub(crate) &'a mut [u8]);

/// The bytes of a manifest with this many fences and parts, these layouts and this body.
pub(crate) fn len<'a>(
    fences: usize,
    parts: usize,
    layouts: impl Iterator<Item = &'a Layout>,
    body: &[u8],
) -> u64 {
    let tensors: usize = layouts.map(|layout| ENTRY_BYTES + 16 * layout.shape().len()).sum();
    (size_of::<Counts>()
        + fences * size_of::<Fence>()
        + parts * size_of::<PartRecord>()
        + tensors
        + body.len()) as u64
}

const ENTRY_BYTES: usize = size_of::<Entry>();

impl Writer<'_> {
    #[inline]
    pub(crate) fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) {
        let (here, rest) = std::mem::take(&mut self.0).split_at_mut(size_of_val(value));
        here.copy_from_slice(value.as_bytes());
        self.0 = rest;
    }

    pub(crate) fn part(&mut self, part: Part) {
        let (kind, attachment, words) = match part {
            Part::Inline => (0, 0, [0; 2]),
            Part::Copied { attachment } => (1, attachment, [0; 2]),
            Part::Shared { attachment, len } => (2, attachment, [len, 0]),
            Part::Foreign { attachment, len, block } => (3, attachment, [len, block]),
            Part::Nowhere(None) => (4, 0, [0; 2]),
            Part::Nowhere(Some(uuid)) => (5, 0, zerocopy::transmute!(uuid)),
        };
        self.put(&PartRecord { kind, attachment, words });
    }

    pub(crate) fn tensor(&mut self, tensor: &Located<impl Borrow<Layout>>) {
        let (&Located { offset, dtype, .. }, TypeTag { framework, flags }) =
            (tensor, tensor.type_tag);
        let layout = tensor.layout.borrow();
        let (part, dimensions) = (tensor.part as u32, layout.shape().len() as u32);
        self.put(&Entry { offset, part, dtype, framework, flags, _padding: 0, dimensions });
        self.put(layout.shape());
        self.put(layout.strides());
    }
}

/// A manifest that has been checked against itself, though not yet against any memory.
#[derive(Default)]
pub(crate) struct Parsed<'a> {
    pub(crate) fences: SmallVec<[Fence; 1]>,
    pub(crate) parts: SmallVec<[Part; 2]>,
    pub(crate) tensors: SmallVec<[Located<Layout>; 1]>,
    pub(crate) body: &'a [u8],
}

impl<'a> Parsed<'a> {
    /// Allocates in proportion to the bytes given, whatever they claim.
    pub(crate) fn new(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Reader(bytes);
        let counts = reader.read::<Counts>()?;
        let mut parsed = Self::default();
        for _ in 0..counts.fences {
            parsed.fences.push(reader.read()?);
        }
        for _ in 0..counts.parts {
            let PartRecord { kind, attachment, words: words @ [len, block] } = reader.read()?;
            parsed.parts.push(match kind {
                0 => Part::Inline,
                1 => Part::Copied { attachment },
                2 => Part::Shared { attachment, len },
                3 => Part::Foreign { attachment, len, block },
                4 => Part::Nowhere(None),
                5 => Part::Nowhere(Some(zerocopy::transmute!(words))),
                _ => return Err(malformed()),
            });
        }
        parsed.tensors.reserve((counts.tensors as usize).min(reader.0.len() / ENTRY_BYTES));
        for _ in 0..counts.tensors {
            let Entry { offset, part, dtype, framework, flags, dimensions, .. } = reader.read()?;
            if part >= counts.parts || dimensions as usize > MAX_DIMENSIONS {
                return Err(malformed());
            }
            let mut dims = || (0..dimensions).map(|_| reader.read()).collect::<Result<Dims>>();
            let (shape, strides, (code, bits, lanes)) = (dims()?, dims()?, dtype.to_dlpack());
            let layout = DType::from_dlpack(code, bits, lanes)
                .and_then(|dtype| Layout::new(&shape, &strides, dtype.size()))
                .map_err(|_| malformed())?;
            let type_tag = TypeTag { framework, flags };
            parsed.tensors.push(Located { part: part as usize, offset, dtype, type_tag, layout });
        }
        parsed.body = reader.0;
        Ok(parsed)
    }
}
