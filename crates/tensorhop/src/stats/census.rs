//! Who holds how much. A census takes no lock and writes nothing, so it cannot stall a program,
//! and its figures may be a moment out of step with one another.
#![allow(missing_docs)]

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use crate::channel::service::roster::Attendance;
use crate::error::{Result, bytes};
use crate::heap::kind::{HAS_LABEL, IS_DEVICE_MEMORY, IS_PAYLOAD, Kind, OWNS_TICKETS};
use crate::heap::layout::{
    BLOCK_BITS, Block, DeviceMemory, Ending, HoldList, IS_MEMBER, MAX_ARENAS, Taken, WaitRecord,
    arena_of_block,
};
use crate::heap::members::membership::IS_EXITING;
use crate::heap::members::status::{IS_WAITING, Operation};
use crate::heap::state::FILE_NAME;
use crate::heap::tables::Tables;
use crate::shm::fields::{Shared, U32, U64};
use crate::sys;

const NAME_BYTES: usize = 104;

/// What a census calls a thing that it lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sort {
    Latest,
    Queue,
    Store,
    Service,
    Frozen,
}

impl Sort {
    pub fn name(self) -> &'static str {
        ["latest", "queue", "store", "service", "frozen"][self as usize]
    }
}

/// The view of a block of data that is the root of a frozen container.
#[repr(C)]
pub(crate) struct Summary {
    /// With `IS_FROZEN`.
    items: U64,
    bytes: U64,
}

const IS_FROZEN: u64 = 1 << 63;

impl Summary {
    pub(crate) fn set(&self, items: u64, bytes: u64) {
        self.bytes.init(bytes);
        self.items.init(items | IS_FROZEN);
    }
}

#[allow(unsafe_code)]
// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Summary {}

/// What follows the list in the body of a channel.
#[repr(C)]
pub(crate) struct Label {
    pub(crate) dropped: U64,
    /// A [`Sort`].
    pub(crate) sort: U32,
    /// For a store, whose list has more than its values.
    pub(crate) values: U32,
    pub(crate) puts: U64,
    /// For a service: where its `Attendance` is in its body.
    pub(crate) attendance_at: U64,
    pub(crate) maxsize: U32,
    pub(crate) maxbytes: U64,
    /// What its messages count for, if it has a limit on that.
    pub(crate) bytes: U64,
    name_len: U64,
    name: [U64; NAME_BYTES / 8],
    pub(crate) origin: [U64; 8],
}

#[allow(unsafe_code)]
// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Label {}

