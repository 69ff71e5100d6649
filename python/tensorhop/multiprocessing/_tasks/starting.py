"""Starting several workers at once.

After each fork, the parent copies every page that it writes to, and Python writes to each object
that it touches. So where it can, this does all the forks first, and the rest of `Process.start`
afterwards. That saves a fifth of the time.
"""

import atexit
import os
import types
from collections.abc import Callable
from multiprocessing import context, current_process, popen_fork, process, util
from typing import Any

from ... import _journal
from ..._patch.registry import PROCESSES, is_function_of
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
# Takes a worker and the event that came with it.
_Note = Callable[[Any, Any], None]


def _is_usual(function: object) -> bool:
    return is_function_of(function, "multiprocessing", "tensorhop")


def _is_plainly_forked(worker: Any) -> bool:
    start = starts_by_fork(worker) and vars(worker).get("start", type(worker).start)
    return _is_usual(start) and _is_usual(worker._Popen)


def _further_names(workers: list[Any]) -> set[str] | None:
    """Those beyond `_NAMES`. None unless they would be forked by none of the program's own code."""
    launch = popen_fork.Popen.__init__, popen_fork.Popen._launch  # type: ignore[attr-defined]
    starts = process.BaseProcess.start, PROCESSES.original("BaseProcess.start")
    steps = *starts, context.ForkProcess._Popen, *launch
    if not (all(map(_is_plainly_forked, workers)) and all(map(_is_usual, steps))):
        return None
    return {name for step in launch for name in step.__code__.co_names} ^ _NAMES


def _launch(worker: Any, has_exit_handlers: bool) -> _Child:
    # Each time, since another thread may have printed.
    util._flush_std_streams()  # type: ignore[attr-defined]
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


def _adopt_all(children: list[tuple[Any, Any, _Child]], note: _Note) -> None:
    """A signal handler's exception loses at most one, as it does in the standard loop."""
    try:
        while children:
            worker, event, child = children.pop(0)
            _adopt(worker, child)
            note(worker, event)
    finally:
        if children:
            _adopt_all(children, note)


def start_all(workers: list[tuple[Any, Any]], note: _Note) -> None:
    """Start the processes. `note` gets each that has started and its event, even on an error."""
    # `start` refuses a daemon's children, and the report times each.
    may_batch = len(workers) > 1 and not (current_process().daemon or _journal.is_on)
    names = _further_names([worker for worker, _ in workers]) if may_batch else None
    if names not in (set(), _AT_EXIT):
        for worker, event in workers:
            worker.start()
            note(worker, event)
        return
    children, parent, has_exit_handlers = [], os.getpid(), bool(names)
    try:
        for worker, event in workers:
            children.append((worker, event, _launch(worker, has_exit_handlers)))
    finally:
        # A signal handler's exception can bring a child here.
        if os.getpid() == parent:
            _adopt_all(children, note)
