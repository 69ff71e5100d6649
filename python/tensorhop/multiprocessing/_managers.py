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


def start(ctx: Any) -> managers.SyncManager:
    manager = managers.SyncManager(serializer=_SERIALIZER if MANAGERS.fits() else "pickle", ctx=ctx)
    manager.start()
    return manager
