//! The topic, and its subscriptions.

use pyo3::prelude::*;
use tensorhop::raw::{self, ChannelKind, Turn};

use super::base::{Channel, Inner, Unused, kind};
use super::queue::Tries;
use super::receiver::{Receiver, base};
use crate::arrays::policy::SendPolicy;
use crate::codec::sending::send;
use crate::runtime::call::Call;

#[pyclass(frozen, subclass, extends = Channel, module = "tensorhop._native")]
pub struct Topic;

#[inline]
fn publish(
    this: &Bound<'_, Topic>,
    topic: &raw::Topic,
    call: &mut Call<'_>,
    obj: &Bound<'_, PyAny>,
    turn: &Turn,
) -> PyResult<usize> {
    call.meter = Channel::sends(this.as_super())?;
    call.timeout =
        call.run(|deadline| topic.await_room(turn, deadline).map(|()| deadline.remaining()))?;
    // SAFETY: see `send`.
    send(call, obj, SendPolicy::SNAPSHOT, |draft, deadline| unsafe {
        topic.publish(draft, turn, deadline)
    })
}

#[pymethods]
impl Topic {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: Unused<'_>, _kwargs: Option<Unused<'_>>) -> PyClassInitializer<Self> {
        Channel::unbound(Some(ChannelKind::Topic)).add_subclass(Self)
    }

    /// Give a snapshot of `obj` to every subscription, and return how many there are.
    ///
    /// Every tensor is copied once, shared or not, however many read it. It waits until each
    /// subscription has room, and raises `queue.Full` after `timeout` seconds. If it raises, nobody
    /// got the message.
    #[pyo3(signature = (obj, timeout = None))]
    fn publish(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        let mut call = Call::timed(this.py(), true, timeout)?;
        let inner = Channel::opened(this.as_super())?;
        publish(this, kind!(inner, Topic), &mut call, obj, &Turn::default())
    }

    /// A `publish` with no time to wait, as one of a series of `tries`.
    fn _try_publish(
        this: &Bound<'_, Self>,
        obj: &Bound<'_, PyAny>,
        tries: &Tries,
    ) -> PyResult<usize> {
        let inner = Channel::opened(this.as_super())?;
        let topic = kind!(inner, Topic);
        let await_room = |turn: &Turn, call: &Call<'_>| topic.await_room(turn, &call.deadline());
        tries.make_one(this.py(), await_room, |call, turn| publish(this, topic, call, obj, turn))
    }

    /// How many subscriptions there are now, in all processes.
    #[getter]
    fn subscribers(this: &Bound<'_, Self>) -> PyResult<usize> {
        Ok(kind!(Channel::opened(this.as_super())?, Topic).subscribers())
    }

    /// Wait until there are at least `count` subscriptions, and return how many there are.
    ///
    /// Raises `TimeoutError` after `timeout` seconds, and `ShutDown` if the topic is shut down first.
    #[pyo3(signature = (count, timeout = None))]
    fn wait_for_subscribers(
        this: &Bound<'_, Self>,
        count: i64,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        let inner = Channel::opened(this.as_super())?;
        Call::timed(this.py(), true, timeout)?
            .run(|deadline| kind!(inner, Topic).await_subscribers(count.max(0) as usize, deadline))
    }

    /// End the stream for every process.
    ///
    /// Waiters wake, `publish` raises `ShutDown`, and so does a subscription's `get` once it has
    /// given all that was published before.
    fn shutdown(this: &Bound<'_, Self>) -> PyResult<()> {
        let inner = Channel::opened(this.as_super())?;
        Call::new(this.py()).run(|deadline| kind!(inner, Topic).shut_down(deadline))
    }
}

#[pyclass(frozen, subclass, extends = Receiver, module = "tensorhop._native")]
pub struct Subscription;

impl Subscription {
    fn inspect<T>(
        this: &Bound<'_, Self>,
        read: impl FnOnce(&raw::Subscription, &raw::Deadline<'_>) -> tensorhop::Result<T>,
    ) -> PyResult<T> {
        let inner = Channel::opened(base(this))?;
        Call::timed(this.py(), false, None)?
            .run(|deadline| read(kind!(inner, Subscription), deadline))
    }
}

#[pymethods]
impl Subscription {
    #[new]
    fn new() -> PyClassInitializer<Self> {
        Receiver::unbound(ChannelKind::Topic).add_subclass(Self)
    }

    fn _subscribe(
        this: &Bound<'_, Self>,
        topic: &Bound<'_, Topic>,
        maxsize: u32,
        maxbytes: u64,
        drop_oldest: bool,
    ) -> PyResult<()> {
        let (inner, bound) =
            (Channel::opened(topic.as_super())?, raw::Bound { maxsize, maxbytes, drop_oldest });
        let made =
            Call::new(this.py()).run(|deadline| kind!(inner, Topic).subscribe(bound, deadline));
        Channel::bind(base(this), Inner::Subscription(made?))
    }

    /// Ends it at once, though a call in another thread may keep the handle for a moment.
    fn _unsubscribe(this: &Bound<'_, Self>) {
        if let Ok(inner) = Channel::held(base(this)) {
            kind!(inner, Subscription).close();
        }
    }

    /// The number of messages that wait for it.
    fn qsize(this: &Bound<'_, Self>) -> PyResult<usize> {
        Self::inspect(this, raw::Subscription::size)
    }

    fn _backlog_bytes(this: &Bound<'_, Self>) -> PyResult<u64> {
        Self::inspect(this, raw::Subscription::bytes)
    }

    fn _dropped(this: &Bound<'_, Self>) -> PyResult<u64> {
        Self::inspect(this, raw::Subscription::dropped)
    }
}
