"""Locks, semaphores, conditions, events and barriers on the heap, which no death can wedge.

Each derives from the standard class, and has the private attributes that its methods use. So what
does not touch shared state, such as `repr` and `wait_for`, is inherited.
"""

import errno
import operator
import os
from collections.abc import Callable
from multiprocessing import context, util
from multiprocessing import synchronize as standard
from threading import BrokenBarrierError
from typing import Any

from .. import _native
from .._pickle import spawning
from . import _standard
from ._queue_parts import Gauge

__all__ = ["BoundedSemaphore", "Condition", "Event", "Lock", "RLock", "Semaphore"]
__getattr__ = _standard.fallback("multiprocessing.synchronize")

RECURSIVE_MUTEX, SEMAPHORE = 0, 1
SEM_VALUE_MAX = 2**31 - 1


def _checked_count(value: int) -> int:
    """It raises what the standard library does for a count that a semaphore cannot have."""
    value = operator.index(value)
    if not -SEM_VALUE_MAX - 1 <= value <= SEM_VALUE_MAX:
        raise OverflowError("Python int too large to convert to C int")
    if value < 0:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return value


class SemLock(standard.SemLock):
    """The base of the locks and semaphores. Each works under every start method, whatever `ctx`."""

    _is_fork_ctx = False
    _make_methods: Callable[[], None]

    def __init__(self, kind: int, value: int, maxvalue: int, *, ctx: object = None) -> None:
        if kind not in (RECURSIVE_MUTEX, SEMAPHORE):
            raise ValueError("unrecognized kind")
        self._bind(_native.SemLock.create(kind, _checked_count(maxvalue), _checked_count(value)))

    def _bind(self, semlock: _native.SemLock) -> None:
        self._semlock = semlock
        self._make_methods()
        util.register_after_fork(self, lambda lock: lock._semlock._after_fork())

    def __exit__(self, *error: object) -> None:
        self._semlock.release()

    def __getstate__(self) -> Any:
        context.assert_spawning(self)
        semlock = self._semlock
        return (spawning.Ticketed(semlock, semlock.kind, semlock.maxvalue, semlock._is_lock),)

    def __setstate__(self, state: Any) -> None:
        self._bind(*state)


class Semaphore(SemLock, standard.Semaphore):
    """`multiprocessing.Semaphore`. It has no owner, so a death leaves its count alone."""

    def __init__(self, value: int = 1, *, ctx: object = None) -> None:
        SemLock.__init__(self, SEMAPHORE, value, SEM_VALUE_MAX)


class BoundedSemaphore(Semaphore, standard.BoundedSemaphore):
    """`multiprocessing.BoundedSemaphore`. It has no owner either."""

    def __init__(self, value: int = 1, *, ctx: object = None) -> None:
        SemLock.__init__(self, SEMAPHORE, value, value)


class Lock(SemLock, standard.Lock):
    """`multiprocessing.Lock`. If its holder is killed it passes on, with a `RuntimeWarning`."""

    def __init__(self, *, ctx: object = None) -> None:
        self._bind(_native.SemLock.create(SEMAPHORE, 1, None))


class RLock(SemLock, standard.RLock):
    """`multiprocessing.RLock`. If its holder is killed it passes on, with a `RuntimeWarning`."""

    def __init__(self, *, ctx: object = None) -> None:
        self._bind(_native.SemLock.create(RECURSIVE_MUTEX, 1, None))


