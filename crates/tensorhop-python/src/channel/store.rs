//! The store. What a hit needs is written here, so that it costs no Python frame.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use tensorhop::Error;
use tensorhop::raw::{self, ChannelKind, Listing, Reader, StoreOptions, Stored};

use super::base::{Channel, Inner, Unused, kind};
use crate::arrays::policy::SendPolicy;
use crate::codec::decode;
use crate::codec::keys::{self, Key};
use crate::codec::sending::send;
use crate::runtime::cached::Cached;
use crate::runtime::call::Call;

#[pyclass(frozen, subclass, extends = Channel, mapping, module = "tensorhop._native")]
pub struct Store;

/// A process, a heap, a store in that, and a key.
type Job = (u32, usize, u32, Vec<u8>);

thread_local! {
    /// The values that this thread is making.
    static MAKING: RefCell<Vec<Job>> = const { RefCell::new(Vec::new()) };
}

/// Notes that this thread is to make a value, so that it never waits for itself.
struct Making(Job);

impl Making {
    fn begin(call: &Call<'_>, store: &raw::Store, key: &Key) -> PyResult<Self> {
        let heap = std::sync::Arc::as_ptr(raw::heap_of(store.channel.hold())) as usize;
        let job =
            (std::process::id(), heap, call.check(store.channel.describe())?.id, key.bytes.clone());
        if MAKING.with_borrow(|jobs| jobs.contains(&job)) {
            return Err(PyRuntimeError::new_err(
                "this thread is making that very key already, and would wait for itself: have \
                 make() use another key, and greenlets take turns",
            ));
        }
        MAKING.with_borrow_mut(|jobs| jobs.push(job.clone()));
        Ok(Self(job))
    }
}

impl Drop for Making {
    fn drop(&mut self) {
        MAKING.with_borrow_mut(|jobs| jobs.retain(|job| *job != self.0));
    }
}

#[inline]
fn open<'py>(call: &Call<'py>, stored: &Stored) -> PyResult<Bound<'py, PyAny>> {
    decode::build(call, call.run(|deadline| stored.open(deadline))?)
}

