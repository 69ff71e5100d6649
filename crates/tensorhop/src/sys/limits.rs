//! How much memory, address space and processor this process may use, and has used.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

/// The number that a file starts with.
pub(super) fn number(path: &Path) -> Option<u64> {
    read_to_string(path).ok()?.split_whitespace().next()?.parse().ok()
}

/// The cores that this process may use, as of the first call.
pub fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(std::thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

/// `getrusage`.
#[allow(unsafe_code)]
pub(super) fn usage(who: libc::c_int) -> libc::rusage {
    // SAFETY: it is plain data, which the call only writes.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(who, &mut usage);
        usage
    }
}

pub(crate) fn machine_memory() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

/// `ulimit -v`, in bytes.
pub(crate) fn address_space() -> Option<u64> {
    getrlimit(Resource::As).current
}

/// `ulimit -f`, in bytes. It also applies to a file in memory.
pub(crate) fn file_size() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// Whether a private mapping takes from a limit even where it is never written.
pub(crate) fn is_private_memory_limited() -> bool {
    address_space().is_some() || has_limit_on_private_memory_alone()
}

/// `ulimit -d` and strict overcommit, which leave a shared mapping of the heap out.
pub(super) fn has_limit_on_private_memory_alone() -> bool {
    const UNKNOWN: u64 = u64::MAX;
    const STRICT: u64 = 2;
    static OVERCOMMIT: AtomicU64 = AtomicU64::new(UNKNOWN);
    if OVERCOMMIT.load(Relaxed) == UNKNOWN {
        OVERCOMMIT.store(number(Path::new("/proc/sys/vm/overcommit_memory")).unwrap_or(0), Relaxed);
    }
    OVERCOMMIT.load(Relaxed) == STRICT || getrlimit(Resource::Data).current.is_some()
}
