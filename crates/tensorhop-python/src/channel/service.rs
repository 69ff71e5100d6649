//! The service, its calls and its servers. `call` is written here, so that it costs no Python frame.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tensorhop::Error;
use tensorhop::raw::{self, ChannelKind, Draft, Ending, Naming, ServiceOptions, View};

use super::base::{Channel, Inner, Unused, kind};
use super::queue::Tries;
use crate::arrays::policy::{ByValue, SendPolicy};
use crate::codec::decode::{self, decode};
use crate::codec::delivery::Delivery;
use crate::codec::sending::send;
use crate::runtime::call::{Call, hooks};

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Service {
    /// Of this handle's requests.
    policy: Mutex<SendPolicy>,
    last_pipe_bytes: AtomicU64,
}

/// A tensor that is not sent by value takes only a handle in a pipe of `torch.multiprocessing`.
fn pipe_bytes(draft: &Draft<'_>) -> u64 {
    const HANDLE_BYTES: u64 = 256;
    let bytes = |view: &View| if view.by_value { view.layout.span() } else { HANDLE_BYTES };
    draft.views.iter().map(bytes).fold(draft.body.len() as u64, u64::saturating_add)
}

impl Service {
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
        let policy = *this.get().policy.lock().unwrap_or_else(PoisonError::into_inner);
        call.timeout =
            call.run(|it| service.await_room(it).map(|()| it.remaining()).map_err(explain))?;
        let pending = send(call, obj, policy, |draft, deadline| {
            this.get().last_pipe_bytes.store(pipe_bytes(draft), Relaxed);
            // SAFETY: see `send`.
            let pending = unsafe { service.begin(draft, tracker.map(|it| &it.0), deadline) };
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
        let this = Self { policy: SendPolicy::DEFAULT.into(), last_pipe_bytes: 0.into() };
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
        Channel::create(
            this.as_super(),
            Inner::Service,
            options,
            Naming::new(name, lasting),
            timeout,
        )
    }

    /// Has this handle send its requests under `policy`.
    fn _send_as(&self, policy: SendPolicy, by_value: ByValue) {
        *self.policy.lock().unwrap_or_else(PoisonError::into_inner) =
            SendPolicy { by_value, ..policy };
    }

    /// About what this handle's last request would have taken in a pipe of `torch.multiprocessing`.
    #[getter]
    fn _last_pipe_bytes(&self) -> u64 {
        self.last_pipe_bytes.load(Relaxed)
    }

    /// How many calls wait for a server.
    fn _waiting(this: &Bound<'_, Self>) -> PyResult<u32> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).waiting())
    }

    /// Waits until at most `most` do, or the service is shut down.
    fn _await_backlog(this: &Bound<'_, Self>, most: u32) -> PyResult<()> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Service).await_at_most(most, deadline))
    }

    fn _maxsize(this: &Bound<'_, Self>) -> PyResult<u32> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).channel.maxsize())
    }

    fn _is_full(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).is_full())
    }

    fn _tracker(this: &Bound<'_, Self>) -> PyResult<Tracker> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Service).tracker(deadline)).map(Tracker)
    }

    fn _server(this: &Bound<'_, Self>, policy: SendPolicy) -> PyResult<Server> {
        let server = kind!(Channel::opened(this.as_super())?, Service).server();
        Ok(Server { inner: Some(Call::new(this.py()).check(server)?), policy, pipe_bytes: 0 })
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
            .map(|it| Pending(it.into()))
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
        pending.map(|pending| Pending(pending.into()))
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
        let ending = call.run(|deadline| pending.wait(deadline))?;
        result_of(&Call::new(this.py()), &pending, ending)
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

/// The reply that a call has ended in, or else its error.
#[inline]
fn result_of<'py>(
    call: &Call<'py>,
    pending: &raw::Pending,
    ending: Ending,
) -> PyResult<Bound<'py, PyAny>> {
    match ending {
        Ending::Replied(mut reply) => decode(call, &mut reply),
        Ending::Raised(mut account) => Err(PyErr::from_value(
            hooks(call.py)?.call_method1("remote_error", (decode(call, &mut account)?,))?,
        )),
        Ending::Died => call.check(Err(pending.death())),
    }
}

#[pyclass(frozen, module = "tensorhop._native")]
pub struct Pending(Arc<raw::Pending>);

#[pymethods]
impl Pending {
    fn is_running(&self) -> bool {
        self.0.is_running()
    }

