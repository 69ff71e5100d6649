"""Every message to every reader. Its `publish` and `get` are native."""

import contextlib
from typing import Any, Literal, NoReturn

from .. import _imports, _native
from .base import Channel, Closing, Name
from .queue import Receiver, checked_bound


class Subscription(_native.Subscription, Receiver, Closing):
    """What `Topic.subscribe` returns: the receiving half of a `Queue`.

    It belongs to the process that made it, whose threads may share it. It ends when it is closed or
    collected, or when that process dies. A `for` loop takes messages until the topic is shut down
    and they have all been taken. A `with` block closes it.
    """

    _bound: dict[str, Any]
    _dropped_in_all = 0

    @property
    def maxsize(self) -> int:
        """The most messages that may wait for it; 0 is no limit."""
        return int(self._bound["maxsize"])

    @property
    def maxbytes(self) -> int:
        """The most bytes that those may come to; 0 is no limit."""
        return int(self._bound["maxbytes"])

    @property
    def dropped(self) -> int:
        """How many messages `overflow="drop_oldest"` has made it miss. Closing keeps the count."""
        return self._dropped_in_all if self._closed else self._dropped()

    def full(self) -> bool:
        """Return whether `maxsize` messages wait, or `maxbytes` bytes."""
        return 0 < self.maxsize <= self.qsize() or 0 < self.maxbytes <= self._backlog_bytes()

    def close(self) -> None:
        """End it, and free the messages that wait. What was received stays valid."""
        # A forked child cannot read its parent's count.
        with contextlib.suppress(ValueError):
            self._dropped_in_all = self.dropped
        self._unsubscribe()
        self._close(True)

    def __repr__(self) -> str:
        with contextlib.suppress(ValueError):
            if figures := self._figures():
                return f"<Subscription to topic {figures.id}: {self.qsize()} waiting>"
        return "<Subscription closed>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a subscription belongs to the process that made it, and cannot be pickled: "
            "send the Topic, and call subscribe() in the process that reads"
        )


class Topic(_native.Topic, Channel):
    """Gives every message to every subscriber, all in the same order, from any publishers.

    A message is copied once, however many read it. What a reader gets is its own, as from a
    `Store`: nobody else sees a write to a CPU tensor, and CUDA tensors are read-only. Children get
    the topic as they get a `Queue`, and `name` and `with` work the same.
    """

    __module__ = "tensorhop"

    def __init__(self, *, name: Name | None = None) -> None:
        self._bind_new(name)

    def subscribe(
        self,
        maxsize: int = 0,
        *,
        maxbytes: int = 0,
        overflow: Literal["block", "drop_oldest"] = "block",
    ) -> Subscription:
        """Return a `Subscription`, which gets every message that is published from now on.

        `maxsize` and `maxbytes` bound what may wait for it, as they do for a `Queue`. A full one
        holds `publish` back. With `overflow="drop_oldest"` it misses its oldest message instead,
        and counts that in `dropped`.
        """
        subscription = Subscription()
        subscription._bound = checked_bound(maxsize, maxbytes, overflow)
        subscription._subscribe(self, **subscription._bound)
        return subscription

    async def publish_async(self, obj: object, timeout: float | None = None) -> int:
        """Await room in every subscription, and publish. If that is cancelled, nobody got it."""
        aio = _imports.loaded("_channels.aio")
        # It polls too, since a subscriber's death wakes nobody.
        reached: int = await aio.send(self, self._try_publish, obj, timeout, lambda: True)
        return reached

    def _summary(self, depth: int, puts: int) -> str:
        return f"{self.subscribers} subscribers, {puts} published"
