//! Transactions: changes to shared state that a death cannot leave half made.
//!
//! Under a lock, each store first writes the old value to a log. `commit` empties the log with one
//! store. Whoever takes the lock from a dead owner writes the old values back, which may be done any
//! number of times. One transaction may commit many steps.
//!
//! A killed process has performed all of its stores by the time that the kernel reports it dead,
//! so only the compiler has to be kept from reordering them.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

use super::fields::{U32, U64};
use super::lock::Lock;
use super::region::Region;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::sys::fault_point;
use crate::sys::fork::Gate;

/// How long a call waits for a lock even though its timeout has passed: a running owner is done
/// well before then, so only a stopped one makes the call fail.
const GRACE: Duration = Duration::from_millis(400);

/// The processes that use a region, each known by a serial number.
pub(crate) trait Users: Sync {
    fn region(&self) -> &Region;
    /// This process's.
    fn serial(&self) -> Result<u32>;
    fn is_alive(&self, serial: u32) -> bool;
}

/// How long to wait for a lock before failing with [`Error::Stalled`].
#[derive(Clone, Copy)]
pub(crate) enum Wait<'a> {
    Until(&'a Deadline<'a>),
    /// Without letting the runtime's other threads or signal handlers run, so fit for a destructor.
    For(Duration),
}

impl Wait<'_> {
    /// For a few microseconds of spinning.
    pub(crate) const BARELY: Self = Self::For(Duration::ZERO);
}

impl<'a> From<&'a Deadline<'_>> for Wait<'a> {
    fn from(deadline: &'a Deadline<'_>) -> Self {
        Self::Until(deadline)
    }
}

/// A word of a [`Step`]. The models use loom's.
pub(super) trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
}

impl Word for U32 {
    #[inline]
    fn load(&self, order: Ordering) -> u32 {
        self.0.load(order)
    }

    #[inline]
    fn store(&self, value: u32, order: Ordering) {
        self.0.store(value, order);
    }
}

/// What a log says of its step to those who do not have the lock.
#[derive(Default)]
#[repr(C)]
pub(super) struct Step<W = U32> {
    /// How many old values the log has.
    len: W,
    /// The serial of the process that last used it.
    writer: W,
}

impl<W: Word> Step<W> {
    /// This and `end` release the old values that an undo has put back to `unfinished_by`.
    #[inline]
    pub(super) fn begin(&self, serial: u32) {
        self.writer.store(serial, Release);
    }

    #[inline]
    pub(super) fn set_len(&self, len: usize) {
        self.len.store(len as u32, Relaxed);
    }

    #[inline]
    pub(super) fn end(&self) {
        self.len.store(0, Release);
    }

    pub(super) fn unfinished_by(&self) -> Option<u32> {
        (self.len.load(Acquire) != 0).then(|| self.writer.load(Acquire))
    }
}

/// Old values, to undo an unfinished step. A lock has one log for each of the two sides that take
/// turns at it, so that neither writes the other's cache lines.
#[repr(C, align(64))]
pub(crate) struct Log<const N: usize> {
    step: Step,
    /// A field's offset, plus 1 if it has 64 bits; and its old value.
    entries: [[U64; 2]; N],
}

impl<const N: usize> Log<N> {
    /// The process whose step is under way, or has yet to be undone. It takes no lock. If it names
    /// nobody, or a later writer, the caller acquires what an undo has put back.
    pub(crate) fn unfinished_by(&self) -> Option<u32> {
        self.step.unfinished_by()
    }

    /// Swaps each old value with its field's. Going `backwards` undoes the step, and going forwards
    /// after that makes it again.
    #[cfg(all(test, not(loom)))]
    pub(crate) fn exchange(&self, region: &Region, backwards: bool) {
        let len = self.step.len.get() as usize;
        for nth in 0..len {
            let [place, old] = &self.entries[if backwards { len - 1 - nth } else { nth }];
            old.init(match place.get() {
                wide if wide & 1 == 1 => {
                    region.at::<U64>(wide - 1).unwrap().0.swap(old.get(), SeqCst)
                }
                narrow => region.at::<U32>(narrow).unwrap().0.swap(old.get() as u32, SeqCst).into(),
            });
        }
    }
}

