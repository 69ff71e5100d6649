//! Errors that no call can return: those of housekeeping, of a fork's hooks, and of what follows a
//! delivery. Each is logged once, and kept for `tensorhop.stats()`.
//!
//! They arise in destructors and under locks, where a logger must not run, since it may wait for
//! the GIL or call tensorhop. So they are only listed there, and the janitor logs them.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::error::{Result, unless_stalled};
use crate::sys::{self, fork::PerProcess, janitor::Chore};

const KEPT: usize = 32;

struct Report {
    text: String,
    is_logged: bool,
}

static REPORTS: PerProcess<Mutex<VecDeque<Report>>> = PerProcess::new();

static CHORE: Chore = Chore::new(|| {
    log_reports();
    false
});

/// Reports an error after its `consequence`. One that comes again and again is listed once.
#[cold]
pub fn report(consequence: &str, error: &dyn std::fmt::Display) {
    let text = format!("{consequence}: {error}");
    let mut reports = sys::lock(REPORTS.get());
    if reports.iter().any(|known| known.text == text) {
        return;
    }
    if reports.len() == KEPT {
        reports.pop_front();
    }
    reports.push_back(Report { text, is_logged: false });
    drop(reports);
    CHORE.request();
}

/// Logs what has been reported since the last call. The caller must hold no lock of tensorhop's.
pub fn log_reports() {
    let fresh: Vec<String> = (sys::lock(REPORTS.get()).iter_mut())
        .filter_map(|report| {
            (!std::mem::replace(&mut report.is_logged, true)).then(|| report.text.clone())
        })
        .collect();
    fresh.iter().for_each(|text| log::error!(target: "tensorhop", "{text}"));
}

/// This process's latest reports, oldest first.
pub fn reports() -> Vec<String> {
    log_reports();
    sys::lock(REPORTS.get()).iter().map(|report| report.text.clone()).collect()
}

pub(crate) trait OrReport<T> {
    /// Reports a failure. A stopped peer is none: the work is left for a later turn.
    fn or_report(self, consequence: &str) -> Option<T>;
}

impl<T> OrReport<T> for Result<T> {
    #[inline]
    fn or_report(self, consequence: &str) -> Option<T> {
        unless_stalled(self).inspect_err(|error| report(consequence, error)).ok()?
    }
}

/// The consequence of any failure in housekeeping.
pub(crate) const NOT_FREED: &str = "memory that nothing uses could not be given back";
