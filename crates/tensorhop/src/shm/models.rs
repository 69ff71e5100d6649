//! loom models of the lock, the signal and the transactions that ship, and of the protocols built on
//! them. Run them with `RUSTFLAGS="--cfg loom" cargo test -p tensorhop --lib models`.
//!
//! Here a sleep never times out, so a wake-up that is lost shows as a deadlock.
//!
//! Nothing that needs a `Heap` is modelled: its locks lie in mapped memory, and loom's cannot.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::{self, Relaxed};

use super::fields::{Shared, U32, U64};
use super::lock::Lock;
use super::region::Region;
use super::signal::{Lookout, Signal};
use super::txn::{Log, Step, Txn, Users, Word};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::sys::borrowers::Borrowers;
use crate::sys::kept::Kept;
use crate::sys::mapping::Access;
use crate::sys::memfd;
use crate::sys::sparse::SparseMapping;

const DEAD: u32 = 9;
const FOREVER: Duration = Duration::MAX;

/// Runs each of `threads` with a serial of its own, in every order that has few `preemptions`.
fn model<S: Send + Sync + 'static>(
    preemptions: usize,
    state: fn() -> S,
    threads: &'static [fn(&S, u32)],
    finally: fn(&S),
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let state = Arc::new(state());
        let start = |(&work, serial): (&fn(&S, u32), u32)| {
            let state = state.clone();
            loom::thread::spawn(move || work(&state, serial))
        };
        let others: Vec<_> = threads[1..].iter().zip(2..).map(start).collect();
        threads[0](&state, 1);
        others.into_iter().for_each(|thread| thread.join().unwrap());
        finally(&state);
    });
}

/// The loop of `Locked::acquire`. Says whether the lock came from a dead owner.
fn acquire(lock: &Lock, serial: u32, first_nap: Duration) -> bool {
    let (mut has_waited, mut dead) = (false, None);
    loop {
        let inherited = dead.is_some_and(|dead| lock.take_over(dead, serial));
        if inherited || lock.try_lock(serial, has_waited) {
            return inherited;
        }
        let nap = if has_waited { FOREVER } else { first_nap };
        (has_waited, dead) = (true, lock.sleep(nap).filter(|&owner| owner == DEAD));
    }
}

#[derive(Default)]
struct Counter {
    lock: Lock,
    /// The increments and the repairs. loom reports any access that the lock does not order.
    counts: UnsafeCell<(u32, u32)>,
}

// SAFETY: `counts` is reached only under the lock, which is what the models check.
unsafe impl Sync for Counter {}

impl Counter {
    fn increment(&self, serial: u32, first_nap: Duration) {
        let repairs = u32::from(acquire(&self.lock, serial, first_nap));
        // SAFETY: see above.
        self.counts
            .with_mut(|counts| unsafe { *counts = ((*counts).0 + 1, (*counts).1 + repairs) });
        self.lock.unlock();
    }

    fn counts(&self) -> (u32, u32) {
        assert!(self.lock.is_free());
        // SAFETY: every thread has ended.
        self.counts.with(|counts| unsafe { *counts })
    }
}

#[test]
fn the_lock_excludes_and_wakes_every_sleeper() {
    const ADD: fn(&Counter, u32) = |counter, serial| counter.increment(serial, FOREVER);
    model(3, Counter::default, &[ADD; 3], |counter| assert_eq!(counter.counts(), (3, 0)));
}

#[test]
fn exactly_one_waiter_takes_over_from_a_dead_owner() {
    const ADD: fn(&Counter, u32) = |counter, serial| counter.increment(serial, Duration::ZERO);
    let abandoned = || {
        let counter = Counter::default();
        assert!(counter.lock.try_lock(DEAD, false));
        counter
    };
    model(2, abandoned, &[ADD; 3], |counter| assert_eq!(counter.counts(), (3, 1)));
}

/// Two counts that every step raises together.
#[repr(C)]
struct Pair {
    logs: [Log<3>; 2],
    narrow: U32,
    wide: U64,
}

// SAFETY: `repr(C)`, and made of atomics.
unsafe impl Shared for Pair {}

/// The region has real atomics, so loom varies the order of steps here, but not what a load sees.
struct Family {
    lock: Lock,
    region: Region,
    /// A bit for each serial.
    dead: AtomicU32,
}

struct Member<'a>(&'a Family, u32);

impl Users for Member<'_> {
    fn region(&self) -> &Region {
        &self.0.region
    }

    fn serial(&self) -> Result<u32> {
        Ok(self.1)
    }

    fn is_alive(&self, serial: u32) -> bool {
        // The kernel gives the newest answer, which in loom only a read-modify-write sees.
        self.0.dead.fetch_or(0, Relaxed) >> serial & 1 == 0
    }
}

impl Family {
    fn new() -> Self {
        let file = memfd::create("model").unwrap();
        memfd::fix_size(file.as_fd(), 4096).unwrap();
        let file = Arc::new(Kept::new(file).unwrap());
        let region = Region { mapping: SparseMapping::new(file, 0..4096, Access::Shared).unwrap() };
        Self { lock: Lock::default(), region, dead: AtomicU32::new(0) }
    }

