//! Having the kernel signal a child when its parent process ends.
//!
//! The parent holds the only write end of a pipe, and never writes. The child asks for a signal on any
//! change of the read end (`O_ASYNC`), and the only change is the parent's end. The usual ways fall
//! short:
//!
//! - `PR_SET_PDEATHSIG` fires when the *thread* that started the child ends, and follows the server
//!   under forkserver.
//! - Python's `parent_process().sentinel` stays open in every process that the parent forks later.
//! - A thread that waits would have Python 3.12 and later warn whenever the child forks.
//!
//! Children share one pipe, to spare their parent's descriptors, and each opens it anew to get a signal
//! of its own. But that takes /proc, and before Linux 5.6 one reader's end signals the others. Without
//! either, none is shared. Once the parent has gone, each reader's end signals the others again. So a
//! child that must get only one signal, as to clean up after a KeyboardInterrupt, has a pipe to itself.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, Weak};

use rustix::fs::{self, Access, Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use super::fork::{self, Gate, Guarded};
use super::kept::{F_SETSIG, Kept};
use super::parent_only::ParentOnly;
use crate::error::{During, Result};

/// The one that this process's children share, while it has any.
static SHARED: Guarded<Weak<ParentPipe>> = Guarded::new(Weak::new());
/// The read end by which a process follows its parent, with that process's generation.
static FOLLOWED: Guarded<Option<(u32, Arc<Kept>)>> = Guarded::new(None);

/// The ends that this process has.
pub struct ParentPipe {
    /// A child gives it up as it begins to follow.
    read_end: Guarded<Option<Kept>>,
    write_end: Option<Arc<ParentOnly>>,
    is_shared: bool,
}

/// What the parent keeps for as long as a child may run.
pub struct Tie {
    _write_end: Option<Arc<ParentOnly>>,
    _shared: Option<Arc<ParentPipe>>,
}

fn has_proc() -> bool {
    fs::access(c"/proc/self/fd", Access::EXISTS).is_ok()
}

fn can_share() -> bool {
    let names = rustix::system::uname();
    let numbers = names.release().to_str().unwrap_or_default().split(|it: char| !it.is_numeric());
    numbers.filter_map(|it| it.parse::<u32>().ok()).ge([5, 6]) && has_proc()
}

impl ParentPipe {
    /// For one child, unless it `may_share` and the kernel allows that.
    pub fn for_child(may_share: bool) -> Result<Arc<Self>> {
        let mut shared = SHARED.lock();
        let is_open = |pipe: &Arc<Self>| pipe.write_end.iter().all(|end| end.is_open());
        if let Some(pipe) = shared.upgrade().filter(|it| may_share && is_open(it) && has_proc()) {
            return Ok(pipe);
        }
        let (gate, is_shared) = (Gate::enter(), may_share && can_share());
        let (read_end, write_end) = pipe_with(PipeFlags::CLOEXEC).during("make a pipe")?;
        let write_end = Some(Arc::new(ParentOnly::new(write_end, &gate)?));
        if is_shared {
            // A child may be of another user by the time that it opens the pipe.
            fs::fchmod(&read_end, Mode::from(0o444)).during("make a pipe readable")?;
        }
        let pipe = Arc::new(Self { write_end, ..Self::adopt(read_end, is_shared)? });
        if is_shared {
            *shared = Arc::downgrade(&pipe);
        }
        Ok(pipe)
    }

    /// In a child that was handed the read end.
    pub fn adopt(read_end: OwnedFd, is_shared: bool) -> Result<Self> {
        Ok(Self { read_end: Guarded::new(Some(Kept::new(read_end)?)), write_end: None, is_shared })
    }

    /// To be passed to a child that is not forked.
    pub fn read_end(&self) -> Option<RawFd> {
        self.read_end.lock().as_ref().map(Kept::number)
    }

    /// Whether other children may have it too.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// It keeps the read end only if later children need that.
    pub fn tie(self: &Arc<Self>) -> Tie {
        Tie { _write_end: self.write_end.clone(), _shared: self.is_shared.then(|| self.clone()) }
    }

    /// In the child: get this signal when the parent ends, or now if it has ended already.
    pub fn follow(&self, signal: c_int) -> Result<()> {
        let Some(mut end) = self.read_end.lock().take() else { return Ok(()) };
        if self.is_shared && has_proc() {
            let path = format!("/proc/self/fd/{}", end.number());
            let own = fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty());
            end = Kept::new(own.during("reopen the pipe from the parent")?)?;
        }
        // So that the pipe also holds a program which this process executes.
        control(&end, libc::F_SETFD, 0)?;
        control(&end, libc::F_SETOWN, std::process::id() as c_int)?;
        // Any earlier one is an ancestor's, which this process has inherited like any other descriptor.
        std::mem::forget(FOLLOWED.lock().replace((fork::generation(), Arc::new(end))));
        change_signal(signal).map(drop)
    }
}

fn control(end: &Kept, command: c_int, argument: c_int) -> Result<()> {
    // SAFETY: each of these commands takes an integer.
    match unsafe { libc::fcntl(end.number(), command, argument) } {
        -1 => Err(io::Error::last_os_error()).during("ask for a signal at the parent's end"),
        _ => Ok(()),
    }
}

fn followed() -> Option<Arc<Kept>> {
    let (generation, end) = FOLLOWED.lock().clone()?;
    (generation == fork::generation() && end.get().is_ok()).then_some(end)
}

fn has_no_writer(end: &Kept) -> bool {
    end.get().is_ok_and(|fd| rustix::io::read(fd, &mut [0; 1]) == Ok(0))
}

/// Get this signal instead, or none for 0. False if this process follows no parent.
pub fn change_signal(signal: c_int) -> Result<bool> {
    let Some(end) = followed() else { return Ok(false) };
    if signal == 0 {
        return control(&end, libc::F_SETFL, libc::O_NONBLOCK).map(|()| true);
    }
    control(&end, F_SETSIG, signal)?;
    control(&end, libc::F_SETFL, libc::O_NONBLOCK | libc::O_ASYNC)?;
    if has_no_writer(&end) {
        // SAFETY: it takes two numbers.
        unsafe { libc::kill(libc::getpid(), signal) };
    }
    Ok(true)
}

/// Whether the parent that this process follows has ended.
pub fn parent_has_ended() -> bool {
    followed().is_some_and(|end| has_no_writer(&end))
}
