"""In a fork server that has preloaded nothing: its children come from a template too.

The server stands where a spawning parent would, and adopts each child. The template is forked from
the server, so all keep its environment and hash seed. No new interpreter could, so a child that
falls back just exits, and the server forks a real one before it tells the program any pid.
"""

import atexit
import contextlib
import marshal
import os
import signal
import sys
from multiprocessing import forkserver, spawn, util
from typing import Any, NoReturn

from .._patch.registry import FORK_SERVER
from . import first_child, starter, template
from .child import Child
from .starter import ORDER_FILE_NAME, Order

_COMMIT_SECONDS = 10
# From Python 3.12 on, the server has each child run its exit handlers.
_RUNS_EXIT_HANDLERS = hasattr(forkserver, "atexit")


class _Child(Child):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.pipe_fd, self.fds = self.details
        self.tracker_fd = self.fds[1]

    def commit(self) -> None:
        with self.link:
            self.link.sendall(b"c")

    def give_up(self) -> NoReturn:
        os._exit(1)

    def finish(self) -> int:
        return forkserver._serve_one(self.pipe_fd, self.fds, [], {})  # type: ignore[attr-defined, no-any-return]


def _become_keeper(control: int, log: int, mask: list[int], handlers: Any) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        kept = {0, 1, 2, control, log, sys.stdin.fileno()}
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - kept:
            with contextlib.suppress(OSError):
                os.close(fd)
        if _RUNS_EXIT_HANDLERS:
            atexit._clear()
            atexit.register(util._exit_function)  # type: ignore[attr-defined]
        code = template.serve(control, log, mask, _Child).run()
    except Exception:  # noqa: BLE001 - as the server does
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    finally:
        if _RUNS_EXIT_HANDLERS:
            atexit._run_exitfuncs()
        os._exit(code)


def _fork_keeping(fd: int) -> tuple[int, int]:
    """Fork, with a copy of a descriptor that the fork handlers would close."""
    copy, pid = os.dup(fd), -1
    try:
        pid = os.fork()
    finally:
        if pid:
            os.close(copy)
    return pid, copy


def _take_order(server: dict[str, Any]) -> Order | None:
    fds = server["fds"]
    if ORDER_FILE_NAME not in os.readlink(f"/proc/self/fd/{fds[-1]}"):
        return None
    with open(fds.pop(), "rb") as file:
        file.seek(0)
        preparation, target_modules = marshal.load(file)
    # What it has preloaded is the program's own choice, and is shared as the program expects.
    if spawn.old_main_modules or set(server["preload"]) - {"__main__"}:
        return None
    return Order(preparation, target_modules, [server["child_r"], *fds], (server["child_r"], fds))


class _Os:
    """`os`, as the server's module sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def fork(self) -> int:
        server = dict(sys._getframe(1).f_locals)
        is_as_expected = {"fds", "child_r", "preload", "old_handlers"} <= server.keys()
        if not (is_as_expected and (order := _take_order(server))):
            return os.fork()

        def launch_keeper(control: int, log: int, mask: list[int]) -> int:
            pid, log = _fork_keeping(log)
            return pid or _become_keeper(control, log, mask, server["old_handlers"])

        with starter.group_for(order, None) as (group, is_first):
            if group and is_first:
                pid, log = _fork_keeping(group.log.fd)
                if pid:
                    group.log.write("first_pid", pid)
                else:
                    first_child.log_imports(log, is_spawned=False)
                return pid
            if group and (child := group.fork(order, launch_keeper)):
                pid, link = child
                with link, contextlib.suppress(OSError):
                    link.settimeout(_COMMIT_SECONDS)
                    if link.recv(1):
                        return pid
                starter.discard(pid)
        return os.fork()


def install() -> None:
    FORK_SERVER.apply({"os": _Os()})
