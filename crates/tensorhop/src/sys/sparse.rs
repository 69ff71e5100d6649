//! A large file that is mapped only where it is used.
//!
//! Each offset has a fixed address, inside a [`Claim`], and pieces of 2 MiB are mapped there on first
//! use. So a block that spans pieces is contiguous, an address gives its offset by a subtraction, and
//! the kernel merges neighbouring pieces into one mapping.
//!
//! A piece is mapped *for good* if a reference into it may last, and otherwise only until the owner
//! calls [`SparseMapping::unmap_unused`] without naming it.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use zerocopy::FromZeros;

use super::address_space::Claim;
use super::borrowers::Borrowers;
use super::fork::Guarded;
use super::kept::Kept;
use super::limits;
use super::mapping::{Access, HUGE_PAGE, Mapping, invalidate_registrations, page_size};
use crate::error::{Error, Result};

pub(crate) const PIECE: u64 = HUGE_PAGE;

/// The states of a piece. Each implies those before it, but for the first.
const UNMAPPED: u8 = 0;
const MAPPED: u8 = 1;
/// Only while `unmap_unused` runs.
const IN_USE: u8 = 2;
const FOR_GOOD: u8 = 3;

/// A process may have 65,530 mappings by default. So once this many pieces are mapped, they are
/// mapped in pairs, then in fours and so on, and scattered ones soon merge.
const SCATTERED: usize = 1024;

/// Under `ulimit -v`, unused pieces may take one part in this many of the limit.
const UNUSED_SHARE: u64 = 32;
/// That share, as of the last time that a piece was mapped, and how much of it is taken.
static MAY_BE_UNUSED: AtomicU64 = AtomicU64::new(u64::MAX);
static UNUSED: AtomicU64 = AtomicU64::new(0);

/// Notes that `bytes` have fallen out of use. Says whether it is time to unmap what is unused.
#[inline]
pub(crate) fn note_unused(bytes: u64) -> bool {
    let most = MAY_BE_UNUSED.load(Relaxed);
    most != u64::MAX && UNUSED.fetch_add(bytes, Relaxed).saturating_add(bytes) > most
}

/// Starts that count again.
pub(crate) fn note_unmapped() {
    UNUSED.store(0, Relaxed);
}

/// The most to map at a time, for work that can be done in steps. It is whole pieces.
pub(crate) fn largest_step() -> u64 {
    MAY_BE_UNUSED.load(Relaxed).max(PIECE) / PIECE * PIECE
}

/// All offsets are those of the file.
pub(crate) struct SparseMapping {
    /// The addresses that the file would have from its start.
    whole: ManuallyDrop<Mapping>,
    /// The number of the piece that `states` starts with.
    first: usize,
    states: Box<[AtomicU8]>,
    /// The places in `states` of the mapped pieces. Its lock covers every change of state.
    mapped: Guarded<BTreeSet<usize>>,
    pub(crate) borrowers: Borrowers,
    file: Arc<Kept>,
    access: Access,
    /// It is taken only by `into_mappings`.
    claim: Option<Claim>,
}

/// For the calls on pages, which the caller must have had mapped.
impl Deref for SparseMapping {
    type Target = Mapping;

    #[inline]
    fn deref(&self) -> &Mapping {
        &self.whole
    }
}

/// Joins rising numbers into ranges.
fn runs(numbers: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    let mut numbers = numbers.peekable();
    std::iter::from_fn(move || {
        let start = numbers.next()?;
        let end = (start + 1..).find(|end| numbers.next_if_eq(end).is_none())?;
        Some(start..end)
    })
}

