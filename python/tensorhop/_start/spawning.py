"""Where the standard library launches a child, or a fork server: the way in for templates."""

import contextlib
import functools
import marshal
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import spawn
from typing import Any

from .. import _imports, _libc, _native
from .._patch.registry import DRAWS, FORK_SERVER, IMPORTS, LAUNCH, PREPARATION
from .._pickle import by_value
from . import datasets, libraries, starter
from .starter import ORDER_FILE_NAME, Order

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")
_SPAWN_MAIN = re.compile(
    r"from multiprocessing.spawn import spawn_main; "
    r"spawn_main\(tracker_fd=(\d+), pipe_handle=(\d+)\)"
)
_SERVER_MAIN = "from multiprocessing.forkserver import main; "
# What one message can carry, less the standard streams.
MOST_FDS = 250
_starting = threading.local()
_server_pid: int | None = None


@contextlib.contextmanager
def of(process: Any) -> Iterator[None]:
    """For as long as this thread starts the process."""
    # Its children import what it has itself, or less. So a light program is left alone.
    if any(name in sys.modules for name in libraries.HEAVY) and _patch():
        _starting.process = process
    try:
        yield
    finally:
        _starting.process = None
        getattr(process._popen, "__dict__", {}).pop(datasets.KEPT_FOR_CHILD, None)


def being_started() -> Any:
    """The process that this thread is starting, if that might come from a template."""
    return getattr(_starting, "process", None)


@functools.cache
def _patch() -> bool:
    for name in (LAUNCH.module, DRAWS.module):
        _imports.import_safely(name)
    _imports.when_imported(FORK_SERVER.module, _patch_fork_server)
    fits = all(patch.fits() for patch in (PREPARATION, IMPORTS, DRAWS))
    return fits and LAUNCH.surround({"spawnv_passfds": _launch})


def statement(module: str, function: str, *args: object) -> str:
    """A statement that calls a function of this package in a new interpreter."""
    loader = f"__import__('importlib.machinery').machinery.SourceFileLoader('boot', {_BOOT!r})"
    boot = f"(lambda it: exec({loader}.get_code('boot'), it) or it)({{'__file__': {_BOOT!r}}})"
    return f"{boot}['load']({module!r}).{function}(*{args!r})"


def _target_modules(process: Any) -> list[str]:
    """The modules that unpickling will import for its class and its target."""
    target = getattr(process, "_target", None)
    while isinstance(target, functools.partial):
        target = target.func
    target_modules = []
    for named in (type(process), target):
        if type(named) in (type, type(_target_modules)) and not by_value.is_unnamed(named):
            target_modules.append(named.__module__)
    return [name for name in target_modules if name in sys.modules and not name.endswith("main__")]


def is_plain(*data: Any) -> bool:
    try:
        marshal.dumps(data)
    except ValueError:
        return False
    return True


def _order(fds: Any, details: object) -> Order | None:
    process = being_started()
    is_standard = all(map(PREPARATION.is_standard, ("get_preparation_data", "get_command_line")))
    if not process or not is_standard or len(fds) > MOST_FDS:
        return None
    if os.fsdecode(spawn.get_executable()) != sys.executable:
        return None
    preparation = spawn.get_preparation_data(process._name)
    preparation["authkey"] = bytes(preparation["authkey"])
    if not is_plain(preparation):
        return None
    return Order(preparation, _target_modules(process), [*map(int, fds)], details)


def _launch(standard: Callable[..., int], path: Any, args: Any, passfds: Any) -> int:
    if being_started() is None or "-c" not in args:
        return standard(path, args, passfds)
    at = args.index("-c") + 1

    def launch(program: str, fds: Any) -> int:
        return standard(path, [*args[:at], program, *args[at + 1 :]], fds)

    if _SERVER_MAIN in args[at] and _order([], None) and FORK_SERVER.is_applied:
        global _server_pid
        _server_pid = launch(f"{statement('fork_server', 'install')}; {args[at]}", passfds)
        return _server_pid
    found = _SPAWN_MAIN.fullmatch(args[at])
    details = found and (list(args), _native.environment(), int(found[2]), int(found[1]))
    if not (details and (order := _order(passfds, details))):
        return standard(path, args, passfds)

    def first(log_fd: int) -> str:
        return f"{statement('first_child', 'log_imports', log_fd)}; {args[at]}"

    return launch_warm(order, args[:at], launch, first, "template") or standard(path, args, passfds)


def launch_warm(
    order: Order,
    flags: object,
    launch: Callable[[str, list[int]], int],
    first: Callable[[int], str],
    keeper: str,
) -> int | None:
    """Return the pid of a first child, or of one from a template. None if neither will do.

    `launch` runs a program with some descriptors. `first` gives the program of a first child,
    and `keeper` is the module whose `main` makes a template.
    """

    def launch_keeper(control: int, log: int, mask: list[int]) -> int:
        return launch(statement(keeper, "main", control, log, mask), [control, log])

    with starter.group_for(order, flags) as (group, is_first):
        if group and is_first:
            try:
                pid = launch(first(group.log.fd), [*order.fds, group.log.fd])
            except BaseException:
                group.log.write("end", "the first child could not be started")
                raise
            group.log.write("first_pid", pid)
            return pid
        if group and (child := group.fork(order, launch_keeper)):
            child[1].close()
            return child[0]
    return None


def _patch_fork_server(_module: object) -> None:
    FORK_SERVER.surround({"connect_to_new_process": _ask})


def _ask(standard: Callable[[Any], Any], fds: list[int]) -> Any:
    """Tell our fork server what the child is to be, in one more descriptor."""
    server = sys.modules[FORK_SERVER.module]._forkserver
    server.ensure_running()
    with contextlib.ExitStack() as stack:
        if server._forkserver_pid == _server_pid and (order := _order([*fds, *range(8)], None)):
            with contextlib.suppress(OSError):
                stack.callback(os.close, fd := _libc.memfd_create(ORDER_FILE_NAME))
                if os.write(fd, data := marshal.dumps(order[:2])) == len(data):
                    fds = [*fds, fd]
        return standard(fds)
