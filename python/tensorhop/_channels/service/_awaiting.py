"""A service's calls from asyncio: one descriptor and one timer for each loop, and no thread."""

import asyncio
import contextlib
import functools
import os
import queue
import weakref
from typing import Any

from ... import _native
from .. import aio

# A follower stays for this many looks with no call, so that a run of lone calls makes only one.
_IDLE_LOOKS = 8


class _Follower:
    """Wakes the tasks of one loop whose calls to one service have ended."""

    def __init__(self, service: _native.Service, loop: asyncio.AbstractEventLoop) -> None:
        # It must not keep the service, whose name goes with the handle.
        self.by_loop, self.loop, self.tracker = _FOLLOWERS[service], loop, service._tracker()
        self.tasks = self.idle_looks = 0
        loop.add_reader(self.tracker, self.wake_ended)
        loop.call_later(_native.WATCH_PERIOD, self.look)

    def wake_ended(self) -> None:
        self.idle_looks = 0
        for future in self.tracker.ended():
            if not future.done():
                future.set_result(None)

    def look(self) -> None:
        idle_looks = 0 if self.tasks else self.idle_looks + 1
        if idle_looks > _IDLE_LOOKS:
            del self.by_loop[self.loop]
            self.loop.remove_reader(self.tracker)
            return
        self.loop.call_later(_native.WATCH_PERIOD, self.look)
        self.wake_ended()
        self.idle_looks = idle_looks


# Only a loop's own thread touches its entries, until it is closed.
_FOLLOWERS: weakref.WeakKeyDictionary[
    _native.Service, dict[asyncio.AbstractEventLoop, _Follower]
] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_FOLLOWERS.clear)


def _follower(service: _native.Service, loop: asyncio.AbstractEventLoop) -> _Follower:
    by_loop = _FOLLOWERS.setdefault(service, {})
    if loop not in by_loop:
        for closed in [other for other in by_loop.copy() if other.is_closed()]:
            by_loop.pop(closed, None)
        by_loop[loop] = _Follower(service, loop)
    return by_loop[loop]


async def _begin_with_room(
    service: _native.Service, obj: object, tracker: _native.Tracker, timeout: float | None
) -> _native.Pending:
    def has_room() -> bool:
        waiting, maxsize = service._waiting()
        return not 0 < maxsize <= waiting

    attempt = functools.partial(service._try_begin, obj, tracker, _native.Tries())
    try:
        return await aio.retry(service, "put", attempt, timeout, has_room)
    except queue.Full as full:
        raise TimeoutError(
            f"the call had no reply before the timeout: it was never sent, because {full}"
        ) from None


async def call(service: _native.Service, obj: object, timeout: float | None) -> Any:
    loop = asyncio.get_running_loop()
    follower = _follower(service, loop)
    tracker, pending, timer = follower.tracker, None, None
    ends_at = None if timeout is None else loop.time() + timeout
    follower.tasks += 1
    try:
        # With a limit, tasks take turns.
        if not service._waiting()[1]:
            with contextlib.suppress(queue.Full):
                pending = service._try_begin(obj, tracker)
        pending = pending or await _begin_with_room(service, obj, tracker, timeout)
        ended = loop.create_future()
        tracker.add(pending, ended)
        if ends_at is not None:
            pending.expire_in(ends_at - loop.time())
            timer = loop.call_at(ends_at, aio.wake, ended)
        try:
            await ended
        finally:
            if tracker.remove(pending):
                pending.abandon()
        return pending.result()
    finally:
        follower.tasks -= 1
        if timer:
            timer.cancel()
        # An error's traceback keeps this frame, and must not keep the request with it.
        pending = None
