//! Keeping GNU OpenMP from spinning while other processes need the cores.
//!
//! Its threads spin for milliseconds at each barrier, which is quickest for a lone process. But two
//! workers that each use every core then spin against each other, and run ten times slower. libgomp
//! spins only briefly once it manages more threads than there are cores, and has no other switch after
//! it has been loaded. So a crowded worker parks a second, idle team, and ends that when it is alone again.
//! No computation gets another number of threads.
//!
//! Without tensorhop, a queue's feeder thread has such a team, from its first copy of a tensor.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};

use rustix::process::{Resource, getrlimit};
use rustix::system::sysinfo;

use super::crowding::Usage;
use super::fork::{self, Guarded};
use super::{cgroup, libraries, limits, millis, threads};

const LOOK_MS: u64 = 20;
/// A process is judged by at least this much processor time.
const SAMPLE_MICROS: u64 = 100_000;
/// The processor time between preemptions: about 4 ms in a crowd, and 50 ms or more alone.
const CROWDED_MICROS: u64 = 10_000;
const ALONE_MICROS: u64 = 30_000;
/// The team ends after this long with no sign of a crowd.
const ALONE_MS: u64 = 1000;
const RETRY_MS: u64 = 1000;

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

struct State {
    process: Usage,
    /// That of the thread which took the last sample.
    thread: Usage,
    crowded_at: u64,
    /// A try reads all the mappings, so a failed one is not repeated before this.
    next_try_at: u64,
    /// The fork generation of the process that has the team, which ends when this is dropped.
    team: Option<(u32, Sender<()>)>,
}

impl State {
    /// Ends a team that is no longer wanted, and says whether to park one. `own` is one thread's share.
    fn judge(&mut self, now: u64, sample: Usage, own: Usage) -> bool {
        if sample.is_preempted_every(ALONE_MICROS) {
            self.crowded_at = now;
        }
        // A forked child has none of the threads, and must not touch what they may have locked.
        std::mem::forget(self.team.take_if(|(owner, _)| *owner != fork::generation()));
        if now > self.crowded_at + ALONE_MS {
            self.team = None;
        }
        let has_helpers = 3 * own.micros < 2 * sample.micros;
        let may_try = self.team.is_none() && now >= self.next_try_at;
        may_try && has_helpers && sample.is_preempted_every(CROWDED_MICROS)
    }
}

const NOTHING: Usage = Usage { micros: 0, preemptions: 0 };
const AT_START: State =
    State { process: NOTHING, thread: NOTHING, crowded_at: 0, next_try_at: 0, team: None };
static STATE: Guarded<State> = Guarded::new(AT_START);
static LOOKED_AT: AtomicU64 = AtomicU64::new(0);

/// For a copy of libgomp: how to start a team, and how large one takes it past the number of cores.
fn team_for(path: &CStr) -> Option<(Parallel, c_uint)> {
    // SAFETY: the handle keeps the library loaded for good, and the signatures are those of its ABI.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY);
        let symbol = |name: &CStr| {
            (!handle.is_null())
                .then(|| libc::dlsym(handle, name.as_ptr()))
                .filter(|it| !it.is_null())
        };
        let number = |name| {
            let function =
                std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(symbol(name)?);
            c_uint::try_from(function()).ok()
        };
        let (threads, cores) = (number(c"omp_get_max_threads")?, number(c"omp_get_num_procs")?);
        let parallel = std::mem::transmute::<*mut c_void, Parallel>(symbol(c"GOMP_parallel")?);
        // A team's first thread is not counted. No process gets much more than twice its threads.
        (threads > 1 && (threads..=2 * threads).contains(&cores))
            .then(|| (parallel, cores - threads + 2))
    }
}

/// Whether the limits on threads are far off. Other processes share them, so a trial could harm those.
fn has_room_for_threads() -> bool {
    const MARGIN: u64 = 512;
    // The machine's threads are at least as many as this user's.
    let of_user =
        getrlimit(Resource::Nproc).current.map(|most| most.saturating_sub(sysinfo().procs.into()));
    of_user.into_iter().chain(cgroup::room_for_threads()).all(|room| room >= MARGIN)
}

fn park_team() -> Option<Sender<()>> {
    extern "C" fn do_nothing(_: *mut c_void) {}
    let is_set = |name| std::env::var_os(name).is_some();
    // libgomp ends the process if it finds no room for a thread's stack.
    if is_set("OMP_WAIT_POLICY") || is_set("GOMP_SPINCOUNT") || limits::is_private_memory_limited()
    {
        return None;
    }
    let teams = Vec::from_iter(libraries::mapped(b"libgomp").iter().filter_map(|it| team_for(it)));
    // It does so too if a limit refuses a thread.
    if teams.is_empty() || !has_room_for_threads() {
        return None;
    }
    let (keeper, end) = channel();
    let park = move || {
        for (parallel, size) in teams {
            // SAFETY: this is what a compiler makes of an empty parallel region.
            unsafe { parallel(do_nothing, std::ptr::null_mut(), size, 0) };
        }
        // A thread's team lasts as long as it does.
        let _ = end.recv();
    };
    threads::spawn("tensorhop-omp", park).ok().and(Some(keeper))
}

/// Call this when a worker hands in a result.
#[inline]
pub fn suit_openmp_to_crowding() {
    let now = millis();
    if now >= LOOKED_AT.load(Relaxed) + LOOK_MS {
        LOOKED_AT.store(now, Relaxed);
        look(now);
    }
}

#[cold]
fn look(now: u64) {
    let (process, thread) = (Usage::of(libc::RUSAGE_SELF), Usage::of(libc::RUSAGE_THREAD));
    let mut state = STATE.lock();
    let (sample, own) = (process.since(state.process), thread.since(state.thread));
    if sample.micros < SAMPLE_MICROS {
        return;
    }
    (state.process, state.thread) = (process, thread);
    if state.judge(now, sample, own) {
        state.next_try_at = now + RETRY_MS;
        // Not under the lock: the loader has one of its own, which it holds around constructors.
        drop(state);
        let team = park_team();
        STATE.lock().team = team.map(|team| (fork::generation(), team));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::mpsc::{Receiver, TryRecvError};

    use super::*;

    const CROWDED: Usage = Usage { micros: 200_000, preemptions: 50 };
    const ALONE: Usage = Usage { micros: 200_000, preemptions: 1 };
    const HALF: Usage = Usage { micros: 100_000, preemptions: 0 };

    fn with_team_of(generation: u32) -> (State, Receiver<()>) {
        let (keeper, end) = channel();
        let team = Some((generation, keeper));
        (State { team, ..AT_START }, end)
    }

    #[test]
    fn the_team_ends_once_the_process_has_been_alone_for_a_while() {
        let (mut state, end) = with_team_of(fork::generation());
        assert!(!state.judge(5000, CROWDED, HALF) && !state.judge(5000 + ALONE_MS, ALONE, HALF));
        assert_eq!(end.try_recv(), Err(TryRecvError::Empty));
        assert!(!state.judge(5001 + ALONE_MS, ALONE, HALF));
        assert_eq!(end.try_recv(), Err(TryRecvError::Disconnected));
        assert!(!state.judge(9000, CROWDED, CROWDED), "one thread has done it all");
        assert!(state.judge(9000, CROWDED, HALF));
    }

    #[test]
    fn a_forked_child_leaves_its_parents_team_alone_and_parks_its_own() {
        let (mut state, end) = with_team_of(fork::generation().wrapping_sub(1));
        assert!(state.judge(5000, CROWDED, HALF));
        assert_eq!(end.try_recv(), Err(TryRecvError::Empty));
    }
}
