//! The fork guard. A child forked after `cuInit`, whoever called that, cannot use the driver.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::sys::fork::{self, Guarded, Hooks};
use crate::sys::pinned::loaded_cuda_driver;
use crate::sys::{self, libraries};

/// The driver's status before `cuInit`.
pub(super) const NOT_INITIALIZED: c_uint = 3;

static INITIALISED: AtomicBool = AtomicBool::new(false);
/// How many devices the driver had when another library was found to have initialised it.
static DEVICES: AtomicI32 = AtomicI32::new(-1);
static BAD_FORK: AtomicBool = AtomicBool::new(false);
/// Whether the driver may have been inherited through a fork that came before the watch on forks.
static MAY_BE_INHERITED: OnceLock<bool> = OnceLock::new();

static HOOKS: Hooks = Hooks {
    prepare: ask_before_fork,
    parent: || {},
    child: || BAD_FORK.store(INITIALISED.load(Relaxed), Relaxed),
};

/// Starts watching forks. It loads nothing.
pub fn install() {
    fork::register(&HOOKS);
    if MAY_BE_INHERITED.get().is_none() {
        let may_be = fork::is_forked() != Some(false) && loaded_cuda_driver().is_some();
        let _gate = fork::Gate::enter();
        let _ = MAY_BE_INHERITED.set(may_be);
    }
}

/// Whether any library has initialised the driver, here or in an ancestor. Asking does not.
pub fn is_initialised() -> bool {
    let ask = || {
        // SAFETY: before `cuInit`, `cuDeviceGetCount` answers NOT_INITIALIZED and does nothing else.
        unsafe {
            let library = loaded_cuda_driver()?;
            let count =
                library.get::<unsafe extern "C" fn(*mut c_int) -> c_uint>("cuDeviceGetCount");
            let mut devices = -1;
            let status = count.ok()?(&mut devices);
            DEVICES.store(if status == 0 { devices } else { -1 }, Relaxed);
            Some(status != NOT_INITIALIZED)
        }
    };
    if !INITIALISED.load(Relaxed) && ask() == Some(true) {
        INITIALISED.store(true, Relaxed);
    }
    INITIALISED.load(Relaxed)
}

/// Looking for a driver that is not loaded goes through the file system, so a fork does that only if
/// the libraries may have changed since the last one.
fn ask_before_fork() {
    static WITHOUT_DRIVER: Guarded<Option<u64>> = Guarded::new(None);
    if INITIALISED.load(Relaxed) {
        return;
    }
    let (libraries, mut without_driver) = (libraries::fingerprint(), WITHOUT_DRIVER.lock());
    if libraries.is_none() || libraries != *without_driver {
        match loaded_cuda_driver() {
            Some(_) => _ = is_initialised(),
            None => *without_driver = libraries,
        }
    }
}

/// What the driver counted in an ancestor, for a child that can no longer ask it.
pub(super) fn inherited_count() -> Option<usize> {
    DEVICES.load(Relaxed).try_into().ok()
}

/// Whether the driver has been initialised, and not before a fork.
pub(super) fn is_usable() -> bool {
    check().is_ok() && is_initialised()
}

/// The same, for a caller that asks often about memory or contexts. Looking for a driver that is not
/// loaded goes through the file system, so a no is believed for less time than making a context takes.
pub(super) fn is_usable_by_now() -> bool {
    const BELIEVED_FOR_MS: u64 = 20;
    static DENIED_AT: AtomicU64 = AtomicU64::new(0);
    if !INITIALISED.load(Relaxed) && sys::millis() < DENIED_AT.load(Relaxed) + BELIEVED_FOR_MS {
        return false;
    }
    let usable = is_usable();
    if !usable {
        DENIED_AT.store(sys::millis(), Relaxed);
    }
    usable
}

/// Called before `cuInit`, so that a fork during it counts as after.
pub(super) fn expect_init() {
    install();
    INITIALISED.store(true, Relaxed);
}

/// A failed `cuInit` leaves nothing for a fork to spoil.
pub(super) fn init_has_failed() {
    INITIALISED.store(false, Relaxed);
}

/// For a `cuInit` that answers NOT_INITIALIZED, as it does after a bad fork but also for a broken
/// installation. Says whether it is the first, which a child that loaded tensorhop late learns only so.
pub(super) fn recognise_bad_fork() -> bool {
    let is_bad = MAY_BE_INHERITED.get() == Some(&true);
    BAD_FORK.store(is_bad, Relaxed);
    is_bad
}

pub(crate) fn check() -> Result<()> {
    if BAD_FORK.load(Relaxed) { Err(Error::BadFork) } else { Ok(()) }
}
