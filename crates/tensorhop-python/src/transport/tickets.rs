//! Tickets, and the heaps that a spawned child is given.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tensorhop::Error;
use tensorhop::raw::{self, Deadline, Draft, Hold, Keeper, Ticket};

use crate::arrays::policy::SendPolicy;
use crate::arrays::type_tags::OWN_BLOCK_BYTES;
use crate::codec::decode;
use crate::codec::encode::Encoded;
use crate::codec::pieces::Pieces;
use crate::codec::sending;
use crate::runtime::call::Call;

/// This process's membership of a heap.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Heap(pub Arc<raw::Heap>);

#[pymethods]
impl Heap {
    /// The same for two handles on one heap.
    #[getter]
    fn key(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

/// The heap for new queues and tensors.
#[pyfunction]
pub fn home(py: Python<'_>) -> PyResult<Heap> {
    Call::new(py).check(raw::home_to_share()).map(Heap)
}

/// Whether this process has made or joined that heap yet.
#[pyfunction]
pub fn has_heap() -> bool {
    raw::existing_home().is_some()
}

/// Joins the heap that a child keeper's descriptors stand for. They stay the caller's.
#[pyfunction]
pub fn inherit(py: Python<'_>, fds: [i32; 3], as_home: bool) -> PyResult<Heap> {
    // SAFETY: the caller has them open.
    let copies = fds.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned());
    let copies = copies.into_iter().collect::<Result<_, _>>()?;
    Call::new(py).run(|deadline| raw::inherit(copies, as_home, deadline)).map(Heap)
}

/// Keeps tickets for a child that is being started.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct ChildKeeper(raw::ChildKeeper);

#[pymethods]
impl ChildKeeper {
    #[new]
    fn new(heap: &Bound<'_, Heap>) -> PyResult<Self> {
        Call::new(heap.py())
            .run(|deadline| raw::ChildKeeper::new(heap.get().0.clone(), deadline))
            .map(Self)
    }

    /// What the child needs for `inherit`. The tickets last while the first is open anywhere.
    fn fds(&self, py: Python<'_>) -> PyResult<[i32; 3]> {
        let [_, sender, receiver] = Call::new(py).check(self.0.heap().descriptors())?;
        Ok([self.0.description().as_raw_fd(), sender.as_raw_fd(), receiver.as_raw_fd()])
    }
}

/// Keeps tickets while any process has it.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Anchor(pub Hold);

#[pymethods]
impl Anchor {
    #[new]
    #[pyo3(signature = (ticket = None))]
    fn new(py: Python<'_>, ticket: Option<&[u8]>) -> PyResult<Self> {
        ticket
            .map_or_else(|| Call::new(py).run(raw::anchor), |ticket| redeem(py, ticket, Ok))
            .map(Self)
    }

    fn _heap(&self) -> Heap {
        Heap(raw::heap_of(&self.0).clone())
    }

    fn _ticket<'py>(&self, keeper: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        issue(&self.0, keeper)
    }
}

/// A child keeper, an anchor, or `None` for this process.
fn keeper_of<'a>(keeper: &'a Bound<'_, PyAny>) -> PyResult<Keeper<'a>> {
    Ok(match keeper.cast::<ChildKeeper>() {
        Ok(child_keeper) => Keeper::Child(&child_keeper.get().0),
        Err(_) if keeper.is_none() => Keeper::Sender,
        Err(_) => Keeper::Anchor(&keeper.cast::<Anchor>()?.get().0),
    })
}

pub fn issue<'py>(hold: &Hold, keeper: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let (py, keeper) = (keeper.py(), keeper_of(keeper)?);
    let ticket = Call::new(py).run(|deadline| raw::issue(hold, keeper, deadline))?;
    Ok(PyBytes::new(py, ticket.to_bytes()))
}

pub fn redeem<T>(
    py: Python<'_>,
    ticket: &[u8],
    attach: impl FnOnce(Hold) -> tensorhop::Result<T>,
) -> PyResult<T> {
    Call::new(py).run(|deadline| attach(raw::redeem(&Ticket::parse(ticket)?, deadline)?))
}

/// Seals `obj` as a message, and returns its ticket.
#[pyfunction]
pub fn send<'py>(
    obj: &Bound<'py, PyAny>,
    keeper: &Bound<'py, PyAny>,
    policy: SendPolicy,
) -> PyResult<Bound<'py, PyBytes>> {
    let (call, keeper) = (Call::new(obj.py()), keeper_of(keeper)?);
    // SAFETY: see `sending::send`.
    let ticket = sending::send_encoded(
        &call,
        || Encoded::of_ticket(&call, obj, policy),
        |draft, deadline| unsafe { raw::send(draft, keeper, deadline) },
    )?;
    Ok(PyBytes::new(call.py, &ticket))
}

/// The same for the pieces of a pickle. `None` if it is small, or the heap has no room to spare.
#[pyfunction]
pub fn send_pickle<'py>(
    pieces: &Bound<'py, PyList>,
    keeper: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    let (call, keeper, pieces) = (Call::new(pieces.py()), keeper_of(keeper)?, Pieces::new(pieces)?);
    if pieces.size() <= OWN_BLOCK_BYTES || !home(call.py)?.0.can_spare(pieces.size() as u64) {
        return Ok(None);
    }
    // SAFETY: see `sending::send`.
    let deliver =
        |draft: &Draft<'_>, deadline: &Deadline<'_>| unsafe { raw::send(draft, keeper, deadline) };
    Ok(Some(PyBytes::new(call.py, &sending::send_encoded(&call, || pieces.encode(), deliver)?)))
}

/// The object that a ticket from `send` stands for. The ticket keeps it until `spend`. An error after
/// which another try might work has the attribute `_tensorhop_is_transient`.
#[pyfunction]
pub fn receive<'py>(py: Python<'py>, ticket: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let call = Call::new(py);
    let contents = call.run(|deadline| raw::receive(ticket, deadline));
    contents.and_then(|it| decode::build(&call, it)).map_err(|error| call.mark_if_passing(error))
}

/// Lets go of what a ticket keeps, if it still does. The caller has an object or an error of its own
/// to deliver, so this only reports a failure.
#[pyfunction]
pub fn spend(py: Python<'_>, ticket: &[u8]) -> PyResult<()> {
    Call::new(py).run(|deadline| match raw::spend(ticket, deadline) {
        Err(Error::Interrupted) => Err(Error::Interrupted),
        // Unpickling has raised that already.
        Ok(()) | Err(Error::Layout { .. }) => Ok(()),
        Err(error) => {
            raw::report(
                "a received tensor keeps its memory for as long as its sender lives",
                &error,
            );
            Ok(())
        }
    })
}
