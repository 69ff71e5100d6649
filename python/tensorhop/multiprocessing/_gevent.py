"""Letting gevent's other greenlets run while one waits for a message.

The standard queues wait in `selectors`, which gevent patches. The native wait is a futex, which it
cannot patch, so a program whose other greenlet is to send the message would hang.
"""

import contextlib
import math
from queue import Empty
from typing import Any

import gevent  # type: ignore[import-not-found, import-untyped, unused-ignore]
from gevent import monkey

from .. import _native
from .._waiting import attempts
from ._overflow import await_next
from ._queue_parts import End, await_message

# For a message that is there but not ready: a GPU's progress wakes nobody.
_POLL_SECONDS = 0.001
_poll = End.poll


def _is_patched() -> bool:
    return bool(monkey.is_module_patched("select"))


def _give_way() -> None:
    """A loop around a call that finds nothing must not starve the greenlet that would send."""
    if _is_patched():
        gevent.sleep(0)


def get(self: _native.Queue, block: bool = True, timeout: float | None = None) -> Any:
    if not _is_patched() or (timeout is not None and math.isnan(timeout)):
        return _native.Queue.get(self, block, timeout)

    def pause(seconds: float) -> None:
        if _native.Queue.qsize(self):
            gevent.sleep(_POLL_SECONDS)
        else:
            await_message(self, seconds)

    for _ in attempts(timeout if block else 0, math.inf, pause):
        with contextlib.suppress(Empty):
            return _native.Queue.get(self, False)
    _give_way()
    return _native.Queue.get(self, False)


def get_nowait(self: _native.Queue) -> Any:
    return get(self, False)


def empty(self: _native.Queue) -> bool:
    if not _native.Queue.qsize(self):
        _give_way()
    return not await_next(self)


def poll(self: End, timeout: float | None = 0.0) -> bool:
    if not _poll(self, 0):
        _give_way()
    return _poll(self, timeout)


def adapt(base_class: Any, queue_class: Any) -> None:
    base_class.get, base_class.get_nowait, queue_class.empty = get, get_nowait, empty
    End.poll = poll  # type: ignore[method-assign]
