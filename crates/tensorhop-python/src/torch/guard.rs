//! Reading tensors while other Python code may run.
//!
//! Another thread or a signal handler can take a torch tensor's memory away whenever PyTorch or a
//! wait lets go of the GIL. Three things see to it that only memory which the tensor had is read:
//!
//! - Its storage is kept before its address is read, which covers `tensor.data = ...`.
//! - Just before the copy, each view is checked to lie in its storage still. If one was moved or
//!   resized, the caller starts again.
//! - While the GIL is let go, a move leaves the old memory to its readers: see `reading`.
//!
//! If PyTorch itself frees the memory during the copy, in `resize_` or its own sharing, that is a
//! race, as it is with any torch operation.

use std::cell::{Cell, OnceCell};
use std::time::Duration;

use pyo3::prelude::*;
use tensorhop::cuda::Keepalive;
use tensorhop::raw::{self, Deadline, Pinning, Runtime, Sources, View};
use tensorhop::{Device, Error, Tensor};

use crate::runtime::call::Call;
use crate::torch::exchange::{Exchange, contains};
use crate::torch::reading::Reading;

pub struct Guard<'a, 'py> {
    call: &'a Call<'py>,
    views: &'a [View],
    /// For each view, what keeps its memory.
    owners: &'a [Bound<'py, PyAny>],
    /// Given if any owner is a torch storage.
    exchange: Option<&'a Exchange>,
    reading: OnceCell<Reading>,
    /// Why the copy was not made: the views are out of date, or looking at them raised.
    refusal: Cell<Option<PyResult<()>>>,
}

impl<'a, 'py> Guard<'a, 'py> {
    pub fn new(
        call: &'a Call<'py>,
        views: &'a [View],
        owners: &'a [Bound<'py, PyAny>],
        exchange: Option<&'a Exchange>,
    ) -> Self {
        Self { call, views, owners, exchange, reading: OnceCell::new(), refusal: Cell::new(None) }
    }

    /// Runs `work`, which copies the views, and takes its waits off `timeout`. `None` if a view was
    /// out of date, so that nothing was copied.
    #[inline]
    pub fn run<T>(
        self,
        timeout: &mut Option<Duration>,
        work: impl FnOnce(&dyn Sources, &Deadline<'_>) -> tensorhop::Result<T>,
    ) -> PyResult<Option<T>> {
        let deadline = Deadline::new(*timeout, &self);
        let outcome = work(&self, &deadline);
        if self.refusal.take().transpose()?.is_some() {
            *timeout = deadline.remaining();
            return Ok(None);
        }
        self.call.check(outcome).map(Some)
    }

    /// Shared copies of the views: see `raw::copies`. There are none if a view was out of date.
    #[inline]
    pub fn copy_to_shared(self, pinning: impl Fn(usize) -> Pinning) -> PyResult<Vec<Tensor>> {
        let (views, mut timeout) = (self.views, self.call.timeout);
        // SAFETY: the sources are this guard, which keeps the views readable.
        let copies = self.run(&mut timeout, |sources, deadline| unsafe {
            raw::copies(views, pinning, sources, deadline)
        })?;
        Ok(copies.unwrap_or_default())
    }

    fn storages(&self) -> impl Iterator<Item = (&View, &Bound<'py, PyAny>)> {
        let is_storage = |owner: &_| self.exchange.is_some_and(|it| it.is_storage(owner));
        self.views.iter().zip(self.owners).filter(move |(_, owner)| is_storage(owner))
    }

    fn views_are_current(&self) -> PyResult<bool> {
        let Some(exchange) = self.exchange else { return Ok(true) };
        for (view, storage) in self.storages() {
            if !view.layout.is_empty() && !contains(&exchange.range_of(storage)?, &view.range()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Runtime for Guard<'_, '_> {
    fn detach(&self, work: &mut (dyn FnMut() + Send)) {
        self.reading.get_or_init(|| Reading::new(self.storages().map(|(_, storage)| storage)));
        self.call.detach(work);
    }

    fn memory_wait(&self) -> Option<&std::cell::Cell<Option<raw::MemoryWait>>> {
        self.call.memory_wait()
    }

    fn check_signals(&self) -> tensorhop::Result<()> {
        self.call.check_signals()
    }
}

impl Sources for Guard<'_, '_> {
    fn while_readable(
        &self,
        copy: &mut dyn FnMut() -> tensorhop::Result<()>,
    ) -> tensorhop::Result<()> {
        match self.views_are_current() {
            Ok(true) => copy(),
            other => {
                self.refusal.set(Some(other.map(drop)));
                Err(Error::Interrupted)
            }
        }
    }

    fn keep(&self) -> Keepalive {
        let sources = self.views.iter().zip(self.owners);
        // JAX would refuse to donate an array whose export is kept.
        let may_be_queued = |view: &View| view.device != Device::Cpu && !view.stream.is_stand_in();
        let on_device = sources.filter(|(view, _)| may_be_queued(view));
        Box::new(Reading::new(on_device.map(|(_, owner)| owner)))
    }
}
