//! The pool: blocks of device or pinned memory, cut from chunks by the heap's allocator.
//!
//! A process allocates in the device chunks that it made, and in any pinned chunk of its heap, first
//! in those that it has used before. Whoever drops the last hold frees, so memory comes back whichever
//! side dies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::chunk::{self, Chunk, Class, IDLE_MS, Purpose};
use super::device::Gpu;
use super::lease::{Lease, MemorySpace};
use super::release::reclaim;
use crate::deadline::Deadline;
use crate::error::{Error, Result, bytes};
use crate::heap::{Heap, LARGE_BLOCK};
use crate::sys::mapping::HUGE_PAGE;

/// What CUDA's own allocators align to.
const ALIGN: u64 = 512;
const SMALLEST_CHUNK: u64 = 8 << 20;
/// The pool grows by an eighth at a time, so that it never has much more than was asked for, and up
/// to these sizes. A larger chunk is made only for a larger request.
const LARGEST_DEVICE_CHUNK: u64 = 1 << 30;
const LARGEST_PINNED_CHUNK: u64 = 256 << 20;

/// An allocation under way.
struct Request<'a> {
    heap: &'a Arc<Heap>,
    purpose: Purpose,
    sizes: &'a [u64],
    leases: Vec<Lease>,
    /// The bytes of this process's chunks, at the last search.
    pool: u64,
}

fn rounded(size: u64) -> u64 {
    size.clamp(1, 1 << 50).next_multiple_of(ALIGN)
}

fn purpose(space: MemorySpace, size: u64) -> Purpose {
    let class = if space == MemorySpace::Pinned && size >= LARGE_BLOCK {
        Class::Large
    } else {
        Class::Ordinary
    };
    Purpose { space, class }
}

impl<'a> Request<'a> {
    fn new(heap: &'a Arc<Heap>, purpose: Purpose, sizes: &'a [u64]) -> Self {
        let leases = Vec::with_capacity(sizes.len());
        Self { heap, purpose, sizes, leases, pool: 0 }
    }

