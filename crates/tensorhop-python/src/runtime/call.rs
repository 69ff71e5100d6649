//! One call from Python: its timeout, the GIL around its waits, and its errors.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::{
    PyFileExistsError, PyKeyboardInterrupt, PyOSError, PyRuntimeError, PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;
use pyo3::types::PyType;
use tensorhop::Error;
use tensorhop::raw::{self, Deadline, MemoryWait, Runtime};

use super::cached::Cached;
use super::meter::Side;
use super::{daemons, deferred};

static PACKAGE: Cached<Package> = Cached::new();

/// What this module needs of the package: its hooks, and the exceptions that are not built in.
struct Package {
    hooks: Py<PyAny>,
    empty: Py<PyType>,
    full: Py<PyType>,
    shut_down: Py<PyType>,
    out_of_memory: Py<PyType>,
    bad_fork: Py<PyType>,
    worker_died: Py<PyType>,
    other: Py<PyType>,
}

/// Takes the object through which this module calls back: see `tensorhop._hooks`.
#[pyfunction]
pub fn install(py: Python<'_>, hooks: Py<PyAny>) -> PyResult<()> {
    let class = |module, name| PyResult::Ok(py.import(module)?.getattr(name)?.extract()?);
    let package = Package {
        hooks,
        empty: class("queue", "Empty")?,
        full: class("queue", "Full")?,
        shut_down: class("tensorhop._errors", "ShutDown")?,
        out_of_memory: class("tensorhop._errors", "OutOfMemoryError")?,
        bad_fork: class("tensorhop._errors", "BadForkError")?,
        worker_died: class("tensorhop._errors", "WorkerDiedError")?,
        other: class("tensorhop._errors", "TensorhopError")?,
    };
    PACKAGE.keep(py, package);
    Ok(())
}

fn package() -> PyResult<&'static Package> {
    let missing = || PyRuntimeError::new_err("import tensorhop, not its native module alone");
    PACKAGE.get().ok_or_else(missing)
}

pub fn hooks(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    Ok(package()?.hooks.bind(py))
}

pub struct Call<'py> {
    pub py: Python<'py>,
    pub timeout: Option<Duration>,
    /// What a signal handler raised.
    raised: Cell<Option<PyErr>>,
    /// Whether one has raised during a wait of this call.
    pub was_interrupted: Cell<bool>,
    /// Whether the last error was one that may pass.
    pub last_error_is_transient: Cell<bool>,
    /// For a call that is one of a series of tries.
    pub memory_wait: Option<Cell<Option<MemoryWait>>>,
    /// Under `run --report`: where its messages and waits are counted, and its waits so far.
    pub meter: Option<&'static Side>,
    pub waited_nanos: Cell<u64>,
}

impl Runtime for Call<'_> {
    fn detach(&self, work: &mut (dyn FnMut() + Send)) {
        self.py.detach(work);
    }

    fn wait(&self, sleep: &mut (dyn FnMut() + Send)) {
        let waiting = self.meter.map(Side::begin_wait);
        self.py.detach(sleep);
        if let Some(waiting) = waiting {
            self.waited_nanos.set(self.waited_nanos.get() + waiting.end());
        }
    }

    fn check_signals(&self) -> tensorhop::Result<()> {
        self.py.check_signals().map_err(|raised| {
            self.raised.set(Some(raised));
            self.was_interrupted.set(true);
            Error::Interrupted
        })
    }

    fn memory_wait(&self) -> Option<&Cell<Option<MemoryWait>>> {
        self.memory_wait.as_ref()
    }
}

impl<'py> Call<'py> {
    pub fn new(py: Python<'py>) -> Self {
        daemons::guard_thread();
        Self {
            py,
            timeout: None,
            raised: Cell::new(None),
            was_interrupted: Cell::new(false),
            last_error_is_transient: Cell::new(false),
            memory_wait: None,
            meter: None,
            waited_nanos: Cell::new(0),
        }
    }

    /// Reads `block` and `timeout` as `multiprocessing.Queue` does. Python code may run in it.
    pub fn timed(py: Python<'py>, block: bool, seconds: Option<f64>) -> PyResult<Self> {
        deferred::release(py);
        let timeout = match seconds {
            _ if !block => Some(Duration::ZERO),
            Some(seconds) if seconds.is_nan() => {
                return Err(PyValueError::new_err("timeout must be a number of seconds, or None"));
            }
            Some(seconds) => Duration::try_from_secs_f64(seconds.max(0.0)).ok(),
            None => None,
        };
        Ok(Self { timeout, ..Self::new(py) })
    }

    #[inline]
    pub fn metered(self, meter: Option<&'static Side>) -> Self {
        Self { meter, ..self }
    }

    pub fn deadline(&self) -> Deadline<'_> {
        Deadline::new(self.timeout, self)
    }

    /// Runs a library call that may wait.
    #[inline]
    pub fn run<T>(&self, work: impl FnOnce(&Deadline<'_>) -> tensorhop::Result<T>) -> PyResult<T> {
        self.check(work(&self.deadline()))
    }

    /// Raises a signal handler's exception that ended a step which the call could do without.
    #[inline]
    pub fn raise_if_interrupted(&self) -> PyResult<()> {
        if self.was_interrupted.get() { Err(self.fail(Error::Interrupted)) } else { Ok(()) }
    }

    #[inline]
    pub fn check<T>(&self, result: tensorhop::Result<T>) -> PyResult<T> {
        result.map_err(|error| self.fail(error))
    }

    /// Gives the call's error the attribute `_tensorhop_is_transient` if another try might work.
    pub fn mark_if_passing(&self, error: PyErr) -> PyErr {
        if !self.last_error_is_transient.get() {
            return error;
        }
        error.value(self.py).setattr("_tensorhop_is_transient", true).err().unwrap_or(error)
    }

    #[cold]
    fn fail(&self, error: Error) -> PyErr {
        // The program may end with this error, before the janitor has logged what led to it.
        raw::log_reports();
        self.last_error_is_transient.set(error.is_transient());
        self.convert(error).unwrap_or_else(|other| other)
    }

    fn convert(&self, error: Error) -> PyResult<PyErr> {
        let raise =
            |class: &Py<PyType>| PyErr::from_type(class.bind(self.py).clone(), error.to_string());
        Ok(match &error {
            Error::Interrupted => {
                self.raised.take().unwrap_or_else(|| PyKeyboardInterrupt::new_err(()))
            }
            Error::Invalid(_) => PyValueError::new_err(error.to_string()),
            Error::System { source, .. } => match source.raw_os_error() {
                Some(number) => PyOSError::new_err((number, error.to_string())),
                None => PyOSError::new_err(error.to_string()),
            },
            Error::NameInUse(name) if raw::is_offered_here(name) => {
                PyFileExistsError::new_err(format!(
                    "the name {name:?} is in use by this very process: use the channel that has \
                     it, close that one first, or choose another name"
                ))
            }
            Error::NameInUse(_) => PyFileExistsError::new_err(error.to_string()),
            Error::NameNotFound(_)
            | Error::NameIsSilent(_)
            | Error::StillMaking
            | Error::TooFewSubscribers { .. }
            | Error::NoReply(_) => PyTimeoutError::new_err(error.to_string()),
            Error::Empty => raise(&package()?.empty),
            Error::Full(_) => raise(&package()?.full),
            Error::ShutDown => raise(&package()?.shut_down),
            Error::OutOfMemory(_) => raise(&package()?.out_of_memory),
            Error::BadFork => raise(&package()?.bad_fork),
            Error::ServerDied(_) => raise(&package()?.worker_died),
            _ => raise(&package()?.other),
        })
    }
}
