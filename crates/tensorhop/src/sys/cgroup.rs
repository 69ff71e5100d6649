//! The limits of this process's cgroup and its ancestors, and the room left under them.
//!
//! The files are read afresh each time, because a limit can change and a process can be moved.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::fork::Gate;
use super::limits::{machine_memory, number};

const MOUNT: &str = "/sys/fs/cgroup";
/// How long the finding that there is no limit is believed.
const UNLIMITED_FOR_MS: u64 = 1000;
/// One part in this many of a group's usage is taken to be kernel memory that cannot be reclaimed,
/// though it is reported with that which can: the index of the heap's pages, and in version 1 also
/// page tables. The index, and the tables of each process, take about a part in 500.
const KERNEL_KEEPS: u64 = 64;

static IS_LIMITED: AtomicBool = AtomicBool::new(false);
static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);

struct Files {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` that count page cache, which the kernel can take back.
    cache: [&'static str; 2],
    /// The kernel's own caches, mostly of names and inodes, from the folder and its `memory.stat`.
    slab: fn(&Path, &str) -> Option<u64>,
}

const V1: Files = Files {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
    // There is one figure for all kernel memory. When it is large it is nearly always caches, and
    // to count it as used would refuse programs that the kernel lets run.
    slab: |folder, _| number(&folder.join("memory.kmem.usage_in_bytes")),
};
const V2: Files = Files {
    // Past `memory.high` nobody is killed, but the whole group is slowed to a crawl.
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
    slab: |_, stat| line(stat, "slab_reclaimable"),
};

fn line(stat: &str, name: &str) -> Option<u64> {
    stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

struct Group {
    limit: u64,
    folder: PathBuf,
    files: &'static Files,
}

impl Group {
    fn headroom(&self) -> Option<u64> {
        let stat = read_to_string(self.folder.join("memory.stat")).ok()?;
        let usage = number(&self.folder.join(self.files.usage))?;
        let cache: u64 = self.files.cache.iter().filter_map(|name| line(&stat, name)).sum();
        let slab = (self.files.slab)(&self.folder, &stat).unwrap_or(0);
        let reclaimable = cache + slab.saturating_sub(usage / KERNEL_KEEPS);
        Some(self.limit.saturating_sub(usage.saturating_sub(reclaimable)))
    }
}

/// Those of this process's group and its ancestors that may have a controller's files, and whether each is
/// of version 2.
fn folders(controller: &str) -> Vec<(bool, PathBuf)> {
    let (membership, mount) =
        (read_to_string("/proc/self/cgroup").unwrap_or_default(), Path::new(MOUNT));
    let hierarchies =
        membership.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
            ("", path) => Some((true, mount.to_owned(), path)),
            (kinds, path) => kinds
                .split(',')
                .any(|k| k == controller)
                .then(|| (false, mount.join(controller), path)),
        });
    // A container mounts its own group as the root, which the last ancestor covers.
    let of_hierarchy = |(is_unified, root, path): (bool, PathBuf, &str)| {
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        Vec::from_iter(groups.map(|group| (is_unified, root.join(group))))
    };
    hierarchies.flat_map(of_hierarchy).collect()
}

/// How often those groups have used up their quota of processor time.
pub(super) fn throttlings() -> u64 {
    let _gate = Gate::enter();
    let count =
        |folder: PathBuf| line(&read_to_string(folder.join("cpu.stat")).ok()?, "nr_throttled");
    folders("cpu").into_iter().filter_map(|(_, folder)| count(folder)).sum()
}

/// How many more threads those groups allow. `None` if they have no limit.
pub(super) fn room_for_threads() -> Option<u64> {
    let _gate = Gate::enter();
    let room = |folder: PathBuf| {
        Some(
            number(&folder.join("pids.max"))?.saturating_sub(number(&folder.join("pids.current"))?),
        )
    };
    folders("pids").into_iter().filter_map(|(_, folder)| room(folder)).min()
}

/// The least `measure` among the groups that allow less than the machine has.
fn least(measure: fn(&Group) -> Option<u64>) -> Option<u64> {
    // A child forked meanwhile would be left with an open file.
    let _gate = Gate::enter();
    SEARCHED_AT.store(super::millis(), Relaxed);
    let machine = machine_memory();
    let groups: Vec<_> = folders("memory")
        .into_iter()
        .filter_map(|(is_unified, folder)| {
            let files = if is_unified { &V2 } else { &V1 };
            let limits = files.limits.iter().filter_map(|name| number(&folder.join(name)));
            Some(Group { limit: limits.min()?, folder, files })
        })
        .filter(|group| group.limit < machine)
        .collect();
    IS_LIMITED.store(!groups.is_empty(), Relaxed);
    groups.iter().filter_map(measure).min()
}

/// Whether there was a limit when the files were last read.
#[inline]
pub(crate) fn is_limited() -> bool {
    IS_LIMITED.load(Relaxed)
}

/// The lowest limit. `None` where no group allows less than the machine has.
pub(crate) fn limit() -> Option<u64> {
    least(|group| Some(group.limit))
}

/// The bytes that can still be committed before a limit is reached. That need not be the lowest
/// limit, since an ancestor also counts what its other children use.
pub(crate) fn headroom() -> Option<u64> {
    if !is_limited() && super::millis().abs_diff(SEARCHED_AT.load(Relaxed)) < UNLIMITED_FOR_MS {
        return None;
    }
    least(Group::headroom)
}
