"""A finalizer that leaves the program's exit handlers in their order."""

import sys
import weakref
from collections.abc import Callable
from typing import Any


class OnDrop(weakref.finalize):  # type: ignore[type-arg]
    """Calls a function when an object is collected, and not at exit.

    The first `weakref.finalize` registers the exit handler that runs them all. So one of ours would
    have the program's own, such as a temporary folder's, run later than they do without tensorhop.
    """

    __slots__ = ()
    _registered_with_atexit = True
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, obj: object, function: Callable[..., Any], *args: object) -> None:
        super().__init__(obj, function, *args)
        self.atexit = False

    def __call__(self, _reference: object = None) -> None:
        # By then the function's module may have been cleared.
        if not self._is_finalizing():
            super().__call__()
