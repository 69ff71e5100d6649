//! Checked access to a mapped heap. No index or offset read from it is followed anywhere else.

use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;

use super::layout::{
    Arena, BLOCK_BITS, Block, BlockId, HOLD_BITS, Header, HoldRecord, MAGIC, MAX_ARENAS, Notice,
    Seat, VERSION, arena_of_block, arena_of_hold,
};
use crate::error::{During, Error, Result, bytes};
use crate::shm::fields::Shared;
use crate::shm::region::Region;
use crate::sys::mapping::Mapping;
use crate::sys::{limits, memfd};

/// The tables and the data start on a multiple of this, which every page size divides.
pub(super) const STEP: u64 = 64 << 10;
const ARENAS_AT: u64 = (size_of::<Header>() as u64).next_multiple_of(STEP);
/// A block record and two hold records.
const TABLE_BYTES_PER_BLOCK: u64 = 128;
/// The address space for the data of each arena but the first, which takes what does not fit.
const ARENA_DATA: u64 = 2 << 30;
/// Under `ulimit -v` there are only as many of those as can each have this much, a quarter of the room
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

/// Where one arena's parts lie.
struct Place {
    blocks_at: u64,
    capacity: u64,
    data: Range<u64>,
}

fn lay_out(count: usize, sizes: [Size; 2]) -> Vec<Place> {
    let sizes = || (0..count).map(|number| sizes[number.min(1)]);
    let mut tables_end = ARENAS_AT + count as u64 * STEP;
    let mut data_end =
        tables_end + sizes().map(|size| size.blocks * TABLE_BYTES_PER_BLOCK).sum::<u64>();
    let place = |size: Size| {
        let (blocks_at, data) = (tables_end, data_end..data_end + size.data);
        (tables_end, data_end) = (blocks_at + size.blocks * TABLE_BYTES_PER_BLOCK, data.end);
        Place { blocks_at, capacity: size.blocks, data }
    };
    sizes().map(place).collect()
}

pub struct Tables {
    region: Region,
    /// Worked out from the header once, and never empty.
    places: Vec<Place>,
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
    /// has given that pages. Address space costs nothing, unless `ulimit -v` limits it.
    pub(super) fn create(
        file: BorrowedFd<'_>,
        budget: u64,
        populate: impl Fn(&Region, Range<u64>) -> Result<()>,
    ) -> Result<Self> {
        let room = limits::largest_mapping();
        // Twice the budget, so that fragments rarely keep a large block from finding a place.
        let wanted = budget.saturating_mul(2).clamp(ARENA_DATA.min(room / 2), 1 << 44);
        let count = (4 * limits::cores()).clamp(16, MAX_ARENAS);
        let count = count.min(1 + (room / 4 / LEAST_ARENA) as usize);
        let each = room / 4 / (count as u64 - 1).max(1);
        let others = Size::within(each, each / 2, ARENA_DATA);
        let others_len = (count as u64 - 1) * (others.blocks * TABLE_BYTES_PER_BLOCK + others.data);
        let headers_len = ARENAS_AT + count as u64 * STEP;
        let rest = room.saturating_sub(headers_len + others_len);
        let first = Size::within(rest, rest / 8, wanted);
        if first.data == 0 {
            return Err(Error::OutOfMemory(format!(
                "only {} can be mapped for the heap: raise ulimit -v and ulimit -f",
                bytes(room)
            )));
        }
        let sizes = [first, if count == 1 { first } else { others }];
        let places = lay_out(count, sizes);
        let len = places[count - 1].data.end;
        memfd::fix_size(file, len).during("size the heap")?;
        let tables = Self { region: Region { mapping: Mapping::new(file, len, true)? }, places };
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

    pub(crate) fn open(file: BorrowedFd<'_>, writable: bool) -> Result<Self> {
        let (len, start) = memfd::size_and_start::<12>(file).during("read the heap's header")?;
        let [magic @ .., a, b, c, d] = start;
        if u64::from_ne_bytes(magic) != MAGIC {
            return Err(Error::Corrupt("it is not a tensorhop heap"));
        }
        let theirs = u32::from_ne_bytes([a, b, c, d]);
        if theirs != VERSION {
            return Err(Error::Layout { ours: VERSION, theirs });
        }
        let region = Region { mapping: Mapping::new(file, len, writable)? };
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
        self.at(0).expect("both constructors see to it that the mapping is long enough")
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
        self.at(ARENAS_AT + number as u64 * STEP)
    }

    /// The arenas that have ever been used, each with its number.
    pub(crate) fn arenas(&self) -> impl Iterator<Item = (usize, &Arena)> + Clone {
        (0..self.header().arenas_used.get() as usize)
            .map_while(|number| Some((number, self.arena(number).ok()?)))
    }

    #[inline]
    fn place(&self, arena: usize) -> Result<&Place> {
        let Some(place) = self.places.get(arena) else {
            return Err(Error::Corrupt("an index is in no arena"));
        };
        Ok(place)
    }

    /// How many blocks an arena can have.
    pub(super) fn capacity(&self, arena: usize) -> u64 {
        self.place(arena).map_or(0, |place| place.capacity)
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
    pub(crate) fn block(&self, index: u32) -> Result<&Block> {
        let (place, nth) = (self.place(arena_of_block(index))?, nth(index, BLOCK_BITS));
        if nth == 0 || nth >= place.capacity {
            return Err(Error::Corrupt("a block index is out of range"));
        }
        self.at(place.blocks_at + nth * 64)
    }

    #[inline]
    pub(crate) fn hold(&self, index: u32) -> Result<&HoldRecord> {
        let (place, nth) = (self.place(arena_of_hold(index))?, nth(index, HOLD_BITS));
        if nth == 0 || nth >= 2 * place.capacity {
            return Err(Error::Corrupt("a hold index is out of range"));
        }
        self.at(place.blocks_at + place.capacity * 64 + nth * 32)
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

    /// The structure that starts `skip` bytes into a block.
    #[inline]
    pub(crate) fn body_at<T: Shared>(&self, block: &Block, skip: u64) -> Result<&T> {
        let extent = self.extent(block)?;
        if extent.end - extent.start < skip + size_of::<T>() as u64 {
            return Err(Error::Corrupt("a block is too small for its kind"));
        }
        self.at(extent.start + skip)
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
