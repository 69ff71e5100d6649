"""Waiting on a channel from asyncio: one descriptor for each heap and loop, and no thread.

An operation is tried without blocking, and nothing is awaited between its success and the return.
So cancelling can never lose a message.
"""

import asyncio
import contextlib
import math
import os
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .. import _native
from .._waiting import LONGEST_SLEEP

T = TypeVar("T")

# Neither a GPU's progress nor freed memory wakes anybody, so those are polled, from this often.
_SHORTEST_POLL = 0.0005


class _Listener:
    """One loop's descriptor for one heap. It lasts while any of that loop's tasks waits there."""

    def __init__(self, heap: _native.Heap) -> None:
        self.watch = _native.Watch(heap)
        # By the channel's `id`.
        self.waiters: dict[int, _Waiters] = {}

    def wake_changed(self) -> None:
        for key in self.watch.take_changed():
            for future in self.waiters[key].futures:
                wake(future)


class _Waiters:
    """The tasks of one loop that wait on one channel."""

    def __init__(self, watch: _native.Watch) -> None:
        self.watch, self.count = watch, 0
        self.futures: set[asyncio.Future[None]] = set()
        # Tasks that want the same thing take turns, so that one message wakes one task.
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def sleep(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self.futures.add(future)
        timer = loop.call_later(seconds, wake, future)
        try:
            await future
        finally:
            timer.cancel()
            self.futures.remove(future)


def wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


# By loop and heap. Only a loop's own thread touches its entries.
_LISTENERS: dict[tuple[asyncio.AbstractEventLoop, int], _Listener] = {}


@contextlib.contextmanager
def _among_waiters(channel: _native.Channel, heap: _native.Heap) -> Iterator[_Waiters]:
    loop, key, pid = asyncio.get_running_loop(), id(channel), os.getpid()
    if (listener := _LISTENERS.get((loop, heap.key))) is None:
        # A loop that was closed with tasks still waiting has left its entry behind.
        for abandoned in [other for other in _LISTENERS.copy() if other[0].is_closed()]:
            _LISTENERS.pop(abandoned, None)
        listener = _Listener(heap)
        loop.add_reader(listener.watch, listener.wake_changed)
        _LISTENERS[loop, heap.key] = listener
    if (waiters := listener.waiters.get(key)) is None:
        waiters = listener.waiters[key] = _Waiters(listener.watch)
    waiters.count += 1
    try:
        yield waiters
    finally:
        waiters.count -= 1
        if not waiters.count:
            listener.watch.disarm(key)
            del listener.waiters[key]
        # A forked child that collects its parent's tasks shares that loop's epoll with it.
        if not listener.waiters and os.getpid() == pid:
            _LISTENERS.pop((loop, heap.key), None)
            loop.remove_reader(listener.watch)


def _is_taken(turn: str | None, channel: _native.Channel, heap: _native.Heap) -> bool:
    listener = _LISTENERS.get((asyncio.get_running_loop(), heap.key))
    waiters = listener.waiters.get(id(channel)) if listener else None
    return bool(turn and waiters and waiters.turns[turn].locked())


async def retry(
    channel: _native.Channel,
    turn: str | None,
    attempt: Callable[[], T],
    timeout: float | None,
    is_nearly_ready: Callable[[], bool],
) -> T:
    """Call `attempt` until it stops raising `Empty` or `Full`; after `timeout`, raise that."""
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds, or None")
    heap = channel._heap()
    if not _is_taken(turn, channel, heap):
        with contextlib.suppress(queue.Empty, queue.Full):
            return attempt()
    poll = _SHORTEST_POLL
    limit = asyncio.timeout(timeout)
    with _among_waiters(channel, heap) as waiters, contextlib.ExitStack() as stack:
        shown = None
        operation = _native.Operation.PUT_ASYNC if turn == "put" else _native.Operation.GET_ASYNC
        try:
            async with limit, waiters.turns[turn] if turn else contextlib.nullcontext():
                while True:
                    waiters.watch.arm(channel, id(channel))
                    with contextlib.suppress(queue.Empty, queue.Full):
                        return attempt()
                    shown = shown or stack.enter_context(_native.Wait(operation, channel))
                    if is_nearly_ready():
                        poll = min(poll * 1.2, LONGEST_SLEEP / 8)
                        await waiters.sleep(poll)
                    else:
                        await waiters.sleep(LONGEST_SLEEP)
        except TimeoutError:
            if not limit.expired():
                raise
            if shown:
                shown.time_out()
    return attempt()


async def send(channel: Any, attempt: Any, obj: object, timeout: Any, is_nearly_ready: Any) -> Any:
    """The same for a sender, for which the channel keeps room between its tries."""
    tries = _native.Tries()
    try:
        return await retry(channel, "put", lambda: attempt(obj, tries), timeout, is_nearly_ready)
    finally:
        tries.give_up_turn(channel)
