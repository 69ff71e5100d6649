//! Punching a hole, and seeing that its pages have gone.
//!
//! To free part of a huge page the kernel has to split it, which fails while anything else holds a
//! reference to it, as another process does during a page fault. The kernel then only zeroes that
//! part and reports success, so the heap would have more pages than it counts against its budget.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::mapping::{HUGE_PAGE, Mapping, page_size};

/// The pauses for one hole double, since the holder may first have to get a core.
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const ALL_PAUSES: Duration = Duration::from_millis(13);
/// A page that a device has pinned never splits, so after a wait in vain there is none for this long.
const REST_MS: u64 = 1000;

static RESTS_UNTIL: AtomicU64 = AtomicU64::new(0);

/// Punches the holes of one trim. They share one allowance for pauses, because a destructor may be
/// the caller, with the GIL held.
#[derive(Default)]
pub(crate) struct Puncher {
    paused: Duration,
}

impl Puncher {
    /// Gives back whole pages that nothing uses.
    pub(crate) fn punch(&mut self, mapping: &Mapping, range: Range<u64>) -> io::Result<()> {
        let mut next = FIRST_PAUSE;
        punch_until_gone(mapping, range, || {
            if super::millis() < RESTS_UNTIL.load(Relaxed) {
                return false;
            }
            let pause = next.min(ALL_PAUSES - self.paused);
            if pause.is_zero() {
                RESTS_UNTIL.store(super::millis() + REST_MS, Relaxed);
                return false;
            }
            std::thread::sleep(pause);
            self.paused += pause;
            next *= 2;
            true
        })
    }
}

/// `pause` is called between two tries, and says whether to go on.
fn punch_until_gone(
    mapping: &Mapping,
    range: Range<u64>,
    mut pause: impl FnMut() -> bool,
) -> io::Result<()> {
    // Only the ends of the range can lie inside a huge page.
    let is_left = || {
        (!range.start.is_multiple_of(HUGE_PAGE) && mapping.has_page(range.start))
            || (!range.end.is_multiple_of(HUGE_PAGE) && mapping.has_page(range.end - page_size()))
    };
    while mapping.punch(range.clone())? && is_left() && pause() {}
    Ok(())
}

#[cfg(all(test, not(loom)))]
#[allow(unsafe_code)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use rustix::pipe::{IoSliceRaw, SpliceFlags, vmsplice};

    use super::*;
    use crate::sys::mapping::Access;
    use crate::sys::memfd;

    #[test]
    fn a_hole_in_a_busy_huge_page_is_punched_again() {
        let half = HUGE_PAGE / 2;
        for (hole, kept) in [(0..half, half), (half..HUGE_PAGE, 0)] {
            let file = memfd::create("holes").unwrap();
            memfd::fix_size(file.as_fd(), HUGE_PAGE).unwrap();
            let mapping = Mapping::new(file.as_fd(), 0..HUGE_PAGE, Access::Shared).unwrap();
            let whole = 0..HUGE_PAGE;
            if mapping.populate(whole.clone()).and_then(|()| mapping.collapse(whole)).is_err() {
                return eprintln!("skipped: this kernel gives no huge page");
            }
            let committed = || rustix::fs::fstat(&file).unwrap().st_blocks as u64 * 512;

            // A pipe keeps a reference to a page that was spliced into it, until that is read.
            let (mut reader, writer) = io::pipe().unwrap();
            // SAFETY: the byte is inside the mapping, nothing writes to it, and the pipe only reads.
            unsafe {
                let byte = std::slice::from_raw_parts((mapping.address() + kept as usize) as _, 1);
                vmsplice(&writer, &[IoSliceRaw::from_slice(byte)], SpliceFlags::empty()).unwrap();
            }
            let mut puncher = Puncher::default();
            for _ in 0..3 {
                RESTS_UNTIL.store(0, Relaxed);
                puncher.punch(&mapping, hole.clone()).unwrap();
            }
            assert!(puncher.paused <= ALL_PAUSES, "the holes share one allowance");
            assert_eq!(committed(), HUGE_PAGE, "it gives up on a page that stays busy");

            let mut let_go = Some(|| reader.read_exact(&mut [0]).unwrap());
            let deadline = crate::sys::millis() + 10_000;
            let pause = || {
                if let Some(mut let_go) = let_go.take() {
                    let_go();
                }
                crate::sys::millis() < deadline
            };
            punch_until_gone(&mapping, hole.clone(), pause).unwrap();
            assert_eq!(committed(), half);

            let paused = puncher.paused;
            puncher.punch(&mapping, hole).unwrap();
            assert_eq!(puncher.paused, paused, "the next hole does not renew the allowance");
        }
    }
}
