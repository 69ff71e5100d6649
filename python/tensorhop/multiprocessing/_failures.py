"""The exceptions of `spawn`. They are the very classes that `torch.multiprocessing` has.

An `except` clause of either module must catch what the other raises, and programs bind the names
as they import. So the module that is imported second takes the classes of the first.
"""

import functools
import operator
import sys
from typing import Any

from .. import _imports
from .._patch.registry import SPAWN_ERRORS

_NAMES = SPAWN_ERRORS.replaces


class ProcessException(Exception):
    """One process of a group failed."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.error_pid = msg, error_index, error_pid
        self.pid = error_pid

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.error_index, self.error_pid)


class ProcessRaisedException(ProcessException):
    """Its function raised. The message has the traceback."""


class ProcessExitedException(ProcessException):
    """It was killed by a signal, or exited with a code other than 0."""

    def __init__(
        self,
        msg: str,
        error_index: int,
        error_pid: int,
        exit_code: int,
        signal_name: str | None = None,
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name

    def __reduce__(self) -> tuple[Any, ...]:
        cls, arguments = super().__reduce__()
        return cls, (*arguments, self.exit_code, self.signal_name)


def _take_from(original: Any) -> None:
    globals().update({name: getattr(original, name) for name in _NAMES})
    # Our classes have both names. An older PyTorch has only `pid`, and a newer one the other.
    is_older = "pid" in vars(original.ProcessException("", 0, 0))
    present, lacking = ("pid", "error_pid") if is_older else ("error_pid", "pid")
    alias = functools.cached_property(operator.attrgetter(present))
    alias.__set_name__(original.ProcessException, lacking)
    SPAWN_ERRORS.apply({f"ProcessException.{lacking}": alias})


def _give_to(_original: object) -> None:
    SPAWN_ERRORS.apply({name: globals()[name] for name in _NAMES})


if not _imports.is_imported(SPAWN_ERRORS.module):
    for _name in _NAMES:
        globals()[_name].__module__ = f"{__package__}.spawn"
    _imports.when_imported(SPAWN_ERRORS.module, _give_to)
elif SPAWN_ERRORS.fits():
    _take_from(sys.modules[SPAWN_ERRORS.module])
