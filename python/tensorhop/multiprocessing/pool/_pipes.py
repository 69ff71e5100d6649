"""The standard `Pool` class, and its subclasses, on a context that makes tensorhop's queues."""

from multiprocessing import queues as standard
from multiprocessing.connection import Connection
from typing import Any

from ..._patch.registry import PIPES, POOLS
from ..._pickle import by_value
from ..._waiting import LONGEST_SLEEP
from .. import connection, queues


class PipeQueue(standard.SimpleQueue[Any]):
    """The standard pool needs a real pipe.

    A full one holds `imap` back, a closed one ends the workers, and `terminate` locks the other
    readers out while it empties it.
    """

    def __init__(self, *, ctx: Any) -> None:
        self._reader, self._writer = connection.pipe_for(ctx, duplex=False)
        self._rlock, self._wlock, self._poll = ctx.Lock(), ctx.Lock(), self._reader.poll

    def put(self, obj: object) -> None:
        connection.send_under(self._writer, obj, self._wlock)

    def get(self) -> Any:
        return connection.recv_under(self._reader, self._rlock)


def setup_queues(self: Any) -> None:
    POOLS.original("Pool._setup_queues")(self)
    if type(self._inqueue) is queues.SimpleQueue:
        cls: Any = PipeQueue if PIPES.fits() else standard.SimpleQueue
        self._inqueue, self._outqueue = cls(ctx=self._ctx), cls(ctx=self._ctx)
        if cls is PipeQueue:
            self._inqueue._writer._by_value = by_value.for_tasks(self._ctx)
        self._quick_put, self._quick_get = self._inqueue._writer.send, self._outqueue._reader.recv


def _wait_for_updates(sentinels: list[Any], change_notifier: Any, timeout: Any = None) -> None:
    """The thread that replaces workers also waits on the results' pipe, which it never reads. So it
    spins, and takes the GIL from the thread that does. A timer finds the same workers."""
    if type(change_notifier) is queues.SimpleQueue:
        sentinels = [it for it in sentinels if not isinstance(it, Connection)]
        timeout = LONGEST_SLEEP if timeout is None else timeout
    POOLS.original("Pool._wait_for_updates")(sentinels, change_notifier, timeout)


if POOLS.is_standard("Pool._setup_queues"):
    POOLS.wrap({"Pool._setup_queues": lambda _: setup_queues})
if POOLS.is_standard("Pool._wait_for_updates"):
    POOLS.apply({"Pool._wait_for_updates": staticmethod(_wait_for_updates)})
