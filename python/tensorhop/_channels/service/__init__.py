"""Request and reply. A blocking call is native."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import _imports, _native
from ..base import LARGEST_COUNT, Channel, Name, checked_maxsize

if TYPE_CHECKING:
    from concurrent.futures import Future


def _service_options(maxsize: int = 0, retries: int = 0) -> dict[str, Any]:
    if operator.index(retries) < 0:
        raise ValueError(f"retries is {retries}: give 0 or more")
    return {"maxsize": checked_maxsize(maxsize), "retries": min(retries, LARGEST_COUNT)}


class Service(_native.Service, Channel):
    """Request and reply, between any number of callers and servers, which may start in any order.

    Requests and replies travel as the messages of a `Queue` do. Each call ends exactly once: in its
    reply, in its handler's exception, or in `TimeoutError`, `ShutDown` or `WorkerDiedError`. One
    that was cancelled or has timed out, or whose caller has died, is not started.

    `maxsize` is the most calls that wait for a server; 0 is no limit. With `retries`, a call whose
    server dies goes to another that many times, so its handler may run more than once.

    Children get a service as they get a `Queue`, and `name` and `with` work the same.
    """

    __module__ = "tensorhop"
    _settings_for = staticmethod(_service_options)

    def __init__(self, maxsize: int = 0, *, name: Name | None = None, retries: int = 0) -> None:
        self._bind_new(name, maxsize, retries)

    async def call_async(self, obj: object, timeout: float | None = None) -> Any:
        """Await what `call` gives. Cancelling frees the request, or its reply if it has started."""
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds, or None")
        return await _imports.loaded("_channels.service.client").call_async(self, obj, timeout)

    def submit(self, obj: object, timeout: float | None = None) -> "Future[Any]":
        """Send `obj` once there is room, and return a future of what `call` gives.

        The future can be cancelled until a server starts the call. Its callbacks run on a thread
        that all of this process's futures from the service share.
        """
        future: Future[Any] = _imports.loaded("_channels.service.client").submit(self, obj, timeout)
        return future

    def serve(
        self,
        handler: Callable[[Any], Any],
        *,
        max_batch: int | None = None,
        max_wait: float = 0.0,
    ) -> None:
        """Answer calls with `handler(obj)`, until the service is shut down and has none left.

        With `max_batch`, the handler gets a list of up to that many requests, and returns a reply
        for each. The first of a batch waits for at most `max_wait` seconds for more.

        A handler's `Exception` goes to its callers. Any other, such as `KeyboardInterrupt`, ends
        `serve` and counts as this server's death. A coroutine function runs on a loop of its own.
        """
        if not callable(handler):
            raise TypeError(f"the handler is {handler!r}: give a function")
        if max_batch is not None and operator.index(max_batch) < 1:
            raise ValueError(f"max_batch is {max_batch}: give 1 or more, or None for no batching")
        if not max_wait >= 0:
            raise ValueError(f"max_wait is {max_wait}: give a number of seconds, from 0")
        if max_wait and max_batch is None:
            raise ValueError("max_wait is the wait for a fuller batch: give max_batch too")
        _imports.loaded("_channels.service.server").serve(
            self, handler, max_batch and min(max_batch, LARGEST_COUNT), max_wait
        )

    def shutdown(self, immediate: bool = False) -> None:
        """Refuse new calls, for every process. Servers answer those that wait, and then return.

        A waiting call raises `ShutDown` if there is no server for a second, or with `immediate` at
        once.
        """
        self._shutdown(bool(immediate))

    def _summary(self, depth: int, puts: int) -> str:
        return f"{self.servers} serving, {depth} waiting"
