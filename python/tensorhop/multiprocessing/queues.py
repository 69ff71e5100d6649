"""Queues that share the torch tensors which they send.

They derive from the standard classes for the sake of `isinstance`, and replace all their workings.
"""

import importlib
import os
import sys
from collections.abc import Callable
from multiprocessing import context, util
from multiprocessing import queues as standard
from queue import Empty, Full
from typing import Any

from .. import _activity, _imports, _native
from .._channels.base import checked_maxsize
from .._channels.queue import BaseQueue, native_maxsize
from .._errors import OutOfMemoryError
from .._pickle import by_value, spawning
from .._waiting import attempts
from . import _standard
from ._queue_parts import Buffer, End, NoLock, Room, closed_error

__all__ = ["Empty", "Full", "JoinableQueue", "Queue", "SimpleQueue"]
__getattr__ = _standard.fallback("multiprocessing.queues")

_RETRY_SECONDS = 0.01
# How long `SimpleQueue.put` waits on a full heap for a reader that takes nothing.
_READER_SECONDS = 60.0


class _Part:
    """An attribute that is made at each use. A subclass may have its own of the same name."""

    def __init__(self, make: Callable[[Any], object]) -> None:
        self.make = make

    def __get__(self, queue: object, owner: object = None) -> Any:
        return self if queue is None else self.make(queue)


def _native_part(name: str) -> Any:
    return _Part(getattr(_native.Queue, name).__get__)


def _start(queue: "_Queue", maxsize: int, ctx: object, count_tasks: bool = False) -> None:
    options = {"pin_memory": getattr(ctx, "_pin_memory", False), "count_tasks": count_tasks}
    _native.Queue._create(queue, checked_maxsize(maxsize), **options)  # type: ignore[arg-type]
    queue._become_drop_in()
    _activity.note_origin(queue)
    if isinstance(ctx, context.BaseContext):
        queue._send_by_value(by_value.for_messages(ctx))
    queue._opid = os.getpid()


