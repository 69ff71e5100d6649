//! Reading and writing a pipe in the format of `multiprocessing`: a length, and then the bytes.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::sync::Arc;

use pyo3::exceptions::{PyEOFError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use smallvec::SmallVec;
use tensorhop::raw::{self, Operation, ShownWait};

/// In place of a length of 2 GiB or more, which then follows in eight bytes.
const IS_HUGE: i32 = -1;
/// The standard library writes up to this much at once, with the length.
const ONE_WRITE: usize = 4 + (16 << 10);
/// A message up to this long, with its length, is copied together: `writev` would cost more.
const JOINED: usize = 1024;

/// As Python's own calls raise it, with the number and its text.
pub fn os_error(py: Python<'_>, error: &io::Error) -> PyErr {
    let number = error.raw_os_error().unwrap_or_default();
    let text = py.import("os").and_then(|os| os.call_method1("strerror", (number,)));
    text.map_or_else(|other| other, |text| PyOSError::new_err((number, text.unbind())))
}

/// A connection's descriptor, for the length of one call, during which `top` shows the wait.
pub struct End<'py> {
    py: Python<'py>,
    file: ManuallyDrop<File>,
    home: Option<Arc<raw::Heap>>,
    _shown: Option<ShownWait<Arc<raw::Heap>>>,
}

impl<'py> End<'py> {
    pub fn new(py: Python<'py>, fd: u32, operation: Operation) -> Self {
        let home = raw::existing_home();
        let _shown = home.clone().map(|heap| ShownWait::new(heap, operation, fd));
        // SAFETY: it is never closed from here. If another thread closes it, a call fails or uses
        // whatever has the number next, as with `os.read`.
        let file = unsafe { File::from_raw_fd(fd.min(i32::MAX as u32) as i32) };
        Self { py, file: ManuallyDrop::new(file), home, _shown }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Makes a system call without the GIL, and again after a signal whose handler does not raise.
    fn call(&self, mut work: impl FnMut(&File) -> io::Result<usize> + Send) -> PyResult<usize> {
        let file = &*self.file;
        loop {
            match self.py.detach(|| work(file)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                    self.py.check_signals()?
                }
                Err(error) => return Err(os_error(self.py, &error)),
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

    pub fn array<const N: usize>(&self) -> PyResult<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes, 0).map(|()| bytes)
    }

    /// `start`, and as much more as makes `len` bytes.
    pub fn bytes(&self, start: &[u8], len: usize) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(self.py, len.max(start.len()), |room| {
            room[..start.len()].copy_from_slice(start);
            self.fill(room, start.len())
        })
    }

    /// Waits for the next message, and reads its length.
    pub fn length(&self) -> PyResult<usize> {
        let (fd, home, mut header) = (self.fd(), &self.home, [0; 4]);
        let filled = self.call(|_| {
            if !home.as_ref().is_some_and(|heap| heap.has_a_core_each()) {
                return Ok(0);
            }
            let read = raw::read_without_waiting(fd, &mut header)?;
            Ok(read.unwrap_or_else(|| {
                raw::spin_until_readable(fd);
                0
            }))
        })?;
        if filled == 0 {
            // A signal that came meanwhile would not interrupt the read.
            self.py.check_signals()?;
        }
        self.fill(&mut header, filled)?;
        Ok(match i32::from_be_bytes(header) {
            IS_HUGE => u64::from_be_bytes(self.array()?).min(isize::MAX as u64) as usize,
            len => len.max(0) as usize,
        })
    }

    /// Writes `parts`, after the length of their message if that is given. A short message takes one
    /// system call, so that several writers can share a pipe with no lock.
    pub fn write<'a>(
        &self,
        len: Option<usize>,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) -> PyResult<()> {
        let mut start = SmallVec::<[u8; JOINED]>::new();
        match len.map(|len| (len as u64, i32::try_from(len))) {
            Some((_, Ok(short))) => start.extend(short.to_be_bytes()),
            Some((len, _)) => {
                start.extend(IS_HUGE.to_be_bytes().into_iter().chain(len.to_be_bytes()))
            }
            None => {}
        }
        let mut parts = parts.into_iter().fuse();
        if len.is_some_and(|len| 4 + len <= JOINED) {
            parts.by_ref().for_each(|part| start.extend_from_slice(part));
        }
        let mut slices = SmallVec::<[_; 2]>::from_iter([IoSlice::new(&start)]);
        for part in parts {
            slices.push(IoSlice::new(part));
        }
        let mut is_long =
            len.is_some() && slices.iter().map(|it| it.len()).sum::<usize>() > ONE_WRITE;
        let mut unwritten = &mut slices[..];
        loop {
            // A long message's length goes first, so that the reader wakes while the rest is copied.
            let now = if std::mem::take(&mut is_long) { &unwritten[..1] } else { &*unwritten };
            let count = self.call(|mut file| match now {
                [only] => file.write(only),
                _ => file.write_vectored(now),
            })?;
            IoSlice::advance_slices(&mut unwritten, count);
            if unwritten.is_empty() {
                return Ok(());
            }
            self.py.check_signals()?;
        }
    }
}
