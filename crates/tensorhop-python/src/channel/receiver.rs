//! Taking messages, from a queue or a subscription.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::PyClass;
use pyo3::exceptions::{PyException, PyKeyboardInterrupt};
use pyo3::prelude::*;
use smallvec::SmallVec;
use tensorhop::raw::{self, ChannelKind, Failure};

use super::base::{Channel, Inner, kind};
use crate::codec::decode::decode;
use crate::runtime::call::Call;
use crate::runtime::signals::is_from_a_handler;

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

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Receiver {
    pub is_drop_in: AtomicBool,
}

/// The handle under a queue's or a subscription's.
#[inline]
pub fn base<'a, 'py, T>(this: &'a Bound<'py, T>) -> &'a Bound<'py, Channel>
where
    T: PyClass<BaseType = Receiver>,
{
    this.as_super().as_super()
}

impl Receiver {
    pub fn unbound(kind: ChannelKind) -> PyClassInitializer<Self> {
        Channel::unbound(Some(kind)).add_subclass(Self { is_drop_in: false.into() })
    }

    #[inline]
    fn take<'py>(
        this: &Bound<'py, Self>,
        call: &mut Call<'py>,
        max_items: usize,
    ) -> PyResult<SmallVec<[Bound<'py, PyAny>; 1]>> {
        let inner = Channel::opened(this.as_super())?;
        call.meter = Channel::receipts(this.as_super())?;
        let open = |delivery: &mut raw::Delivery| decode(call, delivery);
        let judge = |error: &PyErr| judge(call, error);
        let opened = if let Inner::Queue(queue) = &*inner {
            let taken = call.run(|deadline| match this.get().is_drop_in.load(Relaxed) {
                true => queue.take_sent(max_items, deadline),
                false => queue.take(max_items, deadline),
            })?;
            queue.open_all(taken, open, judge)
        } else {
            let source = kind!(inner, Subscription);
            source.open_all(call.run(|deadline| source.take(max_items, deadline))?, open, judge)
        };
        opened.inspect_err(|_| raw::log_reports())
    }
}

#[pymethods]
impl Receiver {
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
}
