"""A caller's side of `submit` and `call_async`.

A thread follows the futures of one service, for as long as there are any. An event loop follows its
own calls, with one descriptor and one timer.
"""

import contextlib
import functools
import heapq
import itertools
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import _forks, _imports, _native
from ..._tracebacks import with_frames_as_notes
from . import futures
from .following import Follower

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# A reader outlasts its last call by this much, so that a run of lone calls makes only one.
_IDLE_SECONDS = 0.5
_IDLE_POLLS = 8


class Future(futures.Future):
    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(functools.partial(_call_back, fn))

    def _end(self) -> None:
        """Take the call's result, or abandon the call if it has none yet."""
        with self._lock:
            call, follower = self._call, self._follower
            if call is None or follower is None:
                return
            # It can no longer be cancelled.
            call.abandon()
        follower.remove(call)
        try:
            self._set(True, call.result())
        except BaseException as error:  # noqa: BLE001 - whoever waits gets it
            self._set(False, with_frames_as_notes(error))


def _call_back(callback: Callable[[Any], object], future: Any) -> None:
    """A slow callback must not delay other calls' ends, and may even wait for one."""
    if not isinstance(thread := threading.current_thread(), _Thread):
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


class _ReplyReader(Follower):
    """Ends the futures of one service. It lasts while its thread or a `submit` has it."""

    def __init__(self, service: _native.Service) -> None:
        super().__init__()
        self.service, self.has_ended_some = service, False
        # These two change only under the lock.
        self.thread: _Thread | None = None
        self.timeouts: list[tuple[float, int, weakref.ref[Future]]] = []

    def _settle(self, tag: Future, by_waiter: bool) -> bool:
        tag._end()
        self.has_ended_some = True
        return True

    def overdue(self) -> list[Future | None]:
        with _lock:
            if len(self.timeouts) > 64 + 2 * self.count():
                self.timeouts = [it for it in self.timeouts if (one := it[2]()) and not one.done()]
                heapq.heapify(self.timeouts)
            due = []
            while self.timeouts and self.timeouts[0][0] <= time.monotonic():
                due.append(heapq.heappop(self.timeouts)[2]())
            return due

    def end_some(self) -> bool:
        soonest = [due - time.monotonic() for due, *_ in self.timeouts[:1]]
        self.has_ended_some = False
        self.follow(max(0, min([_native.WATCH_PERIOD, *soonest])))
        for future in filter(None, self.overdue() if self.timeouts else []):
            future._end()
        return self.has_ended_some


class _Thread(threading.Thread):
    """Whether it goes on depends on the calls alone, so no interrupted `submit` can strand it."""

    def __init__(self, reader: _ReplyReader) -> None:
        super().__init__(name="tensorhop-futures", daemon=True)
        self.reader = reader
        self.callbacks: queue.Queue[Any] | None = None

    def run(self) -> None:
        reader, busy_at = vars(self).pop("reader"), time.monotonic()
        with _lock:
            # Otherwise its start was interrupted, and the next `submit` starts another.
            is_wanted = reader.thread is self
        while is_wanted:
            has_ended_some = reader.end_some()
            is_calling_back = self.callbacks is not None and self.callbacks.unfinished_tasks
            if has_ended_some or reader.count() or is_calling_back:
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + _IDLE_SECONDS:
                with _lock:
                    if not reader.count():
                        reader.thread, is_wanted = None, False
        if self.callbacks:
            self.callbacks.put(None)


# By the service's `id`.
_READERS: weakref.WeakValueDictionary[int, _ReplyReader] = weakref.WeakValueDictionary()
_lock, _order = threading.RLock(), itertools.count()


