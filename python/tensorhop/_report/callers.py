"""The waits for a pool or an executor that happen in the standard library's own code."""

import functools
from typing import Any

from .. import _native
from .._patch.registry import TIMED_FUTURES, TIMED_JOIN, TIMED_SHUTDOWN
from .patching import wrap_when_imported


def _timing_the_waiter(standard: Any, futures: Any, *args: Any, **kwargs: Any) -> Any:
    waiter = standard(futures, *args, **kwargs)
    followers = (getattr(future, "_follower", None) for future in futures)
    if tracker := next((it for it in followers if isinstance(it, _native.Tracker)), None):
        waiter.event.wait = functools.partial(tracker.timed, waiter.event.wait)
    return waiter


def _timing_the_end(engine: str, standard: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tracker := getattr(self, engine, None), _native.Tracker):
        return tracker.timed(functools.partial(standard, self, *args, **kwargs))
    return standard(self, *args, **kwargs)


def watch() -> None:
    wrap_when_imported(TIMED_FUTURES, _timing_the_waiter)
    wrap_when_imported(TIMED_JOIN, functools.partial(_timing_the_end, "_inqueue"))
    wrap_when_imported(TIMED_SHUTDOWN, functools.partial(_timing_the_end, "_call_queue"))