    /// Commits one step through a log. One that `dies` does so halfway through a second.
    fn step(&self, serial: u32, side: usize, dies: bool) {
        let (member, pair) = (Member(self, serial), self.region.at::<Pair>(0).unwrap());
        let wait = Deadline::after(None);
        let mut txn = Txn::begin(&member, &self.lock, &pair.logs, side, (&wait).into()).unwrap();
        assert_eq!(u64::from(pair.narrow.get()), pair.wide.get(), "half a step shows");
        txn.add(&pair.narrow, 1);
        // Lets the others run in the middle of the step.
        self.dead.fetch_or(0, Relaxed);
        txn.add64(&pair.wide, 1);
        txn.commit();
        if dies {
            txn.add(&pair.narrow, 1);
            std::mem::forget(txn);
            self.dead.fetch_or(1 << serial, Relaxed);
            self.lock.time_out_on(serial);
        }
    }
}

#[test]
fn whoever_takes_over_undoes_the_dead_owners_step_in_either_log() {
    const DIE_ADDING: fn(&Family, u32) = |family, serial| family.step(serial, 0, true);
    const DIE_REMOVING: fn(&Family, u32) = |family, serial| family.step(serial, 1, true);
    const ADD: fn(&Family, u32) = |family, serial| family.step(serial, 0, false);
    let has_every_committed_step = |family: &Family| {
        family.step(4, 1, false);
        let pair = family.region.at::<Pair>(0).unwrap();
        assert_eq!((pair.narrow.get(), pair.wide.get()), (4, 4));
        assert!(family.lock.is_free() && pair.logs.iter().all(|log| log.unfinished_by().is_none()));
    };
    model(2, Family::new, &[DIE_ADDING, DIE_REMOVING, ADD], has_every_committed_step);
    model(2, Family::new, &[DIE_REMOVING, ADD, ADD], has_every_committed_step);
}

impl Word for AtomicU32 {
    fn load(&self, order: Ordering) -> u32 {
        self.load(order)
    }

    fn store(&self, value: u32, order: Ordering) {
        self.store(value, order);
    }
}

/// A message that a dead process was taking out of a list.
#[derive(Default)]
struct HalfTaken {
    step: Step<AtomicU32>,
    owner: AtomicU32,
}

#[test]
fn a_reaper_never_frees_a_message_that_was_put_back() {
    const LIST: u32 = 7;
    const REPAIR: fn(&HalfTaken, u32) = |it, serial| {
        it.owner.store(LIST, Relaxed);
        it.step.end();
        it.step.begin(serial);
        it.step.set_len(1);
    };
    const REAP: fn(&HalfTaken, u32) = |it, _| {
        if it.step.unfinished_by() != Some(DEAD) {
            assert_eq!(it.owner.load(Relaxed), LIST);
        }
    };
    let left_by_the_dead = || {
        let it = HalfTaken::default();
        it.step.begin(DEAD);
        it.step.set_len(1);
        it.owner.store(DEAD, Relaxed);
        it
    };
    model(3, left_by_the_dead, &[REPAIR, REAP], |_| {});
    model(3, left_by_the_dead, &[REAP, REPAIR], |_| {});
}

/// A piece of a `SparseMapping`.
#[derive(Default)]
struct Piece {
    borrowers: Borrowers,
    lock: Mutex<()>,
    /// loom reports a read that is not ordered with an unmapping.
    unmappings: UnsafeCell<u32>,
}

// SAFETY: that is what the model checks.
unsafe impl Sync for Piece {}

#[test]
fn nothing_is_unmapped_under_a_borrower() {
    const BORROW: fn(&Piece, u32) = |piece, _| {
        piece.borrowers.enter(|| drop(piece.lock.lock()));
        // SAFETY: see above.
        assert!(piece.unmappings.with(|count| unsafe { *count }) <= 1);
        piece.borrowers.leave();
    };
    const UNMAP: fn(&Piece, u32) = |piece, _| {
        let _lock = piece.lock.lock();
        // SAFETY: see above.
        piece.borrowers.unless_any(|| piece.unmappings.with_mut(|count| unsafe { *count += 1 }));
    };
    let is_free = |piece: &Piece| assert!(piece.borrowers.unless_any(|| {}));
    model(3, Piece::default, &[UNMAP, BORROW, BORROW], is_free);
}

/// The loop of `Waiter::until`.
fn wait(signal: &Signal, attempt: impl Fn() -> bool) {
    loop {
        let stamp = signal.stamp();
        if attempt() {
            return;
        }
        signal.sleep(stamp, FOREVER);
    }
}

#[derive(Default)]
struct Event {
    value: AtomicU32,
    signal: Signal,
}

#[test]
fn a_signal_wakes_waiters_that_arrive_while_it_clears_its_bit() {
    const WAIT: fn(&Event, u32) = |event, _| wait(&event.signal, || event.value.load(Relaxed) == 2);
    const COUNT: fn(&Event, u32) = |event, _| {
        for value in [1, 2] {
            event.value.store(value, Relaxed);
            event.signal.notify(u32::MAX);
        }
    };
    let after_a_timeout = || {
        let event = Event::default();
        event.signal.sleep(event.signal.stamp(), Duration::ZERO);
        event
    };
    model(2, after_a_timeout, &[COUNT, WAIT, WAIT], |event| assert_eq!(event.signal.stamp(), 4));
}

