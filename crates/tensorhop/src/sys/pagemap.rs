//! Asking the kernel whether pages of a private mapping have been written, and so are copies.
//!
//! The format is that of the kernel's `admin-guide/mm/pagemap`. Its flags need no privilege.

use std::ops::Range;
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags};
use zerocopy::IntoBytes;

use super::fork::{Gate, PerProcess};
use super::kept::Kept;
use super::mapping::page_size;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;

static PAGEMAP: PerProcess<OnceLock<Option<Kept>>> = PerProcess::new();

fn read(pagemap: &Kept, addresses: Range<usize>) -> Option<bool> {
    let (file, page, mut entries) = (pagemap.get().ok()?, page_size() as usize, [0u64; 512]);
    let pages = addresses.start / page..addresses.end.div_ceil(page);
    for first in pages.clone().step_by(entries.len()) {
        let entries = &mut entries[..(pages.end - first).min(512)];
        let got = rustix::io::pread(file, entries.as_mut_bytes(), 8 * first as u64).ok()?;
        if got != size_of_val(entries) {
            return None;
        }
        if entries.iter().any(|entry| entry & (PRESENT | SWAPPED) != 0 && entry & OF_FILE == 0) {
            return Some(true);
        }
    }
    Some(false)
}

fn pagemap() -> Option<&'static Kept> {
    let open = || {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open("/proc/self/pagemap", flags, Mode::empty()).ok()?;
        // A sandbox may have the file and leave it blank, so it must show a page that was written.
        let on_stack = std::hint::black_box(&raw const flags) as usize;
        Kept::new(file).ok().filter(|file| read(file, on_stack..on_stack + 1) == Some(true))
    };
    // Entered first, since a thread that is inside it may be waiting for the cell.
    let _gate = PAGEMAP.get().get().is_none().then(Gate::enter);
    PAGEMAP.get().get_or_init(open).as_ref()
}

pub(crate) fn is_available() -> bool {
    pagemap().is_some()
}

/// Whether any of these pages may be a copy of this process's own.
pub(crate) fn may_have_copies(addresses: Range<usize>) -> bool {
    pagemap().and_then(|file| read(file, addresses)).unwrap_or(true)
}

/// This process's page faults so far. No page is copied without one.
pub(crate) fn faults() -> i64 {
    let usage = super::limits::usage(libc::RUSAGE_SELF);
    usage.ru_minflt + usage.ru_majflt
}
