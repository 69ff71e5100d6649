//! Ranges of addresses that are set aside without being mapped.
//!
//! A reservation with `PROT_NONE` would count against `ulimit -v` and show in `VmSize`. So ranges are
//! only noted here, and lie in the middle of the process's largest gap. The kernel places other
//! mappings from one end of a gap, and would have to fill terabytes to reach them. A library that
//! picks its own address could still land in one. Mapping over it then fails, and nothing is harmed.

use std::collections::BTreeMap;
use std::ops::Range;

use super::fork::Guarded;
use super::mapping::HUGE_PAGE;
use crate::error::{During, Error, Result, bytes};

const ALIGN: usize = HUGE_PAGE as usize;

struct Zone {
    /// Empty until it is first needed.
    addresses: Range<usize>,
    /// The end of each claim, by its start.
    claims: BTreeMap<usize, usize>,
}

static ZONE: Guarded<Zone> = Guarded::new(Zone { addresses: 0..0, claims: BTreeMap::new() });

/// Addresses that no other claim overlaps. They start on a huge page.
pub(crate) struct Claim(Range<usize>);

/// The largest gap between the mappings that `/proc/self/maps` lists.
fn largest_gap(maps: &str) -> Range<usize> {
    let address = |text| usize::from_str_radix(text, 16).ok();
    let mappings = maps.lines().filter_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        // The page of `vsyscall` lies among the kernel's addresses.
        Some(address(start)?..address(end)?).filter(|it| it.start <= isize::MAX as usize)
    });
    let gaps = mappings.scan(0, |last, it| Some(std::mem::replace(last, it.end)..it.start));
    gaps.max_by_key(Range::len).unwrap_or(0..0)
}

impl Zone {
    fn addresses(&mut self) -> Result<Range<usize>> {
        if self.addresses.is_empty() {
            let maps = std::fs::read("/proc/self/maps")
                .during("find addresses for the heap through /proc, which must be mounted")?;
            let gap = largest_gap(&String::from_utf8_lossy(&maps));
            let margin = gap.len() / 8;
            self.addresses = (gap.start + margin).next_multiple_of(ALIGN)..gap.end - margin;
        }
        Ok(self.addresses.clone())
    }
}

/// The most that one claim should take, to leave room for others.
pub(crate) fn largest_claim() -> Result<u64> {
    Ok(ZONE.lock().addresses()?.len() as u64 / 2)
}

impl Claim {
    pub(super) fn new(len: u64) -> Result<Self> {
        let (mut zone, len) = (ZONE.lock(), len as usize);
        let Range { mut start, end } = zone.addresses()?;
        for (&next, &next_end) in &zone.claims {
            if start + len <= next {
                break;
            }
            start = next_end.next_multiple_of(ALIGN);
        }
        if start + len > end {
            return Err(Error::OutOfMemory(format!(
                "this process has no range of {} left to map a heap in: join fewer heaps, or lower \
                 TENSORHOP_BUDGET in the processes that make them",
                bytes(len as u64)
            )));
        }
        zone.claims.insert(start, start + len);
        Ok(Self(start..start + len))
    }

    pub(super) fn start(&self) -> usize {
        self.0.start
    }

    /// Gives up the addresses from `end` on.
    pub(super) fn truncate(&mut self, end: usize) {
        self.0.end = end.clamp(self.0.start + 1, self.0.end);
        ZONE.lock().claims.insert(self.0.start, self.0.end);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        ZONE.lock().claims.remove(&self.0.start);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::largest_gap;

    #[test]
    fn the_largest_gap_is_below_the_kernel() {
        let maps = "00400000-00500000 r-xp 0 fe:00 1 /usr/bin/a python\n\
                    7f0000000000-7f0000001000 rw-p 0 00:00 0\n\
                    ffffffffff600000-ffffffffff601000 --xp 0 00:00 0 [vsyscall]\n";
        assert_eq!(largest_gap(maps), 0x50_0000..0x7f00_0000_0000);
    }
}
