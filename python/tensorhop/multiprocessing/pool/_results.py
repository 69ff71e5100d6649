"""What a pool's methods return.

A waiter's `_set` may be interrupted by a signal handler, and the same outcome is then set again,
before or after it goes on. Python runs handlers only at calls and at the end of a loop's body, so
whatever must happen just once is written with neither.
"""

import collections
import multiprocessing
import time
import warnings
from collections.abc import Callable
from multiprocessing import pool
from typing import Any

from ..._channels.service.following import Follower, Waiters
from ..._errors import WorkerDiedError
from .._tasks.engine import Outcome

_job_counter = pool.job_counter  # type: ignore[attr-defined]


class LostResultError(WorkerDiedError, multiprocessing.TimeoutError):
    """The standard pool never answers such a task, so programs skip it by catching a timeout."""


class Job:
    """It is in its pool's cache, and keeps the pool, until it has all its outcomes."""

    _callback: Any = None
    _error_callback: Any = None

    def __init__(self, owner: Any) -> None:
        self._pool, self._job, self._cache = owner, next(_job_counter), owner._cache
        self._follower: Follower | None = owner._inqueue
        self._waiters = Waiters()

    def _start(self, submit: Callable[[Any], None], tasks: Any) -> None:
        try:
            self._cache[self._job] = self
            if (self._callback or self._error_callback) and self._follower:
                self._follower.watch(self._job)
            submit(tasks)
        except BaseException:
            # As after Ctrl-C. The pool must not wait for tasks that were never sent.
            self._leave()
            raise

    def _leave(self) -> None:
        if follower := self._follower:
            follower.watched.discard(self._job)
        if self._waiters:
            self._waiters.wake()
        self._cache.pop(self._job, None)
        self._pool = self._follower = None


class ApplyResult(Job, pool.ApplyResult[Any]):
    _is_ready = _was_reported = False
    _success: bool
    _value: Any

    def __init__(self, owner: Any, callback: Any, error_callback: Any) -> None:
        self._callback, self._error_callback = callback, error_callback
        Job.__init__(self, owner)

    @property
    def _event(self) -> "_Event":
        return _Event(self)

    def _has_outcome(self) -> bool:
        return self._is_ready

    def ready(self) -> bool:
        if follower := self._follower:
            follower.catch_up()
        return self._is_ready

    def wait(self, timeout: float | None = None) -> None:
        if (follower := self._follower) and not self._is_ready:
            self._waiters.wait_for(follower, self._has_outcome, timeout)

    def get(self, timeout: float | None = None) -> Any:
        self.wait(timeout)
        if not self._is_ready:
            raise multiprocessing.TimeoutError
        if self._success:
            return self._value
        if timeout is not None and type(self._value) is LostResultError:
            self._pause_if_asked_again(timeout)
            # Each raise would lengthen it.
            self._value.__traceback__ = None
        raise self._value

    def _pause_if_asked_again(self, timeout: float) -> None:
        """A loop that tries again after each timeout must not spin: the standard pool waits."""
        if self._was_reported:
            warnings.warn(f"this result will never come: {self._value}", RuntimeWarning, 3)
            time.sleep(max(timeout, 0))
        self._was_reported = True

    def _set(self, _place: int, outcome: Outcome) -> None:
        if not self._is_ready:
            self._success, self._value = outcome
        self._finish()

    def _finish(self) -> None:
        try:
            if callback := self._callback if self._success else self._error_callback:
                callback(self._value)
        finally:
            self._is_ready = True
            self._leave()


class _Event:
    """For programs that wait on a result's private event."""

    def __init__(self, result: ApplyResult) -> None:
        self.result, self.is_set = result, result.ready

    def wait(self, timeout: float | None = None) -> bool:
        self.result.wait(timeout)
        return self.is_set()

    def set(self) -> None:
        self.result._is_ready = True
        self.result._waiters.wake()


class MapResult(ApplyResult, pool.MapResult[Any]):
    def __init__(
        self, owner: Any, chunksize: int, length: int, callback: Any, error_callback: Any
    ) -> None:
        self._success, self._value, self._chunksize = True, [None] * length, chunksize
        self._number_left = -(-length // chunksize) if chunksize > 0 else 0
        self._has_come = bytearray(self._number_left)
        ApplyResult.__init__(self, owner, callback, error_callback)
        if not self._number_left:
            self._is_ready = True
            self._leave()

    def _set(self, place: int, outcome: Outcome) -> None:
        succeeded, value = outcome
        # An iterable may have more items than its length says.
        if place < len(self._has_come) and not self._has_come[place]:
            if self._success and succeeded:
                self._value[place * self._chunksize : (place + 1) * self._chunksize] = value
            elif self._success:
                self._success, self._value = outcome
            self._has_come[place] = True
            self._number_left -= 1
        if not self._number_left:
            self._finish()


class IMapIterator(Job, pool.IMapIterator):  # type: ignore[type-arg]
    def __init__(self, owner: Any) -> None:
        # Those that can be taken, how many have got that far, and those that have come early.
        self._items: collections.deque[Outcome] = collections.deque()
        self._index, self._unsorted = 0, dict[int, Outcome]()
        self._length: int | None = None
        Job.__init__(self, owner)

    def next(self, timeout: float | None = None) -> Any:
        while True:
            follower, is_complete = self._follower, self._index == self._length
            try:
                succeeded, value = self._items.popleft()
                break
            except IndexError:
                pass
            if is_complete or follower is None:
                raise StopIteration
            if not self._waiters.wait_for(follower, self._has_news, timeout):
                raise multiprocessing.TimeoutError
        if succeeded:
            return value
        raise value

    __next__ = next

    def _has_news(self) -> bool:
        return bool(self._items) or self._index == self._length

    def _set(self, place: int, outcome: Outcome) -> None:
        if place >= self._index:
            self._unsorted[place] = outcome
        while (index := self._index) in self._unsorted:
            self._items += (self._unsorted[index],)
            self._index += 1
            del self._unsorted[index]
        self._tell()

    def _set_length(self, length: int) -> None:
        self._length = length
        self._tell()

    def _tell(self) -> None:
        if self._index == self._length:
            self._leave()
        elif self._waiters:
            self._waiters.wake()


class IMapUnorderedIterator(IMapIterator, pool.IMapUnorderedIterator):  # type: ignore[type-arg]
    # The places below this have come, and so have those in `_unsorted`.
    _lowest = 0

    def _set(self, place: int, outcome: Outcome) -> None:
        if place >= self._lowest and place not in self._unsorted:
            self._items += (outcome,)
            self._unsorted[place] = True, None
            self._index += 1
        while self._lowest in self._unsorted:
            del self._unsorted[self._lowest]
            self._lowest += 1
        self._tell()
