//! Real processes for tests. A heap and the fork hooks belong to a whole process, so each test that
//! uses a heap runs in one of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, waitpid};

pub(super) const BUDGET: u64 = 8 << 20;
/// For what should happen at once, on however busy a machine.
pub(super) const LONG: Duration = Duration::from_secs(60);
const IS_ISOLATED: &str = "TENSORHOP_TEST_IS_ISOLATED";

/// Runs the calling test again in a new process, where this runs `body`: a closure written in it.
pub(super) fn isolated<F: FnOnce()>(body: F) {
    isolated_from(std::any::type_name::<F>(), body);
}

/// The same, given the type name of a closure written in the test.
pub(super) fn isolated_from(closure: &str, body: impl FnOnce()) {
    if std::env::var_os(IS_ISOLATED).is_some() {
        end_within(10 * LONG);
        return body();
    }
    let path = closure.trim_end_matches("::{{closure}}");
    let output = Command::new(std::env::current_exe().unwrap())
        .args([path.trim_start_matches("tensorhop::"), "--exact", "--nocapture"])
        .env(IS_ISOLATED, "1")
        .env("TENSORHOP_BUDGET", BUDGET.to_string())
        .output()
        .unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let has_passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
    assert!(output.status.success() && has_passed, "its process ended with {}", output.status);
}

/// Turns a hang into SIGALRM, and keeps this process from outliving its parent.
fn end_within(limit: Duration) {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    // SAFETY: it takes only a number.
    unsafe { libc::alarm(limit.as_secs() as u32) };
}

#[must_use]
pub(super) struct Child(Pid);

/// Runs `work` in a forked child, which then ends without any cleaning up.
pub(super) fn fork(work: impl FnOnce()) -> Child {
    // SAFETY: the test harness's one other thread only waits, and tensorhop's own allow a fork.
    run_in_child(unsafe { libc::fork() }, work)
}

/// The same with no fork handlers. No thread of tensorhop's may be running.
pub(super) fn raw_fork(work: impl FnOnce()) -> Child {
    let (signal, none) = (libc::c_long::from(libc::SIGCHLD), 0 as libc::c_long);
    // SAFETY: with no other flag, the child has a copy of everything.
    run_in_child(
        unsafe { libc::syscall(libc::SYS_clone, signal, none, none, none, none) } as _,
        work,
    )
}

fn run_in_child(pid: libc::pid_t, work: impl FnOnce()) -> Child {
    match pid {
        0 => {
            end_within(2 * LONG);
            let status = i32::from(catch_unwind(AssertUnwindSafe(work)).is_err());
            // SAFETY: it takes only a number.
            unsafe { libc::_exit(status) }
        }
        pid => Child(Pid::from_raw(pid.max(0)).expect("fork failed")),
    }
}

impl Child {
    fn status(&self, options: WaitOptions) -> WaitStatus {
        rustix::io::retry_on_intr(|| waitpid(Some(self.0), options)).unwrap().unwrap().1
    }

    /// Waits for it. True if it got to its end, and false if SIGKILL came first.
    pub(super) fn finished(self) -> bool {
        let status = self.status(WaitOptions::empty());
        match (status.exit_status(), status.terminating_signal()) {
            (Some(0), _) => true,
            (_, Some(libc::SIGKILL)) => false,
            (code, signal) => panic!("a child failed, with status {code:?} or signal {signal:?}"),
        }
    }

    /// Waits until it has stopped itself.
    pub(super) fn stopped(self) -> Self {
        assert!(self.status(WaitOptions::UNTRACED).stopped(), "a child ended instead of stopping");
        self
    }

    /// Waits until it has stopped itself. `None` if it got to its end instead.
    pub(super) fn stopped_or_finished(self) -> Option<Self> {
        let status = self.status(WaitOptions::UNTRACED);
        assert!(status.stopped() || status.exit_status() == Some(0), "a child failed");
        status.stopped().then_some(self)
    }

    pub(super) fn is_asleep(&self) -> bool {
        let path = format!("/proc/{}/stat", self.0.as_raw_nonzero());
        std::fs::read_to_string(path).unwrap().contains(") S ")
    }

    pub(super) fn signal(self, signal: Signal) -> Self {
        kill_process(self.0, signal).unwrap();
        self
    }
}

/// Has any panic in this process say which run of a test it belongs to.
pub(super) fn explain_failure(run: String) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("{run}:");
        report(panic);
    }));
}

pub(super) fn count_heap_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("tensorhop-heap").count()
}

/// As a daemon does.
pub(super) fn close_descriptors() {
    // SAFETY: tensorhop checks its own before each use, and the child of a test uses no other.
    (3..1024).for_each(|fd| _ = unsafe { libc::close(fd) });
}

pub(super) fn raise(signal: Signal) {
    // SAFETY: it takes only a number.
    unsafe { libc::raise(signal.as_raw()) };
}

pub(super) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < LONG, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
