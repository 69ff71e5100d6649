//! Making `fork` safe while other threads are inside tensorhop.
//!
//! A thread passes a gate before it touches process-wide state. A fork closes the gate and waits
//! until nobody is inside, so the child inherits no taken mutex and no half-made change. Code
//! inside the gate must therefore be brief: it never sleeps, and never waits for the GIL.
//!
//! `_Fork` and a raw `clone` run no handler. Their child notices by a word that the kernel wipes in
//! every fork, and runs the children's hooks when it first comes to the gate.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const CLOSED: u32 = 1 << 31;
/// `CLOSED`, and the number of threads inside.
static GATE: AtomicU32 = AtomicU32::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Not a vector, since a fork copies each page that `malloc` writes to.
static HOOKS: Guarded<[Option<&'static Hooks>; MOST_HOOKS]> = Guarded::new([None; MOST_HOOKS]);
const MOST_HOOKS: usize = 8;

/// Points at one of the constants below, in a page that a fork wipes. Null until there are handlers.
static WITNESS: AtomicPtr<AtomicU32> = AtomicPtr::new(std::ptr::null_mut());
const WIPED: u32 = 0;
const RUNNING_HOOKS: u32 = 1;
const UP_TO_DATE: u32 = 2;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Whether this thread is making a fork, and has closed the gate for it.
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Work done around a fork, with the gate closed.
pub(crate) struct Hooks {
    pub(crate) prepare: fn(),
    /// Also runs when the fork failed.
    pub(crate) parent: fn(),
    /// Also runs, late and with no `prepare` before it, after a fork that ran no handler.
    pub(crate) child: fn(),
}

/// Has `hooks` run around every later fork. Registering them again changes nothing.
pub(crate) fn register(hooks: &'static Hooks) {
    insert(hooks, false);
}

/// The same, for hooks that must run before all others.
pub(crate) fn register_first(hooks: &'static Hooks) {
    insert(hooks, true);
}

fn insert(hooks: &'static Hooks, is_first: bool) {
    install();
    let mut all = HOOKS.lock();
    if !all.iter().flatten().any(|known| std::ptr::eq(*known, hooks)) {
        let last = all.iter().flatten().count();
        *all.get_mut(last).expect("MOST_HOOKS counts every static `Hooks`") = Some(hooks);
        all[..=last].rotate_right(is_first.into());
    }
}

fn witness() -> Option<&'static AtomicU32> {
    // SAFETY: it points at a word that is never unmapped. Acquires that word's first value.
    unsafe { WITNESS.load(Acquire).as_ref() }
}

/// Sees to it that there are handlers, and that the hooks have run for every fork so far.
#[inline]
pub(crate) fn install() {
    if witness().is_none_or(|word| word.load(Acquire) != UP_TO_DATE) {
        catch_up();
    }
}

#[cold]
fn catch_up() {
    if IS_FORKING.get() {
        return;
    }
    let Some(word) = witness() else {
        add_handlers();
        // Set only afterwards, or a fork in between would leave its child without handlers for good.
        let _ = WITNESS.compare_exchange(std::ptr::null_mut(), new_witness(), Release, Relaxed);
        return;
    };
    if word.compare_exchange(WIPED, RUNNING_HOOKS, Relaxed, Relaxed).is_ok() {
        IS_FORKING.set(true);
        DEPTH.set(DEPTH.get() + 1);
        child();
    }
    // Acquires what the hooks changed.
    while word.load(Acquire) != UP_TO_DATE {
        nap();
    }
}

/// Where the kernel cannot wipe a page, forks without handlers go unnoticed.
fn new_witness() -> *mut AtomicU32 {
    static NEVER_WIPED: AtomicU32 = AtomicU32::new(UP_TO_DATE);
    let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, size_of::<AtomicU32>());
    // SAFETY: the kernel picks a page that nothing else uses, and the other calls are on that page.
    unsafe {
        let Ok(page) = mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)
        else {
            return (&raw const NEVER_WIPED).cast_mut();
        };
        page.cast::<AtomicU32>().write(AtomicU32::new(UP_TO_DATE));
        let _ = mm::madvise(page, len, Advice::LinuxWipeOnFork);
        page.cast()
    }
}

/// For a child of a raw `clone` that uses no heap, and in which the hooks must not run.
pub(super) fn skip_hooks() {
    witness().inspect(|word| word.store(UP_TO_DATE, Relaxed));
}