class _Queue(BaseQueue):
    """Subclasses of the standard queues have their own uses for names like `maxsize`.

    So those can be assigned here, and this code takes the native ones from their class.
    """

    _opid: int
    _rlock = _wlock = NoLock()
    maxsize, dropped, _closed = map(_native_part, ("maxsize", "dropped", "_closed"))

    def _redeem(self, ticket: bytes) -> None:
        super()._redeem(ticket)
        self._become_drop_in()

    def __reduce__(self) -> tuple[Any, ...]:
        return spawning.reduce_channel(self, self.__getstate__())

    def __getstate__(self) -> tuple[Any, ...]:
        """A tuple, as the standard queues have, to which a subclass can add."""
        return (vars(self),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(state[0])

    @property
    def _reader(self) -> End:
        return End.of(self, "_reader")

    @property
    def _writer(self) -> End:
        return End.of(self, "_writer")

    def _poll(self, timeout: float | None = 0.0) -> bool:
        return self._reader.poll(timeout)

    def close(self) -> None:
        """Refuse further `put` and `get` in this process."""
        _native.Queue._close(self, False)


class Queue(_Queue, standard.Queue):  # type: ignore[misc, type-arg]
    """`multiprocessing.Queue`, with no feeder thread and no lock that a killed process can keep."""

    _thread = _jointhread = None
    _ignore_epipe = _joincancelled = False
    _notempty = NoLock()
    _buffer = _Part(Buffer)
    _maxsize = _Part(lambda queue: native_maxsize(queue) or (1 << 31) - 1)
    _sem = _Part(lambda queue: Room(queue, queue._maxsize))

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        _start(self, maxsize, ctx)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        overrides = any(getattr(cls, name) is not getattr(Queue, name) for name in _OVERRIDABLE)
        if overrides and cls.__module__ != __name__ and not issubclass(cls, _Overridden):
            # Right before this class, which is where the subclass's calls of `super()` end up.
            bases = cls.__bases__
            last = max(index for index, base in enumerate(bases) if issubclass(base, Queue))
            place = last if bases[last] is Queue else last + 1
            cls.__bases__ = (*bases[:place], _Overridden, *bases[place:])

    def close(self) -> None:
        """Refuse further `put` and `get` in this process. A child that it starts can use it."""
        super().close()
        util.register_after_fork(self, _native.Queue._reopen)

    def _send_bytes(self, *args: Any) -> None:
        self._writer.send_bytes(*args)

    def _recv_bytes(self, maxlength: int | None = None) -> bytes:
        return self._reader.recv_bytes(maxlength)

    def _reset(self, after_fork: bool = False) -> None:
        """Do nothing: there is no feeder thread to forget."""

    def _start_thread(self) -> None:
        """Do nothing: there is no feeder thread to start."""


_OVERRIDABLE = ("put", "get", "_on_queue_feeder_error")


class _Overridden(Queue):
    """Calls a subclass's methods where the standard queue does. The native methods call none."""

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(obj, block, timeout)
        except (Full, OutOfMemoryError):
            raise
        except Exception as error:
            hook = self._on_queue_feeder_error  # type: ignore[attr-defined]
            if self._closed or hook is Queue._on_queue_feeder_error:  # type: ignore[attr-defined]
                raise
            hook(error, obj)

    def put_nowait(self, obj: object) -> None:
        return super().put(obj, False) if _is_called_by("put", self) else self.put(obj, False)

    def get_nowait(self) -> Any:
        return super().get(False) if _is_called_by("get", self) else self.get(False)


def _is_called_by(method: str, queue: Queue) -> bool:
    """Whether the caller's caller is that method of the queue, so that calling it would recurse."""
    frame = sys._getframe(2)
    return frame.f_code.co_name == method and any(it is queue for it in frame.f_locals.values())


class JoinableQueue(Queue, standard.JoinableQueue):  # type: ignore[misc, type-arg]
    """`multiprocessing.JoinableQueue`."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        _start(self, maxsize, ctx, count_tasks=True)

    def task_done(self) -> None:
        """Note that a message that was taken has been dealt with."""
        _native.Queue._task_done(self)

    def join(self) -> None:
        """Wait until every message that was put has been dealt with."""
        _native.Queue._join(self)


class SimpleQueue(_Queue, standard.SimpleQueue):  # type: ignore[misc, type-arg]
    """`multiprocessing.SimpleQueue`."""

    def __init__(self, *, ctx: object = None) -> None:
        _start(self, 0, ctx)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Send `obj`. On a full heap, wait for the reader, as the standard one does on a pipe."""
        while True:
            try:
                return _native.Queue.put(self, obj, block, timeout)
            except ValueError:
                if self._closed:
                    raise closed_error() from None
                raise
            except OutOfMemoryError:
                may_wait = block and timeout is None
                if not (may_wait and _reader_makes_room(self)):
                    raise

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take the oldest message."""
        if self._closed:
            raise closed_error()
        return super().get(block, timeout)

    def empty(self) -> bool:
        """Return whether the queue has no message."""
        return not self._reader.poll()


def _reader_makes_room(queue: SimpleQueue) -> bool:
    """Wait until half has been read, so that the reader finds room for what it sends in turn."""
    at_first = least = _native.Queue.qsize(queue)
    while least > at_first // 2:
        sizes = (_native.Queue.qsize(queue) for _ in attempts(_READER_SECONDS, _RETRY_SECONDS))
        if (smaller := next(filter(least.__gt__, sizes), None)) is None:
            break
        least = smaller
    return least < at_first


def _suit_gevent(_selectors: object) -> None:
    importlib.import_module(f"{__package__}._gevent").adapt(_Queue)


# gevent imports this module when it patches the waits of the standard queues.
_imports.when_imported("gevent.selectors", _suit_gevent)
