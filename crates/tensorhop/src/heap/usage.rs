//! Who holds how much of a heap. It takes no lock and writes nothing, so its figures may be a moment
//! out of step with one another.
#![allow(unsafe_code)]

use std::collections::HashMap;

use super::kind::{HAS_LABEL, IS_DEVICE_MEMORY, IS_PAYLOAD, Kind, OWNS_TICKETS};
use super::layout::{
    BLOCK_BITS, Block, DeviceMemory, HoldList, IS_MEMBER, MAX_ARENAS, arena_of_block,
};
use super::tables::Tables;
use crate::error::{Result, bytes};
use crate::shm::fields::{Shared, U32, U64};

const NAME_BYTES: usize = 104;

/// What a block with a list says of itself, to a reader that does not know its kind. It follows the list.
#[repr(C)]
pub(crate) struct Label {
    /// Such as "queue" and "messages".
    noun: [U64; 2],
    item_noun: [U64; 1],
    /// Where the number of its items is in its body.
    count_at: U32,
    name_len: U32,
    name: [U64; NAME_BYTES / 8],
}

/// The view of a block of data that is the first of a frozen container's.
#[repr(C)]
pub(crate) struct Summary {
    /// With `IS_FROZEN`.
    items: U64,
    bytes: U64,
}

const IS_FROZEN: u64 = 1 << 63;

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Label {}
// SAFETY: the same.
unsafe impl Shared for Summary {}

impl Label {
    pub(crate) fn init(&self, noun: &str, item_noun: &str, count_at: usize) {
        U64::store_text(&self.noun, noun);
        U64::store_text(&self.item_noun, item_noun);
        self.count_at.init(count_at as u32);
    }

    /// Of a long one, it keeps the end.
    pub(crate) fn set_name(&self, name: &str) {
        let shown = &name.as_bytes()[name.len().saturating_sub(NAME_BYTES)..];
        U64::store_bytes(&self.name, shown);
        self.name_len.init(shown.len() as u32);
    }

    pub(crate) fn name(&self) -> Option<String> {
        let name = U64::load_bytes::<NAME_BYTES>(&self.name);
        let name = &name[..NAME_BYTES.min(self.name_len.get() as usize)];
        (!name.is_empty()).then(|| String::from_utf8_lossy(name).into_owned())
    }

    fn describe(tables: &Tables, index: u32, block: &Block) -> Result<String> {
        let label = tables.body_at::<Self>(block, size_of::<HoldList>() as u64)?;
        let count = tables.body_at::<U32>(block, label.count_at.get().into())?.get();
        let name = label.name().map_or(short_id(index).to_string(), |name| format!("{name:?}"));
        let (noun, items) = (U64::load_text(&label.noun), U64::load_text(&label.item_noun));
        Ok(format!("{noun} {name} with {count} {items}"))
    }
}

impl Summary {
    pub(crate) fn set(&self, items: u64, bytes: u64) {
        self.bytes.init(bytes);
        self.items.init(items | IS_FROZEN);
    }

    /// The items and the bytes, if the block has a summary.
    pub(crate) fn of(block: &Block) -> Option<(u32, u64)> {
        let Self { items, bytes } = block.view();
        (block.is(Kind::DATA) && items.get() & IS_FROZEN != 0)
            .then(|| (items.get() as u32, bytes.get()))
    }
}

/// Bytes of each kind of memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    pub host: u64,
    pub device: u64,
}

impl std::ops::AddAssign for Held {
    fn add_assign(&mut self, other: Self) {
        self.host = self.host.saturating_add(other.host);
        self.device = self.device.saturating_add(other.device);
    }
}

/// A block's index with its arena's number last, so that it is short enough to read.
pub(crate) fn short_id(index: u32) -> u32 {
    (index % (1 << BLOCK_BITS)) * MAX_ARENAS as u32 + arena_of_block(index) as u32
}

pub(crate) fn device_bytes(block: &Block) -> u64 {
    if block.kind().has(IS_DEVICE_MEMORY) { block.view::<DeviceMemory>().bytes.get() } else { 0 }
}

fn weight(tables: &Tables, block: &Block) -> Result<Held> {
    let (size, chunk) = (block.size.get(), block.chunk.get());
    Ok(if chunk != 0 && device_bytes(tables.block(chunk)?) != 0 {
        Held { host: 0, device: size }
    } else if block.kind().has(IS_PAYLOAD) {
        Held { host: size, device: 0 }
    } else if block.is(Kind::CHUNK) {
        // The blocks inside it are counted instead.
        Held::default()
    } else {
        Held { host: 0, device: device_bytes(block) }
    })
}

/// The bytes that each owner holds, those of its messages included.
pub(crate) fn held_by_owner(tables: &Tables) -> HashMap<u32, Held> {
    let mut held = HashMap::<u32, Held>::new();
    let mut messages = Vec::new();
    for (owner, index) in tables.holds() {
        let Ok(block) = tables.block(index) else { continue };
        *held.entry(owner).or_default() += weight(tables, block).unwrap_or_default();
        if block.kind().has(IS_PAYLOAD) && block.has_attachments() {
            messages.push((owner, index));
        }
    }
    // A message may itself be an attachment, as of a store's entry, which must then be added up first.
    messages.sort_by_key(|&(owner, _)| {
        !(owner & IS_MEMBER == 0 && tables.block(owner).is_ok_and(Block::has_attachments))
    });
    for (owner, message) in messages {
        let attached = held.get(&message).copied().unwrap_or_default();
        *held.entry(owner).or_default() += attached;
    }
    held
}

/// Names the five largest holders of host memory. `trimmed` is on its way back to the system.
pub(super) fn largest_holders(tables: &Tables, trimmed: u64) -> String {
    let by_owner = held_by_owner(tables);
    let held_by = |owner| by_owner.get(&owner).map_or(0, |held| held.host);
    let mut holders = vec![(trimmed, "a process that is returning memory to the system".into())];
    let mut in_transit = 0u64;
    for seat in tables.seats().iter().filter(|seat| seat.serial() != 0) {
        match (held_by(seat.serial() | IS_MEMBER), seat.pid.get()) {
            (held, 0) => in_transit = in_transit.saturating_add(held),
            (held, pid) => holders.push((held, format!("process {pid}"))),
        }
    }
    for (index, block) in tables.blocks().filter(|(_, block)| block.refs.get() != 0) {
        if block.kind().has(OWNS_TICKETS) {
            in_transit = in_transit.saturating_add(held_by(index));
        } else if block.kind().has(HAS_LABEL) {
            holders.extend(Label::describe(tables, index, block).map(|it| (held_by(index), it)));
        } else if let Some((items, held)) = Summary::of(block) {
            holders
                .push((held, format!("frozen container {} with {items} items", short_id(index))));
        }
    }
    holders.push((in_transit, "unread pipes".into()));
    holders.sort_by(|a, b| b.cmp(a));
    let named = holders.iter().take(5).filter(|(held, _)| *held != 0);
    let named: Vec<_> = named.map(|(held, who)| format!("{who} ({})", bytes(*held))).collect();
    if named.is_empty() { "nobody".into() } else { named.join(", ") }
}
