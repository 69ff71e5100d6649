//! Learning when all the work that is now queued on some devices has ended, without waiting for it.
//!
//! Since CUDA 12.5, one event can be recorded behind all of a context's streams. An older driver can
//! only wait for the context, so there a thread of ours for each does that. Either would invalidate a capture.
#![allow(unsafe_code)]

use std::collections::hash_map::{Entry, HashMap};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::capture;
use super::device::{Context, Gpu};
use super::driver::{self, Handle, NOT_READY, call, status};
use crate::error::{During, Result};
use crate::report::OrReport;
use crate::sys::{self, fork::PerProcess};

const A_MOMENT: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    Pending,
    Passed,
    /// It will never tell, so another must be made.
    Void,
}

/// A point behind the work of some devices.
pub(super) enum Mark {
    Events(Vec<Event>),
    Awaited(Vec<Outcome>),
}

pub(super) struct Event(Context, Handle);

type Outcome = Arc<OnceLock<Progress>>;

struct Request {
    outcome: Outcome,
    /// It is sent to as the wait begins, and dropped when that ends.
    begun: Sender<()>,
}

#[derive(Default)]
struct Waiters {
    /// For each device's thread, with the outcome of its last request.
    inboxes: HashMap<u32, (Sender<Request>, Outcome)>,
    have_stopped: bool,
}

impl Waiters {
    fn any_is_waiting(&self) -> bool {
        self.inboxes.values().any(|(_, last)| last.get().is_none())
    }
}

static SPARE_EVENTS: PerProcess<Mutex<Vec<(Context, Handle)>>> = PerProcess::new();
static WAITERS: PerProcess<Mutex<Waiters>> = PerProcess::new();

/// Whether several marks are worth having at once. A waiting thread serves one at a time.
pub(super) fn can_overlap() -> bool {
    driver::driver().is_ok_and(|driver| driver.cuCtxRecordEvent.is_some())
}

impl Event {
    fn record(gpu: &'static Gpu) -> Result<Self> {
        let (context, _current) = (gpu.context()?, gpu.enter()?);
        let mut spares = sys::lock(SPARE_EVENTS.get());
        spares.retain(|(owner, _)| owner.gpu.index != gpu.index || owner.id == context.id);
        let spare = spares.iter().position(|(owner, _)| owner.gpu.index == gpu.index);
        let mut handle = spare.map_or(0, |index| spares.swap_remove(index).1);
        drop(spares);
        // SAFETY: the event is made in the context that it is recorded in, with DISABLE_TIMING.
        unsafe {
            if handle == 0 {
                call!(cuEventCreate(&mut handle, 2))?;
            }
            let event = Self(context, handle);
            call!(cuCtxRecordEvent(gpu.primary()?, handle)).map(|()| event)
        }
    }

    /// A context that has failed or was reset runs nothing more.
    fn is_pending(&self) -> bool {
        // SAFETY: the event belongs to the context that is entered.
        let ask = |_current| unsafe { status!(cuEventQuery(self.1)) };
        matches!(self.0.enter().map(ask), Some(Ok(NOT_READY)))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        sys::lock(SPARE_EVENTS.get()).push((self.0, self.1));
    }
}

/// `None` if the context has failed, so that there is no work to wait for.
fn unless_failed<T>(gpu: &'static Gpu, outcome: Result<T>) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| if gpu.has_failed() { Ok(None) } else { Err(error) })
}

fn serve(gpu: &'static Gpu, requests: Receiver<Request>) {
    for Request { outcome, begun } in requests {
        let _no_capture = loop {
            match capture::exclude() {
                Some(guard) => break guard,
                None => std::thread::sleep(A_MOMENT),
            }
        };
        let wait = |_current| {
            if outcome.get().is_some() {
                return Ok(());
            }
            let _ = begun.send(());
            // SAFETY: takes no arguments.
            unsafe { call!(cuCtxSynchronize()) }
        };
        let awaited = unless_failed(gpu, gpu.enter().and_then(wait)).or_report(NOT_RELEASED);
        let _ = outcome.set(awaited.map_or(Progress::Void, |_| Progress::Passed));
    }
}

