//! The queue. `put` and `get` are written here, so that a message costs no Python frame.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::exceptions::{PyException, PyKeyboardInterrupt};
use pyo3::prelude::*;
use smallvec::SmallVec;
use tensorhop::raw::{self, ChannelKind, Failure, Naming, QueueOptions, Turn};

use super::base::{Channel, Inner, Unused, kind};
use crate::arrays::policy::{ByValue, SendPolicy};
use crate::codec::decode::decode;
use crate::codec::sending::send;
use crate::runtime::call::Call;
use crate::runtime::signals::is_from_a_handler;

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
#[derive(Default)]
pub struct Queue {
    is_drop_in: AtomicBool,
    sends_unnamed: AtomicBool,
    sends_interactive: AtomicBool,
    sends_only_pure: AtomicBool,
    /// A feeder thread has messages of this process, and later ones must come after those.
    is_feeding: AtomicBool,
}

/// What the tries of one `put_async` have in common: how their waits for room and memory have gone.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Tries(Mutex<(Turn, Option<raw::MemoryWait>)>);

impl Tries {
    pub fn lock(&self) -> MutexGuard<'_, (Turn, Option<raw::MemoryWait>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `send` with no time to wait.
    pub fn make_one<T>(
        &self,
        py: Python<'_>,
        await_room: impl FnOnce(&Turn, &Call<'_>) -> tensorhop::Result<()>,
        send: impl FnOnce(&mut Call<'_>, &Turn) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut call = Call::timed(py, false, None)?;
        let (turn, memory_wait) = self.lock().clone();
        // A wait for room in the channel ends the wait for memory.
        let is_full = await_room(&turn, &call).is_err();
        call.raise_if_interrupted()?;
        call.memory_wait = Some(memory_wait.filter(|_| !is_full).into());
        let sent = send(&mut call, &turn);
        *self.lock() = (turn, call.memory_wait.and_then(Cell::into_inner));
        sent
    }
}

#[pymethods]
impl Tries {
    #[new]
    fn new() -> Self {
        Self(Mutex::new((Turn::kept(), None)))
    }
}

/// Any object, read for its truth as the standard library reads `block`.
pub struct Truthy(pub bool);

impl FromPyObject<'_, '_> for Truthy {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.is_truthy().map(Self)
    }
}

/// What becomes of a message whose opening has raised `error`.
pub fn judge(call: &Call<'_>, error: &PyErr) -> Failure {
    match () {
        // The message is not to blame for an exception in a wait, however often that comes.
        () if call.was_interrupted.get() => Failure::Interruption { tolerated: u8::MAX },
        // People press Ctrl-C again and again, and timers repeat. A handler that exits runs once.
        () if error.is_instance_of::<PyKeyboardInterrupt>(call.py) => {
            Failure::Interruption { tolerated: 3 }
        }
        () if error.is_instance_of::<PyException>(call.py) => match () {
            () if is_from_a_handler(call.py, error) => Failure::Interruption { tolerated: 3 },
            () if call.last_error_is_transient.get() => Failure::Transient,
            () => Failure::Permanent,
        },
        () => Failure::Interruption { tolerated: 1 },
    }
}

impl Queue {
    #[inline]
    fn policy(&self, queue: &raw::Queue) -> SendPolicy {
        let policy = match (self.is_drop_in.load(Relaxed), queue.pins()) {
            (false, _) => SendPolicy::DEFAULT,
            (true, false) => SendPolicy::DROP_IN,
            (true, true) => SendPolicy::DROP_IN_PINNED,
        };
        let unnamed = self.sends_unnamed.load(Relaxed);
        let by_value = ByValue {
            unnamed,
            interactive: self.sends_interactive.load(Relaxed),
            only_pure: self.sends_only_pure.load(Relaxed),
        };
        SendPolicy { by_value, ..policy }
    }

    #[inline]
    fn take<'py>(
        this: &Bound<'py, Self>,
        call: &mut Call<'py>,
        max_items: usize,
    ) -> PyResult<SmallVec<[Bound<'py, PyAny>; 1]>> {
        let inner = Channel::opened(this.as_super())?;
        call.meter = Channel::receipts(this.as_super())?;
        let queue = kind!(inner, Queue);
        let taken = call.run(|deadline| match this.get().is_drop_in.load(Relaxed) {
            true => queue.take_sent(max_items, deadline),
            false => queue.take(max_items, deadline),
        })?;
        let opened =
            queue.open_all(taken, |delivery| decode(call, delivery), |error| judge(call, error));
        opened.inspect_err(|_| raw::log_reports())
    }

