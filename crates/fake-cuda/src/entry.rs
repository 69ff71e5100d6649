//! The process's state, and what every call passes through: lock, fork guard, faults and log.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::abi::*;
use crate::{context, device, memory, stream};

/// Set by `cuInit`. Unlike [`State`], a forked child inherits it.
pub static INITIALISED: AtomicBool = AtomicBool::new(false);

/// A body returns this to sleep, unlocked, and be run again once a stream has been resumed.
pub const BLOCKED: Code = Code::MIN;
pub static RESUMED: Condvar = Condvar::new();

#[derive(Default)]
pub struct State {
    /// The visible devices, by ordinal.
    pub devices: Vec<device::Device>,
    pub contexts: HashMap<usize, context::Context>,
    pub streams: stream::Streams,
    pub memory: memory::Memory,
    pub nvml_users: usize,
    pub calls: HashMap<&'static str, u64>,
    pub faults: HashMap<String, VecDeque<Code>>,
    pub refuses_peers: bool,
    pub violations: u64,
    /// The id given to the running call. Ids only grow, so they also tell the time.
    pub now: usize,
    function: &'static str,
    last_id: usize,
    forked: bool,
    unsupported: String,
    log: Option<PathBuf>,
}

impl State {
    /// A fresh handle, clear of the special stream handles.
    pub fn new_id(&mut self) -> usize {
        self.last_id += 1;
        0x1000 + self.last_id
    }

    pub fn violation<T>(&mut self, code: Code, text: &str) -> Result<T> {
        self.violations += 1;
        self.log(format_args!("VIOLATION {}: {text}", self.function));
        Err(code)
    }

    /// Opens the file each time, so that it adds nothing to a test's count of descriptors.
    fn log(&self, line: std::fmt::Arguments) {
        let Some(path) = &self.log else { return };
        if let Ok(mut file) = File::options().append(true).create(true).open(path) {
            let _ = file.write_all(format!("{} {line}\n", std::process::id()).as_bytes());
        }
    }
}

/// A forked child starts afresh: the parent's lock may belong to a thread that it does not have.
fn state() -> &'static Mutex<State> {
    static PROCESS: AtomicPtr<(u32, Mutex<State>)> = AtomicPtr::new(std::ptr::null_mut());
    let pid = std::process::id();
    loop {
        let seen = PROCESS.load(SeqCst);
        // SAFETY: the pointer is null or a leaked box.
        if let Some((_, state)) = unsafe { seen.as_ref() }.filter(|(owner, _)| *owner == pid) {
            return state;
        }
        let log = std::env::var_os("FAKE_CUDA_LOG").map(PathBuf::from);
        let unsupported = std::env::var("FAKE_CUDA_UNSUPPORTED").unwrap_or_default();
        let state =
            State { forked: INITIALISED.load(SeqCst), log, unsupported, ..State::default() };
        let fresh = Box::into_raw(Box::new((pid, Mutex::new(state))));
        let _ = PROCESS.compare_exchange(seen, fresh, SeqCst, SeqCst);
    }
}

/// Runs a control function, which is neither counted nor logged.
pub fn control<T>(name: &'static str, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let run = || {
        let mut s = state().lock().unwrap_or_else(PoisonError::into_inner);
        s.function = name;
        body(&mut s)
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(UNKNOWN))
}

/// Runs any call, NVML's included.
pub fn logged(name: &'static str, mut body: impl FnMut(&mut State) -> Result) -> Code {
    let run = || {
        let mut s = state().lock().unwrap_or_else(PoisonError::into_inner);
        *s.calls.entry(name).or_default() += 1;
        let device = s.current().map_or("-".into(), |context| context.device.to_string());
        let refusal = s.unsupported.split(',').any(|it| it == name).then_some(NOT_SUPPORTED);
        let fault = s.faults.get_mut(name).and_then(VecDeque::pop_front).or(refusal);
        let now = s.new_id();
        let code = loop {
            (s.function, s.now) = (name, now);
            match fault.or_else(|| body(&mut s).err()).unwrap_or(0) {
                BLOCKED => s = RESUMED.wait(s).unwrap_or_else(PoisonError::into_inner),
                code => break code,
            }
        };
        s.log(format_args!("{name} {device} {code}"));
        code
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or(UNKNOWN)
}

/// Runs a driver call.
pub fn call(name: &'static str, mut body: impl FnMut(&mut State) -> Result) -> Code {
    logged(name, |s| match name {
        "cuInit" | "cuDeviceGetCount" if s.forked => Err(NOT_INITIALIZED),
        _ if s.forked => {
            s.violation(NOT_INITIALIZED, "called in the fork of an initialised process")
        }
        "cuInit" | "cuDriverGetVersion" | "cuGetErrorName" => body(s),
        _ if s.devices.is_empty() => Err(NOT_INITIALIZED),
        _ => body(s),
    })
}

/// Exports C functions. Each passes its name and its body to the `call` that is in scope.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:tt)*) = $body:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument)*) -> Code {
            call(stringify!($name), $body)
        }
    )*};
}
pub(crate) use export;
