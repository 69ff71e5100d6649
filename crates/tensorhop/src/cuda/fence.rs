//! Stream order between processes, without synchronising.
//!
//! The sender queues a write of a number to a word in the heap, behind the message's copies. The
//! receiver reads that word on the host. No stream ever waits on another process, which might die.
//! A word is used again only after its last write has landed, so its value only grows, by one at a
//! time. Where the device cannot write to the host, the stream calls a function that does.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::device::{Context, Gpu};
use super::driver::{attempt, call};
use super::mapping::Registration;
use super::stream::Stream;
use super::trigger::Trigger;
use super::{Keepalive, capture, idle};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::kind::Kind;
use crate::heap::tables::Tables;
use crate::heap::{Heap, Hold, registry};
use crate::shm::fields::U64;
use crate::sys::{self, fork::PerProcess, mapping::page_size};

/// A page of fences' words.
pub(crate) const FENCES_PAGE: Kind = Kind::new(6, 0);
/// Set from the host in a word whose write will never come. That word is not used again.
const FAILED: u64 = 1 << 63;
const WORDS: usize = 2048;
/// A page keeps its heap mapped, so one in a heap that the program has left goes after this long.
const IDLE_MS: u64 = 10_000;

/// A point in a stream, as it stands in a message.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Fence {
    word: u64,
    value: u64,
    /// The serial of the process whose stream it is.
    pub(crate) sender: u32,
    /// Whether the stream is of a library's own context.
    is_foreign: u32,
}

impl Fence {
    /// Whether it has landed because the stream reached it, rather than because that never will.
    pub(crate) fn has_succeeded(&self, tables: &Tables) -> Result<bool> {
        let written = tables.at::<U64>(self.word)?.0.load(Acquire);
        Ok(written >= self.value && written != self.value | FAILED)
    }

    /// Whether its stream has yet to reach it. A damaged fence is not waited for.
    pub(crate) fn is_pending(&self, tables: &Tables) -> Result<bool> {
        match tables.at::<U64>(self.word) {
            Err(Error::Corrupt(_)) => Ok(false),
            // The driver puts a barrier before the write, so this acquires the stream's earlier work.
            word => Ok(word?.0.load(Acquire) < self.value),
        }
    }
}

/// The words for the streams of one device.
struct Page {
    // Declared first, so that it is undone before the hold goes.
    registration: Option<Registration>,
    hold: Hold,
    context: Context,
    start: u64,
    /// The last value promised for each word.
    promised: Vec<u64>,
    /// Whether each is to be written by a library's own context, and not by `context`.
    is_foreign: Vec<bool>,
    next: usize,
    used_at: u64,
}

struct Pending {
    heap: Arc<Heap>,
    fences: Vec<Fence>,
    /// A library with its own context can free only on its own threads.
    is_foreign: bool,
    _kept: Keepalive,
}

#[derive(Default)]
struct Fences {
    pages: Vec<Page>,
    pending: VecDeque<Pending>,
}

static FENCES: PerProcess<Mutex<Fences>> = PerProcess::new();

impl Page {
    fn new(heap: &Arc<Heap>, gpu: &'static Gpu, deadline: &Deadline<'_>) -> Result<Self> {
        let len = (8 * WORDS as u64).next_multiple_of(page_size());
        let hold = heap.allocate_one(len + page_size(), FENCES_PAGE, deadline)?;
        let start = hold.offset().next_multiple_of(page_size());
        (0..WORDS as u64)
            .try_for_each(|word| heap.at::<U64>(start + 8 * word).map(|w| w.init(0)))?;
        heap.mark_cuda_user();
        let registration =
            deadline.detach(|| Registration::new(gpu, &heap.mapping, start..start + len))?;
        Ok(Self {
            registration,
            hold,
            context: gpu.context()?,
            start,
            promised: vec![0; WORDS],
            is_foreign: vec![false; WORDS],
            next: 0,
            used_at: 0,
        })
    }

    fn word(&self, word: usize) -> &U64 {
        self.hold
            .heap()
            .at(self.start + 8 * word as u64)
            .expect("it was written when the page was made")
    }

    fn has_landed(&self, word: usize) -> bool {
        self.word(word).get() >= self.promised[word]
    }

    fn reserve(&mut self, sender: u32, is_foreign: bool) -> Option<Reserved> {
        let word = (self.next..WORDS)
            .chain(0..self.next)
            .find(|&word| self.word(word).get() == self.promised[word])?;
        (self.next, self.used_at) = ((word + 1) % WORDS, sys::millis());
        self.promised[word] += 1;
        self.is_foreign[word] = is_foreign;
        let (word, value) = (self.start + 8 * word as u64, self.promised[word]);
        Some(Reserved {
            fence: Fence { word, value, sender, is_foreign: is_foreign.into() },
            block: self.hold.index(),
            is_registered: self.registration.is_some(),
        })
    }
}

struct Reserved {
    fence: Fence,
    block: u32,
    is_registered: bool,
}

