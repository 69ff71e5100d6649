"""The future of a call. Importing this imports `logging`, and so registers an exit handler."""

import functools
from collections.abc import Callable
from concurrent.futures import _base
from concurrent.futures._base import CANCELLED, FINISHED, PENDING, RUNNING
from typing import Any, TypeVar

from ... import _native
from .following import Follower

T = TypeVar("T")

_UNFINISHED = (PENDING, RUNNING)


class Future(_base.Future[Any]):
    """Only a server knows when it starts, so `cancel` and `running` ask the call itself."""

    # From when it is sent until it is done.
    _call: _native.Pending | None = None

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower: Follower | None = follower
        # A signal handler's exception can leave a `Condition` taken, but not its bare lock.
        self._lock = self._condition._lock  # type: ignore[attr-defined]

    @property
    def _waiters(self) -> list[Any]:
        """`wait` and `as_completed` add themselves here, and then sleep."""
        self._need_thread()
        return self._added_waiters

    @_waiters.setter
    def _waiters(self, waiters: list[Any]) -> None:
        self._added_waiters = waiters

    def _need_thread(self) -> None:
        with self._lock:
            if self._state in _UNFINISHED and self._follower:
                self._follower.watch(self)

    def _is_done(self) -> bool:
        return self._state not in _UNFINISHED

    def _await(self, timeout: float | None) -> float | None:
        """Returns the time that is left for the standard wait."""
        if follower := self._follower:
            timeout = follower.help_until(self._is_done, timeout)
            if self._state in _UNFINISHED:
                self._need_thread()
        return timeout

    def _timed(self, wait: Callable[[float | None], T]) -> Callable[[float | None], T]:
        return functools.partial(follower.timed, wait) if (follower := self._follower) else wait

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self._state in _UNFINISHED:
                timeout = self._await(timeout)
            if self._state is FINISHED and self._exception is None:
                return self._result
            return self._timed(super().result)(timeout)
        finally:
            # The exception's traceback has this frame.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        timeout = self._await(timeout)
        return self._timed(super().exception)(timeout)

    def done(self) -> bool:
        if follower := self._follower:
            follower.catch_up()
        return self._state not in _UNFINISHED

    def running(self) -> bool:
        with self._lock:
            if self._state is PENDING and self._call and not self._call.is_waiting():
                self._state = RUNNING
            return self._state is RUNNING

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._need_thread()
        super().add_done_callback(fn)

    def cancel(self) -> bool:
        if self._state is FINISHED:
            return False
        with self._lock:
            if self._state is not PENDING or (self._call and not self._call.withdraw()):
                return self.cancelled()
            self._state = CANCELLED
            self._condition.notify_all()
            self.set_running_or_notify_cancel()
            if follower := self._follower:
                if self._call:
                    follower.remove(self._call)
                follower.announce()
            self._let_go()
        self._invoke_callbacks()  # type: ignore[attr-defined]
        return True

    def _let_go(self) -> None:
        """A future that is kept must not keep a descriptor or a message."""
        if follower := self._follower:
            follower.watched.discard(self)
        self._follower = self._call = None

    def _set(self, succeeded: bool, value: Any) -> None:
        """For the thread."""
        try:
            (self.set_result if succeeded else self.set_exception)(value)
        except _base.InvalidStateError:
            pass
        finally:
            self._let_go()

    def _set_quietly(self, succeeded: bool, value: Any) -> bool:
        """For a waiter, who may be interrupted. False if there is anybody to tell."""
        with self._lock:
            is_watched = self._follower and self in self._follower.watched
            # The base class's methods, called on it directly, have nobody watch it.
            if is_watched or self._done_callbacks or self._condition._waiters:  # type: ignore[attr-defined]
                return False
            if self._state in _UNFINISHED:
                self._result, self._exception = (value, None) if succeeded else (None, value)
                self._state = FINISHED
        self._let_go()
        return True
