"""A queue for the standard library's pool, when that is given one of tensorhop's contexts."""

from multiprocessing import queues
from typing import Any

from .._pickle import by_value
from . import connection


class PipeQueue(queues.SimpleQueue[Any]):
    """The standard pool needs a real pipe.

    A full one holds `imap` back, a closed one ends the workers, and `terminate` locks the other
    readers out while it empties it.
    """

    def __init__(self, *, ctx: Any, is_for_tasks: bool) -> None:
        self._reader, self._writer = connection.pipe_for(ctx, duplex=False)
        self._writer._code |= by_value.UNNAMED if is_for_tasks else 0
        self._rlock, self._wlock, self._poll = ctx.Lock(), ctx.Lock(), self._reader.poll

    def put(self, obj: object) -> None:
        connection.send_under(self._writer, obj, self._wlock)

    def get(self) -> Any:
        return connection.recv_under(self._reader, self._rlock)