    #[inline]
    fn send(
        this: &Bound<'_, Self>,
        queue: &raw::Queue,
        call: &mut Call<'_>,
        obj: &Bound<'_, PyAny>,
        turn: &Turn,
    ) -> PyResult<()> {
        let policy = this.get().policy(queue);
        call.meter = Channel::sends(this.as_super())?;
        // Before the object is read, so that a put that times out has shared nothing.
        call.timeout =
            call.run(|deadline| queue.await_room(turn, deadline).map(|()| deadline.remaining()))?;
        // SAFETY: see `send`.
        send(call, obj, policy, |draft, deadline| unsafe { queue.put(draft, turn, deadline) })
    }
}

#[pymethods]
impl Queue {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: Unused<'_>, _kwargs: Option<Unused<'_>>) -> PyClassInitializer<Self> {
        Channel::unbound(Some(ChannelKind::Queue)).add_subclass(Self::default())
    }

    #[pyo3(signature = (maxsize, *, maxbytes = 0, name = None, lasting = false, timeout = None, drop_oldest = false, pin_memory = false, count_tasks = false, like_a_pipe = false, limit_is_advice = false))]
    #[allow(clippy::too_many_arguments)]
    fn _create(
        this: &Bound<'_, Self>,
        maxsize: u32,
        maxbytes: u64,
        name: Option<&str>,
        lasting: bool,
        timeout: Option<f64>,
        drop_oldest: bool,
        pin_memory: bool,
        count_tasks: bool,
        like_a_pipe: bool,
        limit_is_advice: bool,
    ) -> PyResult<()> {
        let options = QueueOptions {
            maxsize,
            maxbytes,
            drop_oldest,
            pin_memory,
            count_tasks,
            like_a_pipe,
            limit_is_advice,
        };
        Channel::create(this.as_super(), Inner::Queue, options, Naming::new(name, lasting), timeout)
    }

    /// Has this handle send as `torch.multiprocessing` does.
    fn _become_drop_in(&self) {
        self.is_drop_in.store(true, Relaxed);
    }

    fn _send_by_value(&self, by_value: ByValue) {
        self.sends_unnamed.store(by_value.unnamed, Relaxed);
        self.sends_interactive.store(by_value.interactive, Relaxed);
        self.sends_only_pure.store(by_value.only_pure, Relaxed);
    }

    fn _set_feeding(&self, is_feeding: bool) {
        self.is_feeding.store(is_feeding, Relaxed);
    }

    /// Whether the reader has caught up within `timeout` seconds.
    fn _await_reader(this: &Bound<'_, Self>, timeout: f64) -> PyResult<bool> {
        let inner = Channel::held(this.as_super())?;
        Call::timed(this.py(), true, Some(timeout))?.metered(Channel::sends(this.as_super())?).run(
            |deadline| match kind!(inner, Queue).await_reader(deadline) {
                Err(tensorhop::Error::Full(_)) => Ok(false),
                other => other.map(|()| true),
            },
        )
    }

    /// Counts a message that a feeder will send. False if the queue has no place for it.
    fn _promise(this: &Bound<'_, Self>) -> PyResult<bool> {
        let inner = Channel::held(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).promise(deadline))
    }

    fn _withdraw(this: &Bound<'_, Self>, count: u32) -> PyResult<()> {
        let inner = Channel::held(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).withdraw(count, deadline))
    }

    fn _size_with_promises(this: &Bound<'_, Self>) -> PyResult<u32> {
        let (mut call, inner) = (Call::new(this.py()), Channel::held(this.as_super())?);
        call.timeout = Some(Duration::ZERO);
        call.run(|deadline| kind!(inner, Queue).size_with_promises(deadline))
    }

    /// A `put` that passes by the feeder, and works after `close`.
    #[pyo3(signature = (obj, block, timeout, is_promised = false))]
    fn _feed(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        block: bool,
        timeout: Option<f64>,
        is_promised: bool,
    ) -> PyResult<()> {
        let (mut call, inner) =
            (Call::timed(this.py(), block, timeout)?, Channel::held(this.as_super())?);
        let turn = if is_promised { Turn::promised() } else { Turn::default() };
        Self::send(this, kind!(inner, Queue), &mut call, obj, &turn)
    }

    fn _unfinished(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(kind!(Channel::held(this.as_super())?, Queue).unfinished())
    }

    fn _add_task(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::held(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).add_task(deadline))
    }

    /// Send `obj`, which may be anything that pickles.
    ///
    /// Once this returns, the whole message is in the queue and the sender may exit. If it raises,
    /// nothing was sent. A full queue raises `queue.Full` after `timeout` seconds, or at once if
    /// `block` is false.
    #[pyo3(signature = (obj, block = Truthy(true), timeout = None), text_signature = "($self, obj, block=True, timeout=None)")]
    fn put(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        block: Truthy,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let mut call = Call::timed(this.py(), block.0, timeout)?;
        let inner = Channel::opened(this.as_super())?;
        let (handle, queue) = (this.get(), kind!(inner, Queue));
        // The drop-in's class decides what to do with a message that the heap should not take now.
        let leave = |error: Option<PyErr>| {
            this.call_method1("_put_another_way", (obj, block.0, timeout, error)).map(drop)
        };
        if handle.is_feeding.load(Relaxed) || queue.is_backlogged() {
            return leave(None);
        }
        match Self::send(this, queue, &mut call, obj, &Turn::default()) {
            Err(error) if handle.is_drop_in.load(Relaxed) => leave(Some(error)),
            sent => sent,
        }
    }

    /// A `put_nowait` that is one of a series of `tries`.
    fn _try_put(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        tries: &Bound<'_, Tries>,
    ) -> PyResult<()> {
        let inner = Channel::opened(this.as_super())?;
        let queue = kind!(inner, Queue);
        let await_room = |turn: &Turn, call: &Call<'_>| queue.await_room(turn, &call.deadline());
        tries
            .get()
            .make_one(this.py(), await_room, |call, turn| Self::send(this, queue, call, obj, turn))
    }

    /// Gives up the room that was being kept for `tries`.
    fn _end_tries(this: &Bound<'_, Self>, tries: &Tries) {
        if let Ok(inner) = Channel::held(this.as_super())
            && let Inner::Queue(queue) = &*inner
        {
            queue.give_up_turn(&tries.lock().0);
        }
    }

    /// The same as `put(obj, False)`.
    fn put_nowait(this: &Bound<'_, Self>, obj: &Bound<'_, PyAny>) -> PyResult<()> {
        Self::put(this, obj, Truthy(false), None)
    }

    /// Take the oldest message.
    ///
    /// An empty queue raises `queue.Empty` after `timeout` seconds, or at once if `block` is
    /// false. A message with CUDA tensors is ready once its sender's stream has reached it.
    #[pyo3(signature = (block = Truthy(true), timeout = None), text_signature = "($self, block=True, timeout=None)")]
    fn get<'py>(
        this: &Bound<'py, Self>,
        block: Truthy,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Ok(Self::take(this, &mut Call::timed(this.py(), block.0, timeout)?, 1)?.swap_remove(0))
    }

    /// The same as `get(False)`.
    fn get_nowait<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::get(this, Truthy(false), None)
    }

    /// Wait for one message, then take those that are ready, up to `max_items`.
    ///
    /// Raises `queue.Empty` if none came within `timeout` seconds.
    #[pyo3(signature = (max_items, timeout = None))]
    fn get_many<'py>(
        this: &Bound<'py, Self>,
        max_items: i64,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut call = Call::timed(this.py(), true, timeout)?;
        Self::take(this, &mut call, max_items.max(0) as usize).map(SmallVec::into_vec)
    }

    /// The number of messages in the queue.
    fn qsize(this: &Bound<'_, Self>) -> PyResult<u32> {
        let (mut call, inner) = (Call::new(this.py()), Channel::held(this.as_super())?);
        call.timeout = Some(Duration::ZERO);
        call.run(|deadline| kind!(inner, Queue).size(deadline))
    }

    /// The most messages that the queue holds; 0 is no limit.
    #[getter]
    fn maxsize(this: &Bound<'_, Self>) -> PyResult<u32> {
        Ok(kind!(Channel::held(this.as_super())?, Queue).channel.maxsize())
    }

    /// How many messages `overflow="drop_oldest"` has dropped, in all processes.
    #[getter]
    fn dropped(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(kind!(Channel::held(this.as_super())?, Queue).dropped())
    }

    /// A descriptor that is readable while the queue has a message.
    fn _level_fd(this: &Bound<'_, Self>) -> PyResult<i32> {
        let inner = Channel::opened(this.as_super())?;
        Ok(Call::new(this.py()).run(|deadline| kind!(inner, Queue).fd(deadline))?.as_raw_fd())
    }

    fn _shutdown(this: &Bound<'_, Self>, immediate: bool) -> PyResult<()> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).shut_down(immediate, deadline))
    }

    fn _task_done(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::held(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).task_done(deadline))
    }

    fn _join(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::held(this.as_super())?;
        Call::new(this.py())
            .metered(Channel::sends(this.as_super())?)
            .run(|deadline| kind!(inner, Queue).join(deadline))
    }
}
