"""The parent's side: grouping children, starting a template, and adopting a warm child."""

import atexit
import contextlib
import fcntl
import marshal
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _forks, _libc, _native, _proc
from .._waiting import attempts, is_readable
from . import inherited
from .import_log import FILE_NAME, ImportLog
from .inherited import identity

# Starts a keeper with its end of the socket, the import log and the signal mask. Returns its pid.
Launch = Callable[[int, int, list[int]], int]

# A file in which a program describes a child to its fork server.
ORDER_FILE_NAME = "tensorhop-order"
_MOST_GROUPS, _MOST_TEMPLATES, _MOST_FAILURES = 4, 2, 3
# How long children wait for a template that is importing. It begins no earlier than the first
# child, so once that is done it gets the least wait, and twice what that child took.
_LEAST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5.0, 60.0
_FORK_SECONDS = 2.0
IDLE_SECONDS = 600.0
_POLL_SECONDS = 0.05
# What libraries may look at while they are imported. A template takes on the first of these.
_APPLIED = ("dir", "start_method", "orig_dir")
_COMPARED = ("sys_path", "sys_argv", "init_main_from_name", "init_main_from_path")


class Order(NamedTuple):
    """One child that is to be started."""

    preparation: dict[str, Any]
    # The modules of its class and its target.
    target_modules: list[str]
    fds: list[int]
    # For its start method.
    details: Any