impl Store {
    #[inline]
    fn run<T>(
        this: &Bound<'_, Self>,
        work: impl FnOnce(&raw::Store, &raw::Deadline<'_>) -> tensorhop::Result<T>,
    ) -> PyResult<T> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| work(kind!(inner, Store), deadline))
    }

    #[inline]
    fn find<'py>(this: &Bound<'py, Self>, key: &Key) -> PyResult<Option<Bound<'py, PyAny>>> {
        let stored = Self::run(this, |store, deadline| store.get(&key.bytes, deadline))?;
        stored.map(|stored| open(&Call::new(this.py()), &stored)).transpose()
    }

    fn put_if_absent<'py>(
        this: &Bound<'py, Self>,
        key: &Key,
        value: Bound<'py, PyAny>,
    ) -> PyResult<Stored> {
        let inner = Channel::opened(this.as_super())?;
        // SAFETY: see `send`.
        send(&Call::new(this.py()), &value, SendPolicy::SNAPSHOT, |draft, deadline| unsafe {
            kind!(inner, Store).put_if_absent(&key.bytes, draft, deadline)
        })
    }
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: Unused<'_>, _kwargs: Option<Unused<'_>>) -> PyClassInitializer<Self> {
        Channel::unbound(Some(ChannelKind::Store)).add_subclass(Self)
    }

    #[pyo3(signature = (*, maxbytes, evicts, name = None, lasting = false, timeout = None))]
    fn _create(
        this: &Bound<'_, Self>,
        maxbytes: u64,
        evicts: bool,
        name: Option<&str>,
        lasting: bool,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let options = StoreOptions { maxbytes, evicts };
        Channel::create(this.as_super(), Inner::Store, options, (name, lasting), timeout)
    }

    fn __iter__(this: &Bound<'_, Self>) -> PyResult<StoreKeys> {
        const AT_FIRST: usize = 32;
        let (store, mut listing) = (this.clone().unbind(), Listing::default());
        let first = Self::run(this, |store, it| store.next_keys(&mut listing, AT_FIRST, it))?;
        Ok(StoreKeys { store, listing, first, rest: Cached::new(), read: 0.into() })
    }

    /// The key that is next to be evicted, or `None`, which is no key.
    fn _first_key<'py>(this: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let bytes = Self::run(this, |store, it| store.next_keys(&mut Listing::default(), 1, it))?;
        (!bytes.is_empty())
            .then(|| keys::read(&Call::new(this.py()), &mut Reader(&bytes), 0))
            .transpose()
    }

    /// Removes a value once it has been opened, and returns it. Only one of several callers gets it.
    fn _take<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
        default: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let key = Key::of(key)?.bytes;
        while let Some(stored) = Self::run(this, |store, deadline| store.get(&key, deadline))? {
            let value = open(&Call::new(this.py()), &stored)?;
            if Self::run(this, |store, deadline| store.remove(&key, Some(&stored), deadline))? {
                return Ok(value);
            }
        }
        Ok(default)
    }

    fn __len__(this: &Bound<'_, Self>) -> PyResult<usize> {
        Self::run(this, raw::Store::count)
    }

    fn __contains__(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<bool> {
        let key = Key::of(key)?;
        Self::run(this, |store, deadline| store.contains(&key.bytes, deadline))
    }

    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::find(this, &Key::of(key)?)?.ok_or_else(|| keys::missing(key))
    }

    fn __setitem__(
        this: &Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (key, inner) = (Key::of(key)?, Channel::opened(this.as_super())?);
        // SAFETY: see `send`.
        send(&Call::new(this.py()), value, SendPolicy::SNAPSHOT, |draft, deadline| unsafe {
            kind!(inner, Store).put(&key.bytes, draft, deadline)
        })
    }

    fn __delitem__(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let bytes = Key::of(key)?.bytes;
        let was_there = Self::run(this, |store, deadline| store.remove(&bytes, None, deadline))?;
        if was_there { Ok(()) } else { Err(keys::missing(key)) }
    }

    /// Return the key's value, or `default` if it has none.
    #[pyo3(signature = (key, default = None))]
    fn get<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
        default: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(Self::find(this, &Key::of(key)?)?.or(default))
    }

    /// Return the key's value, after storing `default` if it has none. All callers get the same one.
    #[pyo3(signature = (key, default = None))]
    fn setdefault<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
        default: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, key) = (this.py(), Key::of(key)?);
        let default = default.unwrap_or_else(|| py.None().into_bound(py));
        let store = || open(&Call::new(py), &Self::put_if_absent(this, &key, default)?);
        Self::find(this, &key)?.map_or_else(store, Ok)
    }

    /// Return the key's value, after storing the result of `make()` if it has none.
    ///
    /// `make` runs in one thread of one process. The others wait, and raise `TimeoutError` after
    /// `timeout` seconds. If `make` raises or its process is killed, one of them runs its own.
    #[pyo3(signature = (key, make, timeout = None))]
    fn get_or_create<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
        make: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (call, key) = (Call::timed(this.py(), true, timeout)?, Key::of(key)?);
        if !make.is_callable() {
            return Err(PyTypeError::new_err(
                "make must be a function that returns the value: for a value, use setdefault",
            ));
        }
        let deadline = call.deadline();
        let late = |error| if let Error::Stalled = error { Error::StillMaking } else { error };
        loop {
            let inner = Channel::opened(this.as_super())?;
            let store = kind!(inner, Store);
            if let Some(stored) = call.check(store.get(&key.bytes, &deadline).map_err(late))? {
                return open(&Call::new(call.py), &stored);
            }
            let making = Making::begin(&call, store, &key)?;
            if let Some(claim) = call.check(store.claim(&key.bytes, &deadline).map_err(late))? {
                // It may have been closed during the wait.
                Channel::opened(this.as_super())?;
                let stored = Self::put_if_absent(this, &key, make.call0()?)?;
                drop((claim, making));
                return open(&Call::new(call.py), &stored);
            }
        }
    }

    /// Remove the values that it has now.
    fn clear(this: &Bound<'_, Self>) -> PyResult<()> {
        Self::run(this, raw::Store::clear)
    }
}

/// An iterator over a store's keys. It fetches a few at first, since many callers want only one.
#[pyclass(frozen, module = "tensorhop._native")]
struct StoreKeys {
    store: Py<Store>,
    /// As it was after the `first` keys.
    listing: Listing,
    first: Vec<u8>,
    rest: Cached<Vec<u8>>,
    /// How many bytes of those two have been given out.
    read: AtomicUsize,
}

impl StoreKeys {
    fn keys_from(&self, py: Python<'_>, start: usize) -> PyResult<&[u8]> {
        if start < self.first.len() || self.listing.is_complete {
            return Ok(&self.first[start..]);
        }
        let fetch = || {
            let mut listing = self.listing.clone();
            Store::run(self.store.bind(py), |store, it| {
                store.next_keys(&mut listing, usize::MAX, it)
            })
        };
        Ok(&self.rest.get_or_make(py, fetch)?[start - self.first.len()..])
    }
}

#[pymethods]
impl StoreKeys {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Other threads may run while a key is fetched or built, and may share the iterator.
    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        loop {
            let start = self.read.load(Relaxed);
            let unread = self.keys_from(py, start)?;
            if unread.is_empty() {
                return Ok(None);
            }
            let mut reader = Reader(unread);
            let key = keys::read(&Call::new(py), &mut reader, 0)?;
            let end = start + unread.len() - reader.0.len();
            if self.read.compare_exchange(start, end, Relaxed, Relaxed).is_ok() {
                return Ok(Some(key));
            }
        }
    }
}
