//! What every channel has; and the two simple ones.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorhop::raw;

use crate::arrays::policy::SendPolicy;
use crate::codec::decode::decode;
use crate::codec::sending::send;
use crate::runtime::call::{Call, hooks};
use crate::transport::tickets::{self, Heap};

#[allow(clippy::large_enum_variant)]
pub enum Inner {
    Queue(raw::Queue),
    Latest(raw::Latest),
    Store(raw::Store),
    Service(raw::Service),
    Event(raw::Event),
}

impl Inner {
    pub fn hold(&self) -> &raw::Hold {
        match self {
            Self::Queue(raw::Queue(channel)) | Self::Latest(raw::Latest(channel)) => channel.hold(),
            Self::Store(store) => store.channel.hold(),
            Self::Service(service) => service.channel.hold(),
            Self::Event(event) => event.hold(),
        }
    }

    fn channel(&self) -> PyResult<&raw::Channel> {
        match self {
            Self::Queue(raw::Queue(channel)) | Self::Latest(raw::Latest(channel)) => Ok(channel),
            Self::Store(store) => Ok(&store.channel),
            Self::Service(service) => Ok(&service.channel),
            Self::Event(_) => Err(PyValueError::new_err("an Event has no descriptor to wait on")),
        }
    }
}

/// A handle that is bound to its channel after it is made, as subclasses and pickle need.
#[pyclass(frozen, subclass, weakref, module = "tensorhop._native")]
#[derive(Default)]
pub struct Channel {
    /// Locked only with the GIL held, and never around Python code. A call in progress has a
    /// reference of its own.
    inner: Mutex<Option<Arc<Inner>>>,
    is_closed: AtomicBool,
}

impl Channel {
    fn slot(&self) -> MutexGuard<'_, Option<Arc<Inner>>> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bind(this: &Bound<'_, Self>, inner: Inner) -> PyResult<()> {
        let _previous = this.get().slot().replace(Arc::new(inner));
        hooks(this.py())?.call_method0("channel_was_made").map(drop)
    }

    /// The channel, even if this handle was closed but not released.
    #[inline]
    pub fn held(this: &Bound<'_, Self>) -> PyResult<Arc<Inner>> {
        let inner = this.get().slot().clone();
        inner.ok_or_else(|| closed(this))
    }

    #[inline]
    pub fn opened(this: &Bound<'_, Self>) -> PyResult<Arc<Inner>> {
        if this.get().is_closed.load(Relaxed) { Err(closed(this)) } else { Self::held(this) }
    }
}

#[cold]
fn closed(this: &Bound<'_, Channel>) -> PyErr {
    let class = this.get_type().name().map_or_else(|_| String::new(), |name| name.to_string());
    PyValueError::new_err(format!("{class} {this:?} is closed"))
}

/// The library's channel inside an `Inner` that a subclass has bound.
macro_rules! kind {
    ($inner:expr, $kind:ident) => {
        match &*$inner {
            $crate::channel::base::Inner::$kind(channel) => channel,
            _ => unreachable!("each class binds its own kind"),
        }
    };
}
pub(crate) use kind;

#[pymethods]
impl Channel {
    /// Refuses further use of this handle. With `release`, it also lets go of the channel.
    fn _close(&self, release: bool) {
        self.is_closed.store(true, Relaxed);
        if release {
            let _inner = self.slot().take();
        }
    }

    /// A bare handle that keeps the channel, and its name.
    fn _twin(this: &Bound<'_, Self>) -> PyResult<Self> {
        Ok(Self { inner: Some(Self::held(this)?).into(), is_closed: false.into() })
    }

    /// Undoes a `_close` that did not release.
    fn _reopen(&self) {
        self.is_closed.store(false, Relaxed);
    }

    #[getter]
    fn _closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    fn _heap(this: &Bound<'_, Self>) -> PyResult<Heap> {
        Ok(Heap(raw::heap_of(Self::held(this)?.hold()).clone()))
    }

    fn _ticket<'py>(
        this: &Bound<'py, Self>,
        keeper: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        tickets::issue(Self::held(this)?.hold(), keeper)
    }

    fn _set_origin(this: &Bound<'_, Self>, origin: &str) -> PyResult<()> {
        Self::held(this)?.channel().map(|channel| channel.set_origin(origin))
    }

    fn _has_lasting_name(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(Self::held(this)?.channel()?.has_lasting_name())
    }

    /// Its id, name, depth and number of puts, read with no lock. `None` once it is released.
    fn _figures(&self) -> Option<(u32, Option<String>, u32, u64)> {
        let inner = self.slot().clone()?;
        let found = inner.channel().ok()?.describe().ok()?;
        Some((found.id, found.name, found.depth, found.puts))
    }

    fn _level_fd(this: &Bound<'_, Self>) -> PyResult<i32> {
        let inner = Self::opened(this)?;
        let channel = inner.channel()?;
        Call::new(this.py()).run(|deadline| channel.level(deadline).map(|fd| fd.as_raw_fd()))
    }
}

/// Holds a lasting name of any kind, and what is in it.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Keeper(raw::Channel);

#[pymethods]
impl Keeper {
    #[new]
    fn new(py: Python<'_>, name: &str, timeout: Option<f64>) -> PyResult<Self> {
        Call::timed(py, true, timeout)?.run(|deadline| raw::Channel::keep(name, deadline)).map(Self)
    }

