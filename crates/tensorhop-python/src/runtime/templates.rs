//! What `tensorhop._start` needs and Python does not offer: forks, adoption, and a short exit.

use std::ffi::{CString, OsString, c_int, c_ulong};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use rustc_hash::FxBuildHasher;

unsafe extern "C" {
    // Every CPython has it, though the limited API leaves it out.
    fn PyObject_CallFinalizer(object: *mut ffi::PyObject);
    fn vfork() -> libc::pid_t;
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn reap(pid: libc::pid_t) {
    // SAFETY: no status is asked for.
    while check(unsafe { libc::waitpid(pid, null_mut(), 0) })
        .is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
    {}
}

/// Returns 0 in the grandchild, and the pid of the process in between once that has exited.
///
/// That process borrows the caller's memory and stack, so page tables are copied only once. This
/// function must stay this small: nothing that it stores before `vfork` is read after it returns
/// in the caller.
#[inline(never)]
unsafe extern "C" fn fork_twice(release: c_int) -> libc::pid_t {
    #[inline(never)]
    unsafe extern "C" fn in_between(release: c_int) {
        // SAFETY: the caller is suspended, so its thread's state in the C library is ours to use.
        unsafe {
            match libc::fork() {
                0 => return,
                -1 => {}
                _ => _ = libc::read(release, [0u8].as_mut_ptr().cast(), 1),
            }
            libc::_exit(0)
        }
    }
    // SAFETY: the process in between never returns. The grandchild does, on a stack of its own.
    unsafe {
        let pid = vfork();
        if pid == 0 {
            in_between(release);
            return 0;
        }
        pid
    }
}

/// Has the kernel keep the C library's note of the current CPU up to date again.
///
/// `vfork` drops that registration, and a fork from there has none to inherit. `sched_getcpu`, and
/// allocators with a cache for each CPU, would go on reading the template's last one.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn register_rseq() {
    const LEAST_BYTES: u32 = 32;
    const SIGNATURE: u32 = if cfg!(target_arch = "x86_64") { 0x5305_3053 } else { 0xd428_bc00 };
    // SAFETY: glibc exports both from 2.35 on, with these types, and a size of 0 if it has not
    // registered. The area lies at that offset from the thread pointer for as long as the thread.
    unsafe {
        let offset = libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>();
        let size = libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_size".as_ptr()).cast::<u32>();
        if offset.is_null() || size.is_null() || *size == 0 {
            return;
        }
        let thread: *mut u8;
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(nostack, nomem));
        let area = thread.wrapping_offset(*offset);
        libc::syscall(libc::SYS_rseq, area, (*size).max(LEAST_BYTES), 0, SIGNATURE);
    }
}

/// Forks a grandchild, in which this returns true. It is orphaned when `release` can be read.
///
/// The caller must be Python's only thread. C libraries' fork handlers run, but not Python's, which
/// a spawned process would not run either.
#[pyfunction]
pub fn fork_orphan(release: c_int) -> PyResult<bool> {
    // SAFETY: with one thread, which holds the GIL, the interpreter's state is consistent.
    let pid = check(unsafe { fork_twice(release) })?;
    if pid != 0 {
        reap(pid);
        return Ok(false);
    }
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    register_rseq();
    Ok(true)
}

/// Forks a child that exits at once. Libraries such as OpenBLAS stop their threads before a fork.
#[pyfunction]
pub fn rehearse_fork() -> PyResult<()> {
    // SAFETY: the child only exits.
    match check(unsafe { libc::fork() })? {
        // SAFETY: as above.
        0 => unsafe { libc::_exit(0) },
        pid => reap(pid),
    }
    Ok(())
}

/// Sets whether this process adopts its orphaned descendants, and returns whether it did.
#[pyfunction]
pub fn set_subreaper(adopts: bool) -> PyResult<bool> {
    let mut before: c_int = 0;
    // SAFETY: the first writes an `int`, and the second takes no pointer.
    unsafe {
        check(libc::prctl(libc::PR_GET_CHILD_SUBREAPER, &raw mut before))?;
        check(libc::prctl(libc::PR_SET_CHILD_SUBREAPER, c_ulong::from(adopts)))?;
    }
    Ok(before != 0)
}

