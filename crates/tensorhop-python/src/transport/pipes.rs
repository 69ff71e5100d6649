//! A connection's `send` and `recv`, each one call. Large pickles go through the heap.
//!
//! A pickle that is larger than the pipe starts with a string that unpickling throws away, and that
//! holds a ticket. A reader with the same heap redeems it, and gets the whole message there. Any other
//! gets the rest through the pipe: see the library's `link/handoff.rs`.

use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyBrokenPipeError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorhop::raw::{self, Deadline, Draft, Handoff, Operation};

use super::small;
use super::tickets::Anchor;
use super::wire::{self, End};
use crate::arrays::type_tags::OWN_BLOCK_BYTES;
use crate::codec::pieces::{HeapPickle, Pieces};
use crate::codec::{decode, sending};
use crate::runtime::call::Call;
use crate::runtime::daemons;

/// A message goes through the pipe after all if the heap holds it up for this long.
const LONGEST_DELAY: Duration = Duration::from_millis(50);
/// In pickle's opcodes: protocol 5, and a string of 33 bytes, which are this word and the ticket.
const BEFORE_TICKET: &[u8] = b"\x80\x05C\x21tensorhop";
const TICKET_BYTES: usize = 24;
/// The opcode that drops the string.
const AFTER_TICKET: &[u8] = b"0";
const START_BYTES: usize = BEFORE_TICKET.len() + TICKET_BYTES + AFTER_TICKET.len();

/// The descriptors of a duplex pipe.
#[pyfunction]
pub fn socket_pair(py: Python<'_>) -> PyResult<[i32; 2]> {
    let ends = UnixStream::pair().map_err(|error| wire::os_error(py, &error))?;
    Ok(<[_; 2]>::from(ends).map(IntoRawFd::into_raw_fd))
}

/// Sends the pieces of a pickle. The pipe's `anchor` keeps a large one if this process dies.
#[pyfunction]
pub fn write_pickle(fd: u32, pieces: &Bound<'_, PyList>, anchor: Option<&Anchor>) -> PyResult<()> {
    let (py, pieces) = (pieces.py(), Pieces::new(pieces)?);
    let (end, size) = (End::new(py, fd, Operation::Send), pieces.size());
    let is_large = size > OWN_BLOCK_BYTES && Handoff::suits(end.fd(), size);
    let Some(handoff) = (if is_large { begin_handoff(py, &pieces, anchor)? } else { None }) else {
        return end.write(Some(size), pieces.slices());
    };
    let (call, start) = (Call::new(py), [BEFORE_TICKET, handoff.ticket.to_bytes(), AFTER_TICKET]);
    let await_claim = |()| call.run(|deadline| handoff.await_claim(end.fd(), deadline));
    match end.write(Some(START_BYTES + size), start).and_then(await_claim) {
        Ok(true) => Ok(()),
        Ok(false) => end.write(None, pieces.slices()),
        // After an interruption the reader can still have it whole, if the pipe keeps it.
        Err(error) if anchor.is_some() && !error.is_instance_of::<PyBrokenPipeError>(py) => {
            Err(error)
        }
        Err(error) => call.run(|deadline| handoff.withdraw(deadline)).and(Err(error)),
    }
}

/// `None` if the heap has no room to spare.
fn begin_handoff<'py>(
    py: Python<'py>,
    pieces: &Pieces<'py>,
    anchor: Option<&Anchor>,
) -> PyResult<Option<Handoff>> {
    let mut call = Call::new(py);
    call.timeout = Some(LONGEST_DELAY);
    // SAFETY: see `sending::send`.
    let seal = |draft: &Draft<'_>, deadline: &Deadline<'_>| unsafe {
        Handoff::new(draft, anchor.map(|anchor| &anchor.0), deadline)
    };
    sending::send_encoded(&call, || pieces.encode(), seal)
}

/// The next message, as `bytes` or a `HeapPickle`. `None` if it is longer than `limit`: only its
/// length has been read then.
#[pyfunction]
pub fn read_message(py: Python<'_>, fd: u32, limit: Option<f64>) -> PyResult<Bound<'_, PyAny>> {
    daemons::guard_thread();
    let end = End::new(py, fd, Operation::Recv);
    let len = end.length()?;
    if limit.is_some_and(|limit| len as f64 > limit) {
        return Ok(py.None().into_bound(py));
    } else if len <= OWN_BLOCK_BYTES {
        return end.bytes(&[], len).map(Bound::into_any);
    }
    // One byte stays: the writer takes an empty pipe to mean that nobody will claim the message.
    let (call, start) = (Call::new(py), end.array::<{ START_BYTES - 1 }>()?);
    let claim = |ticket| call.run(|deadline| raw::claim(ticket, deadline));
    let Some(contents) = start.strip_prefix(BEFORE_TICKET).map_or(Ok(None), claim)? else {
        return end.bytes(&start, len).map(Bound::into_any);
    };
    let start = end.bytes(&start, START_BYTES)?;
    HeapPickle::after(start.as_bytes(), &decode::build(&call, contents)?)?.into_bound_py_any(py)
}

/// Sends an object if it is [small](small::dumps), and says whether it was.
#[pyfunction]
pub fn write_small(fd: u32, object: &Bound<'_, PyAny>) -> PyResult<bool> {
    daemons::guard_thread();
    let Some(pickle) = small::dumps(object)? else { return Ok(false) };
    End::new(object.py(), fd, Operation::Send).write(Some(pickle.len()), [&*pickle]).and(Ok(true))
}

/// Sends a buffer as it is.
#[pyfunction]
pub fn write_bytes(fd: u32, buffer: Bound<'_, PyAny>) -> PyResult<()> {
    let (py, pieces) = (buffer.py(), Pieces::new([buffer])?);
    End::new(py, fd, Operation::Send).write(Some(pieces.size()), pieces.slices())
}
