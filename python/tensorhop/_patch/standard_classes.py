"""What the stubs of `install` call. Importing this changes the standard classes themselves."""

from multiprocessing import connection as standard
from multiprocessing import reduction
from typing import Any

from ..multiprocessing import _joblib, _processes, connection
from ..multiprocessing.context import BaseContext
from ..multiprocessing.pool._pipes import setup_queues
from .registry import PIPES, PROCESSES

__all__ = ["BaseContext", "_joblib", "connection", "setup_queues", "start"]

# What each child takes along in its configuration.
CHILDREN_CONFIG: dict[str, object] = {}
_start, _join = map(PROCESSES.original, ("BaseProcess.start", "BaseProcess.join"))


def start(self: Any) -> None:
    self._config.update(CHILDREN_CONFIG)
    _processes.start(self, _start)


def join(self: Any, timeout: float | None = None) -> None:
    _processes.join(self, _join, timeout)


PROCESSES.apply({"BaseProcess.join": join, "BaseProcess.__reduce_ex__": _processes.reduce})
_ours = {f"Connection.{name}": value for name, value in vars(connection.Connection).items()}
if PIPES.apply({at: _ours[at] for at in PIPES.changes if at in _ours and PIPES.is_standard(at)}):
    reduction.register(standard.Connection, connection.reduce)
