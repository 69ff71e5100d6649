//! One thread that gives memory back while the program makes no tensorhop call. It exists only
//! while a chore has something left to watch, and no message depends on it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::fork::PerProcess;

const PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Schedule {
    running: bool,
    chores: Vec<&'static Chore>,
}

static SCHEDULE: PerProcess<Mutex<Schedule>> = PerProcess::new();

/// Periodic work.
pub struct Chore {
    /// Says whether it needs to run again.
    work: fn() -> bool,
    listed: PerProcess<AtomicBool>,
}

impl Chore {
    /// It runs only once it has been requested.
    pub const fn new(work: fn() -> bool) -> Self {
        Self { work, listed: PerProcess::new() }
    }

    pub(crate) fn is_requested(&'static self) -> bool {
        self.listed.get().load(SeqCst)
    }

    /// Has the chore run soon, and from then on for as long as it asks to.
    pub fn request(&'static self) {
        let listed = self.listed.get();
        if listed.load(SeqCst) || listed.swap(true, SeqCst) {
            return;
        }
        let mut schedule = super::lock(SCHEDULE.get());
        schedule.chores.push(self);
        // Without a thread, freed memory is still reused; it only stays committed.
        schedule.running =
            schedule.running || super::threads::spawn("tensorhop-tidy", serve).is_ok();
    }
}

fn serve() {
    loop {
        std::thread::sleep(PERIOD);
        let chores = std::mem::take(&mut super::lock(SCHEDULE.get()).chores);
        for chore in chores {
            // Cleared first, so that a request made during the work is not lost.
            chore.listed.get().store(false, SeqCst);
            if (chore.work)() {
                chore.request();
            }
        }
        let mut schedule = super::lock(SCHEDULE.get());
        if schedule.chores.is_empty() {
            schedule.running = false;
            return;
        }
    }
}
