//! The two quick ways through a pipe: plain pickle for the smallest messages, and the heap for large ones.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use tensorhop::raw::{self, Operation, ShownWait};

use super::tickets::Anchor;
use crate::arrays::policy::SendPolicy;
use crate::codec::{decode, sending};
use crate::runtime::call::Call;

/// A message goes through the pipe after all if the heap holds it up for this long.
const LONGEST_DELAY: Duration = Duration::from_millis(50);

/// Whether `object` is a few scalars and short texts in plain containers, which no reducer can affect.
#[pyfunction]
pub fn is_small_and_plain(object: &Bound<'_, PyAny>) -> bool {
    fits(object, &mut 256)
}

/// Each object takes one from `room`, and text one more for each 64 characters.
fn fits(object: &Bound<'_, PyAny>, room: &mut usize) -> bool {
    let is_text =
        object.is_exact_instance_of::<PyString>() || object.is_exact_instance_of::<PyBytes>();
    let cost = 1 + if is_text { object.len().unwrap_or(0) / 64 } else { 0 };
    let Some(left) = room.checked_sub(cost) else { return false };
    *room = left;
    if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        tuple.iter().all(|item| fits(&item, room))
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        list.iter().all(|item| fits(&item, room))
    } else if let Ok(dict) = object.cast_exact::<PyDict>() {
        dict.iter().all(|(key, value)| fits(&key, room) && fits(&value, room))
    } else {
        is_text
            || object.is_none()
            || object.is_exact_instance_of::<PyInt>()
            || object.is_exact_instance_of::<PyFloat>()
            || object.is_exact_instance_of::<PyBool>()
    }
}

fn borrow(fd: u32) -> BorrowedFd<'static> {
    // SAFETY: it is not -1, and it is only asked questions, which fail if it has been closed.
    unsafe { BorrowedFd::borrow_raw(fd.min(i32::MAX as u32) as i32) }
}

/// A message that waits in the heap for the reader of a pipe.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Handoff(raw::Handoff);

#[pymethods]
impl Handoff {
    /// Whether writing `size` bytes to `fd` would wait for a reader anyway.
    #[staticmethod]
    fn suits(fd: u32, size: usize) -> bool {
        raw::Handoff::suits(borrow(fd), size)
    }

    /// `None` if the heap has no room to spare.
    #[staticmethod]
    fn begin(obj: &Bound<'_, PyAny>, anchor: Option<&Anchor>) -> PyResult<Option<Self>> {
        let mut call = Call::new(obj.py());
        call.timeout = Some(LONGEST_DELAY);
        // SAFETY: see `sending::send`.
        let begun = sending::send(&call, obj, SendPolicy::DROP_IN, |draft, deadline| unsafe {
            raw::Handoff::new(draft, anchor.map(|anchor| &anchor.0), deadline)
        });
        Ok(begun?.map(Self))
    }

    #[getter]
    fn ticket<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.0.ticket.to_bytes())
    }

    /// False if the reader will not claim it, so that it must go through the pipe.
    fn await_claim(&self, py: Python<'_>, fd: u32) -> PyResult<bool> {
        let _shown = raw::existing_home().map(|heap| ShownWait::new(heap, Operation::Send, fd));
        Call::new(py).run(|deadline| self.0.await_claim(borrow(fd), deadline))
    }

    fn withdraw(&self, py: Python<'_>) -> PyResult<bool> {
        Call::new(py).run(|deadline| self.0.withdraw(deadline))
    }

    /// The object that a ticket stands for. `None` if it comes through the pipe instead.
    #[staticmethod]
    fn claim<'py>(py: Python<'py>, ticket: &[u8]) -> PyResult<Option<Bound<'py, PyAny>>> {
        let call = Call::new(py);
        let claimed = call.run(|deadline| raw::claim(ticket, deadline))?;
        claimed.map(|contents| decode::build(&call, contents)).transpose()
    }
}
