"""The one way to follow calls: for futures, event loops, pools and executors."""

import math
import os
import queue
import select
import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from ... import _forks, _native
from ..._waiting import attempts

# The thread usually needs a tenth of a millisecond, but unpickling a result may take any time.
_CATCH_UP_SECONDS = 0.05
_POLL_SECONDS = 0.0001


def may_block() -> bool:
    """False where threads are greenlets, all of which a native wait would stop."""
    return type(threading.get_ident) is types.BuiltinFunctionType


class Follower(_native.Tracker):
    """Hands each call that ends to `_settle`, in order. A thread or an event loop drives it."""

    def __init__(self) -> None:
        self.poller = select.poll()
        self.poller.register(self.fileno(), select.POLLIN)
        self.pid, self.rounds = os.getpid(), 0

    def _settle(self, tag: Any, by_waiter: bool) -> bool:
        """Pass on how a call has ended. A waiter returns False to leave that to the thread."""
        raise NotImplementedError

    def follow(self, seconds: float | None) -> list[int]:
        """One round of the thread. Returns the poller's descriptors that were ready."""
        ready = self.poller.poll(None if seconds is None else 1000 * seconds)
        _forks.stay_in(self.pid)
        self.settle()
        self.rounds += 1
        return [fd for fd, _ in ready]

    def catch_up(self) -> None:
        """For one who only looks. After a waiter, the thread hears of answers late unless asked."""
        rounds = self.rounds
        if self.listen():
            any(self.rounds != rounds for _ in attempts(_CATCH_UP_SECONDS, _POLL_SECONDS))

    def watch(self, token: object) -> None:
        """Leave every call to the thread, until the token is taken out of `watched`."""
        self.watched.add(token)
        self.listen()

    def may_help(self) -> bool:
        """Whether a waiter may settle calls on this thread. Never if others call the service."""
        return False

    def help_until(self, is_ready: Callable[[], bool], timeout: float | None) -> float | None:
        """Do the thread's work on this one while that is possible. Returns the time left."""
        if self.may_help():
            return self.settle_while_waiting(is_ready, timeout)
        return timeout


class Waiters(list[Any]):
    """The threads that wait for something which a settled call brings about.

    It has no lock, which an exception from a signal handler could leave taken.
    """

    def wait_for(
        self, follower: Follower, is_ready: Callable[[], bool], timeout: float | None
    ) -> bool:
        timeout = follower.help_until(is_ready, timeout)
        if is_ready():
            return True
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()

        def sleep(seconds: float) -> None:
            try:
                bell.get(timeout=None if seconds == math.inf else seconds)
            except queue.Empty:
                return

        try:
            self.append(bell)
            follower.watch(bell)
            return any(
                is_ready() for _ in attempts(timeout, math.inf, partial(follower.timed, sleep))
            )
        finally:
            follower.watched.discard(bell)
            self.remove(bell)

    def wake(self) -> None:
        for bell in self.copy():
            bell.put(None)
