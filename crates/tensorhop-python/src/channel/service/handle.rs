//! A handle on a service. `call` is written here, so that it costs no Python frame.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::prelude::*;
use tensorhop::Error;
use tensorhop::raw::{self, ChannelKind, ServiceOptions, Window, lock};

use super::pending::{Pending, pipe_bytes, reply_of};
use super::server::Server;
use super::tracker::Tracker;
use crate::arrays::policy::{ByValue, SendPolicy};
use crate::channel::base::{Channel, Inner, Unused, kind};
use crate::channel::queue::Tries;
use crate::codec::decode::decode;
use crate::codec::sending::send;
use crate::runtime::call::Call;

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Service {
    /// Of this handle's requests.
    policy: Mutex<SendPolicy>,
    /// These two are for a pool's tasks. One that has shared tensors counts for at least the second.
    window: Mutex<Window>,
    least_with_tensors: AtomicU64,
}

impl Service {
    fn pending(this: &Bound<'_, Self>, call: raw::Pending) -> PyResult<Pending> {
        Ok(Pending::new(call, 0, Channel::receipts(this.as_super())?))
    }

    /// Makes a call, and takes its waits off the timeout. `explain` sees the errors of those.
    #[inline]
    fn begin(
        this: &Bound<'_, Self>,
        call: &mut Call<'_>,
        obj: &Bound<'_, PyAny>,
        tracker: Option<&Tracker>,
        explain: fn(Error) -> Error,
    ) -> PyResult<raw::Pending> {
        let (inner, left) = (Channel::opened(this.as_super())?, Cell::new(None));
        let service = kind!(inner, Service);
        let policy = *lock(&this.get().policy);
        call.meter = Channel::sends(this.as_super())?;
        call.timeout =
            call.run(|it| service.await_room(it).map(|()| it.remaining()).map_err(explain))?;
        let pending = send(call, obj, policy, |draft, deadline| {
            // SAFETY: see `send`.
            let pending = unsafe { service.prepare(draft, tracker.map(|it| &it.inner), deadline) };
            let pending = pending.and_then(|it| it.send(deadline).map(|()| it));
            left.set(deadline.remaining());
            pending.map_err(explain)
        })?;
        call.timeout = left.get();
        Ok(pending)
    }
}