impl SparseMapping {
    /// For a `part` of the file, of which nothing is mapped yet.
    pub(crate) fn new(file: Arc<Kept>, part: Range<u64>, access: Access) -> Result<Self> {
        let (first, end) = (part.start / PIECE, part.end.div_ceil(PIECE));
        let claim = Claim::new((end - first) * PIECE)?;
        let states = <[AtomicU8]>::new_box_zeroed_with_elems((end - first) as usize)
            .map_err(|_| Error::OutOfMemory("no memory to map the heap: raise ulimit -v".into()))?;
        let origin = claim.start().wrapping_sub((first * PIECE) as usize);
        // SAFETY: it is never dropped, and is used only for pieces that are mapped.
        let whole = ManuallyDrop::new(unsafe { Mapping::from_raw(origin, part.end) });
        let (first, mapped, claim) = (first as usize, Guarded::default(), Some(claim));
        Ok(Self {
            whole,
            first,
            states,
            mapped,
            borrowers: Borrowers::default(),
            file,
            access,
            claim,
        })
    }

    pub(crate) fn file(&self) -> &Arc<Kept> {
        &self.file
    }

    /// Where an offset is, or would be if it were mapped.
    #[inline]
    pub(crate) fn address_of(&self, offset: u64) -> usize {
        self.whole.address().wrapping_add(offset as usize)
    }

    /// The places in `states` of the pieces that `bytes` lie in.
    #[inline]
    fn pieces(&self, bytes: &Range<u64>) -> Range<usize> {
        let place = |piece: u64| (piece as usize).wrapping_sub(self.first);
        place(bytes.start / PIECE)..place(bytes.end.div_ceil(PIECE))
    }

    fn offsets(&self, pieces: Range<usize>) -> Range<u64> {
        let offset = |place: usize| (self.first + place) as u64 * PIECE;
        offset(pieces.start)..offset(pieces.end).min(self.len().next_multiple_of(page_size()))
    }

    #[inline(always)]
    fn is_at_least(&self, bytes: &Range<u64>, state: u8) -> bool {
        // Acquires the mapping that `raise` made.
        let is_enough = |it: &AtomicU8| it.load(Acquire) >= state;
        let place = ((bytes.start / PIECE) as usize).wrapping_sub(self.first);
        // Nearly everything lies in one piece.
        bytes.end <= self.len()
            && match (bytes.start ^ bytes.end) < PIECE {
                true => self.states.get(place).is_some_and(is_enough),
                false => {
                    self.states.get(self.pieces(bytes)).is_some_and(|all| all.iter().all(is_enough))
                }
            }
    }

    #[inline]
    pub(crate) fn is_mapped(&self, bytes: &Range<u64>) -> bool {
        self.is_at_least(bytes, MAPPED)
    }

    /// The address of `bytes`. While it uses that, the caller must borrow, or name them to `unmap_unused`.
    #[inline]
    pub(crate) fn map(&self, bytes: Range<u64>) -> Result<usize> {
        self.reach(bytes, MAPPED)
    }

    /// The address of `bytes`, which is valid for as long as `self` lives.
    #[inline]
    pub(crate) fn map_for_good(&self, bytes: Range<u64>) -> Result<usize> {
        self.reach(bytes, FOR_GOOD)
    }

    #[inline(always)]
    fn reach(&self, bytes: Range<u64>, state: u8) -> Result<usize> {
        if !self.is_at_least(&bytes, state) {
            self.raise(&bytes, state)?;
        }
        Ok(self.address_of(bytes.start))
    }

    /// Keeps `unmap_unused` from doing anything, until the caller leaves `borrowers`.
    #[inline]
    pub(crate) fn begin_borrow(&self) {
        self.borrowers.enter(|| drop(self.mapped.lock()));
    }

    #[cold]
    #[inline(never)]
    fn raise(&self, bytes: &Range<u64>, state: u8) -> Result<()> {
        let (mut mapped, pieces) = (self.mapped.lock(), self.pieces(bytes));
        let Some(states) = self.states.get(pieces.clone()).filter(|_| bytes.end <= self.len())
        else {
            return Err(Error::Corrupt("an offset is out of range"));
        };
        if !self.is_mapped(bytes) {
            let share = limits::address_space().map_or(u64::MAX, |limit| limit / UNUSED_SHARE);
            MAY_BE_UNUSED.store(share, Relaxed);
            let step = (mapped.len() / SCATTERED).next_power_of_two();
            let end = pieces.end.next_multiple_of(step).min(self.states.len());
            let around = pieces.start / step * step..end;
            for run in runs(around.filter(|&place| self.states[place].load(Relaxed) == UNMAPPED)) {
                std::mem::forget(self.map_run(&mapped, run.clone())?);
                self.states[run.clone()].iter().for_each(|it| it.store(MAPPED, Release));
                mapped.extend(run);
            }
        }
        states.iter().for_each(|it| _ = it.fetch_max(state, Release));
        Ok(())
    }

