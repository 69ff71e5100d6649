//! Asking a question in a copy of this process, because asking would change the process.
//!
//! The copy is made by `clone`, not `fork`, so that the program does not notice. No fork handler
//! runs, of which OpenBLAS's hangs while another thread computes, and no SIGCHLD is sent.
#![allow(unsafe_code)]

use std::panic::{RefUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

const TRIES: usize = 5;

/// What `question` returns there. `None` if the child fails, or takes longer than `limit`.
pub(crate) fn in_a_child(question: impl Fn() -> u8 + RefUnwindSafe, limit: Duration) -> Option<u8> {
    let began = Instant::now();
    (0..TRIES).take_while(|_| began.elapsed() < limit).find_map(|_| try_once(&question, limit))
}

/// Without the fork handlers, a lock that another thread had stays taken in the child. This meets
/// those of the allocator, the loader and the thread library, so that such a child is soon replaced.
fn take_common_locks() {
    let allocate = || drop(std::hint::black_box(vec![1u8; 1 << 14]));
    allocate();
    let _ = std::thread::spawn(allocate).join();
    drop(libloading::os::unix::Library::this());
}

fn try_once(question: &(impl Fn() -> u8 + RefUnwindSafe), limit: Duration) -> Option<u8> {
    // SAFETY: with no flags, the child has a copy of everything. It runs none of the program's code,
    // since it takes no signal but the alarm, which ends it.
    unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut before);
        let none: libc::c_long = 0;
        let child = libc::syscall(libc::SYS_clone, none, none, none, none, none) as libc::pid_t;
        if child == 0 {
            super::fork::skip_hooks();
            // It has the descriptors by which others tell that this process lives.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            libc::signal(libc::SIGALRM, libc::SIG_DFL);
            libc::sigdelset(&mut blocked, libc::SIGALRM);
            libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, std::ptr::null_mut());
            let ask = || {
                libc::alarm(1);
                take_common_locks();
                libc::alarm(limit.as_secs() as u32);
                question()
            };
            libc::_exit(catch_unwind(ask).unwrap_or(u8::MAX).into());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        if child < 0 {
            return None;
        }
        let mut status = 0;
        while libc::waitpid(child, &mut status, libc::__WALL) < 0 {
            if *libc::__errno_location() != libc::EINTR {
                return None;
            }
        }
        libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status) as u8).filter(|&it| it != u8::MAX)
    }
}
