//! Checked access to a mapped heap. No index or offset read from it is followed anywhere else.
//!
//! The header and the arenas are mapped from the start. Each table is mapped for good, from its start
//! to the last record that this process has needed.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{
    Arena, BLOCK_BITS, Block, BlockId, HOLD_BITS, Header, HoldRecord, MAGIC, MAX_ARENAS, Notice,
    Seat, VERSION, arena_of_block, arena_of_hold,
};
use crate::error::{During, Error, Result, bytes};
use crate::shm::fields::Shared;
use crate::shm::region::Region;
use crate::sys::kept::Kept;
use crate::sys::mapping::Access;
use crate::sys::sparse::{PIECE, SparseMapping};
use crate::sys::{address_space, limits, memfd};

/// The tables and the data start on a multiple of this, which every page size divides.
pub(super) const STEP: u64 = 64 << 10;
const ARENAS_AT: u64 = (size_of::<Header>() as u64).next_multiple_of(STEP);
const ARENA_STEP: u64 = (size_of::<Arena>() as u64).next_power_of_two();
/// A block record and two hold records.
const TABLE_BYTES_PER_BLOCK: u64 = 128;
/// The room for the data of each arena but the first, which takes what does not fit.
const ARENA_DATA: u64 = 2 << 30;
/// Under `ulimit -f` there are only as many of those as can each have this much, a quarter of the room
/// in all. Half is for tables, since a hold must lie in its block's arena however many there are.
const LEAST_ARENA: u64 = 64 << 20;

#[derive(Clone, Copy)]
struct Size {
    /// A multiple of 1,024.
    blocks: u64,
    data: u64,
}

impl Size {
    /// As much of `data` as fits in `room`, beside `tables` bytes of tables.
    fn within(room: u64, tables: u64, data: u64) -> Self {
        let blocks =
            (tables / TABLE_BYTES_PER_BLOCK).clamp(1, 1 << BLOCK_BITS).next_multiple_of(1024);
        let data = data.min(room.saturating_sub(blocks * TABLE_BYTES_PER_BLOCK + STEP));
        Self { blocks, data: data / STEP * STEP }
    }

    fn is_sound(self) -> bool {
        (1..=1 << BLOCK_BITS).contains(&self.blocks)
            && self.blocks.is_multiple_of(1024)
            && (1..=1 << 44).contains(&self.data)
            && self.data.is_multiple_of(STEP)
    }
}

/// Where a table of records lies.
struct Table {
    offset: u64,
    capacity: u64,
    /// The records before this one are mapped.
    mapped: AtomicU64,
}

/// Where one arena's parts lie.
struct ArenaLayout {
    blocks: Table,
    holds: Table,
    data: Range<u64>,
}

/// The bytes of the header and the arenas.
fn headers_len(arenas: usize) -> u64 {
    (ARENAS_AT + arenas as u64 * ARENA_STEP).next_multiple_of(STEP)
}

fn lay_out(count: usize, sizes: [Size; 2]) -> Vec<ArenaLayout> {
    let sizes = || (0..count).map(|number| sizes[number.min(1)]);
    let mut tables_end = headers_len(count);
    let mut data_end =
        tables_end + sizes().map(|size| size.blocks * TABLE_BYTES_PER_BLOCK).sum::<u64>();
    let table = |offset, capacity| Table { offset, capacity, mapped: 0.into() };
    let place = |size: Size| {
        let (blocks, data) = (table(tables_end, size.blocks), data_end..data_end + size.data);
        let holds = table(tables_end + size.blocks * size_of::<Block>() as u64, 2 * size.blocks);
        (tables_end, data_end) = (tables_end + size.blocks * TABLE_BYTES_PER_BLOCK, data.end);
        ArenaLayout { blocks, holds, data }
    };
    sizes().map(place).collect()
}

/// Maps a file as far as any heap's header and arenas may reach.
fn map(file: Kept, len: u64, access: Access) -> Result<Region> {
    let mapping = SparseMapping::new(Arc::new(file), 0..len, access)?;
    mapping.map_for_good(0..headers_len(MAX_ARENAS).min(len))?;
    Ok(Region { mapping })
}

pub struct Tables {
    region: Region,
    /// Worked out from the header once, and never empty.
    places: Vec<ArenaLayout>,
}

