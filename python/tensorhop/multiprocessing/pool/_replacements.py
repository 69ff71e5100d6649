"""Starting a worker in place of a dead one.

That can fail, as on a full heap or with no descriptor left. The standard pool's thread would end
with the error, and the pool would hang. So such a worker is made to look as if it ended at once.
"""

import time
from typing import Any

_PAUSE_SECONDS = 0.25


class NeverStarted:
    """Stands in for the `Popen` of a process whose `start` raised."""

    pid = None

    def __init__(self, error: Exception) -> None:
        self.reason = repr(error)

    def poll(self, *_: object) -> int:
        return 1

    wait = poll


def excuse_failure_to_start(process: Any, ready: int, failure: Exception | None) -> None:
    """`ready` is a descriptor that is always readable, as an ended process's sentinel is.

    `failure` is what has gone wrong already, if anything has.
    """

    def start() -> None:
        del process.start
        try:
            if failure is not None:
                raise failure
            process.start()
        except Exception as error:  # noqa: BLE001 - the waiting tasks get it, if it lasts
            time.sleep(_PAUSE_SECONDS)
            process._popen, process._sentinel = NeverStarted(error), ready

    process.start = start
