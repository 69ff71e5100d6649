//! Every way in which a call can fail.

use std::io;

/// What went wrong. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing arrived before the timeout.
    #[error("nothing arrived before the timeout")]
    Empty,
    /// No room came free before the timeout.
    #[error("{0}")]
    Full(String),
    /// The queue or the service was shut down, and has nothing more to give.
    #[error("the queue or service was shut down")]
    ShutDown,
    /// A call had no reply before the timeout.
    #[error("the call had no reply before the timeout: {0}")]
    NoReply(String),
    /// The server that had a call died, and no retry was left.
    #[error("{0}")]
    ServerDied(String),
    /// A service's handler failed, with this account.
    #[error("{0}")]
    Handler(String),
    /// Shared or device memory ran out.
    #[error("{0}")]
    OutOfMemory(String),
    /// An argument makes no sense, or is past a stated limit.
    #[error("{0}")]
    Invalid(String),
    /// CUDA was used in a child forked after the driver had been initialised.
    #[error(
        "Cannot re-initialize CUDA in forked subprocess. The driver was initialised before the \
         fork, so this process cannot use it. Start the process with the 'spawn' or 'forkserver' \
         method, or with tensorhop.get_context('auto')."
    )]
    BadFork,
    /// The CUDA driver is missing, or refused a call.
    #[error("{0}")]
    Cuda(String),
    /// A message cannot be completed, because something it depends on has gone.
    #[error("{0}")]
    Gone(String),
    /// Another channel already has this name.
    #[error(
        "the name {0:?} is in use, by this process or another: open it instead of creating it, or choose another"
    )]
    NameInUse(String),
    /// Nobody offered this name before the timeout.
    #[error("nobody offered the name {0:?} before the timeout: start the program that creates it")]
    NameNotFound(String),
    /// The name is taken, but its holders did not answer before the timeout.
    #[error("nobody answered for the name {0:?}: resume or end the stopped program that has it")]
    NameIsSilent(String),
    /// Another process was still making a store's value at the timeout.
    #[error("another process or thread was still making the value: wait longer, or end it")]
    StillMaking,
    /// A topic did not have enough subscribers at the timeout.
    #[error(
        "the topic has {found} of {wanted} subscribers: wait longer, or see why the others have not subscribed"
    )]
    TooFewSubscribers {
        /// How many it had.
        found: usize,
        /// How many were waited for.
        wanted: usize,
    },
    /// Shared memory holds something that cannot be right.
    #[error(
        "shared memory is damaged ({0}): some process wrote outside a tensor. Restart all the \
         processes that share it."
    )]
    Corrupt(&'static str),
    /// The other process runs a tensorhop that lays its heap out differently.
    #[error(
        "the other process uses heap layout {theirs} and this one layout {ours}: install the same \
         tensorhop version for both"
    )]
    Layout {
        /// This process's layout version.
        ours: u32,
        /// The other process's layout version.
        theirs: u32,
    },
    /// A lock that the call needed stayed taken past the timeout.
    #[error("a process that shares this heap is stopped inside a tensorhop call: resume or end it")]
    Stalled,
    /// A signal handler asked for the call to end.
    #[error("interrupted by a signal")]
    Interrupted,
    /// The kernel refused a call.
    #[error("could not {action}: {source}{}", remedy(source))]
    System {
        /// What was being attempted.
        action: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
}

impl Error {
    /// Whether a message that failed to open with this might open later.
    #[doc(hidden)]
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::OutOfMemory(_) | Self::Stalled | Self::Interrupted | Self::System { .. }
        )
    }
}

/// The result of a tensorhop call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ETOOMANYREFS) => ". Raise the limit on open files (ulimit -n).",
        Some(libc::ENOMEM) => {
            ". Raise the limit on address space (ulimit -v), or keep fewer tensors alive."
        }
        _ => "",
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::System { action, source: source.into() })
    }
}

/// `None` if a lock could not be had.
#[inline]
pub(crate) fn unless_stalled<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Stalled) => Ok(None),
        other => other.map(Some),
    }
}

/// A byte count for a message.
pub(crate) fn bytes(count: u64) -> String {
    match count {
        0..0x400 => format!("{count} bytes"),
        0x400..0x10_0000 => format!("{:.1} KiB", count as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", count as f64 / 1_048_576.0),
        _ => format!("{:.2} GiB", count as f64 / 1_073_741_824.0),
    }
}