impl Deref for Tables {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

impl Tables {
    /// Sizes and maps a new file for a heap with this budget, and writes its header once `populate`
    /// has given that pages.
    pub(super) fn create(
        file: Kept,
        budget: u64,
        populate: impl Fn(&Region, Range<u64>) -> Result<()>,
    ) -> Result<Self> {
        let room = address_space::largest_claim()?.min(limits::file_size().unwrap_or(u64::MAX));
        // Twice the budget, so that fragments rarely keep a large block from finding a place.
        let wanted = budget.saturating_mul(2).clamp(ARENA_DATA.min(room / 2), 1 << 44);
        let count = (4 * limits::cores()).clamp(16, MAX_ARENAS);
        let count = count.min(1 + (room / 4 / LEAST_ARENA) as usize);
        let each = room / 4 / (count as u64 - 1).max(1);
        let others = Size::within(each, each / 2, ARENA_DATA);
        let others_len = (count as u64 - 1) * (others.blocks * TABLE_BYTES_PER_BLOCK + others.data);
        let rest = room.saturating_sub(headers_len(count) + others_len);
        let first = Size::within(rest, rest / 8, wanted);
        if first.data == 0 {
            return Err(Error::OutOfMemory(format!(
                "the heap is a file in memory, and does not fit in {}: raise ulimit -f",
                bytes(room)
            )));
        }
        let sizes = [first, if count == 1 { first } else { others }];
        let places = lay_out(count, sizes);
        let len = places[count - 1].data.end;
        memfd::fix_size(file.get()?, len).during("size the heap")?;
        let tables = Self { region: map(file, len, Access::Shared)?, places };
        populate(&tables, 0..1)?;
        let header = tables.header();
        header.magic.init(MAGIC);
        header.version.init(VERSION);
        header.arenas.init(count as u32);
        for (field, size) in header.sizes.iter().zip(sizes) {
            field.blocks.init(size.blocks);
            field.data.init(size.data);
        }
        header.budget.init(budget.min(first.data));
        Ok(tables)
    }

    pub(crate) fn open(file: Kept, access: Access) -> Result<Self> {
        let (len, start) =
            memfd::size_and_start::<12>(file.get()?).during("read the heap's header")?;
        let [magic @ .., a, b, c, d] = start;
        if u64::from_ne_bytes(magic) != MAGIC {
            return Err(Error::Corrupt("it is not a tensorhop heap"));
        }
        let theirs = u32::from_ne_bytes([a, b, c, d]);
        if theirs != VERSION {
            return Err(Error::Layout { ours: VERSION, theirs });
        }
        let region = map(file, len, access)?;
        let header = region.at::<Header>(0)?;
        let count = header.arenas.get() as usize;
        let sizes =
            header.sizes.each_ref().map(|s| Size { blocks: s.blocks.get(), data: s.data.get() });
        let is_sound = (1..=MAX_ARENAS).contains(&count) && sizes.iter().all(|s| s.is_sound());
        let places = if is_sound { lay_out(count, sizes) } else { Vec::new() };
        if places.last().is_none_or(|last| last.data.end != len) {
            return Err(Error::Corrupt("its tables do not fit"));
        }
        Ok(Self { region, places })
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: both constructors map it for good, and any bytes are a valid `Shared` value.
        unsafe { &*(self.mapping.address() as *const Header) }
    }

    pub(crate) fn id(&self) -> u64 {
        self.header().id.get()
    }

    /// The seats that have ever been taken.
    pub(crate) fn seats(&self) -> &[Seat] {
        let Header { seats, seats_used, .. } = self.header();
        &seats[..seats.len().min(seats_used.get() as usize)]
    }

    /// For one of [`seats`](Self::seats).
    pub(crate) fn notice_of(&self, seat: &Seat) -> &Notice {
        let Header { seats, notices, .. } = self.header();
        &notices[(self.offset_of(seat) - self.offset_of(seats)) as usize / size_of::<Seat>()]
    }

    pub(crate) fn arena_count(&self) -> usize {
        self.places.len()
    }

    #[inline]
    pub(crate) fn arena(&self, number: usize) -> Result<&Arena> {
        self.place(number)?;
        let address = self.mapping.address_of(ARENAS_AT + number as u64 * ARENA_STEP);
        // SAFETY: the same holds for each arena that there is.
        Ok(unsafe { &*(address as *const Arena) })
    }

    /// The arenas that have ever been used, each with its number.
    pub(crate) fn arenas(&self) -> impl Iterator<Item = (usize, &Arena)> + Clone {
        (0..self.header().arenas_used.get() as usize)
            .map_while(|number| Some((number, self.arena(number).ok()?)))
    }

    #[inline]
    fn place(&self, arena: usize) -> Result<&ArenaLayout> {
        let Some(place) = self.places.get(arena) else {
            return Err(Error::Corrupt("an index is in no arena"));
        };
        Ok(place)
    }