class Condition(standard.Condition):
    """`multiprocessing.Condition`. A killed waiter neither blocks `notify` nor uses one up."""

    _make_methods: Callable[[], None]
    # A waiter stops counting as asleep in the step that wakes it, so nothing is ever in between.
    _woken_count = _wait_semaphore = Gauge(lambda: 0)

    def __init__(self, lock: Any = None, *, ctx: object = None) -> None:
        self._lock: Any = lock or RLock()
        self._waiters = _native.Condition.create()
        self._make_methods()

    def __getstate__(self) -> Any:
        context.assert_spawning(self)
        return self._lock, spawning.Ticketed(self._waiters)

    def __setstate__(self, state: Any) -> None:
        self._lock, self._waiters = state
        self._make_methods()

    @property
    def _sleeping_count(self) -> Gauge:
        return Gauge(self._waiters.waiting)

    def wait(self, timeout: float | None = None) -> bool:
        lock, waiters = self._lock, self._waiters
        assert lock._semlock._is_mine(), "must acquire() condition before using wait()"
        slot, released, notified = _native.WaitSlot(), 0, False
        try:
            waiters.enter(slot)
            try:
                for _ in range(lock._semlock._count()):
                    released += 1
                    lock.release()
                outcome = waiters.wait(slot, timeout)
            except BaseException:
                # Before the wait for the lock, in which no notification must come here.
                waiters.leave(slot, False)
                raise
            finally:
                for _ in range(released):
                    lock.acquire()
            notified = outcome
        finally:
            waiters.leave(slot, notified)
        return notified

    def notify(self, n: int = 1) -> None:
        assert self._lock._semlock._is_mine(), "lock is not owned"
        self._waiters.notify(n)


class Event(_native.Event, standard.Event):
    """`multiprocessing.Event`. The standard one hangs in `set` once a waiter has been killed."""

    def __init__(self, *, ctx: object = None) -> None:
        self._create()

    @property
    def _flag(self) -> Gauge:
        return Gauge(lambda: int(self.is_set()))

    def __reduce__(self) -> tuple[Any, ...]:
        return spawning.reduce_channel(self, vars(self))

    def __repr__(self) -> str:
        return f"<{type(self).__qualname__} at {id(self):#x} {'set' if self.is_set() else 'unset'}>"


class Barrier(standard.Barrier):
    """`multiprocessing.Barrier`. It breaks if a party dies while it waits, or in the action."""

    # As in the standard one, the round passes even if its action calls `abort` or `reset`.
    _is_in_action = False

    def __init__(
        self,
        parties: int,
        action: Callable[[], object] | None = None,
        timeout: float | None = None,
        *,
        ctx: object = None,
    ) -> None:
        self._parties, self._action, self._timeout = parties, action, timeout
        self._cond, self._rounds = Condition(), _native.Barrier.create()

    def __getstate__(self) -> Any:
        context.assert_spawning(self._cond)
        rounds = spawning.Ticketed(self._rounds)
        return self._parties, self._action, self._timeout, self._cond, rounds

    def __setstate__(self, state: Any) -> None:
        self._parties, self._action, self._timeout, self._cond, self._rounds = state

    @property
    def _state(self) -> int:
        """The standard one's number for broken, or for filling. This one never has to drain."""
        return -2 if self._rounds.is_broken() else 0

    @property
    def _count(self) -> int:
        return self._rounds.waiting()

    def wait(self, timeout: float | None = None) -> int:
        rounds, slot = self._rounds, _native.WaitSlot()
        try:
            with self._cond:
                index = rounds.arrive(slot, self._parties)
                if index is None:
                    raise BrokenBarrierError
                if index + 1 == self._parties:
                    self._release()
                    return index
            has_passed = rounds.wait(slot, self._timeout if timeout is None else timeout)
            if has_passed is None:
                with self._cond:
                    has_passed = rounds.give_up(slot)
            if not has_passed:
                raise BrokenBarrierError
            return index
        finally:
            rounds.leave(slot)

    def _release(self) -> None:
        try:
            self._is_in_action = True
            if self._action:
                self._action()
        except BaseException:
            self._rounds.abort()
            raise
        finally:
            self._is_in_action = False
        self._rounds.let_pass()

    def _break(self) -> None:
        if not self._is_in_action:
            self._rounds.abort()

    def reset(self) -> None:
        with self._cond:
            if not self._is_in_action:
                self._rounds.reset()
