//! The counters of `tensorhop run --report`. They lie in the job's journal, so they outlive a kill.
//!
//! Only one process writes a meter, and with the GIL, so no update needs to be atomic as a whole.
//! Reading the clock twice would add a tenth to a small message. So every message is counted, but in
//! a quick stream only one in [`STRIDE`] is timed, and stands for the others. Every wait is timed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use tensorhop::raw::lock;

/// A prime, so that it does not fall in step with a program's own pattern.
const STRIDE: u64 = 61;
/// A stream is quick once this many messages in a row have come within `QUICK_NANOS` of the last.
const QUICK_RUN: u64 = 256;
const QUICK_NANOS: u64 = 20_000;
/// A message of this size is always timed.
const LARGE_BYTES: u64 = 64 << 10;

/// 0 while nothing is metered. It rises in a forked child, which must not use its parent's meters.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static RECORDER: Mutex<Option<Py<PyAny>>> = Mutex::new(None);

/// From now on, channels ask `recorder` for their meters: see `tensorhop._report.channels`.
#[pyfunction]
pub fn start_metering(recorder: Py<PyAny>) {
    let _previous = lock(&RECORDER).replace(recorder);
    GENERATION.fetch_add(1, Relaxed);
}

pub fn recorder(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    lock(&RECORDER).as_ref().map(|it| it.bind(py).clone())
}

/// On the clock of `time.monotonic`.
fn nanos() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[inline]
fn add(counter: &AtomicU64, more: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(more), Relaxed);
}

/// What one process has sent on a channel, or received. The report reads the first five words.
#[repr(C)]
pub struct Side {
    messages: AtomicU64,
    bytes: AtomicU64,
    /// Pickling and copying, or the reverse.
    work_nanos: AtomicU64,
    wait_nanos: AtomicU64,
    /// When a long wait began, for a process that is killed in it.
    waiting_since: AtomicU64,
    /// How many more messages go untimed.
    to_skip: AtomicU64,
    quick_run: AtomicU64,
    last_timed: AtomicU64,
}

impl Side {
    pub fn begin_wait(&'static self) -> Waiting {
        Waiting { side: self, began: nanos() }
    }

    /// For a wait that is not cut into short sleeps. Returns the time.
    pub fn begin_long_wait(&self) -> u64 {
        let began = nanos();
        self.waiting_since.store(began, Relaxed);
        began
    }

    /// Adds its time to `side`.
    pub fn end_long_wait(&self, began: u64, side: &'static Side) {
        Waiting { side, began }.end();
        self.waiting_since.store(0, Relaxed);
    }

    pub fn count(&self, messages: u64) {
        add(&self.messages, messages);
    }

    #[inline]
    pub fn begin_message(&'static self) -> Stopwatch {
        let to_skip = self.to_skip.load(Relaxed);
        self.to_skip.store(to_skip.saturating_sub(1), Relaxed);
        Stopwatch { side: self, began: if to_skip == 0 { nanos() } else { 0 }, bytes: 0 }
    }

    #[cold]
    fn add_timed(&self, began: u64, waited: u64) {
        let (now, run) = (nanos(), self.quick_run.load(Relaxed));
        let work = (now - began).saturating_sub(waited);
        let stands_for = if run >= QUICK_RUN { STRIDE } else { 1 };
        // One that was slow, as when the scheduler stepped in, says nothing of the others.
        add(&self.work_nanos, work + (stands_for - 1) * work.min(QUICK_NANOS));
        let gap = now.saturating_sub(self.last_timed.swap(now, Relaxed));
        let run = if gap < stands_for * QUICK_NANOS { run + 1 } else { 0 };
        self.quick_run.store(run, Relaxed);
        self.to_skip.store(if run >= QUICK_RUN { STRIDE - 1 } else { 0 }, Relaxed);
    }
}

pub struct Waiting {
    side: &'static Side,
    began: u64,
}

impl Waiting {
    /// Returns how long it took.
    pub fn end(self) -> u64 {
        let waited = nanos() - self.began;
        add(&self.side.wait_nanos, waited);
        waited
    }
}

/// One message on its way in or out.
pub struct Stopwatch {
    side: &'static Side,
    /// 0 if it is not timed.
    began: u64,
    bytes: u64,
}

impl Stopwatch {
    #[inline]
    pub fn set_size(&mut self, bytes: u64) {
        self.bytes = bytes;
        if bytes >= LARGE_BYTES {
            self.side.quick_run.store(0, Relaxed);
            self.began = if self.began == 0 { nanos() } else { self.began };
        }
    }

    /// The message is through. It has `waited` for a part of the time.
    #[inline]
    pub fn stop(self, waited: u64) {
        add(&self.side.messages, 1);
        add(&self.side.bytes, self.bytes);
        if self.began != 0 {
            self.side.add_timed(self.began, waited);
        }
    }
}

#[pyclass(frozen, from_py_object, module = "tensorhop._native")]
#[derive(Clone, Copy)]
pub struct Meter(&'static [Side; 2]);

impl Meter {
    #[inline]
    pub fn sending(self) -> &'static Side {
        &self.0[0]
    }

    #[inline]
    pub fn receiving(self) -> &'static Side {
        &self.0[1]
    }
}

/// A handle's meter, which each process looks up once.
#[derive(Default)]
pub struct MeterCell {
    generation: AtomicU32,
    sides: AtomicPtr<[Side; 2]>,
}

impl MeterCell {
    #[inline]
    pub fn get(&self, find: impl FnOnce() -> PyResult<Option<Meter>>) -> PyResult<Option<Meter>> {
        let generation = GENERATION.load(Relaxed);
        if self.generation.load(Relaxed) != generation {
            let sides = find()?.map_or(std::ptr::null(), |meter| std::ptr::from_ref(meter.0));
            self.sides.store(sides.cast_mut(), Relaxed);
            self.generation.store(generation, Relaxed);
        }
        // SAFETY: it is null, or was a `&'static`.
        Ok(unsafe { self.sides.load(Relaxed).as_ref() }.map(Meter))
    }
}

#[pymethods]
impl Meter {
    #[classattr]
    const BYTES: usize = size_of::<[Side; 2]>();

    /// Over zeroes that a file has at `offset`, and keeps. They stay mapped for good.
    #[new]
    fn new(fd: i32, offset: usize) -> PyResult<Self> {
        if !offset.is_multiple_of(align_of::<Side>()) {
            return Err(PyValueError::new_err("a meter must be aligned"));
        }
        // SAFETY: it has no preconditions.
        let skipped = offset % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (len, start) = (skipped + Self::BYTES, (offset - skipped) as libc::off_t);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses a place that nothing else has.
        let at =
            unsafe { libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, fd, start) };
        if at == libc::MAP_FAILED {
            return Err(PyOSError::new_err(std::io::Error::last_os_error().to_string()));
        }
        // SAFETY: it is aligned and never unmapped, and any bytes are valid as atomics.
        Ok(Self(unsafe { &*at.byte_add(skipped).cast() }))
    }

    /// Begins a wait that happens in Python code, and returns the time.
    fn begin(&self) -> u64 {
        self.receiving().begin_long_wait()
    }

    /// Adds that wait to the sending side.
    fn end(&self, began: u64) {
        self.receiving().end_long_wait(began, self.sending());
    }

    /// Adds a message to the sending side.
    fn count(&self) {
        self.sending().count(1);
    }
}