/// Has a device's thread wait for it.
fn request(gpu: &'static Gpu) -> Result<Outcome> {
    let (outcome, (begun, has_begun)) = (Outcome::default(), mpsc::channel());
    let mut waiters = sys::lock(WAITERS.get());
    if waiters.have_stopped {
        return Ok(outcome);
    }
    let (inbox, last) = match waiters.inboxes.entry(gpu.index) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let (inbox, requests) = mpsc::channel();
            sys::threads::spawn("tensorhop-cuda", move || serve(gpu, requests))
                .during("start the thread that waits for the device")?;
            entry.insert((inbox, outcome.clone()))
        }
    };
    *last = outcome.clone();
    let _ = inbox.send(Request { outcome: outcome.clone(), begun });
    drop(waiters);
    // The program may start a capture that nobody announces as soon as its call returns. So the
    // thread is given time to get into the driver, and one that is late must not go there.
    if !capture::are_all_announced() {
        match has_begun.recv_timeout(10 * A_MOMENT) {
            Ok(()) => _ = has_begun.recv_timeout(A_MOMENT / 2),
            Err(_) => _ = outcome.set(Progress::Void),
        }
    }
    Ok(outcome)
}

/// Gets the waiting threads out of the driver, which is about to be taken down.
pub(super) fn stop_waiting() {
    const PATIENCE: Duration = Duration::from_secs(2);
    let (began, stopped) = (Instant::now(), Waiters { have_stopped: true, ..Waiters::default() });
    let waiters = std::mem::replace(&mut *sys::lock(WAITERS.get()), stopped);
    while waiters.any_is_waiting() && began.elapsed() < PATIENCE {
        std::thread::sleep(A_MOMENT);
    }
}

/// Whether a new mark would queue behind one that an older driver's thread is still waiting for.
pub(super) fn is_taken() -> bool {
    sys::lock(WAITERS.get()).any_is_waiting()
}

/// Whether all the work that is queued on these devices ends within `patience`. The caller must keep
/// captures from starting meanwhile.
pub(super) fn fall_idle(gpus: Vec<&'static Gpu>, patience: Duration) -> bool {
    let began = Instant::now();
    let holds_in_time = |condition: &dyn Fn() -> bool| loop {
        let is_last_look = began.elapsed() >= patience;
        match condition() {
            false if !is_last_look && can_overlap() => std::hint::spin_loop(),
            false if !is_last_look => std::thread::yield_now(),
            holds => return holds,
        }
    };
    holds_in_time(&|| !is_taken())
        && Mark::new(gpus).or_report(NOT_RELEASED).is_some_and(|mark| {
            holds_in_time(&|| mark.progress() != Progress::Pending)
                && mark.progress() == Progress::Passed
        })
}

pub(super) const NOT_RELEASED: &str = "dropped CUDA tensors could not be released yet";

impl Mark {
    /// The caller must keep captures from starting meanwhile.
    pub(super) fn new(gpus: Vec<&'static Gpu>) -> Result<Self> {
        if can_overlap() {
            let record = |gpu| unless_failed(gpu, Event::record(gpu)).transpose();
            return gpus.into_iter().filter_map(record).collect::<Result<_>>().map(Self::Events);
        }
        gpus.into_iter().map(request).collect::<Result<_>>().map(Self::Awaited)
    }

    pub(super) fn progress(&self) -> Progress {
        match self {
            Self::Events(events) if events.iter().any(Event::is_pending) => Progress::Pending,
            Self::Events(_) => Progress::Passed,
            Self::Awaited(outcomes) => {
                let all = || outcomes.iter().map(|it| *it.get().unwrap_or(&Progress::Pending));
                let any = |wanted| all().find(|&it| it == wanted);
                any(Progress::Pending).or(any(Progress::Void)).unwrap_or(Progress::Passed)
            }
        }
    }
}
