"""One heap for a process and all its descendants, so that a ticket needs no descriptor."""

import contextlib
import os
from multiprocessing import current_process
from typing import Any

from .. import _activity, _imports, _native
from .._pickle import spawning, tickets
from .._torch import loaders


class _FamilyHeap:
    """Every `Process`, of any context, takes this along in its configuration."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (spawning.handover(_native.home()), loaders.before_start())


def _arrive(_arrival: object, feeds_pin_thread: bool) -> _FamilyHeap:
    loaders.after_start(feeds_pin_thread)
    _activity.show_name()
    return _FamilyHeap()


def include(process: Any) -> None:
    """One that was made before `start` was called has not inherited the heap."""
    process._config.setdefault("tensorhop", _FamilyHeap())


def _make_heap() -> None:
    # A fork cannot be refused. Whatever is wrong is raised at the first use of the heap.
    with contextlib.suppress(Exception):
        _native.home()


def start() -> None:
    """Have every later child share this process's heap, and send tensors as tickets."""
    tickets.install(_native.SendPolicy.DROP_IN)
    # Now, since a pool forks on one thread while it sends on another.
    _imports.load("_pickle.pickler")
    _imports.load("_patch.captures")
    include(current_process())
    _activity.start()
    os.register_at_fork(before=_make_heap)
    os.register_at_fork(before=loaders.before_start, after_in_child=loaders.after_start)
