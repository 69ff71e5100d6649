//! A heap's processes and channels, as `stats` and `top` list them. A census takes no lock and writes
//! nothing, so it cannot stall a program, and its figures may be a moment out of step with one another.
#![allow(missing_docs)]

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;

use crate::channel::base::{Channel, ChannelKind, State};
use crate::channel::bound::Bound;
use crate::channel::reclaim;
use crate::channel::service::layout::ServiceState;
use crate::channel::topic::layout::{Slot, TopicState};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::heap::joined;
use crate::heap::kind::{HAS_LABEL, Kind, OWNS_TICKETS};
use crate::heap::layout::{Block, Ending, IS_MEMBER, Taken, WaitRecord};
use crate::heap::members::membership::IS_EXITING;
use crate::heap::members::status::{IS_WAITING, Operation};
use crate::heap::state::FILE_NAME;
use crate::heap::tables::Tables;
use crate::heap::usage::{Held, Summary, device_bytes, held_by_owner, short_id};
use crate::report::{NOT_FREED, OrReport};
use crate::shm::fields::U64;
use crate::sys;
use crate::sys::kept::Kept;
use crate::sys::mapping::Access;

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
pub struct ServiceUsers {
    pub callers: usize,
    pub servers: usize,
    /// The calls that those are running.
    pub running: u64,
}

/// One subscription of a topic.
#[derive(Debug)]
pub struct SubscriberCensus {
    pub pid: u32,
    /// The messages that wait for it, and what they count for.
    pub depth: u64,
    pub bytes: u64,
    pub bound: Bound,
    pub dropped: u64,
}

#[derive(Debug, Default)]
pub struct ChannelCensus {
    pub id: u32,
    /// A [`ChannelKind::name`], or "frozen".
    pub kind: &'static str,
    pub users: Option<ServiceUsers>,
    /// The one that lags most comes first.
    pub subscribers: Vec<SubscriberCensus>,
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

fn subscribers(tables: &Tables, topic: &TopicState) -> Vec<SubscriberCensus> {
    let census = |slot: &Slot| SubscriberCensus {
        pid: slot.pid.get(),
        depth: topic.depth(slot),
        bytes: topic.bytes_behind(slot),
        bound: slot.bound(),
        dropped: slot.dropped.get(),
    };
    let of_members = topic.open_slots().filter(|slot| tables.has_member(slot.owner()));
    let mut found: Vec<_> = of_members.map(census).collect();
    found.sort_by_key(|it| std::cmp::Reverse(it.depth));
    found
}

impl ChannelCensus {
    pub(crate) fn of(tables: &Tables, id: u32, held: Held) -> Result<Self> {
        let block = tables.block(id)?;
        let State { messages, label, origin, counters, settings, .. } = tables.body(block)?;
        let (counters, settings) = (&counters.0, &settings.0);
        let kind = ChannelKind::of(block.kind())?;
        let roster =
            tables.body::<ServiceState>(block).ok().filter(|_| kind == ChannelKind::Service);
        let users = roster.map(|ServiceState { roster, .. }| {
            let servers = || roster.servers.taken(tables);
            let running = servers().map(|slot| u64::from(slot.calls.get())).sum();
            let callers = roster.callers.taken(tables).count();
            ServiceUsers { callers, servers: servers().count(), running }
        });
        let subscribers = match kind {
            ChannelKind::Topic => subscribers(tables, tables.body(block)?),
            _ => Vec::new(),
        };
        let missed = subscribers.iter().map(|it| it.dropped);
        let dropped = missed.fold(counters.dropped.get(), u64::saturating_add);
        let (depth, puts) = match kind {
            ChannelKind::Store => (counters.values.get(), counters.puts.get()),
            _ => (messages.len.get(), messages.appended.get()),
        };
        Ok(Self {
            id: short_id(id),
            kind: kind.name(),
            users,
            subscribers,
            name: label.name(),
            origin: U64::load_text(origin),
            depth,
            maxsize: settings.maxsize.get(),
            maxbytes: settings.maxbytes.get(),
            puts,
            dropped,
            held,
        })
    }

    /// `None` unless the block is the root of a frozen container.
    fn of_frozen(index: u32, block: &Block) -> Option<Self> {
        Summary::of(block).map(|(items, bytes)| Self {
            id: short_id(index),
            kind: "frozen",
            depth: items,
            held: Held { host: bytes, device: 0 },
            ..Self::default()
        })
    }
}

impl Channel {
    /// What `tensorhop top` and `stats` call it.
    pub fn describe(&self) -> Result<ChannelCensus> {
        ChannelCensus::of(self.heap(), self.hold().index(), Held::default())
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
                    && let Ok(file) = Kept::new(file.into())
                    && let Ok(tables) = Tables::open(file, Access::ReadOnly)
                {
                    found.insert(tables.id(), Self::of(&tables));
                }
            }
        }
        found.into_values().collect()
    }
}

/// A census of each heap that this process belongs to, after giving back what can be.
pub fn census(deadline: &Deadline<'_>) -> Vec<HeapCensus> {
    deadline.detach(|| {
        crate::cuda::upkeep::when_asked();
        let heaps = joined::all();
        // A stopped process must not keep anybody from seeing what it holds.
        heaps.iter().for_each(|heap| _ = heap.reap(&Deadline::immediate()).or_report(NOT_FREED));
        heaps.iter().for_each(|heap| reclaim::in_all_channels(heap));
        heaps.iter().map(|heap| HeapCensus::of(heap)).collect()
    })
}