    #[getter]
    fn kind(&self, py: Python<'_>) -> PyResult<&'static str> {
        Call::new(py).check(self.0.describe()).map(|found| found.sort.name())
    }

    /// Frees what the dead held.
    fn tidy(&self, py: Python<'_>) {
        py.detach(|| self.0.tidy());
    }
}

/// Becomes readable when one of a heap's armed channels may have changed.
#[pyclass(module = "tensorhop._native")]
pub struct Watch(raw::Watch);

#[pymethods]
impl Watch {
    #[new]
    fn new(heap: &Bound<'_, Heap>) -> PyResult<Self> {
        let new = |deadline: &raw::Deadline<'_>| raw::Watch::new(heap.get().0.clone(), deadline);
        Call::new(heap.py()).run(new).map(Self)
    }

    fn fileno(&self) -> i32 {
        self.0.fd()
    }

    fn arm(&mut self, channel: &Bound<'_, Channel>, key: u64) -> PyResult<()> {
        Call::new(channel.py()).check(Channel::opened(channel)?.channel()?.arm(&mut self.0, key))
    }

    fn disarm(&mut self, key: u64) {
        self.0.disarm(key);
    }

    fn take_changed(&mut self) -> Vec<u64> {
        self.0.take_changed()
    }
}

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Latest;

#[pymethods]
impl Latest {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(
        _args: &Bound<'_, PyAny>,
        _kwargs: Option<&Bound<'_, PyAny>>,
    ) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Channel::default()).add_subclass(Self)
    }

    #[pyo3(signature = (*, name = None, lasting = false, timeout = None))]
    fn _create(
        this: &Bound<'_, Self>,
        name: Option<&str>,
        lasting: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let latest = Call::timed(this.py(), true, timeout)?
            .run(|deadline| raw::Latest::create(raw::Naming::new(name, lasting), deadline));
        Channel::bind(this.as_super(), Inner::Latest(latest?))
    }

    fn _open(this: &Bound<'_, Self>, name: &str, timeout: Option<f64>) -> PyResult<()> {
        let latest = Call::timed(this.py(), true, timeout)?
            .run(|deadline| raw::Latest::open(name, deadline));
        Channel::bind(this.as_super(), Inner::Latest(latest?))
    }

    fn _redeem(this: &Bound<'_, Self>, ticket: &[u8]) -> PyResult<()> {
        let latest = tickets::redeem(this.py(), ticket, raw::Latest::attach);
        Channel::bind(this.as_super(), Inner::Latest(latest?))
    }

    fn _version(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(kind!(Channel::opened(this.as_super())?, Latest).version())
    }

    /// Replace the value with a snapshot of `obj`, and return its version, counted from 1.
    ///
    /// Every tensor is copied, shared or not. It never waits for a reader, and its cost does not
    /// grow with their number.
    fn publish(this: &Bound<'_, Self>, obj: &Bound<'_, PyAny>) -> PyResult<u64> {
        let (call, inner) = (Call::new(this.py()), Channel::opened(this.as_super())?);
        // SAFETY: see `send`.
        send(&call, obj, SendPolicy::DEFAULT, |draft, deadline| unsafe {
            kind!(inner, Latest).publish(draft, deadline)
        })
    }

    /// Wait for a version after `newer_than`, and return `(version, obj)`.
    ///
    /// The value stays as it is for as long as it is kept. Its arrays are read-only, and no other
    /// reader sees a write to a CPU tensor. Raises `queue.Empty` after `timeout` seconds.
    #[pyo3(signature = (newer_than = 0, timeout = None))]
    fn get<'py>(
        this: &Bound<'py, Self>,
        newer_than: i64,
        timeout: Option<f64>,
    ) -> PyResult<(u64, Bound<'py, PyAny>)> {
        let (call, inner) =
            (Call::timed(this.py(), true, timeout)?, Channel::opened(this.as_super())?);
        let (version, mut delivery) =
            call.run(|deadline| kind!(inner, Latest).get(newer_than.max(0) as u64, deadline))?;
        Ok((version, decode(&call, &mut delivery)?))
    }
}

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Event;

#[pymethods]
impl Event {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(
        _args: &Bound<'_, PyAny>,
        _kwargs: Option<&Bound<'_, PyAny>>,
    ) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Channel::default()).add_subclass(Self)
    }

    fn _create(this: &Bound<'_, Self>) -> PyResult<()> {
        let event = Call::new(this.py()).run(raw::Event::create);
        Channel::bind(this.as_super(), Inner::Event(event?))
    }

    fn _redeem(this: &Bound<'_, Self>, ticket: &[u8]) -> PyResult<()> {
        let event = tickets::redeem(this.py(), ticket, raw::Event::attach);
        Channel::bind(this.as_super(), Inner::Event(event?))
    }

    fn is_set(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(kind!(Channel::held(this.as_super())?, Event).is_set())
    }

    fn set(this: &Bound<'_, Self>) -> PyResult<()> {
        Channel::held(this.as_super()).map(|inner| kind!(inner, Event).set())
    }

    fn clear(this: &Bound<'_, Self>) -> PyResult<()> {
        Channel::held(this.as_super()).map(|inner| kind!(inner, Event).clear())
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<bool> {
        let inner = Channel::held(this.as_super())?;
        Call::timed(this.py(), true, timeout)?.run(|deadline| kind!(inner, Event).wait(deadline))
    }
}