    fn map_run(&self, mapped: &BTreeSet<usize>, run: Range<usize>) -> Result<Mapping> {
        let part = self.offsets(run.clone());
        let (address, len) = (self.address_of(part.start), (part.end - part.start) as usize);
        let closed = match self.file.get() {
            Ok(file) => return Mapping::at(address, file, part, self.access),
            Err(closed) => closed,
        };
        let before =
            mapped.range(..run.start).next_back().filter(|_| self.access != Access::Private);
        let known = self.address_of(self.offsets(*before.ok_or(closed)?..run.start).start);
        // SAFETY: that piece is mapped, and shared.
        unsafe { Mapping::at_distance(address, len, known, address - known) }
    }

    /// # Safety
    /// The pieces must be mapped, and the result becomes their only owner.
    unsafe fn take(&self, run: Range<usize>) -> Mapping {
        self.states[run.clone()].iter().for_each(|it| it.store(UNMAPPED, Relaxed));
        let part = self.offsets(run);
        // SAFETY: the caller's.
        unsafe { Mapping::from_raw(self.address_of(part.start), part.end - part.start) }
    }

    /// The bytes that `unmap_unused` could give back at most.
    pub(crate) fn temporary_bytes(&self) -> u64 {
        let is_temporary = |&&place: &&usize| self.states[place].load(Relaxed) == MAPPED;
        self.mapped.lock().iter().filter(is_temporary).count() as u64 * PIECE
    }

    /// Unmaps the pieces that are not mapped for good, and that none of `in_use` touches. It allocates
    /// nothing, since it is also the remedy for a lack of address space.
    ///
    /// # Safety
    /// `in_use` must cover all that is still used of what [`map`](Self::map) gave, and no thread may
    /// call that for other bytes meanwhile, unless it is borrowing. If one is, this returns false.
    pub(crate) unsafe fn unmap_unused(&self, in_use: impl Iterator<Item = Range<u64>>) -> bool {
        let mut mapped = self.mapped.lock();
        self.borrowers.unless_any(|| {
            for states in in_use.filter_map(|bytes| self.states.get(self.pieces(&bytes))) {
                let temporary = states.iter().filter(|it| it.load(Relaxed) == MAPPED);
                temporary.for_each(|it| it.store(IN_USE, Release));
            }
            let unused =
                mapped.iter().copied().filter(|&it| self.states[it].load(Relaxed) == MAPPED);
            // SAFETY: the caller's.
            runs(unused).for_each(|run| drop(unsafe { self.take(run) }));
            mapped.retain(|&place| {
                let state = &self.states[place];
                state.compare_exchange(IN_USE, MAPPED, Release, Relaxed) != Err(UNMAPPED)
            });
        })
    }

    /// [`invalidate_registrations`] for all that is mapped.
    pub(crate) fn invalidate_registrations(&self) {
        let Range { start, end } = self.offsets(0..self.states.len());
        invalidate_registrations(self.address_of(start)..self.address_of(end));
    }

    fn take_all(&mut self) -> Vec<Mapping> {
        let mapped = std::mem::take(&mut *self.mapped.lock());
        // SAFETY: they are mapped, and are no longer listed.
        runs(mapped.into_iter()).map(|run| unsafe { self.take(run) }).collect()
    }

    /// What is mapped, as ordinary mappings, and the claim that must outlive them.
    pub(crate) fn into_mappings(mut self) -> (Vec<Mapping>, Claim) {
        let (mappings, mut claim) = (self.take_all(), self.claim.take().expect("taken only here"));
        claim.truncate(mappings.last().map_or(0, |last| last.addresses().end));
        (mappings, claim)
    }
}

impl Drop for SparseMapping {
    fn drop(&mut self) {
        self.take_all();
    }
}
