"""Running a job as a child, in such a way that nobody can tell from the job's signals or status."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ... import _libc
from ..command import Command, Refusal

_PR_SET_PDEATHSIG = 1
_PASSED_ON = set(map(int, signal.valid_signals())) - {
    # These act on this process, or tell of its own doings.
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGCONT, signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),
}
# It starts with those signals blocked, and is asked whether it has one too.
_WITNESS = """\
import os, _signal
while asked := os.read(0, 1):
    os.write(1, b"y" if _signal.sigtimedwait(asked, 0.05) else b"n")
"""


class _Witness:
    """Tells a signal for this process alone from one that the job has had too, as with Ctrl-C.

    Nothing in a signal says which it is, and a second SIGINT would cut the job's clean-up short.
    """

    def __init__(self) -> None:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process: Any = subprocess.Popen([sys.executable, "-IS", "-c", _WITNESS], **pipes)

    def has_had(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            self.process.stdin.write(bytes([number]))
            return bool(self.process.stdout.read(1) == b"y")
        return False

    def end(self) -> None:
        with self.process:
            self.process.kill()


def _become(command: Command, parent: int, mask: Any, on_child_end: Any) -> NoReturn:
    status = 1
    try:
        # Whoever kills the command means the job.
        _libc.call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() == parent:
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGCHLD, on_child_end)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            command.become()
    except Refusal as refusal:
        status = refusal.tell()
    except Exception:  # noqa: BLE001 - it must not return into the parent's code
        traceback.print_exc()
    finally:
        os._exit(status)


def _leave_descriptors_to_the_job() -> None:
    """When it closes a pipe, the other end must notice. Standard error stays, for the report."""
    with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {2}:
            with contextlib.suppress(OSError):
                if os.get_inheritable(fd):
                    os.dup2(nothing.fileno(), fd)


def _reap(job: int) -> int | None:
    """Its status, if it has ended. As a container's first process, this one adopts orphans too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == job:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _next_signal(awaited: set[int], seconds: float) -> int:
    """0 if none came. `signal.sigtimedwait` makes one up if it is stopped for longer than that."""
    mask = (ctypes.c_uint64 * 16)(sum(1 << number - 1 for number in awaited))
    timeout = (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
    try:
        return _libc.call("sigtimedwait", mask, None, timeout)
    except (BlockingIOError, InterruptedError):
        return 0


def run(command: Command, look: Callable[[int], float]) -> int:
    """Return its status. Meanwhile `look` gets its pid, and says how soon it wants that again."""
    awaited, parent = {*_PASSED_ON, signal.SIGCHLD}, os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    on_child_end = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    witness = _Witness()
    if not (job := os.fork()):
        _become(command, parent, mask, on_child_end)
    _leave_descriptors_to_the_job()
    while (status := _reap(job)) is None:
        if (number := _next_signal(awaited, look(job))) in _PASSED_ON:
            with contextlib.suppress(OSError):
                if not witness.has_had(number) or os.getpgid(job) != os.getpgrp():
                    os.kill(job, number)
    witness.end()
    return status


def end_as(status: int) -> NoReturn:
    """End by the same signal as the job, if it had one. A shell stops a loop only for that."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # Python's own exit would change the status if it could not flush standard error.
    os._exit(status if status >= 0 else 128 - status)