/// The calling thread's I/O priority, secure bits, timer slack and NUMA policy, as opaque numbers.
#[pyfunction]
pub fn thread_policies() -> Vec<i64> {
    const IOPRIO_WHO_PROCESS: c_int = 1;
    let (mut mode, mut nodes): (c_int, [i64; 16]) = (0, [0; 16]);
    // SAFETY: only the last call writes: an `int`, and as many bits as it is told.
    let results = unsafe {
        [
            libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0),
            libc::prctl(libc::PR_GET_SECUREBITS).into(),
            libc::prctl(libc::PR_GET_TIMERSLACK).into(),
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut mode,
                &raw mut nodes,
                1024u64,
                0u64,
                0u64,
            ),
        ]
    };
    results.into_iter().chain([mode.into()]).chain(nodes).collect()
}

/// The C library's environment, which children inherit. `os.environ` misses what `putenv` sets.
#[pyfunction]
pub fn environment(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let (variables, bytes) = (PyDict::new(py), |text: OsString| PyBytes::new(py, text.as_bytes()));
    for (name, value) in std::env::vars_os() {
        variables.set_item(bytes(name), bytes(value))?;
    }
    Ok(variables)
}

/// For each dict, a number that changes when an entry does, unless that entry is a module.
///
/// It goes by addresses and counts no references, so a forked process copies no page for it.
#[pyfunction]
pub fn digests(dicts: &Bound<'_, PyList>) -> Vec<u64> {
    let digest = |index: usize| {
        let (mut sum, mut position, mut key, mut value) = (0u64, 0, null_mut(), null_mut());
        // SAFETY: the index is in range, and no code runs that could change the list or a dict.
        // `PyDict_Next` finds nothing in an object of another type.
        unsafe {
            let dict = ffi::PyList_GetItem(dicts.as_ptr(), index as ffi::Py_ssize_t);
            while ffi::PyDict_Next(dict, &mut position, &mut key, &mut value) != 0 {
                if ffi::PyModule_Check(value) == 0 {
                    sum = sum.wrapping_add(FxBuildHasher.hash_one((key, value)));
                }
            }
        }
        sum
    };
    (0..dicts.len()).map(digest).collect()
}

/// The paths of the shared libraries that are loaded, oldest first.
#[pyfunction]
pub fn shared_libraries() -> Vec<OsString> {
    let as_path = |path: CString| OsString::from_vec(path.into_bytes());
    tensorhop::raw::loaded_libraries().into_iter().map(as_path).collect()
}

/// Runs an object's `__del__`, or its type's equivalent, unless that has run. It never runs again.
#[pyfunction]
pub fn finalize(object: &Bound<'_, PyAny>) {
    // SAFETY: the object is alive, and the garbage collector does the same to live objects.
    unsafe { PyObject_CallFinalizer(object.as_ptr()) }
}

static SHORT_EXIT_STATUS: AtomicI32 = AtomicI32::new(-1);

/// Marks a place among the C library's exit handlers, for `exit_to_mark`.
#[pyfunction]
pub fn mark_exit_handlers() {
    extern "C" fn leave() {
        if let status @ 0.. = SHORT_EXIT_STATUS.load(Relaxed) {
            // SAFETY: a null stream means all of them.
            unsafe {
                libc::fflush(null_mut());
                libc::_exit(status)
            }
        }
    }
    // SAFETY: this library is never unloaded. If it fails, all handlers run.
    unsafe { libc::atexit(leave) };
}

/// Exits as C does, but runs only the handlers that are newer than the mark.
#[pyfunction]
pub fn exit_to_mark(status: u8) {
    SHORT_EXIT_STATUS.store(status.into(), Relaxed);
    std::process::exit(status.into());
}