/// Threads that race may each add them. One copy of each handler does the work.
pub(crate) fn add_handlers() {
    // SAFETY: the handlers are plain functions; glibc forgets them if this library is unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
}

fn nap() {
    std::thread::sleep(Duration::from_micros(50));
}

fn run(pick: fn(&Hooks) -> fn()) {
    let hooks = *HOOKS.lock();
    hooks.into_iter().flatten().for_each(|hooks| pick(hooks)());
}

extern "C" fn prepare() {
    if IS_FORKING.get() {
        return;
    }
    if witness().is_some() {
        catch_up();
    }
    IS_FORKING.set(true);
    while GATE.fetch_or(CLOSED, Acquire) & CLOSED != 0 {
        nap();
    }
    // Acquires what each thread released on leaving the gate.
    while GATE.load(Acquire) != CLOSED + DEPTH.get().min(1) {
        nap();
    }
    DEPTH.set(DEPTH.get() + 1);
    run(|hooks| hooks.prepare);
    // A large request has malloc merge its free lists. Each child would otherwise do that again, and
    // copy every page that has a chunk of theirs.
    let _ = std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(32 << 10);
}

extern "C" fn parent() {
    if !IS_FORKING.replace(false) {
        return;
    }
    run(|hooks| hooks.parent);
    DEPTH.set(DEPTH.get() - 1);
    GATE.fetch_and(!CLOSED, Release);
}

extern "C" fn child() {
    if !IS_FORKING.get() {
        return;
    }
    witness().inspect(|word| word.store(RUNNING_HOOKS, Relaxed));
    GENERATION.fetch_add(1, Relaxed);
    run(|hooks| hooks.child);
    IS_FORKING.set(false);
    DEPTH.set(DEPTH.get() - 1);
    GATE.store(DEPTH.get().min(1), Release);
    witness().inspect(|word| word.store(UP_TO_DATE, Release));
}

/// Whether this process comes from a fork, and has not executed another program since. `None` where
/// the kernel does not say, as under gVisor, which shows no flags at all.
pub(crate) fn is_forked() -> Option<bool> {
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = std::fs::read("/proc/self/stat").ok()?;
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let flags: u32 = after_name.split_whitespace().nth(6)?.parse().ok()?;
    (flags != 0).then_some(flags & PF_FORKNOEXEC != 0)
}

/// Differs from the value that any ancestor of this process saw.
#[inline]
pub(crate) fn generation() -> u32 {
    install();
    GENERATION.load(Relaxed)
}

/// While this lives, no other thread forks. It points at its thread's `DEPTH`, since finding that
/// takes a call in a shared library.
pub(crate) struct Gate(*const Cell<u32>);

impl Gate {
    #[inline]
    pub(crate) fn enter() -> Self {
        install();
        let gate = Self(DEPTH.with(std::ptr::from_ref));
        // Acquires what the fork hooks changed.
        if gate.depth().replace(gate.depth().get() + 1) == 0
            && GATE.fetch_add(1, Acquire) & CLOSED != 0
        {
            enter_after_fork();
        }
        gate
    }

    #[inline]
    fn depth(&self) -> &Cell<u32> {
        // SAFETY: the pointer keeps a gate on its thread, whose variable has no destructor.
        unsafe { &*self.0 }
    }
}

#[cold]
fn enter_after_fork() {
    loop {
        GATE.fetch_sub(1, Relaxed);
        while GATE.load(Relaxed) & CLOSED != 0 {
            nap();
        }
        if GATE.fetch_add(1, Acquire) & CLOSED == 0 {
            return;
        }
    }
}

impl Drop for Gate {
    #[inline]
    fn drop(&mut self) {
        if self.depth().replace(self.depth().get() - 1) == 1 {
            GATE.fetch_sub(1, Release);
        }
    }
}

/// A mutex that a forked child always finds free.
#[derive(Default)]
pub struct Guarded<T>(Mutex<T>);

pub struct Guard<'a, T> {
    value: MutexGuard<'a, T>,
    _gate: Gate,
}

impl<T> Guarded<T> {
    /// A free one.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// No other thread forks while it is held, so hold it briefly.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let gate = Gate::enter();
        Guard { value: super::lock(&self.0), _gate: gate }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// State that a forked child does not inherit: it starts from the default, and the parent's value
/// is never dropped there.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: a pointer stored here is to a leaked box, published by the exchange below.
            if let Some((made_in, value)) = unsafe { current.as_ref() }
                && *made_in == generation()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: another thread won, so nobody has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
