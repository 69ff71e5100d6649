//! What the handles of all channels have in common.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorhop::raw::{self, ChannelKind, Naming, Open, lock};

use crate::runtime::call::{Call, hooks};
use crate::runtime::meter::{self, Meter, MeterCell, Side};
use crate::transport::tickets::{self, Heap};

#[allow(clippy::large_enum_variant)]
pub enum Inner {
    Queue(raw::Queue),
    Latest(raw::Latest),
    Store(raw::Store),
    Service(raw::Service),
    Topic(raw::Topic),
    Subscription(raw::Subscription),
    Event(raw::Event),
}

impl Inner {
    pub fn hold(&self) -> &raw::Hold {
        match self {
            Self::Event(event) => event.hold(),
            other => other.channel().expect("only an event is no channel").hold(),
        }
    }

    fn channel(&self) -> PyResult<&raw::Channel> {
        match self {
            Self::Queue(queue) => Ok(&queue.channel),
            Self::Latest(latest) => Ok(&latest.0),
            Self::Store(store) => Ok(&store.channel),
            Self::Service(service) => Ok(&service.channel),
            Self::Topic(topic) => Ok(&topic.channel),
            Self::Subscription(subscription) => Ok(&subscription.channel),
            Self::Event(_) => Err(PyValueError::new_err("an Event has no descriptor to wait on")),
        }
    }
}

/// The arguments of a subclass's `__init__`, which its `__new__` is given too.
pub type Unused<'py> = Bound<'py, PyAny>;

/// A handle that is bound to its channel after it is made, as subclasses and pickle need.
#[pyclass(frozen, subclass, weakref, module = "tensorhop._native")]
pub struct Channel {
    /// What its class binds it to. `None` is an event.
    kind: Option<ChannelKind>,
    /// Locked only with the GIL held, and never around Python code. A call in progress has a
    /// reference of its own.
    inner: Mutex<Option<Arc<Inner>>>,
    is_closed: AtomicBool,
    meter: MeterCell,
}

impl Channel {
    fn new(kind: Option<ChannelKind>, inner: Option<Arc<Inner>>) -> Self {
        Self { kind, inner: inner.into(), is_closed: false.into(), meter: MeterCell::default() }
    }

    pub fn unbound(kind: Option<ChannelKind>) -> PyClassInitializer<Self> {
        Self::new(kind, None).into()
    }

    /// Makes a channel, and binds the handle to it.
    pub fn create<T: Open>(
        this: &Bound<'_, Self>,
        wrap: fn(T) -> Inner,
        options: T::Options,
        (name, lasting): (Option<&str>, bool),
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (call, naming) = (Call::timed(this.py(), true, timeout)?, Naming::new(name, lasting));
        Self::bind(this, wrap(call.run(|deadline| T::create(options, naming, deadline))?))
    }

    pub fn bind(this: &Bound<'_, Self>, inner: Inner) -> PyResult<()> {
        let _previous = lock(&this.get().inner).replace(Arc::new(inner));
        hooks(this.py())?.call_method0("channel_was_made").map(drop)
    }

    /// The channel, even if this handle was closed but not released.
    #[inline]
    pub fn held(this: &Bound<'_, Self>) -> PyResult<Arc<Inner>> {
        let inner = lock(&this.get().inner).clone();
        inner.ok_or_else(|| closed(this))
    }

    #[inline]
    pub fn opened(this: &Bound<'_, Self>) -> PyResult<Arc<Inner>> {
        if this.get().is_closed.load(Relaxed) { Err(closed(this)) } else { Self::held(this) }
    }