#[pymethods]
impl Service {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: Unused<'_>, _kwargs: Option<Unused<'_>>) -> PyClassInitializer<Self> {
        let (window, least_with_tensors) = Default::default();
        let this = Self { policy: SendPolicy::DEFAULT.into(), window, least_with_tensors };
        Channel::unbound(Some(ChannelKind::Service)).add_subclass(this)
    }

    #[pyo3(signature = (*, maxsize = 0, retries = 0, pin_memory = false, name = None, lasting = false, timeout = None))]
    fn _create(
        this: &Bound<'_, Self>,
        maxsize: u32,
        retries: u32,
        pin_memory: bool,
        name: Option<&str>,
        lasting: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let options = ServiceOptions { maxsize, retries, pin_memory };
        Channel::create(this.as_super(), Inner::Service, options, (name, lasting), timeout)
    }

    /// Has this handle send its requests under `policy`.
    fn _send_as(&self, policy: SendPolicy, by_value: ByValue) {
        *lock(&self.policy) = SendPolicy { by_value, ..policy };
    }

    #[getter]
    fn _policy(&self) -> SendPolicy {
        *lock(&self.policy)
    }

    /// Has at most this many tasks wait that have shared tensors, however short their handles are.
    fn _limit_tasks_with_tensors(&self, most: u64) {
        self.least_with_tensors.store(Window::BYTES / most.max(1), Relaxed);
    }

    /// Makes a pool's task ready to be sent. With `at_once` it waits for nothing and runs no code of the
    /// program's own, and gives `None` if the window is full.
    fn _prepare_task(
        this: &Bound<'_, Self>,
        task: &Bound<'_, PyAny>,
        tracker: &Tracker,
        at_once: bool,
    ) -> PyResult<Option<Pending>> {
        let (inner, handle) = (Channel::opened(this.as_super())?, this.get());
        let (service, tracker) = (kind!(inner, Service), &tracker.inner);
        if at_once
            && (service.waiting() > lock(&handle.window).most_waiting() || tracker.is_inherited())
        {
            return Ok(None);
        }
        let policy = SendPolicy { runs_no_own_code: at_once, ..*lock(&handle.policy) };
        let mut call = Call::timed(this.py(), !at_once, None)?;
        call.meter = Channel::sends(this.as_super())?;
        let receipts = Channel::receipts(this.as_super())?;
        send(&call, task, policy, |draft, deadline| {
            let has_tensors = draft.views.iter().any(|view| !view.by_value);
            let least = if has_tensors { handle.least_with_tensors.load(Relaxed) } else { 0 };
            // SAFETY: see `send`.
            let pending = unsafe { service.prepare(draft, Some(tracker), deadline)? };
            Ok(Some(Pending::new(pending, pipe_bytes(draft).max(least), receipts)))
        })
    }

    /// Sends such a task, has `tracker` follow it, and says whether the window has room for another.
    fn _send_task(
        this: &Bound<'_, Self>,
        task: &Pending,
        tracker: &Tracker,
        tag: Py<PyAny>,
        at_once: bool,
    ) -> PyResult<bool> {
        let inner = Channel::opened(this.as_super())?;
        Call::timed(this.py(), !at_once, None)?.run(|deadline| task.inner.send(deadline))?;
        tracker.inner.add(&task.inner, tag);
        let mut window = lock(&this.get().window);
        window.add(task.bytes);
        Ok(kind!(inner, Service).waiting() <= window.most_waiting())
    }

    /// Waits until the window has room for another, or the service is shut down. False after `timeout`.
    fn _await_window(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<bool> {
        let (inner, most) =
            (Channel::opened(this.as_super())?, lock(&this.get().window).most_waiting());
        Call::timed(this.py(), true, timeout)?
            .run(|it| kind!(inner, Service).await_at_most(most, it))
    }

    /// How many calls wait for a server.
    fn _waiting(this: &Bound<'_, Self>) -> PyResult<u32> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).waiting())
    }

    fn _maxsize(this: &Bound<'_, Self>) -> PyResult<u32> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).channel.maxsize())
    }

    fn _is_full(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).is_full())
    }

    fn _server(this: &Bound<'_, Self>, policy: SendPolicy) -> PyResult<Server> {
        let server = kind!(Channel::opened(this.as_super())?, Service).server();
        let meter = Channel::find_meter(this.as_super(), true)?;
        Ok(Server::new(Call::new(this.py()).check(server)?, policy, meter))
    }

    /// Makes a call for `tracker` to follow. It waits for room for at most `timeout`.
    fn _begin(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        tracker: &Tracker,
        timeout: Option<f64>,
    ) -> PyResult<Pending> {
        let mut call = Call::timed(this.py(), true, timeout)?;
        Self::begin(this, &mut call, obj, Some(tracker), raw::as_timeout)
            .and_then(|it| Self::pending(this, it))
    }

    /// The same with no wait, as one of a series of `tries`. It raises `queue.Full`.
    #[pyo3(signature = (obj, tracker, tries = None))]
    fn _try_begin(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        tracker: &Tracker,
        tries: Option<&Tries>,
    ) -> PyResult<Pending> {
        let mut call = Call::timed(this.py(), false, None)?;
        let is_full = Self::_is_full(this)?;
        // A wait for room in the service ends the wait for memory.
        let so_far = |tries: &Tries| tries.lock().1.filter(|_| !is_full);
        call.memory_wait = tries.map(|tries| so_far(tries).into());
        let as_full =
            |error| if let Error::Stalled = error { Error::Full(error.to_string()) } else { error };
        let pending = Self::begin(this, &mut call, obj, Some(tracker), as_full);
        tries.inspect(|tries| tries.lock().1 = call.memory_wait.and_then(Cell::into_inner));
        Self::pending(this, pending?)
    }

    /// Send `obj` to a server, and return its handler's result or raise its exception.
    ///
    /// It waits for room and for a server if it has to, and raises `TimeoutError` after `timeout`
    /// seconds in all. It raises `WorkerDiedError` if its server dies and no retry is left, and
    /// `ShutDown` once the service takes no more calls.
    #[pyo3(signature = (obj, timeout = None))]
    fn call<'py>(
        this: &Bound<'py, Self>,
        obj: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut call = Call::timed(this.py(), true, timeout)?;
        let pending = Self::begin(this, &mut call, obj, None, raw::as_timeout)?;
        call.meter = Channel::receipts(this.as_super())?;
        let ending = call.run(|deadline| pending.wait(deadline))?;
        call.timeout = None;
        decode(&call, &mut reply_of(&call, &pending, ending)?)
    }

    /// How many are serving now, in all processes.
    #[getter]
    fn servers(this: &Bound<'_, Self>) -> PyResult<usize> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).servers())
    }

    fn _shutdown(this: &Bound<'_, Self>, immediate: bool) -> PyResult<()> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Service).shut_down(immediate, deadline))
    }
}
