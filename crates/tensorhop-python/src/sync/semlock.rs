//! What the drop-in's locks and semaphores are made of.
//!
//! The interpreter calls `acquire` and `release` directly, since PyO3's way into a method makes an
//! uncontended pair of them a third slower, and so slower than the standard library's.

use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::{PyAssertionError, PySystemError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};
use tensorhop::raw::{self, Acquired, Released};

use crate::runtime::call::{Call, hooks};
use crate::transport::tickets::{self, Heap};

/// `multiprocessing.synchronize.RECURSIVE_MUTEX`.
const RECURSIVE: i32 = 0;

enum Counter {
    Lock(raw::Lock),
    Semaphore(raw::Semaphore),
}

impl Counter {
    fn hold(&self) -> &raw::Hold {
        match self {
            Self::Lock(lock) => lock.hold(),
            Self::Semaphore(semaphore) => semaphore.hold(),
        }
    }
}

/// Differs between living threads, and stays the same in a forked child.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Stands in for `_multiprocessing.SemLock`.
#[pyclass(frozen, module = "tensorhop._native")]
pub struct SemLock {
    counter: Counter,
    #[pyo3(get)]
    kind: i32,
    #[pyo3(get)]
    maxvalue: u32,
    /// This process's acquisitions less its releases, and the thread of the last acquisition. The
    /// GIL guards both.
    count: AtomicI64,
    last_thread: AtomicUsize,
    /// The last thread that got it from a killed holder.
    new_owner: AtomicUsize,
}

impl SemLock {
    fn with(counter: Counter, kind: i32, maxvalue: u32) -> Self {
        Self {
            counter,
            kind,
            maxvalue,
            count: 0.into(),
            last_thread: 0.into(),
            new_owner: 0.into(),
        }
    }

    #[inline]
    fn add(&self, change: i64) {
        self.count.store(self.count.load(Relaxed) + change, Relaxed);
    }

    #[inline]
    fn try_acquire(&self) -> Option<Acquired> {
        match &self.counter {
            Counter::Lock(lock) => lock.try_acquire(),
            Counter::Semaphore(semaphore) => semaphore.try_acquire().then_some(Acquired::Free),
        }
    }

    #[inline]
    fn note_acquired(&self) {
        self.add(1);
        self.last_thread.store(this_thread(), Relaxed);
    }

    #[inline]
    fn acquire(&self, block: bool, timeout: Option<f64>) -> *mut ffi::PyObject {
        if self.kind == RECURSIVE && self._is_mine() {
            self.add(1);
            return boolean(true);
        }
        match self.try_acquire() {
            Some(Acquired::Free) => self.note_acquired(),
            None if !block => return boolean(false),
            first => {
                let timeout = if block { timeout } else { Some(0.0) };
                return slowly(|py| self.go_on_acquiring(py, first, timeout).map(boolean));
            }
        }
        boolean(true)
    }

    fn go_on_acquiring(
        &self,
        py: Python<'_>,
        first: Option<Acquired>,
        timeout: Option<f64>,
    ) -> PyResult<bool> {
        let acquired = match first {
            Some(_) => first,
            None => Call::timed(py, true, timeout)?.run(|deadline| match &self.counter {
                Counter::Lock(lock) => lock.acquire(deadline),
                Counter::Semaphore(it) => Ok(it.acquire(deadline)?.then_some(Acquired::Free)),
            })?,
        };
        let Some(acquired) = acquired else { return Ok(false) };
        self.note_acquired();
        if let (Acquired::FromTheKilled, Counter::Lock(lock)) = (acquired, &self.counter) {
            self.new_owner.store(this_thread(), Relaxed);
            if timeout.is_none() && self.kind != RECURSIVE {
                lock.expect_release_for_the_killed();
            }
            let warned = hooks(py).and_then(|hooks| hooks.call_method0("lock_has_passed_on"));
            // If the warning is raised, the caller will not release the lock.
            warned.inspect_err(|_| _ = self.release())?;
        }
        Ok(true)
    }

