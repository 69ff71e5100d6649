//! A process's handle on a service whose messages are in any form.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::backlog::Line;
use super::client::Pending;
use super::layout::ServiceState;
use super::server::Server;
use super::tracker::Tracker;
use crate::channel::base::{Channel, SERVICE};
use crate::channel::naming::Naming;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::message::seal::Draft;
use crate::shm::txn::Wait;

/// How a service behaves.
#[derive(Clone, Copy, Default)]
pub struct ServiceOptions {
    /// The most calls that wait for a server. 0 is no limit.
    pub maxsize: u32,
    /// How often a call goes to another server when its own has died.
    pub retries: u32,
    /// The copied CPU tensors of requests arrive pinned.
    pub pin_memory: bool,
}

/// A service.
pub struct Service {
    /// What it has in common with other channels.
    pub channel: Channel,
    line: Arc<Line>,
}

/// Frees the calls of a service that nobody waits for.
pub(crate) fn prune(service: &Hold) -> Result<()> {
    Line::new(service)?.prune(Wait::For(Duration::from_millis(4)))
}

/// For a caller that would have waited, a lack of room is a timeout.
pub fn as_timeout(error: Error) -> Error {
    match error {
        Error::Full(why) => Error::NoReply(format!("it was never sent, because {why}")),
        Error::Stalled => Error::NoReply(format!("it was never sent, because {error}")),
        other => other,
    }
}

impl Service {
    fn on(channel: Channel) -> Result<Self> {
        Ok(Self { line: Arc::new(Line::new(channel.hold())?), channel })
    }

    /// Makes one in this process's home heap.
    pub fn create(
        options: ServiceOptions,
        naming: Naming<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        let make = || {
            let channel = Channel::make::<ServiceState>(SERVICE, deadline)?;
            let state = channel.hold().body::<ServiceState>(SERVICE)?;
            state.channel.settings.0.maxsize.init(options.maxsize);
            state.retries.init(options.retries);
            state.pins.init(options.pin_memory.into());
            Ok(channel)
        };
        Self::on(Channel::named(SERVICE, naming, make, deadline)?)
    }

    /// Joins the one that has this name.
    pub fn open(name: &str, deadline: &Deadline<'_>) -> Result<Self> {
        Self::on(Channel::open(SERVICE, name, deadline)?)
    }

    /// The one that a redeemed ticket holds.
    pub fn attach(hold: Hold) -> Result<Self> {
        Self::on(Channel::attach(hold, SERVICE)?)
    }

    /// How many are serving now.
    pub fn servers(&self) -> usize {
        self.line.servers()
    }

    /// How many calls wait for a server, and the limit on that.
    pub fn waiting(&self) -> (u32, u32) {
        (self.line.waiting(), self.channel.settings().maxsize.get())
    }

    /// Waits until there is room for a call. Do this before [`begin`](Self::begin), to copy nothing in vain.
    pub fn await_room(&self, deadline: &Deadline<'_>) -> Result<()> {
        self.line.await_room(deadline)
    }

    /// Makes a call. If a `tracker` is to follow it, add it to that.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn begin<T>(
        &self,
        draft: &Draft<'_>,
        tracker: Option<&Tracker<T>>,
        deadline: &Deadline<'_>,
    ) -> Result<Pending> {
        // SAFETY: the caller's.
        unsafe { Pending::begin(&self.line, draft, tracker.map_or(0, |it| it.doorbell), deadline) }
    }

    /// Makes a tracker for this process's calls.
    pub fn tracker<T>(&self, deadline: &Deadline<'_>) -> Result<Tracker<T>> {
        Tracker::new(&self.line, deadline)
    }

    /// Starts serving.
    pub fn server(&self) -> Result<Server> {
        Server::new(&self.line)
    }

    /// Refuses new calls, for every process. With `discard`, it also ends those that wait.
    pub fn shut_down(&self, discard: bool, deadline: &Deadline<'_>) -> Result<()> {
        self.line.shut_down(discard, deadline)
    }
}
