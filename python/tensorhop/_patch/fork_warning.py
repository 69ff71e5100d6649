"""Keeping Python from warning, at a fork, about threads that are only tensorhop's.

Those are safe across a fork, and with `-W error` the warning would make the fork raise. Python 3.12
warns before the parent's last fork handlers, and later ones after them. So the filter stays, and
judges each warning as it comes.
"""

import _thread
import functools
import os
import sys
import warnings
from typing import Any

from .. import _native, _proc


class _OnlyOurThreads:
    """Stands in for a filter's regular expression."""

    pattern = "This process .* is multi-threaded, use of fork"

    def match(self, text: str) -> bool:
        # The first thread is the program's too.
        if "is multi-threaded, use of fork" not in text or _thread.get_native_id() != os.getpid():
            return False
        return sum(not it.startswith(b"tensorhop-") for it in _proc.thread_names().values()) == 1


_FILTER = "ignore", _OnlyOurThreads(), DeprecationWarning, None, 0


def _put_filter_first() -> None:
    filters: Any = warnings.filters
    if filters[:1] != [_FILTER]:
        filters[:] = [_FILTER, *(other for other in filters if other is not _FILTER)]


def register() -> None:
    if sys.version_info >= (3, 12):
        handler = functools.partial(_native.call_if_own_threads, _put_filter_first)
        os.register_at_fork(before=handler, after_in_parent=handler)
