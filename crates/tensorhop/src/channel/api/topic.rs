//! The topic of the Rust API.
#![allow(unsafe_code)]

use std::time::Duration;

use smallvec::SmallVec;

use super::builder::forever;
use crate::channel::bound::{Bound, Turn};
use crate::channel::open::{Naming, Open};
use crate::channel::queue::receiving::Failure;
use crate::channel::topic::{handle, subscription};
use crate::deadline::Deadline;
use crate::error::Result;
use crate::message::value::{Value, with_draft};

/// Gives every message to every subscriber, all in the same order. A `fork` shares it, and so does a name.
///
/// A message is copied once, however many read it, and no reader sees another's writes.
///
/// ```
/// use tensorhop::{Bound, Topic, Value};
///
/// let topic = Topic::new(None)?;
/// let recorder = topic.subscribe(Bound { maxsize: 8, ..Bound::default() })?;
/// let viewer = topic.subscribe(Bound { maxsize: 1, drop_oldest: true, ..Bound::default() })?;
/// for frame in 0..3 {
///     assert_eq!(topic.publish(&frame.into(), None)?, 2);
/// }
/// assert_eq!(recorder.get_many(8, None)?.len(), 3);
/// assert!(matches!(viewer.get(None)?, Value::Int(2)));
/// assert_eq!(viewer.dropped()?, 2);
/// # Ok::<(), tensorhop::Error>(())
/// ```
pub struct Topic(pub(crate) handle::Topic);

/// The messages of a [`Topic`] since it was subscribed to. It belongs to the process that made it, and
/// ends when it is dropped or that process dies.
pub struct Subscription(pub(crate) subscription::Subscription);

impl Topic {
    /// Makes one. Names are as for [`Builder::name`](crate::Builder::name).
    pub fn new(name: Option<&str>) -> Result<Self> {
        handle::Topic::create((), Naming::new(name, false), &forever()).map(Self)
    }

    /// Joins the one that has this name, or makes it, as a [builder](crate::Builder::open_or_create) does.
    pub fn open_or_create(name: &str) -> Result<Self> {
        handle::Topic::create((), Naming::Lasting(name), &forever()).map(Self)
    }

    /// Joins the one that has this name, waiting for it to appear.
    pub fn open(name: &str, timeout: Option<Duration>) -> Result<Self> {
        handle::Topic::open(name, &Deadline::after(timeout)).map(Self)
    }

    /// Waits until every subscription has room, gives each a snapshot of `value`, and returns how many
    /// there are. If it fails, none got it.
    pub fn publish(&self, value: &Value, timeout: Option<Duration>) -> Result<usize> {
        let (turn, deadline) = (Turn::default(), Deadline::after(timeout));
        // SAFETY: see `with_draft`.
        with_draft(value, |draft| unsafe { self.0.publish(draft, &turn, &deadline) })
    }

    /// Starts receiving the messages that are published from now on.
    pub fn subscribe(&self, bound: Bound) -> Result<Subscription> {
        self.0.subscribe(bound, &forever()).map(Subscription)
    }

    /// How many subscriptions there are now.
    pub fn subscribers(&self) -> usize {
        self.0.subscribers()
    }

    /// Waits until there are at least `count`, and returns how many there are.
    pub fn wait_for_subscribers(&self, count: usize, timeout: Option<Duration>) -> Result<usize> {
        self.0.await_subscribers(count, &Deadline::after(timeout))
    }

    /// Ends the stream for every process: `publish` fails with [`Error::ShutDown`](crate::Error::ShutDown),
    /// and so does a subscription's `get` once that has drained.
    pub fn shutdown(&self) -> Result<()> {
        self.0.shut_down(&forever())
    }
}

impl Subscription {
    /// Takes the oldest message.
    pub fn get(&self, timeout: Option<Duration>) -> Result<Value> {
        self.take(1, &Deadline::after(timeout)).map(|mut values| values.remove(0))
    }

    /// Waits for one message, then takes those that are ready, up to `max_items`.
    pub fn get_many(&self, max_items: usize, timeout: Option<Duration>) -> Result<Vec<Value>> {
        self.take(max_items, &Deadline::after(timeout)).map(SmallVec::into_vec)
    }

    fn take(&self, most: usize, deadline: &Deadline<'_>) -> Result<SmallVec<[Value; 1]>> {
        let taken = self.0.take(most, deadline)?;
        self.0.open_all(taken, |delivery| Value::decode(&delivery.open(deadline)?), Failure::of)
    }

    /// The number of messages that wait.
    pub fn size(&self) -> Result<usize> {
        self.0.size(&Deadline::immediate())
    }

    /// How many messages it has missed, to make room for newer ones.
    pub fn dropped(&self) -> Result<u64> {
        self.0.dropped(&Deadline::immediate())
    }
}
