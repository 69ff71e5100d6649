"""Stand-ins for the private parts of the standard queues, which libraries and recipes reach for.

None has state of its own. Each acts on its queue, where every `put` and `get` is a single step.
"""

import collections
import io
import pickle
import threading
import weakref
from collections.abc import Callable
from multiprocessing import BufferTooShort
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, Self

from .. import _native
from .._channels.base import Closing
from .._waiting import LONGEST_SLEEP, attempts, is_readable

_POLL_SECONDS = 0.005


def closed_error() -> OSError:
    """An `OSError`, as a closed pipe raises, and a `ValueError`, as a closed queue does."""
    return io.UnsupportedOperation("handle is closed")


class _Reading(threading.local):
    wants_bytes = False


_reading = _Reading()


class _Bytes:
    """What `send_bytes` sends. As in a pipe, `recv_bytes` gets the bytes and `get` unpickles."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.data,)


def _arrive(data: bytes) -> Any:
    return _Bytes(data) if _reading.wants_bytes else pickle.loads(data)


class End(Closing):
    """`_reader` or `_writer`. Like a pipe's, it passes by a subclass's `put` and `get`."""

    # Programs compare what `connection.wait` returns with `queue._reader`, so that must be one
    # object. The queue cannot keep it: the cycle would delay the release of its messages.
    _in_use: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()

    def __init__(self, queue: _native.Queue, name: str) -> None:
        self._queue, self._name, self._flag = queue, name, f"{name}_is_closed"
        self.readable, self.writable = name == "_reader", name == "_writer"

    @classmethod
    def of(cls, queue: _native.Queue, name: str) -> "End":
        key = id(queue), name
        end: End = cls._in_use.get(key) or cls._in_use.setdefault(key, cls(queue, name))
        return end

    def __reduce__(self) -> tuple[Any, ...]:
        return End.of, (self._queue, self._name)

    @property
    def closed(self) -> bool:
        return self._queue._closed or self._flag in vars(self._queue)

    def close(self) -> None:
        vars(self._queue)[self._flag] = True

    def _open_queue(self) -> _native.Queue:
        if self.closed:
            raise closed_error()
        return self._queue

    def send(self, obj: object) -> None:
        _native.Queue.put(self._open_queue(), obj)

    def recv(self) -> Any:
        return _native.Queue.get(self._open_queue())

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        data = bytes(memoryview(buf))
        end = len(data) if size is None else offset + size
        if not 0 <= offset <= end <= len(data):
            raise ValueError(f"offset {offset} and size {size} do not fit {len(data)} bytes")
        self.send(_Bytes(data[offset:end]))

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        _reading.wants_bytes = True
        try:
            message = self.recv()
        finally:
            _reading.wants_bytes = False
        data = message.data if type(message) is _Bytes else bytes(ForkingPickler.dumps(message))
        if maxlength is not None and len(data) > maxlength:
            raise OSError("bad message length")
        return data

    def recv_bytes_into(self, buf: Any, offset: int = 0) -> int:
        room, data = memoryview(buf).cast("B")[offset:], self.recv_bytes()
        if len(data) > len(room):
            raise BufferTooShort(data)
        room[: len(data)] = data
        return len(data)

    def fileno(self) -> int:
        """A descriptor that is readable while the queue has a message."""
        return self._open_queue()._level_fd()

    def poll(self, timeout: float | None = 0.0) -> bool:
        return await_message(self._open_queue(), timeout)


def await_message(queue: _native.Queue, timeout: float | None) -> bool:
    """Wait in `select.poll`, which gevent can patch, until the queue has a message."""
    if timeout == 0:
        return _native.Queue.qsize(queue) > 0
    tries = attempts(timeout, LONGEST_SLEEP, lambda limit: is_readable(queue._level_fd(), limit))
    return any(_native.Queue.qsize(queue) for _ in tries)


class NoLock:
    """`_rlock`, `_wlock` and `_notempty`, which guard a pipe and a feeder that are not there."""

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        return True

    def release(self) -> None:
        pass

    def notify(self, n: int = 1) -> None:
        pass

    def notify_all(self) -> None:
        pass

    def __enter__(self) -> bool:
        return True

    def __exit__(self, *error: object) -> None:
        pass


class Gauge:
    """Stands in for a standard object's private semaphore, and can only be read."""

    def __init__(self, read: Callable[[], int]) -> None:
        self.get_value = self._get_value = read

    @property
    def _semlock(self) -> Self:
        return self

    def _is_zero(self) -> bool:
        return self.get_value() <= 0


class Room(Gauge, NoLock):
    """`_sem`, which counts the free places. Sending takes one, so `acquire` only waits for it."""

    def __init__(self, queue: _native.Queue, places: int) -> None:
        super().__init__(lambda: places - _native.Queue.qsize(queue))

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        return any(not self._is_zero() for _ in attempts(timeout if block else 0, _POLL_SECONDS))


class Buffer(collections.deque[Any]):
    """`_buffer`, which holds what the feeder has not sent yet. So it is always empty."""

    def __init__(self, queue: _native.Queue) -> None:
        self._queue = queue

    def append(self, obj: object) -> None:
        _native.Queue.put(self._queue, obj)
