//! Packing items into a frozen container, one at a time.
//!
//! Nobody else has the segments until the end, so a death leaves only blocks that the dead one holds.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::format::{ALIGN, MAX_ITEMS, MAX_SEGMENTS, RecordStart, Root};
use super::reading::{Frozen, StoredKey, bytes};
use crate::deadline::Deadline;
use crate::error::{During, Error, Result};
use crate::heap::kind::Kind;
use crate::heap::{Heap, LARGE_BLOCK, registry};
use crate::message::body::{Reader, Token, malformed};
use crate::message::manifest::{self, Counts, Located, Part, Writer};
use crate::message::seal::Draft;
use crate::sys;
use crate::tensor::memory::{Device, Memory};
use crate::tensor::plan::Plan;
use crate::tensor::view::TypeTag;

const SMALLEST_SEGMENT: u64 = 64 << 10;
/// Each reader makes an object of each word that it meets, and keeps that.
const MAX_WORDS: usize = 4096;
const LONGEST_WORD: usize = 64;
/// Text becomes a word once it has occurred this often, among the last `MAX_CANDIDATES` or so texts.
const WORD_AFTER: u8 = 8;
const MAX_CANDIDATES: usize = 1 << 14;

/// Short texts that many items have, such as the keys of records.
#[derive(Default)]
struct Words {
    numbers: HashMap<Box<[u8]>, usize>,
    candidates: HashMap<Box<[u8]>, u8>,
}

impl Words {
    fn token_for<'a>(&mut self, text: &'a [u8]) -> Token<'a> {
        if text.len() > LONGEST_WORD {
            return Token::Str(text);
        }
        if let Some(&number) = self.numbers.get(text) {
            return Token::Word(number);
        }
        if self.numbers.len() < MAX_WORDS {
            if self.candidates.len() >= MAX_CANDIDATES {
                self.candidates.clear();
            }
            let count = self.candidates.entry(text.into()).or_default();
            *count += 1;
            if *count == WORD_AFTER {
                self.numbers.insert(text.into(), self.numbers.len());
            }
        }
        Token::Str(text)
    }

    fn shorten(&mut self, body: &[u8], shorter: &mut Vec<u8>) -> Result<()> {
        let mut body = Reader(body);
        while !body.0.is_empty() {
            match body.token()? {
                Token::Str(text) => self.token_for(text).write(shorter),
                other => other.write(shorter),
            }
        }
        Ok(())
    }
}

/// The segment that records go to.
struct Open {
    number: usize,
    memory: Memory,
    used: usize,
}

/// A frozen container in the making. After an error it has the items that it had before.
pub struct Freezer {
    heap: Arc<Heap>,
    is_map: bool,
    /// The root's and the open one's are still missing.
    segments: Vec<Option<Arc<Memory>>>,
    /// The number of each segment that is another container's, by its address.
    borrowed: HashMap<usize, usize>,
    open: Option<Open>,
    /// The bytes of its own segments that are complete.
    total: u64,
    places: Vec<RecordStart>,
    words: Words,
    scratch: Vec<u8>,
}

/// Copies `data` to `offset` of memory that nobody else has yet.
fn write(memory: &Memory, offset: usize, data: &[u8]) {
    assert!(offset + data.len() <= memory.size() as usize);
    // SAFETY: it is host memory of that size, and no reference to that part is alive.
    unsafe { ((memory.address() + offset) as *mut u8).copy_from(data.as_ptr(), data.len()) };
}

impl Freezer {
    /// Starts a list, or a map, in this process's home heap.
    pub fn new(is_map: bool) -> Result<Self> {
        let (borrowed, open, total, places, words, scratch) = Default::default();
        let (heap, segments) = (registry::home_to_share()?, vec![None]);
        Ok(Self { heap, is_map, segments, borrowed, open, total, places, words, scratch })
    }

    fn allocate(&self, size: usize, deadline: &Deadline<'_>) -> Result<Memory> {
        Memory::in_heap(self.heap.allocate_one(size as u64, Kind::DATA, deadline)?)
    }

