"""A service's calls as futures. A thread follows them, for as long as there are any."""

import concurrent.futures
import functools
import heapq
import itertools
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ... import _native
from ..._readable import is_readable
from ..._tracebacks import with_frames_as_notes

_IDLE_SECONDS = 0.5


class Future(concurrent.futures.Future[Any]):
    """Only a server knows when it starts, so `cancel` and `running` ask the call itself."""

    def __init__(self, pending: _native.Pending, tracker: _native.Tracker) -> None:
        super().__init__()
        self._under_way: tuple[_native.Pending, _native.Tracker] | None = pending, tracker

    def running(self) -> bool:
        return (under_way := self._under_way) is not None and under_way[0].is_running()

    def cancel(self) -> bool:
        # The thread that follows it may see it ended before this has said how.
        with self._condition:
            if not (self._under_way and self._under_way[0].withdraw()):
                return self.cancelled()
            (pending, tracker), self._under_way = self._under_way, None
        tracker.remove(pending)
        super().cancel()
        self.set_running_or_notify_cancel()
        return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(functools.partial(_call_back, fn))

    def _end(self) -> None:
        """Take the call's result, or abandon the call if it has none yet."""
        with self._condition:
            under_way, self._under_way = self._under_way, None
        if under_way is None:
            return
        pending, tracker = under_way
        if tracker.remove(pending):
            pending.abandon()
        try:
            result = pending.result()
        except BaseException as error:  # noqa: BLE001 - whoever waits gets it
            self.set_exception(with_frames_as_notes(error))
        else:
            self.set_result(result)


def _call_back(callback: Callable[[Any], object], future: Any) -> None:
    """A slow callback must not delay other calls' ends, and may even wait for one."""
    if not isinstance(thread := threading.current_thread(), _Follower):
        callback(future)
        return
    if thread.callbacks is None:
        thread.callbacks = queue.Queue()
        threading.Thread(
            None, _run_callbacks, "tensorhop-callbacks", [thread.callbacks], daemon=True
        ).start()
    thread.callbacks.put(functools.partial(callback, future))


def _run_callbacks(due: queue.Queue[Any]) -> None:
    while callback := due.get():
        try:
            callback()
        except BaseException:  # noqa: BLE001 - even its exit must not strand the others
            sys.excepthook(*sys.exc_info())
        del callback
        due.task_done()


class _Follower(threading.Thread):
    def __init__(self, service: _native.Service) -> None:
        super().__init__(name="tensorhop-futures", daemon=True)
        self.callbacks: queue.Queue[Any] | None = None
        self.service, self.tracker = service, service._tracker()
        # These two change only under the lock.
        self.submitting = 0
        self.timeouts: list[tuple[float, int, weakref.ref[Future]]] = []
        self.start()

    def overdue(self) -> list[Future | None]:
        with _lock:
            if len(self.timeouts) > 64 + 2 * len(self.tracker):
                self.timeouts = [it for it in self.timeouts if (one := it[2]()) and not one.done()]
                heapq.heapify(self.timeouts)
            due = []
            while self.timeouts and self.timeouts[0][0] <= time.monotonic():
                due.append(heapq.heappop(self.timeouts)[2]())
            return due

    def end_some(self) -> int:
        soonest = [due - time.monotonic() for due, *_ in self.timeouts[:1]]
        is_readable(self.tracker, max(0, min([_native.WATCH_PERIOD, *soonest])))
        futures = self.tracker.ended()
        for future in filter(None, futures + (self.overdue() if self.timeouts else [])):
            future._end()
        return len(futures)

    def is_calling_back(self) -> bool:
        return self.callbacks is not None and self.callbacks.unfinished_tasks != 0

    def run(self) -> None:
        busy_at = time.monotonic()
        while True:
            if self.end_some() or self.tracker or self.is_calling_back():
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + _IDLE_SECONDS:
                with _lock:
                    if not self.submitting and not self.tracker:
                        del _FOLLOWERS[id(self.service)]
                        break
        if self.callbacks:
            self.callbacks.put(None)


_FOLLOWERS: dict[int, _Follower] = {}
_lock, _order = threading.RLock(), itertools.count()


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _FOLLOWERS.clear()


os.register_at_fork(after_in_child=_forget)


def submit(service: _native.Service, obj: object, timeout: float | None) -> Future:
    began = time.monotonic()
    with _lock:
        if (follower := _FOLLOWERS.get(id(service))) is None:
            follower = _FOLLOWERS[id(service)] = _Follower(service)
        follower.submitting += 1
    try:
        pending = service._begin(obj, follower.tracker, timeout)
        future = Future(pending, follower.tracker)
        follower.tracker.add(pending, future)
        if timeout is not None:
            pending.expire_in(began + timeout - time.monotonic())
            with _lock:
                heapq.heappush(
                    follower.timeouts, (began + timeout, next(_order), weakref.ref(future))
                )
        return future
    finally:
        with _lock:
            follower.submitting -= 1
