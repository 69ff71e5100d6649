"""When a program that was not written for tensorhop gets the standard library's own objects."""

import resource

from .. import _native
from .._errors import TensorhopError

# Why no heap could be made. Each further try would cost as much.
_failure: str | None = None


def obstacle() -> str | None:
    """Why this process is to do without a heap. Otherwise it has one when this returns.

    A heap that exists has its size already, so a later limit does not matter.
    """
    global _failure
    if _native.has_heap():
        return None
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # The heap is one file, with room for twice the budget and for its tables.
    if limit != resource.RLIM_INFINITY and limit < 4 * _native.budget():
        return "ulimit -f leaves no room for a heap"
    if _failure is None:
        try:
            _native.home()
        except (OSError, TensorhopError) as error:
            _failure = str(error)
    return _failure


def follow_parent(reason: str | None) -> None:
    """A parent that has no heap may be unable to read what its child would send through one."""
    global _failure
    _failure = reason


def heap_serves() -> bool:
    return _native.has_heap() or obstacle() is None
