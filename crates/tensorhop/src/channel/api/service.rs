//! The service of the Rust API, which carries [`Value`]s.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::time::Duration;

use super::builder::{Build, Builder, forever};
use crate::channel::open::{Naming, Open};
use crate::channel::service::client::Ending;
use crate::channel::service::handle::{self, ServiceOptions, as_timeout};
use crate::channel::service::server::Server;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::message::value::{Value, with_draft};

/// Request and reply, between any number of callers and servers. A `fork` shares it, and so does a name.
///
/// ```
/// use tensorhop::{Service, Value};
///
/// let service = Service::builder().retries(1).create()?;
/// let double = |request| match request {
///     Value::Int(number) => Ok(Value::Int(2 * number)),
///     _ => Err("send a number"),
/// };
/// std::thread::scope(|threads| {
///     threads.spawn(|| service.serve(double));
///     assert!(matches!(service.call(&21.into(), None), Ok(Value::Int(42))));
///     service.shutdown()
/// })?;
/// # Ok::<(), tensorhop::Error>(())
/// ```
pub struct Service(pub(crate) handle::Service);

/// The settings of a new [`Service`].
pub type ServiceBuilder = Builder<ServiceOptions>;

impl Build for ServiceOptions {
    type Channel = Service;

    fn build(self, naming: Naming<'_>) -> Result<Service> {
        handle::Service::create(self, naming, &forever()).map(Service)
    }
}

impl ServiceBuilder {
    /// The most calls that wait for a server. The default, 0, is no limit.
    pub fn maxsize(mut self, maxsize: u32) -> Self {
        self.options.maxsize = maxsize;
        self
    }

    /// How often a call goes to another server when its own has died. The default is never.
    pub fn retries(mut self, retries: u32) -> Self {
        self.options.retries = retries;
        self
    }
}

/// Answers a call. A failure is a map whose `"text"` says what happened, as Python's is.
fn answer(server: &mut Server, index: usize, outcome: Result<&Value, String>) {
    let mut send = |value: &Value, has_failed| {
        // SAFETY: see `with_draft`.
        with_draft(value, |draft| unsafe { server.answer(index, draft, has_failed, &forever()) })
    };
    if let Err(text) = outcome.and_then(|reply| send(reply, false).map_err(|it| it.to_string())) {
        // If this fails too, the call ends in an error that says so.
        let _ = send(&Value::from([("text", text.into())]), true);
    }
}

impl Service {
    /// Starts describing a new service.
    pub fn builder() -> ServiceBuilder {
        ServiceBuilder::default()
    }

    /// Joins the service that has this name, waiting for it to appear.
    pub fn open(name: &str, timeout: Option<Duration>) -> Result<Self> {
        handle::Service::open(name, &Deadline::after(timeout)).map(Self)
    }

    /// Sends a request and waits for its reply, and for a server if there is none. Or it ends in
    /// [`Error::Handler`], [`Error::ServerDied`], [`Error::NoReply`] or [`Error::ShutDown`].
    pub fn call(&self, request: &Value, timeout: Option<Duration>) -> Result<Value> {
        let deadline = Deadline::after(timeout);
        self.0.await_room(&deadline).map_err(as_timeout)?;
        // SAFETY: see `with_draft`.
        let call = with_draft(request, |draft| unsafe { self.0.begin(draft, &deadline) });
        let call = call.map_err(as_timeout)?;
        match call.wait(&deadline)? {
            Ending::Replied(mut reply) => Value::decode(&reply.open(&forever())?),
            Ending::Raised(mut account) => {
                match Value::decode(&account.open(&forever())?)?.get("text") {
                    Some(Value::Str(text)) => Err(Error::Handler(text.clone())),
                    _ => Err(Error::Corrupt("a handler's failure is malformed")),
                }
            }
            Ending::Died => Err(call.death()),
        }
    }

    /// Answers calls until the service has been shut down and has none left. A handler's error goes to
    /// its caller, and its panic counts as this server's death.
    pub fn serve<E: Display>(
        &self,
        mut handler: impl FnMut(Value) -> Result<Value, E>,
    ) -> Result<()> {
        self.serve_batches(1, Duration::ZERO, |batch| batch.into_iter().map(&mut handler).collect())
    }

    /// The same for up to `max_batch` calls at a time. After the first it waits for at most `max_wait`
    /// for more. The handler gives a reply for each request, in their order.
    pub fn serve_batches<E: Display>(
        &self,
        max_batch: usize,
        max_wait: Duration,
        mut handler: impl FnMut(Vec<Value>) -> Result<Vec<Value>, E>,
    ) -> Result<()> {
        if max_batch == 0 {
            return Err(Error::Invalid("max_batch must be at least 1".into()));
        }
        let mut server = self.0.server()?;
        while let count @ 1.. = server.take(max_batch, max_wait, &forever())? {
            let (mut indices, mut requests) = (Vec::new(), Vec::new());
            for index in 0..count {
                match server.open(index, &forever()).and_then(|it| Value::decode(&it)) {
                    Ok(request) => {
                        indices.push(index);
                        requests.push(request);
                    }
                    Err(error) => answer(&mut server, index, Err(error.to_string())),
                }
            }
            let count = requests.len();
            let replies = match (count != 0).then(|| handler(requests)) {
                Some(Ok(replies)) if replies.len() != count => Err(format!(
                    "the handler gave {} replies for {count} requests: give one for each",
                    replies.len()
                )),
                other => other.unwrap_or(Ok(Vec::new())).map_err(|error| error.to_string()),
            };
            for (nth, index) in indices.into_iter().enumerate() {
                answer(
                    &mut server,
                    index,
                    replies.as_ref().map(|it| &it[nth]).map_err(String::clone),
                );
            }
        }
        Ok(())
    }

    /// How many are serving now.
    pub fn servers(&self) -> usize {
        self.0.servers()
    }

    /// Refuses new calls, for every process. Servers answer those that wait, and then return.
    pub fn shutdown(&self) -> Result<()> {
        self.0.shut_down(false, &forever())
    }
}