/// # Safety
/// `word` must be that of a fence which has yet to land.
unsafe extern "C" fn land(word: *mut c_void) {
    // SAFETY: the caller's. Its page stays until then.
    unsafe { AtomicU64::from_ptr(word.cast()) }.fetch_add(1, Release);
}

/// Marks the present end of a stream. Also returns the block that a message with it must hold.
pub(crate) fn place(
    heap: &Arc<Heap>,
    device: u32,
    stream: Stream,
    deadline: &Deadline<'_>,
) -> Result<(Fence, u32)> {
    let (sender, gpu) = (heap.serial()?, Gpu::at(device)?);
    let suits = |page: &&mut Page| {
        Arc::ptr_eq(page.hold.heap(), heap)
            && page.context.gpu.index == device
            && page.context.is_alive()
    };
    let Reserved { fence, block, is_registered } = loop {
        let mut fences = sys::lock(FENCES.get());
        let mut pages = fences.pages.iter_mut().filter(suits);
        if let Some(reserved) = pages.find_map(|page| page.reserve(sender, stream.context != 0)) {
            break reserved;
        }
        drop(fences);
        let page = Page::new(heap, gpu, deadline)?;
        sys::lock(FENCES.get()).pages.push(page);
    };
    let word = heap.at::<U64>(fence.word)?;
    let queued = stream.open(device).and_then(|stream| {
        let (word, mut target) = (word.0.as_ptr(), 0);
        // SAFETY: the word's page stays until the write has landed.
        unsafe {
            let is_queued = is_registered
                && attempt!(cuMemHostGetDevicePointer_v2(&mut target, word as usize, 0))?
                && attempt!(cuStreamWriteValue64_v2(stream.handle, target, fence.value, 0))?;
            if is_queued {
                Ok(())
            } else {
                call!(cuLaunchHostFunc(stream.handle, land, word.cast()))
            }
        }
    });
    queued.inspect_err(|_| word.0.store(fence.value, Release))?;
    Ok((fence, block))
}

/// Drops `kept` once the streams have passed these fences.
pub(crate) fn keep_until(heap: &Arc<Heap>, fences: Vec<Fence>, kept: Keepalive) {
    let is_foreign = fences.iter().any(|fence| fence.is_foreign != 0);
    sys::lock(FENCES.get()).pending.push_back(Pending {
        heap: heap.clone(),
        fences,
        is_foreign,
        _kept: kept,
    });
}

/// Drops what the streams have finished with: on the program's threads the oldest entries, and
/// `in_background` all that may be dropped there. Says whether any of those is left.
pub(super) fn collect(in_background: bool) -> bool {
    let is_mine = |pending: &Pending| !(in_background && pending.is_foreign);
    let is_done = |pending: &Pending| {
        let has_landed = |fence: &Fence| matches!(fence.is_pending(&pending.heap), Ok(false));
        is_mine(pending) && pending.fences.iter().all(has_landed)
    };
    let mut done = Vec::new();
    let mut fences = sys::lock(FENCES.get());
    for _ in 0..fences.pending.len() {
        if fences.pending.front().is_some_and(is_done) {
            done.extend(fences.pending.pop_front());
        } else if in_background {
            fences.pending.rotate_left(1);
        } else {
            break;
        }
    }
    let any_left = in_background && fences.pending.iter().any(is_mine);
    drop(fences);
    any_left
}

/// Tells the receivers of fences that a context which has failed or was reset will never reach.
/// Otherwise they would wait for as long as this process lives, and every later message behind them.
pub(super) fn abandon_failed() {
    let contexts = Vec::from_iter(sys::lock(FENCES.get()).pages.iter().map(|page| page.context));
    for context in contexts.into_iter().filter(|it| !it.is_alive() || it.gpu.has_failed()) {
        let is_its = |page: &&Page| {
            (page.context.gpu.index, page.context.id) == (context.gpu.index, context.id)
        };
        for page in sys::lock(FENCES.get()).pages.iter().filter(is_its) {
            for word in (0..WORDS).filter(|&word| !page.is_foreign[word] && !page.has_landed(word))
            {
                page.word(word).0.store(page.promised[word] | FAILED, Release);
            }
        }
    }
}

/// Whether a stream has yet to reach a fence of this process.
pub(super) fn any_outstanding() -> bool {
    sys::lock(FENCES.get()).pages.iter().any(|page| !(0..WORDS).all(|word| page.has_landed(word)))
}

pub(super) fn shed(trigger: Trigger) {
    let Some(_no_capture) = capture::exclude() else { return };
    let now = sys::millis();
    let is_unused = |page: &mut Page| {
        let is_left = now > page.used_at + IDLE_MS && !registry::is_home(page.hold.heap());
        (is_left || !page.context.is_alive()) && (0..WORDS).all(|word| page.has_landed(word))
    };
    let any_is_unused = sys::lock(FENCES.get()).pages.iter_mut().any(is_unused);
    let Some(_permit) = any_is_unused.then(|| idle::permit(trigger.if_busy())).flatten() else {
        return;
    };
    let shed: Vec<_> = sys::lock(FENCES.get()).pages.extract_if(.., is_unused).collect();
    drop(shed);
}
