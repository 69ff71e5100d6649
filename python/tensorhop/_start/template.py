"""The template's process, and its keeper's.

    program ── keeper ── template ── (in between) ── child, which the program then adopts

The keeper is small, and lives until the program lets go of it. So `os.wait` in the program never
sees a template end, whether that was killed or idle. It also forks a new template when one has
refused a step, since an import cannot be undone.
"""

import contextlib
import fcntl
import gc
import marshal
import os
import select
import signal
import socket
import sys
from multiprocessing import spawn
from typing import Any, NoReturn

from .. import _native
from .child import Child
from .fast_exit import FastExit
from .import_log import ImportLog
from .preload import Preloaded, Refused

# What one message can carry.
MOST_FDS = 253
_REFUSED, _READY = b"r", b"+"


def _let_go_of_streams() -> None:
    """Whoever reads the program's output must see its end."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.close(null)


def _keep(control: socket.socket, log: ImportLog) -> int:
    """Be the keeper. Returns only in a template, with the pipe on which that reports."""
    while True:
        reports, report = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(reports)
            return report
        os.close(report)
        poller, last = select.poll(), b""
        poller.register(control, 0)
        poller.register(reports, select.POLLIN)
        while control.fileno() not in dict(poller.poll()) and (news := os.read(reports, 1)):
            if (last := news) == _READY:
                _let_go_of_streams()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        poller.unregister(reports)
        os.close(reports)
        if last != _REFUSED or log.read().is_useless or poller.poll(0):
            _let_go_of_streams()
            control.shutdown(socket.SHUT_WR)
            poller.poll()
            os._exit(0)


def _serve(control: socket.socket, idle_seconds: float) -> socket.socket:
    """Be the template. Returns only in a child, with its link to the parent."""
    control.settimeout(idle_seconds)
    while True:
        _, (link, release), _, _ = socket.recv_fds(control, 1, 2)
        if _native.fork_orphan(release):
            os.close(release)
            control.close()
            return socket.socket(fileno=link)
        os.close(link)
        with contextlib.suppress(OSError):
            os.write(release, _READY)
        os.close(release)


def _receive(link: socket.socket, log: ImportLog, template: int) -> tuple[socket.socket, Any]:
    """Put the parent's descriptors at their numbers, and wait to be adopted."""
    in_between = os.getppid()
    length, fds, flags, _ = socket.recv_fds(link, 8, MOST_FDS)
    numbers, *fields = marshal.loads(link.recv(int.from_bytes(length), socket.MSG_WAITALL))
    if flags & socket.MSG_CTRUNC:
        raise OSError("descriptors were lost")

    def move(fd: int) -> int:
        moved: int = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1)
        os.close(fd)
        return moved

    link, log.fd = socket.socket(fileno=move(link.detach())), move(log.fd)
    for fd, number in zip([*map(move, fds)], numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    link.sendall(b"".join(pid.to_bytes(8) for pid in (os.getpid(), in_between, template)))
    if not link.recv(1):
        raise EOFError
    return link, fields


def serve(control_fd: int, log_fd: int, mask: list[int], kind: type[Child]) -> Child:
    """Become a keeper, whose signals are all blocked. This returns in each warm child."""
    try:
        control, log = socket.socket(fileno=control_fd), ImportLog(log_fd).read()
        for fd in (control_fd, log_fd):
            os.set_inheritable(fd, False)
        on_child_end = signal.getsignal(signal.SIGCHLD)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        report = _keep(control, log)
        signal.signal(signal.SIGCHLD, on_child_end)
        # Ctrl-C is for the program, which may well go on.
        signal.pthread_sigmask(signal.SIG_SETMASK, [*mask, signal.SIGINT])
        preloaded = Preloaded(log)
        try:
            preloaded.import_all()
        except Refused as refusal:
            name = log.steps[preloaded.index].name
            log.write("cut", preloaded.index, f"{name} cannot be imported in advance: {refusal}")
            os.write(report, _REFUSED)
            raise
        if log.is_useless:
            os._exit(0)
        fast_exit = FastExit(preloaded.modules)
        gc.freeze()
        _let_go_of_streams()
        os.write(report, _READY)
        control.sendall(log.length.to_bytes(8))
        template = os.getpid()
        link = _serve(control, log.idle_seconds)
        os.close(report)
        link, fields = _receive(link, log, template)
    except BaseException:  # noqa: BLE001 - the parent sees the end, and really spawns
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return kind(preloaded, fast_exit, link, fields)


class Spawn(Child):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.command, self.environment, self.pipe_fd, self.tracker_fd = self.details
        sys.orig_argv = [*map(os.fsdecode, self.command)]
        self.link.close()

    def give_up(self) -> NoReturn:
        os.execve(self.command[0], self.command, self.environment)

    def finish(self) -> int:
        # `spawn_main`, but for its look at `sys.argv`, which is the program's by now.
        status: int = spawn._main(self.pipe_fd, os.dup(self.pipe_fd))
        self.fast_exit.plan(status)
        return status


def main(control_fd: int, log_fd: int, mask: list[int]) -> NoReturn:
    """The keeper's program, for the children of `spawn`."""
    sys.exit(serve(control_fd, log_fd, mask, Spawn).run())
