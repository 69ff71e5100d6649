//! A process's handle on a service whose messages are in any form.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::backlog::Backlog;
use super::client::Pending;
use super::layout::ServiceState;
use super::server::Server;
use super::tracker::Tracker;
use crate::channel::base::{Channel, ChannelKind, ChannelType, SERVICE};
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
    backlog: Arc<Backlog>,
}

/// Frees the calls of a service that nobody waits for.
pub(crate) fn prune(service: &Hold) -> Result<()> {
    Backlog::new(service)?.prune(Wait::For(Duration::from_millis(4)))
}

/// For a caller that would have waited, a lack of room is a timeout.
pub fn as_timeout(error: Error) -> Error {
    match error {
        Error::Full(why) => Error::NoReply(format!("it was never sent, because {why}")),
        Error::Stalled => Error::NoReply(format!("it was never sent, because {error}")),
        other => other,
    }
}

impl ChannelType for Service {
    const KIND: ChannelKind = ChannelKind::Service;
    type Options = ServiceOptions;

    fn make(options: ServiceOptions, deadline: &Deadline<'_>) -> Result<Channel> {
        let channel = Channel::make::<ServiceState>(Self::KIND, deadline)?;
        let state = channel.hold().body::<ServiceState>(SERVICE)?;
        channel.settings().maxsize.init(options.maxsize);
        state.retries.init(options.retries);
        state.pins.init(options.pin_memory.into());
        Ok(channel)
    }

    fn new(channel: Channel) -> Result<Self> {
        Ok(Self { backlog: Arc::new(Backlog::new(channel.hold())?), channel })
    }
}

impl Deref for Service {
    type Target = Backlog;

    fn deref(&self) -> &Backlog {
        &self.backlog
    }
}

impl Service {
    /// Makes a call, which is yet to be [sent](Pending::send). If a `tracker` is to follow it, add it to
    /// that afterwards.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn prepare<T>(
        &self,
        draft: &Draft<'_>,
        tracker: Option<&Tracker<T>>,
        deadline: &Deadline<'_>,
    ) -> Result<Pending> {
        // SAFETY: the caller's.
        unsafe {
            Pending::prepare(&self.backlog, draft, tracker.map_or(0, |it| it.doorbell), deadline)
        }
    }

    /// Makes a call that no tracker follows, and sends it.
    ///
    /// # Safety
    /// As for [`prepare`](Self::prepare).
    pub unsafe fn begin(&self, draft: &Draft<'_>, deadline: &Deadline<'_>) -> Result<Pending> {
        // SAFETY: the caller's.
        let call = unsafe { self.prepare::<()>(draft, None, deadline)? };
        call.send(deadline).map(|()| call)
    }

    /// Makes a tracker for this process's calls.
    pub fn tracker<T>(&self, deadline: &Deadline<'_>) -> Result<Tracker<T>> {
        Tracker::new(&self.backlog, deadline)
    }

    /// Starts serving.
    pub fn server(&self) -> Result<Server> {
        Server::new(&self.backlog)
    }
}
