//! The queue of the Rust API.
#![allow(unsafe_code)]

use std::time::Duration;

use smallvec::SmallVec;

use super::builder::{Build, Builder};
use crate::channel::bound::Turn;
use crate::channel::open::{Naming, Open};
use crate::channel::queue::handle::{self, QueueOptions};
use crate::channel::queue::receiving::Failure;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::message::value::{Value, with_draft};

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
pub type QueueBuilder = Builder<QueueOptions>;

impl Build for QueueOptions {
    type Channel = Queue;

    fn build(self, naming: Naming<'_>) -> Result<Queue> {
        handle::Queue::create(self, naming, &Deadline::after(None)).map(Queue)
    }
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
        self.0.open_all(taken, |delivery| Value::decode(&delivery.open(&deadline)?), Failure::of)
    }

    /// The number of messages in it.
    pub fn size(&self) -> Result<usize> {
        self.0.size(&Deadline::immediate()).map(|size| size as usize)
    }

    /// How many messages were dropped to make room.
    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }

    /// Ends the stream for every process: `put` fails with [`Error::ShutDown`](crate::Error::ShutDown), and so does `get`
    /// once the queue is empty.
    pub fn shutdown(&self) -> Result<()> {
        self.0.shut_down(false, &Deadline::after(None))
    }
}