    fn missing(&self) -> &'a [u64] {
        &self.sizes[self.leases.len()..]
    }

    fn need(&self) -> u64 {
        self.missing().iter().copied().fold(0, u64::saturating_add)
    }

    fn fill_from(&mut self, chunk: &Arc<Chunk>, deadline: &Deadline<'_>) -> Result<()> {
        self.leases.extend(chunk.allocate(self.missing(), deadline)?);
        Ok(())
    }

    /// Takes what it can from the chunks that exist. Says whether that was all.
    fn fill(&mut self, deadline: &Deadline<'_>) -> Result<bool> {
        let (own, mut had) = (chunk::own(self.heap, self.purpose), usize::MAX);
        self.pool = own.iter().map(|chunk| chunk.len).sum();
        while std::mem::replace(&mut had, self.leases.len()) != self.leases.len() {
            own.iter().try_for_each(|chunk| self.fill_from(chunk, deadline))?;
        }
        while let Some(&size) = self.missing().first()
            && self.purpose.space == MemorySpace::Pinned
            && let Some(chunk) = chunk::adopt(self.heap, self.purpose, size, deadline)?
        {
            self.fill_from(&chunk, deadline)?;
        }
        Ok(self.missing().is_empty())
    }

    /// The same with the pinned chunks for the other size of block, as a last resort.
    fn fill_from_others(&mut self, deadline: &Deadline<'_>) -> Result<bool> {
        let (purpose, pool) = (self.purpose, self.pool);
        self.purpose.class =
            if purpose.class == Class::Large { Class::Ordinary } else { Class::Large };
        let is_done = self.fill(deadline);
        (self.purpose, self.pool) = (purpose, pool + self.pool);
        is_done
    }

    /// The size for a new chunk, which a stream of such requests fills.
    fn generous(&self, largest: u64) -> u64 {
        let step = (self.pool / 8).clamp(SMALLEST_CHUNK, largest);
        self.need() * (step / self.need()).max(1)
    }

    /// The same for a pinned one. Its block is whole huge pages, with room for a batch that is a
    /// little larger.
    fn generous_for_pinned(&self) -> u64 {
        let block = self.generous(LARGEST_PINNED_CHUNK).min(1 << 60) + chunk::pinned_overhead();
        let grain = (block.next_power_of_two() / 16).clamp(HUGE_PAGE, LARGEST_PINNED_CHUNK / 8);
        block.next_multiple_of(grain) - chunk::pinned_overhead()
    }

    /// Adds a chunk, and takes what is missing from it.
    fn grow(&mut self, deadline: &Deadline<'_>) -> Result<()> {
        let (heap, need) = (self.heap, self.need());
        let MemorySpace::Device(index) = self.purpose.space else {
            let len = need.max(self.generous_for_pinned().min(heap.room() / 2));
            let chunk = chunk::create_pinned(heap, len, self.purpose.class, deadline)?;
            // In this order, so that nobody else takes the room first.
            return self.fill_from(&chunk, deadline).and_then(|()| chunk.offer());
        };
        let create = |len| chunk::create_on_device(heap, Gpu::at(index)?, len, deadline);
        // Where messages keep growing, each would otherwise get a chunk that the next has outgrown.
        let outgrown =
            chunk::own(heap, self.purpose).into_iter().filter(|it| it.len < need && it.give_up());
        let doubled = outgrown.map(|it| (2 * it.len).min(LARGEST_DEVICE_CHUNK)).max();
        let generous = self.generous(LARGEST_DEVICE_CHUNK).max(doubled.unwrap_or(0));
        let chunk = create(generous).or_else(|error| match error {
            Error::OutOfMemory(_) if need < generous => create(need),
            other => Err(other),
        })?;
        self.fill_from(&chunk, deadline)
    }

    /// The most that could ever be had.
    fn capacity(&self) -> u64 {
        match self.purpose.space {
            MemorySpace::Pinned => self.heap.header().budget.get(),
            MemorySpace::Device(index) => {
                Gpu::at(index).ok().and_then(Gpu::memory).unwrap_or(u64::MAX)
            }
        }
    }

    fn explain(&self, error: Error) -> Error {
        match (error, self.purpose.space) {
            (Error::OutOfMemory(why), MemorySpace::Device(index)) => Error::OutOfMemory(format!(
                "no room for {} on CUDA device {index}, where this process's pool has {}: {why}",
                bytes(self.need()),
                bytes(self.pool)
            )),
            (other, _) => other,
        }
    }

    fn complete(mut self, deadline: &Deadline<'_>) -> Result<Vec<Lease>> {
        let (mut short_since, mut had_pool) = (None::<Instant>, false);
        while !self.missing().is_empty() && !self.fill(deadline)? {
            // Room may come free inside the pool, so a wait for a new chunk must look back there.
            let waited = short_since.map_or(Duration::ZERO, |since| since.elapsed());
            let is_last_try = waited > Duration::from_millis(2 * IDLE_MS);
            let (brief, is_pinned) =
                (deadline.without_waiting(), self.purpose.space == MemorySpace::Pinned);
            let error = match self.grow(if is_pinned && !is_last_try { &brief } else { deadline }) {
                Ok(()) => continue,
                Err(error @ (Error::OutOfMemory(_) | Error::Full(_) | Error::Stalled)) => error,
                Err(other) => return Err(other),
            };
            if is_pinned && self.fill_from_others(deadline)? {
                break;
            }
            short_since.get_or_insert_with(Instant::now);
            let heap = self.heap;
            deadline.detach(|| reclaim(heap));
            // With nothing in the pool, nothing can come back to it. A chunk that was just shed
            // does, once its receivers have unmapped it.
            had_pool |= self.pool != 0;
            let is_hopeless = matches!(error, Error::OutOfMemory(_))
                && (self.need() > self.capacity() || !had_pool && !waited.is_zero());
            if is_last_try || is_hopeless || !deadline.back_off(waited * 4)? {
                return Err(self.explain(error));
            }
        }
        Ok(self.leases)
    }
}

/// Allocates one block of each size.
pub(crate) fn allocate(
    heap: &Arc<Heap>,
    space: MemorySpace,
    sizes: &[u64],
    deadline: &Deadline<'_>,
) -> Result<Vec<Lease>> {
    let (sizes, mut leases) = (Vec::from_iter(sizes.iter().copied().map(rounded)), Vec::new());
    for alike in sizes.chunk_by(|&a, &b| purpose(space, a) == purpose(space, b)) {
        leases.append(&mut Request::new(heap, purpose(space, alike[0]), alike).complete(deadline)?);
    }
    Ok(leases)
}

/// A block for a [batch](Class::Batches), unless that would need a chunk which the heap [cannot spare](Heap::can_spare).
pub(crate) fn allocate_batch(
    heap: &Arc<Heap>,
    size: u64,
    deadline: &Deadline<'_>,
) -> Result<Option<Lease>> {
    let sizes = [rounded(size)];
    let mut request =
        Request::new(heap, Purpose { space: MemorySpace::Pinned, class: Class::Batches }, &sizes);
    if !request.fill(deadline)? && heap.can_spare(request.generous_for_pinned()) {
        match request.grow(&deadline.without_waiting()) {
            Ok(()) | Err(Error::OutOfMemory(_) | Error::Full(_) | Error::Stalled) => {}
            Err(other) => return Err(other),
        }
    }
    Ok(request.leases.pop())
}
