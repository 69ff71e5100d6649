//! Reading a frozen container. That writes nothing which another process reads.
#![allow(unsafe_code)]

use std::sync::Arc;

use zerocopy::FromBytes;

use super::format::{ALIGN, RecordStart, Root};
use crate::error::{Error, Result};
use crate::heap::layout::arena_of_block;
use crate::heap::usage::Summary;
use crate::message::body::{Reader, Token, malformed};
use crate::message::manifest::Part;
use crate::message::open::{self, Contents};
use crate::sys;
use crate::tensor::dtype::DType;
use crate::tensor::handle::Tensor;
use crate::tensor::layout::Layout;
use crate::tensor::memory::Memory;
use crate::tensor::view::TypeTag;

/// A frozen container, whose items are in any form.
pub struct Frozen {
    segments: Vec<Tensor>,
    root: Root,
}

pub enum Item<'a> {
    /// A body, and whatever follows it.
    Plain(Reader<'a>),
    /// Its tensors are private memory.
    WithTensors(Box<Contents>),
}

/// A key of a map.
pub struct StoredKey<'a> {
    /// What it is found by.
    pub key: &'a [u8],
    /// The key itself, if its type says more than that.
    pub pickle: Option<&'a [u8]>,
}

/// The bytes of a segment.
pub(super) fn bytes(memory: &Memory) -> &[u8] {
    // SAFETY: it is host memory, which is mapped for as long as it lives, and is written no more.
    unsafe { std::slice::from_raw_parts(memory.address() as *const u8, memory.size() as usize) }
}

impl<'a> StoredKey<'a> {
    pub(super) fn read(record: &mut Reader<'a>) -> Result<Self> {
        match (record.token()?, record.token()?) {
            (Token::Bytes(key), Token::None) => Ok(Self { key, pickle: None }),
            (Token::Bytes(key), Token::Pickle(pickle)) => Ok(Self { key, pickle: Some(pickle) }),
            _ => Err(malformed()),
        }
    }
}

impl Frozen {
    pub fn new(memories: Vec<Arc<Memory>>) -> Result<Self> {
        let whole = |memory: Arc<Memory>| {
            if !memory.is_shared() || memory.lease().is_some() {
                return Err(malformed());
            }
            let layout = Layout::contiguous(&[memory.size() as i64], 1)?;
            let type_tag = TypeTag { framework: 0, flags: TypeTag::READ_ONLY | TypeTag::FROZEN };
            Tensor::new(memory, 0, DType::U8, layout, type_tag)
        };
        let segments: Vec<_> = memories.into_iter().map(whole).collect::<Result<_>>()?;
        let first = &segments.first().ok_or_else(malformed)?.memory;
        let root: Root = Reader(bytes(first)).read()?;
        let hold = first.hold().filter(|_| root.size() as u64 <= first.size());
        let summary = hold.ok_or_else(malformed)?.block().view::<Summary>();
        summary.set(root.items.into(), segments.iter().map(|it| it.memory.size()).sum());
        Ok(Self { segments, root })
    }

    /// Whether the container whose first segment this is has keys.
    pub fn is_root_of_map(root: &Memory) -> Result<bool> {
        let root = Some(root).filter(|root| root.lease().is_none()).ok_or_else(malformed)?;
        Ok(Reader(bytes(root)).read::<Root>()?.slots != 0)
    }

    /// What has to reach another process for it to have the container.
    pub fn segments(&self) -> &[Tensor] {
        &self.segments
    }

    pub fn count(&self) -> usize {
        self.root.items as usize
    }

    /// The number of [words](Token::Word).
    pub fn word_count(&self) -> usize {
        self.root.words as usize
    }

    pub fn is_map(&self) -> bool {
        self.root.slots != 0
    }

    #[inline]
    fn in_root<T: FromBytes>(&self, offset: usize) -> Result<T> {
        Reader(bytes(&self.segments[0].memory).get(offset..).ok_or_else(malformed)?).read()
    }

    #[inline]
    fn record(&self, number: usize) -> Result<(RecordStart, Reader<'_>)> {
        let place: RecordStart = self.in_root(self.root.place_at(number))?;
        let segment = self.segments.get(place.segment()).ok_or_else(malformed)?;
        Ok((place, Reader(bytes(&segment.memory).get(place.offset()..).ok_or_else(malformed)?)))
    }

    /// The text of a [word](Token::Word), not yet checked.
    pub fn word(&self, index: usize) -> Result<&[u8]> {
        match self.record(self.count() + index.min(self.word_count()))?.1.token()? {
            Token::Str(text) if index < self.word_count() => Ok(text),
            _ => Err(malformed()),
        }
    }

    pub fn key(&self, number: usize) -> Result<StoredKey<'_>> {
        StoredKey::read(&mut self.record(number)?.1)
    }

    /// The number of the item that has this key.
    pub fn find(&self, key: &[u8]) -> Result<Option<usize>> {
        for slot in self.root.probes(key) {
            let occupant: u32 = self.in_root(self.root.slot_at(slot))?;
            let Some(number) = (occupant as usize).checked_sub(1) else { break };
            if self.key(number)?.key == key {
                return Ok(Some(number));
            }
        }
        Ok(None)
    }

    /// The item with a number below [`count`](Self::count).
    #[inline]
    pub fn item(&self, number: usize) -> Result<Item<'_>> {
        let (place, mut record) = self.record(number)?;
        // Most records span a few cache lines, which would otherwise be missed one after the other.
        (1..3).for_each(|line| sys::prefetch(record.0.as_ptr() as usize + 64 * line, false));
        if self.is_map() {
            StoredKey::read(&mut record)?;
        }
        if !place.has_tensors() {
            return Ok(Item::Plain(record));
        }
        self.open(&self.segments[place.segment()].memory, record)
            .map(|it| Item::WithTensors(it.into()))
    }

    fn open(&self, segment: &Arc<Memory>, mut record: Reader<'_>) -> Result<Contents> {
        let (Token::Bytes(manifest), Token::Int(len)) = (record.token()?, record.token()?) else {
            return Err(malformed());
        };
        let start = (bytes(segment).len() - record.0.len()).next_multiple_of(ALIGN) as u64;
        let (data, hold) = (start..start.saturating_add(len as u64), segment.hold());
        let hold = hold.filter(|_| data.end <= segment.size()).ok_or_else(malformed)?;
        let open = |part| match part {
            Part::Inline => {
                let (arena, keeper) = (arena_of_block(hold.index()), || segment.clone() as _);
                let bytes = hold.offset() + data.start..hold.offset() + data.end;
                Memory::privately(hold.heap(), arena, bytes, keeper).map(Arc::new)
            }
            Part::Shared { attachment, .. } => {
                Ok(self.segments.get(attachment as usize).ok_or_else(malformed)?.memory.clone())
            }
            Part::Nowhere(uuid) => open::nowhere(uuid),
            _ => Err(Error::Corrupt("a frozen item is malformed")),
        };
        Contents::new(manifest.into(), false, |_| Ok(()), open)
    }
}
