"""What a child would inherit from this thread now. A template serves only while that holds."""

import contextlib
import fcntl
import os
import resource
import stat
import sys

from .. import _native, _proc

_STATUS = (
    *(b"Umask", b"Uid", b"Gid", b"Groups", b"SigBlk", b"SigIgn", b"Cap", b"NoNewPrivs"),
    *(b"Seccomp", b"Speculation", b"Cpus_allowed", b"Mems_allowed", b"THP_enabled", b"TracerPid"),
)
_FILES = (
    *("thread-self/limits", "thread-self/cgroup", "thread-self/personality"),
    *("thread-self/attr/current", "thread-self/attr/exec"),
    *("self/oom_score_adj", "self/coredump_filter"),
)
_NAMESPACES = (
    "cgroup",
    "ipc",
    "mnt",
    "net",
    "pid_for_children",
    "time_for_children",
    "user",
    "uts",
)

# The import log is a file, which holds the environment twice for each import.
_LEAST_FILE_BYTES = 1 << 28


class Unknown(Exception):
    """No template can be trusted to be as a real child would, for the reason given."""


def identity(file: str | int) -> object:
    """What tells the file at a path or a descriptor from any other. None if there is none."""
    with contextlib.suppress(OSError):
        return os.stat(file)[1:3]
    return None


def _stream(fd: int) -> object:
    """What Python's streams depend on. The file itself is passed to each child."""
    try:
        found, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:
        raise Unknown("a standard stream is closed") from None
    if not os.get_inheritable(fd):
        raise Unknown("a standard stream is not inheritable")
    return stat.S_IFMT(found.st_mode), found.st_rdev, found.st_blksize, mode


def state() -> tuple[object, ...]:
    status = [it for it in _proc.read("thread-self/status").splitlines() if it.startswith(_STATUS)]
    if sum(line.startswith((b"Umask", b"SigIgn", b"SigBlk")) for line in status) != 3:
        raise Unknown("/proc does not show all that a child inherits")
    childrens = identity("/proc/thread-self/ns/pid_for_children")
    if childrens not in (None, identity("/proc/self/ns/pid")):
        raise Unknown("they start in another PID namespace")
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _LEAST_FILE_BYTES:
        raise Unknown("the size of files is limited")
    return (
        _native.environment(),
        status,
        [*map(_proc.read, _FILES)],
        [identity(f"/proc/thread-self/ns/{name}") for name in _NAMESPACES],
        [*map(identity, ("/", ".", sys.executable))],
        [*map(_stream, range(3))],
        (os.getpgrp(), os.getsid(0), os.getpriority(os.PRIO_PROCESS, 0)),
        (os.sched_getscheduler(0), os.sched_getparam(0), _native.thread_policies()),
    )