    /// How many blocks an arena can have.
    pub(super) fn capacity(&self, arena: usize) -> u64 {
        self.place(arena).map_or(0, |place| place.blocks.capacity)
    }

    /// The offsets of an arena's data.
    pub(crate) fn data_of(&self, arena: usize) -> Result<Range<u64>> {
        self.place(arena).map(|place| place.data.clone())
    }

    /// The offsets of all data.
    #[inline]
    pub(crate) fn data(&self) -> Range<u64> {
        self.places[0].data.start..self.mapping.len()
    }

    #[inline]
    fn record<T: Shared>(&self, table: &Table, nth: u64) -> Result<&T> {
        let size = size_of::<T>() as u64;
        // Acquires the mapping that `extend` made.
        if nth == 0 || nth >= table.mapped.load(Acquire) {
            self.extend(table, nth, size)?;
        }
        // SAFETY: it is mapped for good and aligned, and any bytes are a valid `Shared` value.
        Ok(unsafe { &*(self.mapping.address_of(table.offset + nth * size) as *const T) })
    }

    #[cold]
    fn extend(&self, table: &Table, nth: u64, size: u64) -> Result<()> {
        if nth == 0 || nth >= table.capacity {
            return Err(Error::Corrupt("an index is out of range"));
        }
        let end = (table.offset + (nth + 1) * size).next_multiple_of(PIECE);
        let count = ((end - table.offset) / size).min(table.capacity);
        self.mapping.map_for_good(table.offset..table.offset + count * size)?;
        table.mapped.fetch_max(count, Release);
        Ok(())
    }

    #[inline]
    pub(crate) fn block(&self, index: u32) -> Result<&Block> {
        self.record(&self.place(arena_of_block(index))?.blocks, nth(index, BLOCK_BITS))
    }

    #[inline]
    pub(crate) fn hold(&self, index: u32) -> Result<&HoldRecord> {
        self.record(&self.place(arena_of_hold(index))?.holds, nth(index, HOLD_BITS))
    }

    /// A hold that is about to become this process's. Its block's record is mapped now, since a
    /// failure afterwards would lose the hold.
    #[inline]
    pub(super) fn hold_and_block(&self, index: u32) -> Result<&HoldRecord> {
        let hold = self.hold(index)?;
        self.block(hold.block.get()).map(|_| hold)
    }

    /// Maps all the records of an arena that were ever used. Without this, a search that runs out of
    /// address space ends early, as if there were no more.
    #[inline]
    pub(crate) fn map_records(&self, number: usize) -> Result<()> {
        let (place, arena) = (self.place(number)?, self.arena(number)?);
        for (table, count, size) in [
            (&place.blocks, arena.block_count.get(), size_of::<Block>()),
            (&place.holds, arena.hold_count.get(), size_of::<HoldRecord>()),
        ] {
            let last = u64::from(count).min(table.capacity - 1);
            if last != 0 && last >= table.mapped.load(Relaxed) {
                self.extend(table, last, size as u64)?;
            }
        }
        Ok(())
    }

    /// The hold with an index that may be anything, if that record was ever used.
    pub(crate) fn used_hold(&self, index: u32) -> Option<&HoldRecord> {
        let (_, arena) = self.arenas().nth(arena_of_hold(index))?;
        self.hold(index).ok().filter(|_| nth(index, HOLD_BITS) <= arena.hold_count.get().into())
    }

    /// The block records of an arena that were ever used.
    pub(crate) fn blocks_of(&self, arena: usize) -> impl Iterator<Item = (u32, &Block)> {
        let count = self.arena(arena).map_or(0, |arena| arena.block_count.get());
        (1..=count.min((1 << BLOCK_BITS) - 1))
            .map(move |nth| (arena as u32) << BLOCK_BITS | nth)
            .map_while(|index| Some((index, self.block(index).ok()?)))
            // The count may be damaged, and reading records that were never used commits their pages.
            .take_while(|(_, block)| block.generation.get() != 0)
    }

    /// The same for holds, from the one after the first `skip`.
    pub(crate) fn holds_of(
        &self,
        arena: usize,
        skip: u32,
    ) -> impl Iterator<Item = (u32, &HoldRecord)> {
        let count = self.arena(arena).map_or(0, |arena| arena.hold_count.get());
        (skip + 1..=count.min((1 << HOLD_BITS) - 1))
            .map(move |nth| (arena as u32) << HOLD_BITS | nth)
            .map_while(|index| Some((index, self.hold(index).ok()?)))
            .take_while(|(_, hold)| hold.block.get() != 0)
    }

