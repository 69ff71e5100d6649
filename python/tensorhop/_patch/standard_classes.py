"""What the stubs of `install` call. Importing this changes the standard classes themselves."""

from multiprocessing import connection as standard
from multiprocessing import reduction

from ..multiprocessing import _joblib, _processes, connection
from ..multiprocessing.context import BaseContext
from ..multiprocessing.pool._pipes import setup_queues
from .registry import PIPES, PROCESSES

__all__ = ["BaseContext", "_joblib", "connection", "setup_queues", "start"]

# What each spawned child takes along in its configuration.
CHILDREN_CONFIG: dict[str, object] = {}
PROCESSES.apply(
    {
        "BaseProcess.join": _processes.joining(PROCESSES.original("BaseProcess.join")),
        "BaseProcess.__reduce_ex__": _processes.reduce,
    }
)
start = _processes.starting(PROCESSES.original("BaseProcess.start"), CHILDREN_CONFIG)
# In place of its stub, unless the program has wrapped that.
if PROCESSES.is_standard("BaseProcess.start"):
    PROCESSES.wrap({"BaseProcess.start": lambda _: start})
_ours = {f"Connection.{name}": value for name, value in vars(connection.Connection).items()}
if PIPES.apply({at: _ours[at] for at in PIPES.changes if at in _ours and PIPES.is_standard(at)}):
    reduction.register(standard.Connection, connection.reduce)