/// The waits and wake-ups of `sync::Semaphore`, which are also those of `sync::Lock`.
#[derive(Default)]
struct Semaphore {
    value: AtomicU32,
    was_raised: Signal,
}

impl Semaphore {
    fn acquire(&self, _serial: u32) {
        loop {
            let word = self.was_raised.listen();
            if self.value.fetch_update(Relaxed, Relaxed, |value| value.checked_sub(1)).is_ok() {
                return;
            }
            self.was_raised.sleep_listening(word, FOREVER);
        }
    }

    fn release_twice(&self, _serial: u32) {
        for _ in 0..2 {
            self.value.fetch_add(1, Relaxed);
            self.was_raised.notify_listener();
        }
    }
}

#[test]
fn no_listener_is_stranded_by_a_release_that_writes_nothing() {
    let threads: &[fn(&Semaphore, u32)] =
        &[Semaphore::release_twice, Semaphore::acquire, Semaphore::acquire];
    let after_a_timeout = || {
        let semaphore = Semaphore::default();
        semaphore.was_raised.listen();
        semaphore
    };
    for state in [Semaphore::default, after_a_timeout] {
        model(2, state, threads, |semaphore| assert_eq!(semaphore.value.load(Relaxed), 0));
    }
}

/// The waits and wake-ups of `Queue::send` and `Queue::take`, with room for one message.
#[derive(Default)]
struct Queue {
    lock: Lock,
    depth: AtomicU32,
    arrivals: Signal,
    room: Signal,
}

impl Queue {
    fn change(&self, serial: u32, (from, to): (u32, u32), signal: &Signal) -> bool {
        acquire(&self.lock, serial, FOREVER);
        let is_possible = self.depth.load(Relaxed) == from;
        if is_possible {
            self.depth.store(to, Relaxed);
        }
        self.lock.unlock();
        if is_possible {
            signal.notify(1);
        }
        is_possible
    }

    fn put(&self, serial: u32) {
        wait(&self.room, || self.depth.load(Relaxed) == 0);
        wait(&self.room, || self.change(serial, (0, 1), &self.arrivals));
    }

    fn get(&self, serial: u32) {
        let looks_empty = || self.lock.is_free() && self.depth.load(Relaxed) == 0;
        wait(&self.arrivals, || !looks_empty() && self.change(serial, (1, 0), &self.room));
    }

    fn assert_empty(&self) {
        assert_eq!(self.depth.load(Relaxed), 0);
    }
}

#[test]
fn no_receiver_of_a_bounded_queue_is_stranded() {
    const PUT_TWO: fn(&Queue, u32) = |queue, serial| (0..2).for_each(|_| queue.put(serial));
    model(1, Queue::default, &[PUT_TWO, Queue::get, Queue::get], Queue::assert_empty);
    model(3, Queue::default, &[Queue::put, Queue::get], Queue::assert_empty);
}

#[test]
fn no_sender_of_a_bounded_queue_is_stranded() {
    const GET_TWO: fn(&Queue, u32) = |queue, serial| (0..2).for_each(|_| queue.get(serial));
    model(2, Queue::default, &[GET_TWO, Queue::put, Queue::put], Queue::assert_empty);
}

/// The waits and wake-ups of a service's servers. Each stays busy for good with the call that it takes.
#[derive(Default)]
struct Service {
    waiting: AtomicU32,
    arrivals: Signal,
    lookout: Lookout,
}

impl Service {
    fn call_twice(&self, _serial: u32) {
        for _ in 0..2 {
            self.waiting.fetch_add(1, Relaxed);
            self.lookout.call(&self.arrivals, 1);
        }
    }

    /// `Waiter::until` with a lookout, and then the end of `Server::gather`.
    fn serve(&self, mut may_spin: bool) {
        loop {
            let seen = self.arrivals.stamp();
            if self.waiting.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
                break;
            }
            self.lookout.set(may_spin);
            may_spin = may_spin && self.arrivals.stamp() != seen;
            if !may_spin {
                self.lookout.set(false);
                self.arrivals.sleep(seen, FOREVER);
            }
            self.lookout.set(false);
        }
        if self.waiting.load(Relaxed) != 0 {
            self.lookout.call(&self.arrivals, 2);
        }
    }
}

#[test]
fn no_server_sleeps_through_a_call_that_was_left_to_a_lookout() {
    const SPIN: fn(&Service, u32) = |service, _| service.serve(true);
    const SLEEP: fn(&Service, u32) = |service, _| service.serve(false);
    let is_empty = |service: &Service| assert_eq!(service.waiting.load(Relaxed), 0);
    model(2, Service::default, &[Service::call_twice, SLEEP, SLEEP], is_empty);
    model(2, Service::default, &[SLEEP, SPIN, Service::call_twice], is_empty);
}
