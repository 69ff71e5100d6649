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
from .._waiting import LONGEST_SLEEP
from . import _overflow, _standard
from ._parcels import Parcel
from ._queue_parts import Buffer, End, Gauge, NoLock, Room, closed_error

__all__ = ["Empty", "Full", "JoinableQueue", "Queue", "SimpleQueue"]
__getattr__ = _standard.fallback("multiprocessing.queues")


class _Part:
    """An attribute that is made at each use. A subclass may have its own of the same name."""

    def __init__(self, make: Callable[[Any], object]) -> None:
        self.make = make

    def __get__(self, queue: object, owner: object = None) -> Any:
        return self if queue is None else self.make(queue)


def _native_part(name: str) -> Any:
    return _Part(getattr(_native.Queue, name).__get__)


def _start(queue: "_Queue", maxsize: int, ctx: object, **options: Any) -> None:
    options["pin_memory"] = getattr(ctx, "_pin_memory", False)
    _native.Queue._create(queue, checked_maxsize(maxsize), **options)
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
        return ({name: it for name, it in vars(self).items() if name != "_joincancelled"},)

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
    """`multiprocessing.Queue`, with no lock that a killed process can keep."""

    _thread = _jointhread = None
    _ignore_epipe = _joincancelled = _counts_tasks = False
    _notempty = NoLock()
    _buffer = _Part(Buffer)
    _maxsize = _Part(lambda queue: native_maxsize(queue) or (1 << 31) - 1)
    _sem = _Part(lambda queue: Room(queue, queue._maxsize))

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        limit, counts = _overflow.backlog_bytes(), self._counts_tasks
        _start(self, maxsize, ctx, maxbytes=limit, limit_is_advice=True, count_tasks=counts)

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

    def qsize(self) -> int:
        """The number of messages in the queue, with those that feeders have yet to send."""
        return self._size_with_promises()

    def empty(self) -> bool:
        """Return whether the queue has no message. If it has, `get_nowait` finds that."""
        return not _overflow.await_next(self)

    def join_thread(self) -> None:
        """Wait until all that this process has put is in the queue."""
        if not self._joincancelled:
            _overflow.join(self)

    def cancel_join_thread(self) -> None:
        """Let this process exit though a feeder still has messages, which are then lost."""
        self._joincancelled = True
        util.register_after_fork(self, lambda queue: vars(queue).pop("_joincancelled", None))

    def _put_another_way(self, obj: object, block: bool, timeout: float | None, error: Any) -> None:
        """The native `put` calls this behind a backlog, and with any `error` of its own."""
        try:
            lacks_memory = isinstance(error, OutOfMemoryError) or (
                isinstance(error, Full) and not _overflow.is_at_maxsize(self)
            )
            if error is not None and not lacks_memory:
                raise error
            _overflow.put(self, obj, block, timeout, may_fit=error is None)
        finally:
            del error

    def _send_bytes(self, *args: Any) -> None:
        self._writer.send_bytes(*args)

    def _recv_bytes(self, maxlength: int | None = None) -> bytes:
        return self._reader.recv_bytes(maxlength)

    def _reset(self, after_fork: bool = False) -> None:
        """Do nothing: a forked child forgets the feeder anyway."""

    def _start_thread(self) -> None:
        """Do nothing: a feeder starts when there is a backlog."""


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

    _counts_tasks = True
    _unfinished_tasks = _Part(lambda queue: Gauge(queue._unfinished))

    def task_done(self) -> None:
        """Note that a message that was taken has been dealt with."""
        _native.Queue._task_done(self)

    def join(self) -> None:
        """Wait until every message that was put has been dealt with."""
        _native.Queue._join(self)


class SimpleQueue(_Queue, standard.SimpleQueue):  # type: ignore[misc, type-arg]
    """`multiprocessing.SimpleQueue`."""

    def __init__(self, *, ctx: object = None) -> None:
        _start(self, 0, ctx, maxbytes=_overflow.PIPE_BYTES, like_a_pipe=True)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Send `obj`, once the queue has less in it than a pipe holds."""
        try:
            _native.Queue.put(self, obj, block, timeout)
        except ValueError:
            if self._closed:
                raise closed_error() from None
            raise

    def _put_another_way(self, obj: object, block: bool, timeout: float | None, error: Any) -> None:
        """The native `put` calls this with any `error` of its own."""
        try:
            if not (isinstance(error, OutOfMemoryError) and block and timeout is None):
                raise error
        finally:
            del error
        self._feed(parcel := Parcel(obj), True, None)
        while not parcel.wait(LONGEST_SLEEP):
            pass

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take the oldest message."""
        try:
            return _Queue.get(self, block, timeout)
        except ValueError:
            if self._closed:
                raise closed_error() from None
            raise

    def empty(self) -> bool:
        """Return whether the queue has no message."""
        return not self._reader.poll()


def _suit_gevent(_selectors: object) -> None:
    importlib.import_module(f"{__package__}._gevent").adapt(_Queue, Queue)


# gevent imports this module when it patches the waits of the standard queues.
_imports.when_imported("gevent.selectors", _suit_gevent)
