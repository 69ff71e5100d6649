"""Keeping Python from warning, at a fork, about threads that are only tensorhop's.

Those are safe across a fork, and with `-W error` the warning would make the fork raise. Python
warns after the last fork handler has run, so the filter stays, and judges each warning as it comes.
"""

import os
import sys
import warnings
from typing import Any

from .. import _proc


def _are_ours() -> list[bool]:
    return [name.startswith(b"tensorhop-") for name in _proc.thread_names().values()]


class _OnlyOurThreads:
    """Stands in for a filter's regular expression."""

    pattern = "This process .* is multi-threaded, use of fork"

    def match(self, text: str) -> bool:
        if "is multi-threaded, use of fork" not in text:
            return False
        return _are_ours().count(False) == 1


_FILTER = "ignore", _OnlyOurThreads(), DeprecationWarning, None, 0


def _put_filter_first() -> None:
    filters: Any = warnings.filters
    if filters[:1] != [_FILTER] and _proc.has_other_threads() and any(_are_ours()):
        filters[:] = [_FILTER, *(other for other in filters if other is not _FILTER)]


def register() -> None:
    if sys.version_info >= (3, 12):
        os.register_at_fork(after_in_parent=_put_filter_first)