def submit(service: _native.Service, obj: object, timeout: float | None) -> Future:
    began = time.monotonic()
    if (reader := _READERS.get(id(service))) is None:
        _watch_forks()
        with _lock:
            reader = _READERS.setdefault(id(service), _ReplyReader(service))
    pending = service._begin(obj, reader, timeout)
    try:
        future = Future(reader)
        future._call = pending
        reader.add(pending, future)
        with _lock:
            if timeout is not None:
                pending.expire_in(began + timeout - time.monotonic())
                due = began + timeout, next(_order), weakref.ref(future)
                heapq.heappush(reader.timeouts, due)
            if reader.thread is None:
                (thread := _Thread(reader)).start()
                reader.thread = thread
        return future
    except BaseException:
        # Nobody has its future, so nobody could cancel it.
        reader.remove(pending)
        pending.abandon()
        raise


class _LoopReader(Follower):
    """Wakes the tasks of one loop whose calls to one service have ended."""

    def __init__(self, service: _native.Service, loop: "AbstractEventLoop") -> None:
        # It must not keep the service, whose name goes with the handle.
        self.by_loop, self.loop = _LOOP_READERS[service], loop
        self.tasks = self.idle_polls = 0
        loop.add_reader(self, self.settle)
        loop.call_later(_native.WATCH_PERIOD, self.poll)

    def _settle(self, tag: Any, by_waiter: bool) -> bool:
        self.idle_polls = 0
        if not tag.done():
            tag.set_result(None)
        return True

    def poll(self) -> None:
        self.idle_polls = 0 if self.tasks else self.idle_polls + 1
        if self.idle_polls > _IDLE_POLLS:
            del self.by_loop[self.loop]
            self.loop.remove_reader(self)
            return
        self.loop.call_later(_native.WATCH_PERIOD, self.poll)
        self.settle()


# Only a loop's own thread touches its entries, until it is closed.
_LOOP_READERS: weakref.WeakKeyDictionary[
    _native.Service, dict["AbstractEventLoop", _LoopReader]
] = weakref.WeakKeyDictionary()


def _loop_reader(service: _native.Service, loop: "AbstractEventLoop") -> _LoopReader:
    _watch_forks()
    by_loop = _LOOP_READERS.setdefault(service, {})
    if loop not in by_loop:
        for closed in [other for other in by_loop.copy() if other.is_closed()]:
            by_loop.pop(closed, None)
        by_loop[loop] = _LoopReader(service, loop)
    return by_loop[loop]


async def _begin_with_room(
    service: _native.Service, obj: object, tracker: _native.Tracker, timeout: float | None
) -> Any:
    def has_room() -> bool:
        return not service._is_full()

    attempt = functools.partial(service._try_begin, obj, tracker, _native.Tries())
    try:
        return await _imports.loaded("_channels.aio").retry(
            service, "put", attempt, timeout, has_room
        )
    except queue.Full as full:
        raise TimeoutError(
            f"the call had no reply before the timeout: it was never sent, because {full}"
        ) from None


async def call_async(service: _native.Service, obj: object, timeout: float | None) -> Any:
    aio = _imports.loaded("_channels.aio")
    loop = aio.asyncio.get_running_loop()
    reader = _loop_reader(service, loop)
    pending = timer = None
    ends_at = None if timeout is None else loop.time() + timeout
    reader.tasks += 1
    try:
        # With a limit, tasks take turns.
        if not service._maxsize():
            with contextlib.suppress(queue.Full):
                pending = service._try_begin(obj, reader)
        pending = pending or await _begin_with_room(service, obj, reader, timeout)
        ended = loop.create_future()
        reader.add(pending, ended)
        if ends_at is not None:
            pending.expire_in(ends_at - loop.time())
            timer = loop.call_at(ends_at, aio.wake, ended)
        try:
            await ended
        finally:
            if reader.remove(pending):
                pending.abandon()
        return pending.result()
    finally:
        reader.tasks -= 1
        if timer:
            timer.cancel()
        # An error's traceback keeps this frame, and must not keep the request with it.
        pending = None


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _READERS.clear()
    _LOOP_READERS.clear()


_watch_forks = _forks.in_children(_forget_in_child)
