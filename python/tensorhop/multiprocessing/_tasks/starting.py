"""Starting several workers at once.

After each fork, the parent copies every page that it writes to, and Python writes to each object
that it touches. So where it can, this does all the forks first, and the rest of `Process.start`
afterwards. That saves a fifth of the time.
"""

import atexit
import os
import types
from multiprocessing import context, current_process, popen_fork, process, util
from typing import Any

from ... import _journal
from ..._patch.registry import PROCESSES
from .._processes import starts_by_fork

# This stands in for the methods of `Popen` that use just these names. Python 3.13 added the second
# set, and a release that adds more has its workers started one by one.
_NAMES = {
    *("util", "_flush_std_streams", "returncode", "finalizer", "_launch", "os", "pipe", "fork"),
    *("pid", "close", "_bootstrap", "_exit", "Finalize", "close_fds", "sentinel"),
}
_AT_EXIT = {"atexit", "_clear", "register", "_exit_function", "_run_exitfuncs"}
# With that module's globals, since programs filter the warning about threads by its name.
_fork = types.FunctionType((lambda: os.fork()).__code__, vars(popen_fork))

# A child's pid, its sentinel, and the parent's end of the child's sentinel for the parent.
_Child = tuple[int, int, int]


def _is_usual(function: object) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] in ("multiprocessing", "tensorhop")


def _further_names(worker: Any) -> set[str] | None:
    """Those beyond `_NAMES`. None unless it would be forked by none of the program's own code."""
    launch = popen_fork.Popen.__init__, popen_fork.Popen._launch  # type: ignore[attr-defined]
    starts = type(worker).start, process.BaseProcess.start, PROCESSES.original("BaseProcess.start")
    steps = *starts, worker._Popen, context.ForkProcess._Popen, *launch
    if not (starts_by_fork(worker) and all(map(_is_usual, steps))):
        return None
    return {name for step in launch for name in step.__code__.co_names} ^ _NAMES


def _launch(worker: Any, has_exit_handlers: bool) -> _Child:
    (sentinel, alive), (parents_sentinel, parent_alive) = os.pipe(), os.pipe()
    if pid := _fork():
        os.close(alive)
        os.close(parents_sentinel)
        return pid, sentinel, parent_alive
    status = 1
    try:
        if has_exit_handlers:
            atexit._clear()
            atexit.register(util._exit_function)  # type: ignore[attr-defined]
        os.close(sentinel)
        os.close(parent_alive)
        status = worker._bootstrap(parent_sentinel=parents_sentinel)
    finally:
        if has_exit_handlers:
            atexit._run_exitfuncs()
        os._exit(status)


def _adopt(worker: Any, child: _Child) -> None:
    popen: Any = object.__new__(popen_fork.Popen)
    popen.pid, popen.sentinel, popen.returncode = child[0], child[1], None
    popen.finalizer = util.Finalize(popen, util.close_fds, child[1:])  # type: ignore[attr-defined]
    worker._Popen = lambda _: popen
    worker.start()
    del worker._Popen


def start_all(workers: list[Any]) -> None:
    """Start processes that are alike. After an error, those that have a `pid` have started."""
    # `start` refuses a daemon's children, and the report times each.
    may_batch = len(workers) > 1 and not (current_process().daemon or _journal.is_on)
    names = _further_names(workers[0]) if may_batch else None
    if names not in (set(), _AT_EXIT):
        for worker in workers:
            worker.start()
        return
    util._flush_std_streams()  # type: ignore[attr-defined]
    children, parent, has_exit_handlers = [], os.getpid(), bool(names)
    try:
        for worker in workers:
            children.append(_launch(worker, has_exit_handlers))
    finally:
        # A signal handler's exception can bring a child here.
        for worker, child in zip(workers, children if os.getpid() == parent else (), strict=False):
            _adopt(worker, child)