    /// False if the release is one too many, or not this thread's to make.
    #[inline]
    fn release(&self) -> bool {
        let is_recursive = self.kind == RECURSIVE;
        let is_released = match &self.counter {
            _ if is_recursive && !self._is_mine() => false,
            _ if is_recursive && self._count() > 1 => true,
            // Both sides of a bare `os.fork` may release a recursive lock.
            Counter::Lock(lock) => {
                match lock.release(|| self.new_owner.load(Relaxed) == this_thread()) {
                    Released::ForTheKilled if !is_recursive => return true,
                    released => released == Released::Yes || is_recursive,
                }
            }
            Counter::Semaphore(semaphore) => semaphore.release(self.maxvalue),
        };
        self.add(-i64::from(is_released));
        is_released
    }

    fn refusal(&self) -> PyErr {
        if self.kind == RECURSIVE {
            PyAssertionError::new_err("attempt to release recursive lock not owned by thread")
        } else {
            PyValueError::new_err("semaphore or lock released too many times")
        }
    }
}

#[pymethods]
impl SemLock {
    #[classattr]
    const SEM_VALUE_MAX: i32 = i32::MAX;

    /// With no `value` it is a lock, which has an owner. Otherwise it is a semaphore.
    #[staticmethod]
    fn create(py: Python<'_>, kind: i32, maxvalue: u32, value: Option<u32>) -> PyResult<Self> {
        let counter = Call::new(py).run(|deadline| match value {
            None => raw::Lock::create(deadline).map(Counter::Lock),
            Some(value) => raw::Semaphore::create(value, deadline).map(Counter::Semaphore),
        });
        Ok(Self::with(counter?, kind, maxvalue))
    }

    #[new]
    fn new(py: Python<'_>, ticket: &[u8], kind: i32, max: u32, is_lock: bool) -> PyResult<Self> {
        let counter = tickets::redeem(py, ticket, |hold| match is_lock {
            true => raw::Lock::attach(hold).map(Counter::Lock),
            false => raw::Semaphore::attach(hold).map(Counter::Semaphore),
        });
        Ok(Self::with(counter?, kind, max))
    }

    fn _heap(&self) -> Heap {
        Heap(raw::heap_of(self.counter.hold()).clone())
    }

    fn _ticket<'py>(&self, keeper: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        tickets::issue(self.counter.hold(), keeper)
    }

    #[getter]
    fn _is_lock(&self) -> bool {
        matches!(self.counter, Counter::Lock(_))
    }

    /// An address, as the standard one's is. Nothing can be done with it.
    #[getter]
    fn handle(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        None
    }

    fn _count(&self) -> i64 {
        self.count.load(Relaxed)
    }

    #[inline]
    fn _is_mine(&self) -> bool {
        self._count() > 0 && self.last_thread.load(Relaxed) == this_thread()
    }

    fn _get_value(&self) -> u32 {
        match &self.counter {
            Counter::Lock(lock) => lock.is_free().into(),
            Counter::Semaphore(semaphore) => semaphore.value(),
        }
    }

    fn _is_zero(&self) -> bool {
        self._get_value() == 0
    }

    fn _after_fork(&self) {
        self.count.store(0, Relaxed);
    }
}

/// Notes that this process is ending on purpose, so that the locks it has stay taken.
#[pyfunction]
pub fn mark_exiting() {
    raw::mark_exiting();
}

type Object = *mut ffi::PyObject;

/// A new reference. Only for a call from the interpreter, which has the GIL.
#[inline]
fn boolean(value: bool) -> Object {
    // SAFETY: it only adds a reference to a constant, under the GIL.
    unsafe { ffi::PyBool_FromLong(value.into()) }
}

/// Runs the part of a call from the interpreter that needs PyO3, and raises its error.
#[cold]
fn slowly(work: impl FnOnce(Python<'_>) -> PyResult<Object>) -> Object {
    let run = |py: Python<'_>| {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(py)));
        let outcome = outcome.unwrap_or_else(|_| Err(PySystemError::new_err("tensorhop panicked")));
        outcome.map_err(|error| error.restore(py)).unwrap_or(std::ptr::null_mut())
    };
    // SAFETY: this thread has the GIL already. The checked way refuses while the interpreter ends,
    // when destructors still take locks.
    unsafe { Python::attach_unchecked(run) }
}

