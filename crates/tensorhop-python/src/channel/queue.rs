//! The queue. `put` is written here and `get` in `receiver.rs`, so that a message costs no Python frame.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use pyo3::prelude::*;
use tensorhop::raw::{self, ChannelKind, QueueOptions, Turn};

use super::base::{Channel, Inner, Unused, kind};
use super::receiver::{Receiver, Truthy, base};
use crate::arrays::policy::{ByValue, SendPolicy};
use crate::codec::sending::send;
use crate::runtime::call::Call;

#[pyclass(frozen, subclass, extends = Receiver, module = "tensorhop._native")]
#[derive(Default)]
pub struct Queue {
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
        raw::lock(&self.0)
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

    /// Gives up the room that a queue or a topic was keeping for them.
    fn give_up_turn(&self, channel: &Bound<'_, Channel>) {
        match Channel::held(channel).as_deref() {
            Ok(Inner::Queue(queue)) => queue.give_up_turn(&self.lock().0),
            Ok(Inner::Topic(topic)) => topic.give_up_turn(&self.lock().0),
            _ => {}
        }
    }
}

impl Queue {
    #[inline]
    fn policy(this: &Bound<'_, Self>, queue: &raw::Queue) -> SendPolicy {
        let policy = match (this.as_super().get().is_drop_in.load(Relaxed), queue.pins()) {
            (false, _) => SendPolicy::DEFAULT,
            (true, false) => SendPolicy::DROP_IN,
            (true, true) => SendPolicy::DROP_IN_PINNED,
        };
        let by_value = ByValue {
            unnamed: this.get().sends_unnamed.load(Relaxed),
            interactive: this.get().sends_interactive.load(Relaxed),
            only_pure: this.get().sends_only_pure.load(Relaxed),
        };
        SendPolicy { by_value, ..policy }
    }

    #[inline]
    fn send(
        this: &Bound<'_, Self>,
        queue: &raw::Queue,
        call: &mut Call<'_>,
        obj: &Bound<'_, PyAny>,
        turn: &Turn,
    ) -> PyResult<()> {
        let policy = Self::policy(this, queue);
        call.meter = Channel::sends(base(this))?;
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
        Receiver::unbound(ChannelKind::Queue).add_subclass(Self::default())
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
        Channel::create(base(this), Inner::Queue, options, (name, lasting), timeout)
    }

    /// Has this handle send as `torch.multiprocessing` does.
    fn _become_drop_in(this: &Bound<'_, Self>) {
        this.as_super().get().is_drop_in.store(true, Relaxed);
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
        let inner = Channel::held(base(this))?;
        let call =
            Call::timed(this.py(), true, Some(timeout))?.metered(Channel::sends(base(this))?);
        call.run(|deadline| match kind!(inner, Queue).await_reader(deadline) {
            Err(tensorhop::Error::Full(_)) => Ok(false),
            other => other.map(|()| true),
        })
    }

    /// Counts a message that a feeder will send. False if the queue has no place for it.
    fn _promise(this: &Bound<'_, Self>) -> PyResult<bool> {
        let inner = Channel::held(base(this))?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).promise(deadline))
    }

    fn _withdraw(this: &Bound<'_, Self>, count: u32) -> PyResult<()> {
        let inner = Channel::held(base(this))?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).withdraw(count, deadline))
    }

    fn _size_with_promises(this: &Bound<'_, Self>) -> PyResult<u32> {
        let (mut call, inner) = (Call::new(this.py()), Channel::held(base(this))?);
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
            (Call::timed(this.py(), block, timeout)?, Channel::held(base(this))?);
        let turn = if is_promised { Turn::promised() } else { Turn::default() };
        Self::send(this, kind!(inner, Queue), &mut call, obj, &turn)
    }

    fn _unfinished(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(kind!(Channel::held(base(this))?, Queue).unfinished())
    }

    fn _add_task(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::held(base(this))?;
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
        let inner = Channel::opened(base(this))?;
        let queue = kind!(inner, Queue);
        // The drop-in's class decides what to do with a message that the heap should not take now.
        let leave = |error: Option<PyErr>| {
            this.call_method1("_put_another_way", (obj, block.0, timeout, error)).map(drop)
        };
        if this.get().is_feeding.load(Relaxed) || queue.is_backlogged() {
            return leave(None);
        }
        match Self::send(this, queue, &mut call, obj, &Turn::default()) {
            Err(error) if this.as_super().get().is_drop_in.load(Relaxed) => leave(Some(error)),
            sent => sent,
        }
    }

    /// A `put_nowait` that is one of a series of `tries`.
    fn _try_put(this: &Bound<'_, Self>, obj: &Bound<'_, PyAny>, tries: &Tries) -> PyResult<()> {
        let inner = Channel::opened(base(this))?;
        let queue = kind!(inner, Queue);
        let await_room = |turn: &Turn, call: &Call<'_>| queue.await_room(turn, &call.deadline());
        tries.make_one(this.py(), await_room, |call, turn| Self::send(this, queue, call, obj, turn))
    }

    /// The same as `put(obj, False)`.
    fn put_nowait(this: &Bound<'_, Self>, obj: &Bound<'_, PyAny>) -> PyResult<()> {
        Self::put(this, obj, Truthy(false), None)
    }

    /// The number of messages in the queue.
    fn qsize(this: &Bound<'_, Self>) -> PyResult<u32> {
        let (mut call, inner) = (Call::new(this.py()), Channel::held(base(this))?);
        call.timeout = Some(Duration::ZERO);
        call.run(|deadline| kind!(inner, Queue).size(deadline))
    }

    /// The most messages that the queue holds; 0 is no limit.
    #[getter]
    fn maxsize(this: &Bound<'_, Self>) -> PyResult<u32> {
        Ok(kind!(Channel::held(base(this))?, Queue).channel.maxsize())
    }

    /// How many messages `overflow="drop_oldest"` has dropped, in all processes.
    #[getter]
    fn dropped(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(kind!(Channel::held(base(this))?, Queue).dropped())
    }

    /// A descriptor that is readable while the queue has a message.
    fn _level_fd(this: &Bound<'_, Self>) -> PyResult<i32> {
        let inner = Channel::opened(base(this))?;
        Ok(Call::new(this.py()).run(|deadline| kind!(inner, Queue).fd(deadline))?.as_raw_fd())
    }

    fn _shutdown(this: &Bound<'_, Self>, immediate: bool) -> PyResult<()> {
        let inner = Channel::opened(base(this))?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).shut_down(immediate, deadline))
    }

    fn _task_done(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::held(base(this))?;
        Call::new(this.py()).run(|deadline| kind!(inner, Queue).task_done(deadline))
    }

    fn _join(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::held(base(this))?;
        let call = Call::new(this.py()).metered(Channel::sends(base(this))?);
        call.run(|deadline| kind!(inner, Queue).join(deadline))
    }
}
