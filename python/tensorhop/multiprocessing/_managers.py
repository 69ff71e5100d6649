"""A manager whose connections are tensorhop's."""

from multiprocessing import managers
from typing import Any

from .._patch.registry import MANAGERS
from . import connection


class _Serializer(str):
    """The name of the connections to use. A process that unpickles it imports this module."""


_SERIALIZER = _Serializer("tensorhop")
if MANAGERS.fits():
    managers.listener_client[_SERIALIZER] = connection.Listener, connection.Client  # type: ignore[attr-defined]


def _lingering_client(address: Any, authkey: bytes) -> connection.Connection:
    """One that closes only when it is dropped.

    A server answers `shutdown` twice. If its client is quick enough to have closed in between, it
    formats a traceback for nobody, which takes as long as the rest of its exit.
    """
    end = connection.Client(address, authkey=authkey)
    vars(end)["close"] = lambda: None
    return end


def start(ctx: Any) -> Any:
    serializer = _SERIALIZER if MANAGERS.fits() else "pickle"
    manager: Any = managers.SyncManager(serializer=serializer, ctx=ctx)
    usual = manager._Client
    # `start` gives this one to its finalizer.
    manager._Client = _lingering_client if serializer is _SERIALIZER else usual
    manager.start()
    manager._Client = usual
    return manager