    /// No server starts it once this many seconds have passed.
    fn expire_in(&self, seconds: f64) {
        self.0.expire_in(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX));
    }

    /// Ends it unless a server has started it. Says whether none has.
    fn withdraw(&self) -> bool {
        self.0.withdraw()
    }

    /// Ends it, started or not. False if it has ended already.
    fn abandon(&self) -> bool {
        self.0.abandon()
    }

    /// For one that has ended: its reply, or else it raises its error.
    fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let call = Call::new(py);
        result_of(&call, &self.0, call.check(self.0.ending())?)
    }

    /// The same, unopened. `None` if its server has died.
    fn reply(&self, py: Python<'_>) -> PyResult<Option<Delivery>> {
        Ok(match Call::new(py).check(self.0.ending())? {
            Ending::Replied(reply) | Ending::Raised(reply) => Some(Delivery(reply)),
            Ending::Died => None,
        })
    }

    #[getter]
    fn server_pid(&self) -> u32 {
        self.0.server_pid()
    }
}

/// Each call that it follows has a tag, which is any object.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Tracker(raw::Tracker<Py<PyAny>>);

#[pymethods]
impl Tracker {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.visit_tags(|tag| visit.call(tag))
    }

    fn __clear__(&self) {
        self.clear();
    }

    fn clear(&self) {
        self.0.clear();
    }

    fn fileno(&self) -> i32 {
        self.0.fd()
    }

    fn wake(&self) {
        self.0.wake();
    }

    fn __len__(&self) -> usize {
        self.0.count()
    }

    fn add(&self, call: &Pending, tag: Py<PyAny>) {
        self.0.add(&call.0, tag);
    }

    /// Its tag, or `None` if it was no longer followed.
    fn remove(&self, call: &Pending) -> Option<Py<PyAny>> {
        self.0.remove(&call.0)
    }

    fn withdraw_all(&self) -> Vec<Py<PyAny>> {
        self.0.withdraw_all()
    }

    /// The tags of the calls that have ended.
    fn ended(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        Call::new(py).run(|deadline| self.0.ended(deadline))
    }
}

/// One server. Its loop is in Python.
#[pyclass(module = "tensorhop._native")]
pub struct Server {
    inner: Option<raw::Server>,
    policy: SendPolicy,
    /// Of its last reply.
    pipe_bytes: u64,
}

impl Server {
    fn inner(&mut self) -> PyResult<&mut raw::Server> {
        self.inner.as_mut().ok_or_else(|| PyValueError::new_err("this server has left"))
    }
}

#[pymethods]
impl Server {
    /// Delivers the last batch, starts the next, and returns its size: 0 after a shutdown.
    #[pyo3(signature = (most = 1, max_wait = 0.0))]
    fn take(&mut self, py: Python<'_>, most: usize, max_wait: f64) -> PyResult<usize> {
        let (server, max_wait) =
            (self.inner()?, Duration::try_from_secs_f64(max_wait).unwrap_or(Duration::MAX));
        Call::new(py).run(|deadline| server.take(most, max_wait, deadline))
    }

    /// A request of the batch. An error after which another try might work is marked, as by `receive`.
    #[pyo3(signature = (index = 0))]
    fn open<'py>(&mut self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let (call, server) = (Call::new(py), self.inner()?);
        let contents = call.run(|deadline| server.open(index, deadline));
        let request = contents.and_then(|it| decode::build(&call, it));
        let request = request.map_err(|error| call.mark_if_passing(error))?;
        call.check(server.close(index)).map(|()| request)
    }

    /// Gives a call of the batch its reply, or with `has_failed` an account of its failure.
    #[pyo3(signature = (index, obj, has_failed = false))]
    fn answer(&mut self, index: usize, obj: &Bound<'_, PyAny>, has_failed: bool) -> PyResult<()> {
        let (policy, server) = (self.policy, RefCell::new(self.inner()?));
        self.pipe_bytes = send(&Call::new(obj.py()), obj, policy, |draft, deadline| {
            // SAFETY: see `send`.
            unsafe { server.borrow_mut().answer(index, draft, has_failed, deadline)? };
            Ok(pipe_bytes(draft))
        })?;
        Ok(())
    }

    fn deliver(&mut self, py: Python<'_>) -> PyResult<()> {
        let server = self.inner()?;
        Call::new(py).run(|deadline| server.deliver(deadline))
    }

    /// The same for a batch of one, after which it waits for its caller as the writer of a pipe would.
    fn deliver_and_wait(&mut self, py: Python<'_>) -> PyResult<()> {
        let (bytes, server) = (std::mem::take(&mut self.pipe_bytes), self.inner()?);
        Call::new(py).run(|deadline| server.deliver_and_wait(bytes, deadline))
    }

    /// Stops serving. The calls that it has not delivered are dealt with as if it had died.
    fn leave(&mut self) {
        self.inner = None;
    }
}