def _is_stopped(pid: int) -> bool:
    """Whether it or a descendant is."""
    return _proc.stat(pid)[0] in b"Tt" or any(map(_is_stopped, _proc.children(pid)))


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Ours times out, and theirs blocks, whatever default the program has set."""
    ours, theirs = socket.socketpair()
    ours.settimeout(_FORK_SECONDS)
    os.set_blocking(theirs.fileno(), True)
    return ours, theirs


def _receive_number(link: socket.socket) -> int:
    if len(data := link.recv(8)) != 8:
        raise ConnectionError
    return int.from_bytes(data)


def discard(pid: int) -> None:
    """End the process if it is a child of this one."""
    with contextlib.suppress(OSError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class _Template:
    def __init__(self, log: ImportLog, launch: Launch) -> None:
        self.control, theirs = _socket_pair()
        self.identity = identity(self.control.fileno())
        # How many steps it has taken, once it is ready.
        self.length: int | None = None
        self.stale, self.began = log.stale, time.monotonic()
        self.deadline = self.began + _LONGEST_WAIT_SECONDS
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with theirs:
                self.keeper = launch(theirs.fileno(), log.fd, [*map(int, mask)])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait(self, log: ImportLog) -> bool:
        """Whether it is ready. Once it has been too slow, nobody waits for it again."""
        while self.length is None:
            is_late = time.monotonic() > self.deadline
            if is_readable(self.control, 0 if is_late else _POLL_SECONDS):
                self.length = _receive_number(self.control)
            elif is_late or log.read().is_useless:
                return False
            elif _is_stopped(self.keeper) or (not log.is_over and _is_stopped(log.first_pid)):
                self.deadline = 0
            elif log.is_over:
                allowed = _LEAST_WAIT_SECONDS + 2 * log.seconds
                self.deadline = min(self.deadline, self.began + allowed)
        return True

    def fork(self, order: Order) -> tuple[int, socket.socket]:
        """Return a new child of this process, and the link to it."""
        numbers = sorted({0, 1, 2, *order.fds})
        fields = marshal.dumps((numbers, order.preparation, order.target_modules, order.details))
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            link, their_link = map(on_failure.enter_context, _socket_pair())
            release, their_release = map(always.enter_context, _socket_pair())
            with their_link, their_release:
                ends = [their_link.fileno(), their_release.fileno()]
                socket.send_fds(self.control, [b"f"], ends, socket.MSG_NOSIGNAL)
            socket.send_fds(link, [len(fields).to_bytes(8)], numbers, socket.MSG_NOSIGNAL)
            link.sendall(fields, socket.MSG_NOSIGNAL)
            pid, *ancestors = (_receive_number(link) for _ in range(3))
            on_failure.callback(discard, pid)
            # For as short a time as can be: any other orphan among our descendants would come too.
            adopted = _native.set_subreaper(True)
            try:
                release.send(b"r", socket.MSG_NOSIGNAL)
                release.recv(1)
            finally:
                _native.set_subreaper(adopted)
                # If the template or its keeper was killed just then, these have come too.
                for stray in set(ancestors) - {os.getpid()}:
                    discard(stray)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            link.send(b"g", socket.MSG_NOSIGNAL)
            on_failure.pop_all()
        return pid, link

    def end(self) -> None:
        """The keeper kills the template when it sees this end closed."""
        with contextlib.suppress(OSError), self.control:
            self.control.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            for _ in attempts(_FORK_SECONDS, 0.001):
                if os.waitpid(self.keeper, os.WNOHANG)[0]:
                    return
                os.kill(self.keeper, signal.SIGCONT)
            discard(self.keeper)


class Group:
    """The children that start in one state."""

    def __init__(self, key: object, order: Order) -> None:
        applied = {name: order.preparation[name] for name in _APPLIED}
        self.key = key
        # Not in the place of a standard stream that is closed.
        with open(_libc.memfd_create(FILE_NAME), "rb", 0) as file:
            fd = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
        self.log = ImportLog.create(fd, os.getpid(), IDLE_SECONDS, applied, order.target_modules)
        self.identity = identity(fd)
        self.template: _Template | None = None
        self.failures = 0

    def fork(self, order: Order, launch: Launch) -> tuple[int, socket.socket] | None:
        log, template = self.log, self.template
        if template and template.length is not None:
            is_outdated = (template.length, template.stale) != (log.length, log.stale)
            # It has been idle, or was killed.
            if is_outdated or is_readable(template.control, 0):
                self.failures += template.stale != log.stale
                self.retire()
        if log.is_useless or self.failures >= _MOST_FAILURES:
            self.retire()
            return None
        try:
            if not self.template:
                for other in [it for it in _groups if it.template][: 1 - _MOST_TEMPLATES or None]:
                    other.retire()
                self.template = _Template(log, launch)
            if not self.template.wait(log):
                self._show("the template is slow or stopped")
                return None
            if not log.read().suits(order.target_modules):
                return None
            child = self.template.fork(order)
        except Exception as error:
            if _native.is_interruption(error):
                raise
            # Whatever else it is, a real child will do.
            self.failures += 1
            self.retire()
            self._show(f"the template was killed, or failed ({error!r})")
            return None
        self._show("warm")
        return child

    def is_intact(self) -> bool:
        """The program may have closed our descriptors, and used their numbers again."""
        if self.template and identity(self.template.control.fileno()) != self.template.identity:
            self.template.control.detach()
            self.retire()
        if identity(self.log.fd) != self.identity:
            self.retire()
            return False
        return True

    def _show(self, status: str) -> None:
        if status != self.log.status:
            self.log.write("status", status)

    def retire(self) -> None:
        template, self.template = self.template, None
        if template:
            template.end()

    def close(self) -> None:
        self.retire()
        os.close(self.log.fd)


# The one that was used last is last.
_groups: list[Group] = []
# A forked child keeps its parent's, since freeing one would copy a hundred pages.
_inherited: list[Group] = []
_lock = threading.RLock()
_is_busy = False


@contextlib.contextmanager
def group_for(order: Order, flags: object) -> Iterator[tuple[Group | None, bool]]:
    """Yields the child's group if it can have one, and whether it is the group's first."""
    global _is_busy
    _watch_forks()
    with _lock:
        # A signal handler may start a child in the middle of another start.
        was_busy, _is_busy = _is_busy, True
        try:
            found: tuple[Group | None, bool] = None, False
            with contextlib.suppress(OSError):
                found = found if was_busy else _find(order, flags)
            yield found
        finally:
            _is_busy = was_busy


def _find(order: Order, flags: object) -> tuple[Group | None, bool]:
    _groups[:] = filter(Group.is_intact, _groups)
    reason = None
    try:
        shared = [order.preparation.get(name) for name in (*_APPLIED, *_COMPARED)]
        key: object = marshal.loads(marshal.dumps(shared)), flags, inherited.state()
    except (inherited.Unknown, ValueError) as error:
        key = reason = str(error)
    for group in reversed(_groups):
        if group.key == key and (group.log.read().suits(order.target_modules) or reason):
            _groups.remove(group)
            _groups.append(group)
            return None if reason else group, False
    _groups.append(group := Group(key, order))
    if len(_groups) > _MOST_GROUPS:
        _groups.pop(0).close()
    if reason:
        group.log.write("end", reason)
        return None, False
    return group, True


def describe() -> str:
    """Whether the latest child started warm, and if not, why."""
    return _groups[-1].log.read().describe() if _groups else "cold: no template was tried"


def _end_templates() -> None:
    for group in filter(Group.is_intact, _groups):
        group.retire()


def _forget() -> None:
    global _lock, _is_busy
    _lock, _is_busy = threading.RLock(), False
    while _groups:
        _inherited.append(group := _groups.pop())
        template = group.template
        if template and identity(fd := template.control.detach()) == template.identity:
            os.close(fd)
        if identity(group.log.fd) == group.identity:
            os.close(group.log.fd)


_watch_forks = _forks.in_children(_forget)
atexit.register(_end_templates)
