//! What is left of views after a fork: runs of pages, which shrink as their blocks are dropped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::count::{self, Counted, MAX_MAPPINGS};
use crate::sys::address_space::Claim;
use crate::sys::mapping::Mapping;
use crate::sys::sparse::SparseMapping;

/// Once half the mappings are taken, only a gap of this size is worth one more.
const LARGE_GAP: usize = 1 << 20;

/// What the pages of a run are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// Still the heap's own.
    Heap,
    /// A forked child's copy, in shared memory of no file because private memory was refused.
    SharedCopy,
    Private,
}

pub(super) struct Run {
    pub(super) mapping: Mapping,
    pub(super) source: Source,
    /// A copy for forked children, and what its pages are.
    pub(super) snapshot: Option<(Mapping, Source)>,
    /// Declared after the mapping, which must go first.
    claim: Arc<Claim>,
    _counted: Counted,
}

/// By their first addresses.
pub(super) struct Runs(pub(super) BTreeMap<usize, Run>);

pub(super) fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

impl Run {
    /// The offsets in its mapping of some of its addresses.
    pub(super) fn offsets(&self, addresses: Range<usize>) -> Range<u64> {
        let start = self.mapping.address();
        (addresses.start - start) as u64..(addresses.end - start) as u64
    }
}

impl Runs {
    fn insert(&mut self, mapping: Mapping, source: Source, claim: Arc<Claim>) {
        let run = Run { mapping, source, snapshot: None, claim, _counted: Counted::new() };
        self.0.insert(run.mapping.address(), run);
    }

    pub(super) fn add_view(&mut self, view: SparseMapping) {
        let (mappings, claim) = view.into_mappings();
        let claim = Arc::new(claim);
        mappings.into_iter().for_each(|it| self.insert(it, Source::Heap, claim.clone()));
    }

    /// Those that have any of these addresses, last first.
    pub(super) fn touching(&self, addresses: Range<usize>) -> impl Iterator<Item = &Run> {
        let before_end = self.0.range(..addresses.end).rev().map(|(_, run)| run);
        before_end.take_while(move |run| !overlap(&run.mapping.addresses(), &addresses).is_empty())
    }

    /// Sees to it that no run reaches across the start of this page.
    pub(super) fn split_at(&mut self, address: usize) {
        if let Some((&start, run)) = self.0.range_mut(..address).next_back()
            && address < run.mapping.addresses().end
        {
            run.snapshot = None;
            let rest = run.mapping.split_off((address - start) as u64);
            let (source, claim) = (run.source, run.claim.clone());
            self.insert(rest, source, claim);
        }
    }

    /// Unmaps whole pages that no block uses. Says false if that is not worth the mapping which a hole
    /// in the middle of a run would cost.
    pub(super) fn unmap(&mut self, gap: Range<usize>) -> bool {
        let surrounds =
            |run: &Run| run.mapping.address() < gap.start && gap.end < run.mapping.addresses().end;
        let most = if gap.len() >= LARGE_GAP { MAX_MAPPINGS } else { MAX_MAPPINGS / 2 };
        if gap.is_empty() || count::mappings() >= most && self.touching(gap.clone()).any(surrounds)
        {
            return false;
        }
        self.split_at(gap.start);
        self.split_at(gap.end);
        while let Some((&start, _)) = self.0.range(gap.clone()).next() {
            self.0.remove(&start);
        }
        true
    }
}