impl Label {
    /// Of a long one, it keeps the end.
    pub(crate) fn set_name(&self, name: &str) {
        let shown = &name.as_bytes()[name.len().saturating_sub(NAME_BYTES)..];
        U64::store_bytes(&self.name, shown);
        self.name_len.init(shown.len() as u64);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    pub host: u64,
    pub device: u64,
}

#[derive(Debug)]
pub struct ProcessCensus {
    /// As the process itself sees it, which in a container is not as the host does.
    pub pid: u32,
    pub held: Held,
    pub name: String,
    /// It has begun a clean exit, or has ended with one and waits to be reaped.
    pub has_exited: bool,
    /// The main thread's comes first.
    pub waits: Vec<WaitCensus>,
}

#[derive(Debug)]
pub struct WaitCensus {
    /// A name from [`Operation::ALL`].
    pub operation: &'static str,
    /// As [`Operation`] says, but a block is given by its short id.
    pub target: u32,
    pub millis: u64,
    /// The pid of the process that has the lock which it waits for.
    pub holder: Option<u32>,
}

/// A process that has been reaped.
#[derive(Debug)]
pub struct EndingCensus {
    pub pid: u32,
    pub name: String,
    pub millis_ago: u64,
    /// False if it was killed, or called `_exit` or `exec`.
    pub has_exited: bool,
}

#[derive(Debug)]
pub struct ChannelCensus {
    pub id: u32,
    pub sort: Sort,
    /// For a service: its callers, its servers, and the calls that those are running.
    pub attendance: Option<[u64; 3]>,
    pub name: Option<String>,
    /// What it belongs to, if its maker said.
    pub origin: String,
    pub depth: u32,
    pub maxsize: u32,
    pub maxbytes: u64,
    pub puts: u64,
    pub dropped: u64,
    pub held: Held,
}

#[derive(Debug, Default)]
pub struct HeapCensus {
    pub id: u64,
    pub budget: u64,
    pub committed: u64,
    pub used: u64,
    /// The records of blocks and holds, which are outside the budget.
    pub tables: u64,
    /// The device memory in all pools, in use or not.
    pub device_pool: u64,
    /// In pipes, or on the way to a child or to another heap.
    pub in_transit: Held,
    pub processes: Vec<ProcessCensus>,
    pub channels: Vec<ChannelCensus>,
    pub ended: Vec<EndingCensus>,
}

impl std::ops::AddAssign for Held {
    fn add_assign(&mut self, other: Self) {
        self.host = self.host.saturating_add(other.host);
        self.device = self.device.saturating_add(other.device);
    }
}

/// A block's index with its arena's number last, so that it is short enough to read.
fn short_id(index: u32) -> u32 {
    (index % (1 << BLOCK_BITS)) * MAX_ARENAS as u32 + arena_of_block(index) as u32
}

fn device_bytes(block: &Block) -> u64 {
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
fn held_by_owner(tables: &Tables) -> HashMap<u32, Held> {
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

impl WaitCensus {
    fn of(tables: &Tables, record: &WaitRecord) -> Option<Self> {
        let what = Some(record.what.get()).filter(|what| what & IS_WAITING != 0)?;
        let (&(operation, name), target) =
            (Operation::ALL.get(usize::from((what >> 32) as u8))?, what as u32);
        let holder = || {
            let taker = tables.block(target).ok()?.view::<Taken>().by.get();
            let mut seats = tables.seats().iter().filter(|seat| seat.serial() != 0);
            seats.find(|seat| seat.serial() | IS_MEMBER == taker).map(|seat| seat.pid.get())
        };
        Some(Self {
            operation: name,
            target: if operation as u8 <= Operation::Barrier as u8 {
                short_id(target)
            } else {
                target
            },
            millis: sys::millis().saturating_sub(record.since.get()),
            holder: (operation == Operation::Lock).then(holder).flatten(),
        })
    }
}

fn endings(tables: &Tables) -> Vec<EndingCensus> {
    let rings = tables.header().ended.iter().zip([true, false]);
    let records =
        rings.flat_map(|(ring, has_exited)| ring.last.iter().map(move |r| (r, has_exited)));
    let census = |(record, has_exited): (&Ending, bool)| EndingCensus {
        pid: record.pid.get() as u32,
        name: U64::load_text(&record.name),
        millis_ago: sys::millis().saturating_sub(record.at.get()),
        has_exited,
    };
    records.filter(|(record, _)| record.at.get() != 0).map(census).collect()
}

impl ChannelCensus {
    pub(crate) fn of(tables: &Tables, id: u32, held: Held) -> Result<Self> {
        let block = tables.block(id)?;
        let list = tables.body::<HoldList>(block)?;
        let label = tables.body_at::<Label>(block, size_of::<HoldList>() as u64)?;
        let name = U64::load_bytes::<NAME_BYTES>(&label.name);
        let name = &name[..NAME_BYTES.min(label.name_len.get() as usize)];
        let sort = [Sort::Latest, Sort::Queue, Sort::Store, Sort::Service]
            [label.sort.get().min(3) as usize];
        let attendance =
            tables.body_at::<Attendance>(block, label.attendance_at.get().min(1 << 20));
        let count = |it: &Attendance| {
            let running = it.servers.taken(tables).map(|post| u64::from(post.calls.get())).sum();
            [
                it.callers.taken(tables).count() as u64,
                it.servers.taken(tables).count() as u64,
                running,
            ]
        };
        let (depth, puts) = match sort {
            Sort::Store => (label.values.get(), label.puts.get()),
            _ => (list.len.get(), list.appended.get()),
        };
        Ok(Self {
            id: short_id(id),
            sort,
            attendance: attendance.ok().filter(|_| sort == Sort::Service).map(count),
            name: (!name.is_empty()).then(|| String::from_utf8_lossy(name).into_owned()),
            origin: U64::load_text(&label.origin),
            depth,
            maxsize: label.maxsize.get(),
            maxbytes: label.maxbytes.get(),
            puts,
            dropped: label.dropped.get(),
            held,
        })
    }

    /// `None` unless the block is the root of a frozen container.
    fn of_frozen(index: u32, block: &Block) -> Option<Self> {
        let Summary { items, bytes } = block.view();
        (block.is(Kind::DATA) && items.get() & IS_FROZEN != 0).then(|| Self {
            id: short_id(index),
            sort: Sort::Frozen,
            attendance: None,
            name: None,
            origin: String::new(),
            depth: items.get() as u32,
            maxsize: 0,
            maxbytes: 0,
            puts: 0,
            dropped: 0,
            held: Held { host: bytes.get(), device: 0 },
        })
    }
}

impl HeapCensus {
    pub(crate) fn of(tables: &Tables) -> Self {
        let mut census = Self {
            id: tables.id(),
            budget: tables.header().budget.get(),
            committed: tables.committed(),
            used: tables.used(),
            tables: tables.table_bytes(),
            ended: endings(tables),
            ..Self::default()
        };
        let by_owner = held_by_owner(tables);
        let held_by = |owner| by_owner.get(&owner).copied().unwrap_or_default();
        for seat in tables.seats().iter().filter(|seat| seat.serial() != 0) {
            let (held, notice) = (held_by(seat.serial() | IS_MEMBER), tables.notice_of(seat));
            match seat.pid.get() {
                0 => census.in_transit += held,
                pid => census.processes.push(ProcessCensus {
                    pid,
                    held,
                    name: U64::load_text(&notice.name),
                    waits: notice
                        .waits
                        .iter()
                        .filter_map(|it| WaitCensus::of(tables, it))
                        .collect(),
                    has_exited: seat.occupant.get() & IS_EXITING != 0,
                }),
            }
        }
        for (id, block) in tables.blocks().filter(|(_, block)| block.refs.get() != 0) {
            if block.kind().has(OWNS_TICKETS) {
                census.in_transit += held_by(id);
            } else if block.is(Kind::CHUNK) {
                census.device_pool = census.device_pool.saturating_add(device_bytes(block));
            } else if block.kind().has(HAS_LABEL) {
                census.channels.extend(ChannelCensus::of(tables, id, held_by(id)));
            } else {
                census.channels.extend(ChannelCensus::of_frozen(id, block));
            }
        }
        census
    }

    /// Every heap that a process of this user has open.
    pub fn of_machine() -> Vec<Self> {
        let entries = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten();
        let user = rustix::process::geteuid().as_raw();
        let target = format!("/memfd:{FILE_NAME} (deleted)");
        let (mut files, mut found) = (HashSet::new(), BTreeMap::new());
        for process in entries("/proc".into()) {
            if !process.metadata().is_ok_and(|folder| folder.uid() == user) {
                continue;
            }
            for fd in entries(process.path().join("fd")) {
                if std::fs::read_link(fd.path()).is_ok_and(|link| link.as_os_str() == &*target)
                    && let Ok(file) = std::fs::File::open(fd.path())
                    && file.metadata().is_ok_and(|file| files.insert(file.ino()))
                    && let Ok(tables) = Tables::open(file.as_fd(), false)
                {
                    found.insert(tables.id(), Self::of(&tables));
                }
            }
        }
        found.into_values().collect()
    }

    /// `trimmed` is the memory that is on its way back to the system.
    pub(crate) fn largest_holders(&self, trimmed: u64) -> String {
        let processes = self.processes.iter().map(|p| (p.held.host, format!("process {}", p.pid)));
        let channels = self.channels.iter().map(|channel| {
            let (kind, items) = match channel.sort {
                Sort::Queue => ("queue", "messages"),
                Sort::Latest => ("latest value", "messages"),
                Sort::Store => ("store", "values"),
                Sort::Service => ("service", "calls"),
                Sort::Frozen => ("frozen container", "items"),
            };
            let name = channel.name.as_ref().map_or(channel.id.to_string(), |n| format!("{n:?}"));
            (channel.held.host, format!("{kind} {name} with {} {items}", channel.depth))
        });
        let in_transit = (self.in_transit.host, "unread pipes".to_owned());
        let trimmed = (trimmed, "a process that is returning memory to the system".to_owned());
        let mut holders: Vec<_> = processes.chain(channels).chain([in_transit, trimmed]).collect();
        holders.sort_by(|a, b| b.cmp(a));
        let named = holders.iter().take(5).filter(|(held, _)| *held != 0);
        let named: Vec<_> = named.map(|(held, who)| format!("{who} ({})", bytes(*held))).collect();
        if named.is_empty() { "nobody".into() } else { named.join(", ") }
    }
}