    fn add_segment(&mut self, memory: Option<Arc<Memory>>) -> Result<usize> {
        if self.segments.len() == MAX_SEGMENTS {
            return Err(Error::Invalid(
                "too many frozen containers are inside this one: freeze their items instead".into(),
            ));
        }
        self.segments.push(memory);
        Ok(self.segments.len() - 1)
    }

    /// Ends the open segment. One with much room left moves to a block of its size, if one is to be had.
    fn close(&mut self, deadline: &Deadline<'_>) -> Result<()> {
        let Some(Open { number, mut memory, used }) = self.open.take() else { return Ok(()) };
        if memory.size() as usize - used > used / 32
            && self.heap.can_spare(used as u64)
            && let Ok(fitting) = self.allocate(used, &deadline.without_waiting())
        {
            deadline.detach(|| write(&fitting, 0, &bytes(&memory)[..used]));
            memory = fitting;
        }
        self.total += memory.size();
        self.segments[number] = Some(memory.cut_to(used.max(1) as u64)?.into_shared());
        Ok(())
    }

    /// Ensures that the open segment has room for `need` bytes. Segments grow with the container, so
    /// that they are few, and the last one's spare room is small beside the whole.
    fn make_room(&mut self, need: usize, deadline: &Deadline<'_>) -> Result<&mut Open> {
        if self.open.as_ref().is_none_or(|open| open.used + need > open.memory.size() as usize) {
            self.close(deadline)?;
            let spare = self.heap.room();
            let generous = self.total.min(2 * LARGE_BLOCK).max(self.total / 16).min(spare / 8);
            let generous = generous.max(SMALLEST_SEGMENT) as usize;
            let memory = self.allocate(need * (generous / need).max(1), deadline)?;
            self.open = Some(Open { number: self.add_segment(None)?, memory, used: 0 });
        }
        Ok(self.open.as_mut().expect("it was just made"))
    }

    fn append(&mut self, record: &[u8], deadline: &Deadline<'_>) -> Result<RecordStart> {
        let open = self.make_room(record.len(), deadline)?;
        write(&open.memory, open.used, record);
        open.used += record.len();
        Ok(RecordStart::new(open.number, open.used - record.len(), false))
    }