/// Reads `block=True, timeout=None`. The last of `values` go with the `names`.
fn read_arguments(
    values: &[Borrowed<'_, '_, PyAny>],
    names: Option<Borrowed<'_, '_, PyTuple>>,
) -> PyResult<(bool, Option<f64>)> {
    if values.len() > 2 {
        let text = format!("acquire() takes at most 2 arguments ({} given)", values.len());
        return Err(PyTypeError::new_err(text));
    }
    let (unnamed, mut given) = (values.len() - names.map_or(0, |it| it.len()), [None; 2]);
    for (at, value) in values.iter().enumerate() {
        let name = names.filter(|_| at >= unnamed).map(|names| names.get_item(at - unnamed));
        let name = name.transpose()?;
        let place = match name.as_ref().map(|it| it.cast::<PyString>()?.to_str()).transpose()? {
            None => at,
            Some("block") => 0,
            Some("timeout") => 1,
            Some(other) => {
                let text = format!("'{other}' is an invalid keyword argument for acquire()");
                return Err(PyTypeError::new_err(text));
            }
        };
        if given[place].replace(value).is_some() {
            let text = "argument for acquire() given by name ('block') and position (1)";
            return Err(PyTypeError::new_err(text));
        }
    }
    let [block, timeout] = given;
    Ok((block.map_or(Ok(true), |it| it.is_truthy())?, timeout.map_or(Ok(None), |it| it.extract())?))
}

/// # Safety
/// The interpreter must be calling it as a method of a `SemLock`, by the fast convention.
unsafe extern "C" fn acquire(
    this: Object,
    args: *const Object,
    count: isize,
    names: Object,
) -> Object {
    // SAFETY: the caller has the GIL, and keeps `this` and the arguments alive. There is one of those
    // for each of `names`, which is null or a tuple, after the first `count`.
    let (this, arguments) = unsafe {
        let py = Python::assume_attached();
        let this = Borrowed::from_ptr(py, this).cast_unchecked::<SemLock>().get();
        if count == 0 && names.is_null() {
            return this.acquire(true, None);
        }
        let names = Borrowed::from_ptr_or_opt(py, names).map(|it| it.cast_unchecked::<PyTuple>());
        let all = 0..count as usize + names.map_or(0, |it| it.len());
        let values: smallvec::SmallVec<[_; 2]> =
            all.map(|at| Borrowed::from_ptr(py, *args.add(at))).collect();
        (this, read_arguments(&values, names))
    };
    match arguments {
        Ok((block, timeout)) => this.acquire(block, timeout),
        Err(error) => slowly(|_| Err(error)),
    }
}

/// # Safety
/// The interpreter must be calling it as a method of a `SemLock`.
unsafe extern "C" fn release(this: Object, _: Object) -> Object {
    // SAFETY: the caller has the GIL, and keeps `this` alive.
    let py = unsafe { Python::assume_attached() };
    // SAFETY: the same.
    let this = unsafe { Borrowed::from_ptr(py, this).cast_unchecked::<SemLock>().get() };
    if this.release() { py.None().into_ptr() } else { slowly(|_| Err(this.refusal())) }
}

/// Gives the class the methods that the interpreter calls directly.
pub fn add_direct_methods(py: Python<'_>) -> PyResult<()> {
    let class = py.get_type::<SemLock>();
    let add = |name: &'static CStr, doc: &'static CStr, ml_meth, ml_flags: c_int| {
        let method =
            ffi::PyMethodDef { ml_name: name.as_ptr(), ml_meth, ml_flags, ml_doc: doc.as_ptr() };
        // SAFETY: the definition is never freed, and its flags fit its function. The descriptor
        // checks the type of `self`.
        let descriptor = unsafe {
            let made = ffi::PyDescr_NewMethod(class.as_type_ptr(), Box::leak(Box::new(method)));
            Bound::from_owned_ptr_or_err(py, made)
        };
        class.setattr(name.to_string_lossy(), descriptor?)
    };
    let take = ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: acquire };
    let (give, fast) =
        (ffi::PyMethodDefPointer { PyCFunction: release }, ffi::METH_FASTCALL | ffi::METH_KEYWORDS);
    let doc = c"acquire($self, /, block=True, timeout=None)\n--\n\nTake it. False on timeout.";
    add(c"acquire", doc, take, fast)?;
    add(c"release", c"release($self, /)\n--\n\nRelease it.", give, ffi::METH_NOARGS)?;
    add(c"__enter__", c"Take it.", take, fast)?;
    add(c"__exit__", c"Release it.", give, ffi::METH_VARARGS)
}
