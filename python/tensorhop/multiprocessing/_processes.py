"""What a `Process` does beyond the standard one, whether it is the drop-in's or was installed."""

import contextlib
import functools
import operator
import os
import signal
from collections.abc import Callable
from multiprocessing import context, current_process, reduction
from types import FunctionType
from typing import Any

from .. import _activity, _imports, _native
from .._native import ParentPipe
from .._patch import own_pickling, standing_aside
from .._patch.registry import EXECUTORS
from .._pickle import Call, spawning, tickets
from .._torch import loaders

_IS_PICKLING = "_tensorhop_is_pickling"


class _FamilyHeap:
    """Each `Process` takes this along, so that a family's tickets need no descriptor."""

    def __reduce__(self) -> tuple[Any, ...]:
        obstacle = standing_aside.obstacle()
        to_child = None if obstacle else spawning.heap_for_child(_native.home())
        return _arrive, (to_child, obstacle, loaders.before_start())


def _arrive(_arrival: object, obstacle: str | None, feeds_pin_thread: bool) -> _FamilyHeap:
    standing_aside.follow_parent(obstacle)
    loaders.after_start(feeds_pin_thread)
    _activity.show_name()
    return _FamilyHeap()


def _include(process: Any) -> None:
    """One that was made before the drop-in was imported has not inherited the heap."""
    if "tensorhop" not in process._config:
        process._config["tensorhop"] = _FamilyHeap()


@functools.cache
def _make_heap() -> None:
    # A fork cannot be refused. Whatever is wrong is raised at the first use of the heap.
    with contextlib.suppress(Exception):
        standing_aside.heap_serves()


def _follow_loaders(_torch: object) -> None:
    os.register_at_fork(before=loaders.before_start, after_in_child=loaders.after_start)


def share_heap_with_children() -> None:
    """Have every later child share this process's heap, and send tensors as tickets."""
    tickets.install(_native.SendPolicy.DROP_IN)
    _include(current_process())
    os.register_at_fork(before=_make_heap)
    _imports.when_imported("torch", _follow_loaders)


def starts_by_fork(process: Any) -> bool:
    if isinstance(process, context.Process):
        default: Any = context._default_context
        return bool((default._actual_context or default._default_context)._name == "fork")
    return isinstance(process, context.ForkProcess)


def _die_with_parent(pipe: ParentPipe, work: Any, /, *args: Any, **kwargs: Any) -> None:
    pipe.follow(signal.SIGKILL)
    work(*args, **kwargs)


def _tie_if_standard_worker(process: Any) -> None:
    """That of an executor which is not on the engine ends with its parent as the engine's do."""
    if (target := process._target) is EXECUTORS.original("_process_worker") and EXECUTORS.fits():
        (pipe := ParentPipe(may_share=True)).hold_for(process)
        process._target = functools.partial(_die_with_parent, pipe, target)


def starting(standard: Callable[[Any], None], config: dict[str, object]) -> Any:
    """A `start` method. A child that is not forked takes `config` along."""
    fork_process = context.ForkProcess

    def start(self: Any) -> None:
        target = getattr(self, "_target", None)
        if type(target) is FunctionType and target.__name__ == "_process_worker":
            _tie_if_standard_worker(self)
        # The first test only spares the usual case a call, and the pages which that touches.
        if type(self) is fork_process or starts_by_fork(self):
            return standard(self)
        _include(self)
        self._config.update(config)
        with _imports.loaded("_start.spawning").of(self):
            standard(self)
        if hasattr(self._popen, "__dict__"):
            spawning.child_has_started(self._popen)

    return start


def joining(standard: Callable[[Any, float | None], None]) -> Any:
    """A `join` method."""
    wait, operation = _native.Wait, _native.Operation.PROCESS

    def join(self: Any, timeout: float | None = None) -> None:
        with wait(operation, getattr(self._popen, "pid", None) or 0) as shown:
            standard(self, timeout)
            if timeout is not None:
                shown.time_out()

    return join


def reduce(process: Any, protocol: Any) -> Any:
    """A process's `__reduce_ex__`. For a spawned child, it nests the pickle in one of our own.

    That has the whole object, so that what the target and the arguments share stays one thing.
    """
    popen = context.get_spawning_popen()
    if (
        not type(popen).__module__.startswith("multiprocessing.")
        or _IS_PICKLING in vars(popen)
        or process.__reduce_ex__.__func__ is not reduce
        or getattr(reduction.dump, "__module__", None) != reduction.__name__
        or not own_pickling.is_usual_in(reduction)
    ):
        return object.__reduce_ex__(process, protocol)
    vars(popen)[_IS_PICKLING] = True
    with _imports.loaded("_start.datasets").pickled_once(process, popen):
        load, arguments = tickets.reduce_for_child(process, popen)
    # The child would otherwise import the drop-in with the program's modules for standard ones.
    steps = Call(_imports.load, "multiprocessing"), Call(load, *arguments)
    return operator.itemgetter(1), (steps,)
