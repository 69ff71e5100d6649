//! The channels of the Rust API, which carry [`Value`]s.
#![allow(unsafe_code)]

use std::time::Duration;

use smallvec::SmallVec;

use super::latest;
use super::naming::Naming;
use super::queue::handle;
use super::queue::handle::Options;
use super::queue::limits::Turn;
use super::queue::receiving::Failure;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::message::open::Delivery;
use crate::message::value::{Value, with_draft};

fn read(delivery: &mut Delivery, deadline: &Deadline<'_>) -> Result<Value> {
    Value::decode(&delivery.open(deadline)?)
}

/// A queue between any number of threads and processes. A `fork` shares it, and so does a name.
///
/// A shared tensor travels by reference; any other is copied once, at `put`. A timeout of `None`
/// waits for as long as it takes.
///
/// ```
/// use tensorhop::{Queue, Tensor};
///
/// let name = format!("frames-{}", std::process::id());
/// let queue = Queue::builder().maxsize(8).name(&name).create()?;
///
/// // In another program, in Rust or Python:
/// let other_end = Queue::open(&name, None)?;
/// other_end.put(&Tensor::from_slice(&[3], &[1i64, 2, 3])?.into(), None)?;
///
/// let message = queue.get(None)?;
/// assert_eq!(message.as_tensor().unwrap().to_vec::<i64>()?, [1, 2, 3]);
/// # Ok::<(), tensorhop::Error>(())
/// ```
pub struct Queue(pub(crate) handle::Queue);

/// The settings of a new [`Queue`].
#[derive(Clone, Default)]
#[must_use]
pub struct QueueBuilder {
    options: Options,
    name: Option<String>,
}

impl QueueBuilder {
    /// The most messages that it holds. The default, 0, is no limit.
    pub fn maxsize(mut self, maxsize: u32) -> Self {
        self.options.maxsize = maxsize;
        self
    }

    /// The most bytes that its messages may come to, on the host and on devices. An empty queue takes
    /// a message of any size. The default, 0, is no limit.
    pub fn maxbytes(mut self, maxbytes: u64) -> Self {
        self.options.maxbytes = maxbytes;
        self
    }

    /// Makes a `put` on a full queue drop the oldest message instead of waiting.
    pub fn drop_oldest(mut self) -> Self {
        self.options.drop_oldest = true;
        self
    }

    /// Lets the same user's other programs open it, until it is dropped. A name with a `/` is the
    /// path of a socket file.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Makes the queue.
    pub fn create(self) -> Result<Queue> {
        let naming = Naming::new(self.name.as_deref(), false);
        handle::Queue::create(self.options, naming, &Deadline::after(None)).map(Queue)
    }

    /// Joins the queue that has this name, or makes it with these settings if there is none. A name
    /// that is made so lasts for as long as anybody who opened it has it.
    pub fn open_or_create(self, name: &str) -> Result<Queue> {
        handle::Queue::create(self.options, Naming::Lasting(name), &Deadline::after(None))
            .map(Queue)
    }
}

impl Queue {
    /// Starts describing a new queue.
    pub fn builder() -> QueueBuilder {
        QueueBuilder::default()
    }

    /// Joins the queue that has this name, waiting for it to appear.
    pub fn open(name: &str, timeout: Option<Duration>) -> Result<Self> {
        handle::Queue::open(name, &Deadline::after(timeout)).map(Self)
    }

    /// Sends a value. Once this returns the message is in the queue, and the sender may exit.
    pub fn put(&self, value: &Value, timeout: Option<Duration>) -> Result<()> {
        let (turn, deadline) = (Turn::default(), Deadline::after(timeout));
        // SAFETY: see `with_draft`.
        with_draft(value, |draft| unsafe { self.0.put(draft, &turn, &deadline) })
    }

    /// Takes the oldest message.
    pub fn get(&self, timeout: Option<Duration>) -> Result<Value> {
        Ok(self.take(1, timeout)?.remove(0))
    }

    /// Waits for one message, then takes those that are ready, up to `max_items`.
    pub fn get_many(&self, max_items: usize, timeout: Option<Duration>) -> Result<Vec<Value>> {
        self.take(max_items, timeout).map(SmallVec::into_vec)
    }

    fn take(&self, most: usize, timeout: Option<Duration>) -> Result<SmallVec<[Value; 1]>> {
        let deadline = Deadline::after(timeout);
        let taken = self.0.take(most, &deadline)?;
        let judge = |e: &Error| if e.is_transient() { Failure::Passing } else { Failure::Lasting };
        self.0.open_all(taken, |delivery| read(delivery, &deadline), judge)
    }

    /// The number of messages in it.
    pub fn size(&self) -> Result<usize> {
        self.0.size(&Deadline::immediate()).map(|size| size as usize)
    }

    /// How many messages were dropped to make room.
    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }

    /// Ends the stream for every process: `put` fails with [`Error::ShutDown`], and so does `get`
    /// once the queue is empty.
    pub fn shutdown(&self) -> Result<()> {
        self.0.shut_down(false, &Deadline::after(None))
    }
}

/// One value with many readers, such as model weights or a camera's newest frame.
///
/// ```
/// use tensorhop::{Latest, Value};
///
/// let latest = Latest::new(None)?;
/// latest.publish(&"old".into())?;
/// assert_eq!(latest.publish(&"new".into())?, 2);
/// assert!(matches!(latest.get(0, None)?, (2, Value::Str(text)) if text == "new"));
/// # Ok::<(), tensorhop::Error>(())
/// ```
pub struct Latest(pub(crate) latest::Latest);

impl Latest {
    /// Makes one with no value yet. Names are as for [`QueueBuilder::name`].
    pub fn new(name: Option<&str>) -> Result<Self> {
        latest::Latest::create(Naming::new(name, false), &Deadline::after(None)).map(Self)
    }

    /// Joins the one that has this name, or makes it, as [`QueueBuilder::open_or_create`] does.
    pub fn open_or_create(name: &str) -> Result<Self> {
        latest::Latest::create(Naming::Lasting(name), &Deadline::after(None)).map(Self)
    }

    /// Joins the one that has this name, waiting for it to appear.
    pub fn open(name: &str, timeout: Option<Duration>) -> Result<Self> {
        latest::Latest::open(name, &Deadline::after(timeout)).map(Self)
    }

    /// Replaces the value with a snapshot, and returns its version, counted from 1.
    pub fn publish(&self, value: &Value) -> Result<u64> {
        // SAFETY: see `with_draft`.
        with_draft(value, |draft| unsafe { self.0.publish(draft, &Deadline::after(None)) })
    }

    /// Waits for a version after `newer_than`, and returns it with its value, which is read-only.
    pub fn get(&self, newer_than: u64, timeout: Option<Duration>) -> Result<(u64, Value)> {
        let deadline = Deadline::after(timeout);
        let (version, mut delivery) = self.0.get(newer_than, &deadline)?;
        Ok((version, read(&mut delivery, &deadline)?))
    }
}
