"""Keeping Python from warning, at a fork, about threads that are only tensorhop's.

Those are safe across a fork, and with `-W error` the warning would make the fork raise. Python
warns after the last fork handler has run, so the filter stays, and judges each warning as it comes.
"""

import contextlib
import os
import sys
import warnings
from typing import Any

_OURS = b"tensorhop-"


def _names_of_threads() -> list[bytes]:
    names = []
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as file:
                names.append(file.read())
    return names


class _OnlyOurThreads:
    """Stands in for a filter's regular expression."""

    pattern = "This process .* is multi-threaded, use of fork"

    def match(self, text: str) -> bool:
        if "is multi-threaded, use of fork" not in text:
            return False
        return sum(not name.startswith(_OURS) for name in _names_of_threads()) == 1


_FILTER = "ignore", _OnlyOurThreads(), DeprecationWarning, None, 0


def _put_filter_first() -> None:
    filters: Any = warnings.filters
    if filters[:1] != [_FILTER] and any(name.startswith(_OURS) for name in _names_of_threads()):
        filters[:] = [_FILTER, *(other for other in filters if other is not _FILTER)]


def register() -> None:
    if sys.version_info >= (3, 12):
        os.register_at_fork(after_in_parent=_put_filter_first)
