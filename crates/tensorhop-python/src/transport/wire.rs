//! Reading and writing a pipe in the format of `multiprocessing`: a length, and then the bytes.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, FromRawFd};
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyEOFError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use smallvec::SmallVec;
use tensorhop::raw::{self, Operation, ShownWait};

use crate::arrays::array::describe_bytes;
use crate::arrays::type_tags::LARGE;

/// In place of a length of 2 GiB or more, which then follows in eight bytes.
const IS_HUGE: i32 = -1;
/// The standard library writes up to this much at once, with the length.
const ONE_WRITE: usize = 4 + (16 << 10);

/// A connection's descriptor, for the length of one call, during which `top` shows the wait.
struct End<'py> {
    py: Python<'py>,
    file: ManuallyDrop<File>,
    may_spin: bool,
    _shown: Option<ShownWait<Arc<raw::Heap>>>,
}

impl<'py> End<'py> {
    fn new(py: Python<'py>, fd: u32, operation: Operation) -> Self {
        let home = raw::existing_home();
        let may_spin = home.as_ref().is_some_and(|heap| heap.has_a_core_each());
        let _shown = home.map(|heap| ShownWait::new(heap, operation, fd));
        // SAFETY: it is never closed from here. If another thread closes it, a call fails or uses
        // whatever has the number next, as with `os.read`.
        let file = unsafe { File::from_raw_fd(fd.min(i32::MAX as u32) as i32) };
        Self { py, file: ManuallyDrop::new(file), may_spin, _shown }
    }

    /// Makes a system call without the GIL, and again after a signal whose handler does not raise.
    fn call(&self, mut work: impl FnMut(&File) -> io::Result<usize> + Send) -> PyResult<usize> {
        let file = &*self.file;
        loop {
            match self.py.detach(|| work(file)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                    self.py.check_signals()?
                }
                Err(error) => {
                    let number = error.raw_os_error().unwrap_or_default();
                    let text = self.py.import("os")?.call_method1("strerror", (number,))?;
                    return Err(PyOSError::new_err((number, text.unbind())));
                }
                Ok(count) => return Ok(count),
            }
        }
    }

    /// Fills `room` from `filled` on.
    fn fill(&self, room: &mut [u8], mut filled: usize) -> PyResult<()> {
        while filled < room.len() {
            match self.call(|mut file| file.read(&mut room[filled..]))? {
                0 if filled == 0 => return Err(PyEOFError::new_err(())),
                0 => return Err(PyOSError::new_err("got end of file during message")),
                count => filled += count,
            }
            if filled < room.len() {
                self.py.check_signals()?;
            }
        }
        Ok(())
    }

    fn number<const N: usize>(&self) -> PyResult<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes, 0).map(|()| bytes)
    }

    fn bytes(&self, start: &[u8], len: usize) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(self.py, len.max(start.len()), |room| {
            room[..start.len()].copy_from_slice(start);
            self.fill(room, start.len())
        })
    }
}

/// The next message. Of one that is large, or longer than `limit`, only the length is read and returned.
#[pyfunction]
pub fn read_message(py: Python<'_>, fd: u32, limit: Option<f64>) -> PyResult<Bound<'_, PyAny>> {
    let end = End::new(py, fd, Operation::Recv);
    if end.may_spin {
        let fd = end.file.as_fd();
        py.detach(|| raw::spin_until_readable(fd));
        // A signal that came meanwhile would not interrupt the read.
        py.check_signals()?;
    }
    let len = match i32::from_be_bytes(end.number()?) {
        IS_HUGE => u64::from_be_bytes(end.number()?).min(isize::MAX as u64) as usize,
        len => len.max(0) as usize,
    };
    if len > LARGE || limit.is_some_and(|limit| len as f64 > limit) {
        return len.into_bound_py_any(py);
    }
    end.bytes(&[], len).map(Bound::into_any)
}

/// `start`, and as much more as makes `len` bytes.
#[pyfunction]
pub fn read_on<'py>(
    py: Python<'py>,
    fd: u32,
    start: &[u8],
    len: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    End::new(py, fd, Operation::Recv).bytes(start, len)
}

/// Writes `rows` of bytes, after the length of their message if that is given. A short message takes
/// one system call, so that several writers can share a pipe with no lock.
#[pyfunction]
pub fn write_rows(fd: u32, len: Option<u64>, rows: &Bound<'_, PyList>) -> PyResult<()> {
    let mut header = SmallVec::<[u8; 12]>::new();
    match len.map(|len| (len, i32::try_from(len))) {
        Some((_, Ok(short))) => header.extend(short.to_be_bytes()),
        Some((len, _)) => header.extend(IS_HUGE.to_be_bytes().into_iter().chain(len.to_be_bytes())),
        None => {}
    }
    let mut owners = SmallVec::<[_; 2]>::new();
    let mut slices = SmallVec::<[_; 2]>::from_iter([IoSlice::new(&header)]);
    for row in rows {
        let (range, owner) = match row.cast_exact::<PyBytes>() {
            Ok(bytes) => (bytes.as_bytes().as_ptr_range(), row.clone()),
            Err(_) => {
                let (view, owner) = describe_bytes(&row)?;
                (view.range().start as *const u8..view.range().end as *const u8, owner)
            }
        };
        owners.push(owner);
        if !range.is_empty() {
            let len = range.end as usize - range.start as usize;
            // SAFETY: the owner keeps the bytes in place, and only the kernel reads them.
            slices.push(IoSlice::new(unsafe { std::slice::from_raw_parts(range.start, len) }));
        }
    }
    let mut is_long = len.is_some() && slices.iter().map(|it| it.len()).sum::<usize>() > ONE_WRITE;
    let (end, mut unwritten) = (End::new(rows.py(), fd, Operation::Send), &mut slices[..]);
    loop {
        // A long message's length goes first, so that the reader wakes while the rest is copied.
        let now = if std::mem::take(&mut is_long) { &unwritten[..1] } else { &*unwritten };
        let count = end.call(|mut file| file.write_vectored(now))?;
        IoSlice::advance_slices(&mut unwritten, count);
        if unwritten.is_empty() {
            return Ok(());
        }
        end.py.check_signals()?;
    }
}
