//! What the drop-in's conditions, barriers and shared values are made of.

use std::ffi::c_int;
use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorhop::raw;

use crate::runtime::call::Call;
use crate::transport::tickets::{self, Heap};

/// Where a thread waits on a condition or a barrier. It is made empty and then filled, so that an
/// exception from a signal handler cannot come between taking a slot and keeping it.
#[pyclass(frozen, module = "tensorhop._native")]
#[derive(Default)]
pub struct WaitSlot(Mutex<Option<raw::WaitSlot>>);

impl WaitSlot {
    fn replace(&self, slot: Option<raw::WaitSlot>) -> Option<raw::WaitSlot> {
        std::mem::replace(&mut raw::lock(&self.0), slot)
    }

    fn lend<T>(&self, work: impl FnOnce(&raw::WaitSlot) -> PyResult<T>) -> PyResult<T> {
        let slot = self.replace(None).ok_or_else(|| PyValueError::new_err("it is not waiting"))?;
        let outcome = work(&slot);
        self.replace(Some(slot));
        outcome
    }
}

#[pymethods]
impl WaitSlot {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

/// The methods of a class that wraps one of the library's, with those by which it travels.
macro_rules! travels_by_ticket {
    (impl $class:ident { $($methods:tt)* }) => {
        #[pymethods]
        impl $class {
            #[new]
            fn new(py: Python<'_>, ticket: &[u8]) -> PyResult<Self> {
                tickets::redeem(py, ticket, raw::$class::attach).map(Self)
            }

            fn _heap(&self) -> Heap {
                Heap(raw::heap_of(self.0.hold()).clone())
            }

            fn _ticket<'py>(&self, keeper: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
                tickets::issue(self.0.hold(), keeper)
            }

            $($methods)*
        }
    };
}

#[pyclass(frozen, module = "tensorhop._native")]
pub struct Condition(raw::Condition);

travels_by_ticket! {
    impl Condition {
        #[staticmethod]
        fn create(py: Python<'_>) -> PyResult<Self> {
            Call::new(py).run(raw::Condition::create).map(Self)
        }

        fn waiting(&self, py: Python<'_>) -> PyResult<usize> {
            Call::new(py).check(self.0.waiting())
        }

        fn enter(&self, py: Python<'_>, slot: &WaitSlot) -> PyResult<()> {
            slot.replace(Some(Call::new(py).run(|deadline| self.0.enter(deadline))?));
            Ok(())
        }

        fn wait(&self, py: Python<'_>, slot: &WaitSlot, timeout: Option<f64>) -> PyResult<bool> {
            let call = Call::timed(py, true, timeout)?;
            slot.lend(|slot| call.run(|deadline| self.0.wait(slot, deadline)))
        }

        fn leave(&self, py: Python<'_>, slot: &WaitSlot, has_returned: bool) -> PyResult<()> {
            let Some(slot) = slot.replace(None) else { return Ok(()) };
            Call::new(py).check(self.0.leave(slot, has_returned))
        }

        /// `count` may be any number, and a fraction of a waiter counts as one.
        fn notify(&self, py: Python<'_>, count: f64) -> PyResult<()> {
            Call::new(py).check(self.0.notify(count.ceil() as usize))
        }
    }
}

#[pyclass(frozen, module = "tensorhop._native")]
pub struct Barrier(raw::Barrier);

travels_by_ticket! {
    impl Barrier {
        #[staticmethod]
        fn create(py: Python<'_>) -> PyResult<Self> {
            Call::new(py).run(raw::Barrier::create).map(Self)
        }

        fn waiting(&self, py: Python<'_>) -> PyResult<usize> {
            Call::new(py).check(self.0.waiting())
        }

        fn is_broken(&self, py: Python<'_>) -> PyResult<bool> {
            Call::new(py).check(self.0.is_broken())
        }

        fn arrive(&self, py: Python<'_>, slot: &WaitSlot, parties: f64) -> PyResult<Option<usize>> {
            let arrival = Call::new(py).run(|deadline| self.0.arrive(parties as usize, deadline))?;
            let (taken, index) = arrival.unzip();
            slot.replace(taken);
            Ok(index)
        }

        fn wait(&self, py: Python<'_>, slot: &WaitSlot, limit: Option<f64>) -> PyResult<Option<bool>> {
            let call = Call::timed(py, true, limit)?;
            slot.lend(|slot| call.run(|deadline| self.0.wait(slot, deadline)))
        }

        fn give_up(&self, py: Python<'_>, slot: &WaitSlot) -> PyResult<bool> {
            slot.lend(|slot| Call::new(py).check(self.0.give_up(slot)))
        }

        fn leave(&self, slot: &WaitSlot) {
            if let Some(slot) = slot.replace(None) {
                self.0.leave(slot);
            }
        }

        fn let_pass(&self, py: Python<'_>) -> PyResult<()> {
            Call::new(py).check(self.0.pass())
        }

        fn abort(&self, py: Python<'_>) -> PyResult<()> {
            Call::new(py).check(self.0.abort())
        }

        fn reset(&self, py: Python<'_>) -> PyResult<()> {
            Call::new(py).check(self.0.reset())
        }
    }
}

/// A buffer on the heap.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct Storage(raw::Storage);

travels_by_ticket! {
    impl Storage {
        /// At least `size` zero bytes, or `None` if the heap cannot spare them.
        #[staticmethod]
        fn create(py: Python<'_>, size: u64) -> PyResult<Option<Self>> {
            Ok(Call::new(py).run(|deadline| raw::Storage::create(size, deadline))?.map(Self))
        }

        /// # Safety
        /// `buffer` must be one for the interpreter to fill.
        unsafe fn __getbuffer__(
            this: Bound<'_, Self>,
            buffer: *mut ffi::Py_buffer,
            flags: c_int,
        ) -> PyResult<()> {
            let range = Call::new(this.py()).check(this.get().0.addresses())?;
            let (start, len) = (range.start as *mut _, range.len() as isize);
            // SAFETY: the range is the storage's, and the buffer takes a reference to it.
            match unsafe { ffi::PyBuffer_FillInfo(buffer, this.as_ptr(), start, len, 0, flags) } {
                0 => Ok(()),
                _ => Err(PyErr::fetch(this.py())),
            }
        }
    }
}