    /// Every block that is in use. Without locks, it may see steps that will be undone.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = (u32, &Block)> {
        let all = self.arenas().flat_map(|(number, _)| self.blocks_of(number));
        all.filter(|(_, block)| !block.is_unused())
    }

    /// The owner and the block of every hold, with the same caveat.
    pub(crate) fn holds(&self) -> impl Iterator<Item = (u32, u32)> {
        let all = self.arenas().flat_map(|(number, _)| self.holds_of(number, 0));
        all.map(|(_, hold)| (hold.owner.get(), hold.block.get())).filter(|&(owner, _)| owner != 0)
    }

    /// The bytes of a block in the heap's own memory, as offsets.
    #[inline]
    pub(crate) fn extent(&self, block: &Block) -> Result<Range<u64>> {
        let start = block.offset.get();
        let end = start.saturating_add(block.size.get());
        if block.chunk.get() != 0 || start < self.data().start || end > self.mapping.len() {
            return Err(Error::Corrupt("a block lies outside the heap"));
        }
        Ok(start..end)
    }

    /// The offset of a `T` that starts `skip` bytes into a block.
    #[inline]
    pub(crate) fn offset_in<T>(&self, block: &Block, skip: u64) -> Result<u64> {
        let extent = self.extent(block)?;
        if extent.end - extent.start < skip.saturating_add(size_of::<T>() as u64) {
            return Err(Error::Corrupt("a block is too small for its kind"));
        }
        Ok(extent.start + skip)
    }

    /// The structure there. That part of the heap then stays mapped, so a block that comes and goes
    /// with messages is better reached through a hold.
    #[inline]
    pub(crate) fn body_at<T: Shared>(&self, block: &Block, skip: u64) -> Result<&T> {
        self.at(self.offset_in::<T>(block, skip)?)
    }

    #[inline]
    pub(crate) fn body<T: Shared>(&self, block: &Block) -> Result<&T> {
        self.body_at(block, 0)
    }

    /// Whether the block that had this id still exists. It takes no lock, so it may see a step
    /// that will be undone.
    pub(crate) fn exists(&self, id: BlockId) -> bool {
        let (index, arena) = (id.index(), self.arenas().nth(arena_of_block(id.index())));
        arena.is_some_and(|(_, arena)| nth(index, BLOCK_BITS) <= arena.block_count.get().into())
            && self.block(index).is_ok_and(|b| b.refs.get() != 0 && BlockId::of(index, b) == id)
    }

    fn total(&self, of: impl Fn(&Arena) -> u64) -> u64 {
        self.arenas().fold(0, |sum, (_, arena)| sum.wrapping_add(of(arena)))
    }

    /// The bytes of data that have pages.
    pub(crate) fn committed(&self) -> u64 {
        self.total(|arena| arena.committed.get())
    }

    /// The same, or more while a step that changes them may yet be undone.
    pub(super) fn claimed(&self) -> u64 {
        self.total(|arena| arena.claimed.get())
    }

    /// Those of them that are free.
    pub(crate) fn warm(&self) -> u64 {
        self.total(|arena| arena.warm.free.get())
    }

    /// Those of them that a process or a message has a use for.
    pub(crate) fn used(&self) -> u64 {
        self.total(|arena| arena.used.get())
    }

    /// Those that no allocation can have now: the used ones, and those being trimmed, which a
    /// stopped process may keep for any time. This is what counts when looking for room.
    pub(crate) fn unavailable(&self) -> u64 {
        self.total(|arena| arena.committed.get().saturating_sub(arena.warm.free.get()))
    }

    /// The bytes of the budget that allocations can still have.
    pub(crate) fn room(&self) -> u64 {
        self.header().budget.get().saturating_sub(self.unavailable())
    }

    /// Whether half the budget would still be free with `more` bytes in use. What could as well lie
    /// elsewhere takes no more than that, since messages and shared tensors have nowhere else to go.
    pub fn can_spare(&self, more: u64) -> bool {
        self.unavailable().saturating_add(more) <= self.header().budget.get() / 2
    }

    /// All the bytes ever freed, and all those ever given back to the system.
    pub(super) fn returned(&self) -> (u64, u64) {
        (self.total(|arena| arena.warm.returned.get()), self.total(|a| a.cold.returned.get()))
    }

    /// The bytes of all records that were ever used. The tables never shrink.
    pub(crate) fn table_bytes(&self) -> u64 {
        self.total(|a| 64 * u64::from(a.block_count.get()) + 32 * u64::from(a.hold_count.get()))
    }
}

/// A record's place in its arena's table.
#[inline]
fn nth(index: u32, bits: u32) -> u64 {
    (index & ((1 << bits) - 1)).into()
}
