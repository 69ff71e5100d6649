"""Waiting in Python: for what wakes nobody, and where gevent must be able to patch the wait."""

import math
import select
import time
from collections.abc import Callable, Iterator
from typing import Any

# A peer that is killed between its change and its wake-up delays a waiter by this long.
LONGEST_SLEEP = 0.25


def is_readable(file: Any, seconds: float) -> bool:
    (poll := select.poll()).register(file, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def attempts(
    timeout: float | None, period: float, pause: Callable[[float], object] | None = None
) -> Iterator[None]:
    """Yield now, and again after each pause of at most `period`, until `timeout` has passed."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield
        if (left := deadline - time.monotonic()) <= 0:
            return
        (pause or time.sleep)(min(left, period))