    /// Where this process's sends on it are counted, under `run --report`.
    #[inline]
    pub fn sends(this: &Bound<'_, Self>) -> PyResult<Option<&'static Side>> {
        Ok(this.get().meter.get(|| Self::find_meter(this, false))?.map(Meter::sending))
    }

    #[inline]
    pub fn receipts(this: &Bound<'_, Self>) -> PyResult<Option<&'static Side>> {
        Ok(this.get().meter.get(|| Self::find_meter(this, false))?.map(Meter::receiving))
    }

    /// A service's servers have another than its callers.
    #[cold]
    pub fn find_meter(this: &Bound<'_, Self>, is_server: bool) -> PyResult<Option<Meter>> {
        let Some(recorder) = meter::recorder(this.py()) else { return Ok(None) };
        let Ok(it) = Self::held(this)?.channel()?.describe() else { return Ok(None) };
        Ok(recorder.call_method1("meter", (it.origin, it.kind, it.name, is_server))?.extract()?)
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
    /// For the kinds that have no options. The others have their own.
    #[pyo3(signature = (*, name = None, lasting = false, timeout = None))]
    fn _create(
        this: &Bound<'_, Self>,
        name: Option<&str>,
        lasting: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let naming = (name, lasting);
        match this.get().kind {
            Some(ChannelKind::Latest) => Self::create(this, Inner::Latest, (), naming, timeout),
            Some(ChannelKind::Topic) => Self::create(this, Inner::Topic, (), naming, timeout),
            Some(_) => Err(PyValueError::new_err("this kind needs its options")),
            None => Self::bind(this, Inner::Event(Call::new(this.py()).run(raw::Event::create)?)),
        }
    }

    fn _open(this: &Bound<'_, Self>, name: &str, timeout: Option<f64>) -> PyResult<()> {
        let opened = Call::timed(this.py(), true, timeout)?.run(|deadline| match this.get().kind {
            Some(ChannelKind::Queue) => Open::open(name, deadline).map(Inner::Queue),
            Some(ChannelKind::Latest) => Open::open(name, deadline).map(Inner::Latest),
            Some(ChannelKind::Store) => Open::open(name, deadline).map(Inner::Store),
            Some(ChannelKind::Service) => Open::open(name, deadline).map(Inner::Service),
            Some(ChannelKind::Topic) => Open::open(name, deadline).map(Inner::Topic),
            None => Err(tensorhop::Error::Invalid("an Event has no name".into())),
        });
        Self::bind(this, opened?)
    }

    fn _redeem(this: &Bound<'_, Self>, ticket: &[u8]) -> PyResult<()> {
        let redeemed = tickets::redeem(this.py(), ticket, |hold| match this.get().kind {
            Some(ChannelKind::Queue) => Open::attach(hold).map(Inner::Queue),
            Some(ChannelKind::Latest) => Open::attach(hold).map(Inner::Latest),
            Some(ChannelKind::Store) => Open::attach(hold).map(Inner::Store),
            Some(ChannelKind::Service) => Open::attach(hold).map(Inner::Service),
            Some(ChannelKind::Topic) => Open::attach(hold).map(Inner::Topic),
            None => raw::Event::attach(hold).map(Inner::Event),
        });
        Self::bind(this, redeemed?)
    }

    /// Refuses further use of this handle. With `release`, it also lets go of the channel.
    fn _close(&self, release: bool) {
        self.is_closed.store(true, Relaxed);
        if release {
            let _inner = lock(&self.inner).take();
        }
    }

    /// A bare handle that keeps the channel, and its name.
    fn _twin(this: &Bound<'_, Self>) -> PyResult<Self> {
        Ok(Self::new(this.get().kind, Some(Self::held(this)?)))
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
        let inner = Self::held(this)?;
        let channel = inner.channel()?;
        match meter::recorder(this.py()).map(|recorder| (recorder, channel.describe())) {
            Some((recorder, Ok(it))) => {
                channel.set_origin(recorder.call_method1("origin", (origin, it.kind))?.extract()?)
            }
            _ => channel.set_origin(origin),
        }
        Ok(())
    }

    fn _has_lasting_name(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(Self::held(this)?.channel()?.has_lasting_name())
    }

    fn _bytes(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(Self::held(this)?.channel()?.bytes())
    }

    fn _maxbytes(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(Self::held(this)?.channel()?.maxbytes())
    }

    /// `None` once it is released.
    fn _figures(&self) -> Option<Figures> {
        let inner = lock(&self.inner).clone()?;
        let raw::ChannelCensus { id, name, depth, puts, origin, .. } =
            inner.channel().ok()?.describe().ok()?;
        Some(Figures { id, name, depth, puts, origin })
    }
}

/// What a channel's `repr` shows. They are read with no lock.
#[pyclass(frozen, get_all, module = "tensorhop._native")]
pub struct Figures {
    id: u32,
    name: Option<String>,
    depth: u32,
    puts: u64,
    origin: String,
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
        Call::new(py).check(self.0.describe()).map(|found| found.kind)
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