    /// Adds an item, whose tensors must be on the host. It has a key if this is a map.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn push(
        &mut self,
        key: Option<&StoredKey<'_>>,
        draft: &Draft<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        assert_eq!(key.is_some(), self.is_map);
        if self.places.len() == MAX_ITEMS {
            return Err(Error::Invalid(format!(
                "a frozen container has at most {MAX_ITEMS} items: make several"
            )));
        }
        let mut record = std::mem::take(&mut self.scratch);
        record.clear();
        if let Some(key) = key {
            Token::Bytes(key.key).write(&mut record);
            key.pickle.map_or(Token::None, Token::Pickle).write(&mut record);
        }
        let place = if draft.views.is_empty() {
            self.words.shorten(draft.body, &mut record)?;
            self.append(&record, deadline)?
        } else {
            // SAFETY: the caller's.
            unsafe { self.append_with_tensors(&mut record, draft, deadline)? }
        };
        self.places.push(place);
        self.scratch = record;
        Ok(())
    }

    /// The part for a segment of a container that is inside an item.
    fn borrow(&mut self, memory: Arc<Memory>) -> Result<Part> {
        let (address, len) = (memory.address(), memory.size());
        let number = match self.borrowed.get(&address) {
            Some(&number) => number,
            None => self.add_segment(Some(memory))?,
        };
        self.borrowed.insert(address, number);
        Ok(Part::Shared { attachment: number as u32, len })
    }

    /// # Safety
    /// That of [`push`](Self::push).
    unsafe fn append_with_tensors(
        &mut self,
        record: &mut Vec<u8>,
        draft: &Draft<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<RecordStart> {
        let (views, mut body, mut parts) = (draft.views, Vec::new(), vec![Part::Inline]);
        self.words.shorten(draft.body, &mut body)?;
        let (mut located, mut to_copy) = (Vec::new(), Vec::new());
        for (index, view) in views.iter().enumerate() {
            let (mut part, mut type_tag) = (parts.len(), view.type_tag);
            if view.device != Device::Cpu {
                return Err(Error::Invalid(
                    "a frozen container lies in host memory: copy the tensor there, or use a Store"
                        .into(),
                ));
            } else if view.is_frozen() {
                parts.push(self.borrow(view.shared_memory().ok_or_else(malformed)?)?);
            } else if view.layout.is_empty() {
                parts.push(Part::Nowhere(None));
            } else {
                to_copy.push(index);
                part = 0;
            }
            type_tag.flags &= if view.is_frozen() { !0 } else { !TypeTag::READ_ONLY };
            let (dtype, layout) = (view.dtype, view.layout.clone());
            located.push(Located { part, offset: 0, dtype, type_tag, layout });
        }
        let (mut plan, mut size) = (Plan::new(views, &mut to_copy), 0usize);
        for span in &mut plan.spans {
            span.target = size.next_multiple_of(ALIGN);
            size = span.target.saturating_add(span.size as usize).min(1 << 60);
        }
        for placed in &plan.placements {
            located[placed.view].offset = plan.spans[placed.span].target as u64 + placed.offset;
            located[placed.view].layout = plan.layout(placed, views).clone();
        }
        let len = manifest::len(0, parts.len(), views.iter().map(|view| &view.layout), &body);
        let mut manifest = vec![0; len as usize];
        let (mut writer, tensors) = (Writer(&mut manifest), located.len() as u64);
        writer.put(&Counts { len, fences: 0, parts: parts.len() as u32, tensors });
        parts.iter().for_each(|&part| writer.part(part));
        located.iter().for_each(|tensor| writer.tensor(tensor));
        writer.put(&*body);
        Token::Bytes(&manifest).write(record);
        Token::Int(size as i64).write(record);

        let open = self.make_room(record.len() + ALIGN + size, deadline)?;
        let (start, data) = (open.used, (open.used + record.len()).next_multiple_of(ALIGN));
        write(&open.memory, start, record);
        plan.spans.iter_mut().for_each(|span| span.target += open.memory.address() + data);
        // SAFETY: the caller's. The targets are in the room that was just made.
        draft.sources.while_readable(&mut || unsafe { plan.execute(views, deadline) })?;
        open.used = data + size;
        Ok(RecordStart::new(open.number, start, true))
    }

    /// The hash table of a map.
    fn slots(&self, root: &Root) -> Result<Vec<u32>> {
        let key_at = |place: RecordStart| {
            let segment = self.segments[place.segment()].as_ref().expect("all are closed");
            StoredKey::read(&mut Reader(&bytes(segment)[place.offset()..])).map(|stored| stored.key)
        };
        let mut slots = vec![0; root.slots as usize];
        for number in (0..root.items).filter(|_| self.is_map) {
            let key = key_at(self.places[number as usize])?;
            for slot in root.probes(key) {
                if slots[slot] == 0 {
                    slots[slot] = number + 1;
                    break;
                }
                if key_at(self.places[slots[slot] as usize - 1])? == key {
                    return Err(Error::Invalid(format!(
                        "items {} and {number} have the same key: give each its own",
                        slots[slot] - 1
                    )));
                }
            }
        }
        Ok(slots)
    }

    /// Writes the root.
    pub fn finish(mut self, deadline: &Deadline<'_>) -> Result<Frozen> {
        let (items, mut words) =
            (self.places.len() as u32, Vec::from_iter(self.words.numbers.drain()));
        words.sort_unstable_by_key(|&(_, number)| number);
        for (text, _) in &words {
            let mut record = Vec::new();
            Token::Str(text).write(&mut record);
            let place = self.append(&record, deadline)?;
            self.places.push(place);
        }
        self.close(deadline)?;
        let slots = if self.is_map { items + items / 4 * 3 + 1 } else { 0 };
        let seed = sys::random().during("draw a random number")? as u32;
        let root = Root { items, words: words.len() as u32, slots, seed };
        let slots = deadline.detach(|| self.slots(&root))?;
        let memory = self.allocate(root.size(), deadline)?.cut_to(root.size() as u64)?;
        write(&memory, 0, root.as_bytes());
        write(&memory, root.place_at(0), self.places.as_bytes());
        write(&memory, root.slot_at(0), slots.as_bytes());
        self.segments[0] = Some(memory.into_shared());
        Frozen::new(self.segments.into_iter().flatten().collect())
    }
}