/// A taken lock. No fork happens while it lives.
pub(crate) struct Locked<'a> {
    lock: &'a Lock,
    serial: u32,
    /// Its last owner, if that died holding it.
    pub(crate) dead_owner: Option<u32>,
    /// Set if that one's step could not be undone, so that the lock must stay in its name.
    is_left_unrepaired: bool,
    _gate: Gate,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(crate) fn acquire(lock: &'a Lock, users: &impl Users, wait: Wait<'_>) -> Result<Self> {
        let (mut waiting_since, mut dead) = (None::<Instant>, None);
        loop {
            let (gate, serial) = (Gate::enter(), users.serial()?);
            let dead_owner = dead.filter(|&dead| lock.take_over(dead, serial));
            if dead_owner.is_some() || lock.try_lock(serial, waiting_since.is_some()) {
                return Ok(Self {
                    lock,
                    serial,
                    dead_owner,
                    is_left_unrepaired: false,
                    _gate: gate,
                });
            }
            drop(gate);
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            let nap = waited.clamp(Duration::from_millis(2), Duration::from_millis(100));
            let sleep = || lock.sleep(nap).filter(|&owner| !users.is_alive(owner));
            dead = match wait {
                Wait::Until(deadline) if deadline.slice().is_some() || waited < GRACE => {
                    deadline.pause(sleep)?
                }
                Wait::For(limit) if waited < limit => sleep(),
                _ => return Err(Error::Stalled),
            };
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        fault_point();
        match self.dead_owner {
            Some(dead) if self.is_left_unrepaired => self.lock.leave_to(dead),
            _ => self.lock.unlock(),
        }
    }
}

pub(crate) struct Txn<'a> {
    region: &'a Region,
    step: &'a Step,
    entries: &'a [[U64; 2]],
    logged: usize,
    _locked: Locked<'a>,
}

/// It fails only if a field cannot be mapped, and may then be done again.
fn undo(region: &Region, step: &Step, entries: &[[U64; 2]]) -> Result<()> {
    for [place, old] in entries.iter().take(step.len.get() as usize).rev() {
        fault_point();
        let restored = match place.get() {
            wide if wide & 1 == 1 => region.at::<U64>(wide - 1).map(|f| f.init(old.get())),
            narrow => region.at::<U32>(narrow).map(|f| f.init(old.get() as u32)),
        };
        // An entry that points nowhere is damage, which the next reader of that state reports.
        if !matches!(restored, Err(Error::Corrupt(_))) {
            restored?;
        }
    }
    fault_point();
    step.end();
    Ok(())
}

impl<'a> Txn<'a> {
    /// Takes `lock`, and undoes what a dead owner left. It will write to `logs[side]`.
    #[inline]
    pub(crate) fn begin<const N: usize>(
        users: &'a impl Users,
        lock: &'a Lock,
        logs: &'a [Log<N>; 2],
        side: usize,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let (mut locked, region) = (Locked::acquire(lock, users, wait)?, users.region());
        if locked.dead_owner.is_some() {
            // Both, since the dead owner may have been repairing after another.
            let undone = logs.iter().try_for_each(|log| undo(region, &log.step, &log.entries));
            undone.inspect_err(|_| locked.is_left_unrepaired = true)?;
        }
        let Log { step, entries } = &logs[side];
        step.begin(locked.serial);
        Ok(Self { region, step, entries, logged: 0, _locked: locked })
    }

    #[inline]
    fn record(&mut self, place: u64, old: u64) {
        fault_point();
        let entry = &self.entries[self.logged];
        entry[0].init(place);
        entry[1].init(old);
        self.logged += 1;
        compiler_fence(SeqCst);
        self.step.set_len(self.logged);
        compiler_fence(SeqCst);
        fault_point();
    }

    #[inline]
    pub(crate) fn set(&mut self, field: &U32, value: u32) {
        if field.get() != value {
            self.record(self.region.offset_of(field), field.get().into());
            field.init(value);
        }
    }

    #[inline]
    pub(crate) fn set64(&mut self, field: &U64, value: u64) {
        if field.get() != value {
            self.record(self.region.offset_of(field) + 1, field.get());
            field.init(value);
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, field: &U32, change: i32) {
        self.set(field, field.get().wrapping_add_signed(change));
    }

    #[inline]
    pub(crate) fn add64(&mut self, field: &U64, change: i64) {
        self.set64(field, field.get().wrapping_add_signed(change));
    }

    /// Makes the stores so far permanent. Later ones are undone unless committed in turn.
    #[inline]
    pub(crate) fn commit(&mut self) {
        compiler_fence(SeqCst);
        fault_point();
        self.step.end();
        self.logged = 0;
        compiler_fence(SeqCst);
    }

    /// Undoes the stores since the last commit.
    #[inline]
    pub(crate) fn roll_back(&mut self) {
        if std::mem::take(&mut self.logged) != 0 {
            // These fields are mapped, since this process has just written them.
            let _ = undo(self.region, self.step, self.entries);
        }
    }
}

impl Drop for Txn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.roll_back();
    }
}
