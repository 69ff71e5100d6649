//! The service. `call` is written here, so that it costs no Python frame.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tensorhop::Error;
use tensorhop::raw::{self, Draft, Naming, ServiceOptions, View};

use super::base::{Channel, Inner, kind};
use super::calling::{Pending, Tracker, result_of};
use super::queue::Tries;
use super::serving::Server;
use crate::arrays::policy::SendPolicy;
use crate::codec::sending::send;
use crate::runtime::call::Call;
use crate::transport::tickets;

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
    fn bind(this: &Bound<'_, Self>, service: PyResult<raw::Service>) -> PyResult<()> {
        Channel::bind(this.as_super(), Inner::Service(service?))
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
    fn new(
        _args: &Bound<'_, PyAny>,
        _kwargs: Option<&Bound<'_, PyAny>>,
    ) -> PyClassInitializer<Self> {
        let this = Self { policy: SendPolicy::DEFAULT.into(), last_pipe_bytes: 0.into() };
        PyClassInitializer::from(Channel::default()).add_subclass(this)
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
        let (options, naming) =
            (ServiceOptions { maxsize, retries, pin_memory }, Naming::new(name, lasting));
        let call = Call::timed(this.py(), true, timeout)?;
        Self::bind(this, call.run(|deadline| raw::Service::create(options, naming, deadline)))
    }

    fn _open(this: &Bound<'_, Self>, name: &str, timeout: Option<f64>) -> PyResult<()> {
        let call = Call::timed(this.py(), true, timeout)?;
        Self::bind(this, call.run(|deadline| raw::Service::open(name, deadline)))
    }

    fn _redeem(this: &Bound<'_, Self>, ticket: &[u8]) -> PyResult<()> {
        Self::bind(this, tickets::redeem(this.py(), ticket, raw::Service::attach))
    }

    /// Has this handle send its requests under `policy`, with `code` as in `SendPolicy::code`.
    fn _send_as(&self, policy: SendPolicy, code: u8) {
        *self.policy.lock().unwrap_or_else(PoisonError::into_inner) = SendPolicy { code, ..policy };
    }

    /// About what this handle's last request would have taken in a pipe of `torch.multiprocessing`.
    #[getter]
    fn _last_pipe_bytes(&self) -> u64 {
        self.last_pipe_bytes.load(Relaxed)
    }

    /// How many calls wait for a server, and the limit on that.
    fn _waiting(this: &Bound<'_, Self>) -> PyResult<(u32, u32)> {
        Ok(kind!(Channel::opened(this.as_super())?, Service).waiting())
    }

    fn _tracker(this: &Bound<'_, Self>) -> PyResult<Tracker> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Service).tracker(deadline)).map(Tracker)
    }

    fn _server(this: &Bound<'_, Self>, policy: SendPolicy) -> PyResult<Server> {
        let server = kind!(Channel::opened(this.as_super())?, Service).server();
        Ok(Server { inner: Some(Call::new(this.py()).check(server)?), policy })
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
        let (waiting, maxsize) = Self::_waiting(this)?;
        // A wait for room in the service ends the wait for memory.
        let so_far = |tries: &Tries| tries.lock().1.filter(|_| !(1..=waiting).contains(&maxsize));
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
