//! A call that has been made, and its reply.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::prelude::*;
use tensorhop::raw::{self, Contents, Delivery, Draft, Ending, Token, View, lock};

use crate::codec::decode::{self, decode};
use crate::runtime::call::{Call, hooks};
use crate::runtime::meter::Side;

/// About what a message would take in a pipe of `torch.multiprocessing`, where a tensor that is not sent
/// by value takes only a handle.
pub(super) fn pipe_bytes(draft: &Draft<'_>) -> u64 {
    const HANDLE_BYTES: u64 = 256;
    /// The length, the pickle's frame, and the numbers of a task.
    const FRAMING_BYTES: u64 = 32;
    let bytes = |view: &View| if view.by_value { view.layout.span() } else { HANDLE_BYTES };
    draft.views.iter().map(bytes).fold(FRAMING_BYTES + draft.body.len() as u64, u64::saturating_add)
}

/// The reply that a call has ended in, or else its error.
#[inline]
pub(super) fn reply_of(
    call: &Call<'_>,
    pending: &raw::Pending,
    ending: Ending,
) -> PyResult<Delivery> {
    match ending {
        Ending::Replied(reply) => Ok(reply),
        Ending::Raised(mut account) => Err(PyErr::from_value(
            hooks(call.py)?.call_method1("remote_error", (decode(call, &mut account)?,))?,
        )),
        Ending::Died => call.check(Err(pending.death())),
    }
}

/// How far a reply has been opened. An exception between two steps loses none of them.
#[derive(Default)]
#[allow(clippy::large_enum_variant)]
enum Reply {
    #[default]
    Untaken,
    Taken(Delivery, Option<Contents>),
    Built(Py<PyAny>),
}

#[pyclass(frozen, module = "tensorhop._native")]
pub struct Pending {
    pub(super) inner: Arc<raw::Pending>,
    /// What its request counts for in a pool's window.
    pub(super) bytes: u64,
    /// Where its reply is counted, under `run --report`.
    receipts: Option<&'static Side>,
    /// It is never locked around Python code.
    reply: Mutex<Reply>,
}

impl Pending {
    pub(super) fn new(call: raw::Pending, bytes: u64, receipts: Option<&'static Side>) -> Self {
        Self { inner: call.into(), bytes, receipts, reply: Mutex::default() }
    }

    /// Takes and opens the reply, unless that has been done.
    fn open(&self, call: &Call<'_>) -> PyResult<MutexGuard<'_, Reply>> {
        let mut reply = std::mem::take(&mut *lock(&self.reply));
        let mut advance = || {
            if let Reply::Untaken = reply {
                let ending = call.check(self.inner.ending())?;
                reply = Reply::Taken(reply_of(call, &self.inner, ending)?, None);
            }
            if let Reply::Taken(delivery, contents @ None) = &mut reply {
                *contents = Some(call.run(|deadline| delivery.open(deadline))?);
            }
            PyResult::Ok(())
        };
        let outcome = advance().map_err(|error| call.mark_if_passing(error));
        *lock(&self.reply) = reply;
        outcome.map(|()| lock(&self.reply))
    }
}

#[pymethods]
impl Pending {
    fn is_running(&self) -> bool {
        self.inner.is_running()
    }

    /// Whether no server has started it, and one still may.
    fn is_waiting(&self) -> bool {
        self.inner.is_waiting()
    }

    /// No server starts it once this many seconds have passed.
    fn expire_in(&self, seconds: f64) {
        self.inner
            .expire_in(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX));
    }

    /// Ends it unless a server has started it. Says whether none has.
    fn withdraw(&self) -> bool {
        self.inner.withdraw()
    }

    /// Ends it, started or not. False if it has ended already.
    fn abandon(&self) -> bool {
        self.inner.abandon()
    }

    /// For one that has ended: its reply, or else it raises its error. An error after which another try
    /// might work is marked, as by `receive`.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let mut call = Call::new(py);
        call.meter = self.receipts;
        let contents = match &mut *self.open(&call)? {
            Reply::Taken(_, contents) => contents.take().expect("it is open"),
            Reply::Built(object) => return Ok(object.clone_ref(py)),
            Reply::Untaken => unreachable!("it has been taken"),
        };
        let object =
            decode::open(&call, |_| Ok(contents)).map_err(|it| call.mark_if_passing(it))?;
        let built = Reply::Built(object.clone().unbind());
        let _dropped_unlocked = std::mem::replace(&mut *lock(&self.reply), built);
        Ok(object.unbind())
    }

    /// Whether `result` can be tried again if it is interrupted. What `multiprocessing` adds to pickle,
    /// such as a descriptor, can be fetched only once, and a pickle in pieces is not searched for that.
    fn can_be_reopened(&self, py: Python<'_>) -> PyResult<bool> {
        let reply = self.open(&Call::new(py))?;
        let Reply::Taken(_, Some(contents)) = &*reply else { return Ok(true) };
        let Ok(Token::Pickle(pickle)) = contents.body().token() else { return Ok(true) };
        Ok(pickle.starts_with(b"\x80")
            && memchr::memmem::find(pickle, b"multiprocessing.").is_none())
    }

    /// That of the server which has died of it, or `None`.
    #[getter]
    fn dead_pid(&self) -> Option<u32> {
        self.inner.has_died().then(|| self.inner.server_pid())
    }
}
