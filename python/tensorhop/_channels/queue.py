"""The queue. Its `put` and `get` are native."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

from .. import _imports, _native
from .._errors import ShutDown
from .base import Channel, Name, checked_maxbytes, checked_maxsize


def checked_bound(maxsize: int, maxbytes: int, overflow: str) -> dict[str, Any]:
    if overflow not in ("block", "drop_oldest"):
        raise ValueError(f"overflow is {overflow!r}: give 'block' or 'drop_oldest'")
    return {
        "maxsize": checked_maxsize(maxsize),
        "maxbytes": checked_maxbytes(maxbytes),
        "drop_oldest": overflow == "drop_oldest",
    }


def _queue_options(
    maxsize: int = 0, maxbytes: int = 0, overflow: str = "block", pin_memory: bool = False
) -> dict[str, Any]:
    return checked_bound(maxsize, maxbytes, overflow) | {"pin_memory": bool(pin_memory)}


# A subclass may have a `maxsize` of its own.
native_maxsize: Callable[[_native.Queue], int] = vars(_native.Queue)["maxsize"].__get__


class BaseQueue(_native.Queue):
    """What `tensorhop.Queue` has in common with the queues of the drop-in."""

    def full(self) -> bool:
        """Return whether the queue has `maxsize` messages."""
        return 0 < native_maxsize(self) <= self.qsize()

    def join_thread(self) -> None:
        """Do nothing: there is no feeder thread to wait for."""

    def cancel_join_thread(self) -> None:
        """Do nothing: there is no feeder thread to wait for."""

    def __class_getitem__(cls, item: object) -> Any:
        return cls


class Receiver:
    """The ways to receive that a queue and a subscription build on their native ones."""

    def empty(self: Any) -> bool:
        """Return whether no message waits."""
        return bool(self.qsize() == 0)

    def __iter__(self: Any) -> Iterator[Any]:
        try:
            while True:
                yield self.get()
        except ShutDown:
            return

    async def get_async(self: Any, timeout: float | None = None) -> Any:
        """Await the oldest message. Cancelling loses none."""
        aio = _imports.loaded("_channels.aio")
        return await aio.retry(self, "get", self.get_nowait, timeout, lambda: not self.empty())

    async def get_many_async(self: Any, max_items: int, timeout: float | None = None) -> list[Any]:
        """Await one message, then take those that are ready, up to `max_items`."""
        aio = _imports.loaded("_channels.aio")
        attempt = functools.partial(self.get_many, max_items, 0)
        items: list[Any] = await aio.retry(self, "get", attempt, timeout, lambda: not self.empty())
        return items


class Queue(BaseQueue, Receiver, Channel):
    """A queue between any number of threads and processes, with `multiprocessing.Queue`'s methods.

    A shared tensor travels by reference; any other is copied once, at `put`, and arrives as the
    type that was sent. Children get the queue by `fork` or as an argument of `Process`.

    `maxsize` is the most messages that it holds, and `maxbytes` the most that they may come to. 0
    is no limit. A message counts for the bytes of its tensors, on the host or a GPU and shared or
    not, or for its other contents if those are more. An empty queue takes a message of any size.

    `name` lets this user's other programs `open` it, for as long as this object lives. A name with
    a "/" is the path of a socket file. One that is in use raises `FileExistsError`.

    With `overflow="drop_oldest"`, a `put` on a full queue drops the oldest message, and counts it
    in `dropped`. With `pin_memory`, copied CPU tensors arrive pinned.

    A `for` loop takes messages until the queue is shut down and empty. A `with` block closes it.
    """

    __module__ = "tensorhop"
    _settings_for = staticmethod(_queue_options)

    def __init__(
        self,
        maxsize: int = 0,
        *,
        maxbytes: int = 0,
        name: Name | None = None,
        overflow: Literal["block", "drop_oldest"] = "block",
        pin_memory: bool = False,
    ) -> None:
        self._bind_new(name, maxsize, maxbytes, overflow, pin_memory)

    @property
    def maxbytes(self) -> int:
        """The most bytes that its messages may come to; 0 is no limit."""
        return self._maxbytes()

    def full(self) -> bool:
        """Return whether the queue has `maxsize` messages, or `maxbytes` bytes."""
        queued, maxbytes = self._bytes(), self._maxbytes()
        return 0 < maxbytes <= queued or super().full()

    def _summary(self, depth: int, puts: int) -> str:
        limit = f" of {maxsize}" if (maxsize := native_maxsize(self)) else ""
        queued, maxbytes = self._bytes(), self._maxbytes()
        size = f", {queued:,} of {maxbytes:,} bytes" if maxbytes else ""
        return f"{depth}{limit} waiting{size}"

    def shutdown(self, immediate: bool = False) -> None:
        """End the stream for every process.

        Waiters wake, `put` raises `ShutDown`, and so does `get` once the queue is empty. With
        `immediate`, the messages in it are dropped first.
        """
        self._shutdown(bool(immediate))

    async def put_async(self, obj: object, timeout: float | None = None) -> None:
        """Await room for `obj`, and send it. If that is cancelled, nothing was sent."""
        aio = _imports.loaded("_channels.aio")
        await aio.send(self, self._try_put, obj, timeout, lambda: not self.full())
