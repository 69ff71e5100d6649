"""A manager whose connections are tensorhop's."""

import functools
from multiprocessing.connection import Connection
from typing import Any

from .. import _imports
from .._patch.registry import MANAGERS
from . import connection


class _Serializer(str):
    """The name of the connections to use. A process that unpickles it learns that name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _serializer, ()


def _serializer() -> _Serializer:
    name, managers = _Serializer("tensorhop"), _imports.import_safely(MANAGERS.module)
    managers.listener_client[name] = connection.Listener, connection.Client
    return name


def _lingering(client: Any, *args: Any, **kwargs: Any) -> Any:
    """A connection that closes only when it is dropped."""
    if isinstance(end := client(*args, **kwargs), Connection):
        vars(end)["close"] = lambda: None
    return end


def _finalize(
    process: Any, address: Any, authkey: Any, state: Any, _Client: Any, *args: Any, **kwargs: Any
) -> None:
    client = functools.partial(_lingering, _Client)
    standard = MANAGERS.original("BaseManager._finalize_manager")
    standard(process, address, authkey, state, client, *args, **kwargs)


def _patch(_managers: object) -> None:
    MANAGERS.apply({"BaseManager._finalize_manager": staticmethod(_finalize)})


def start(ctx: Any) -> Any:
    cls = _imports.import_safely(MANAGERS.module).SyncManager
    manager = cls(serializer=_serializer() if MANAGERS.fits() else "pickle", ctx=ctx)
    manager.start()
    return manager


# Not sooner, since that module brings OpenSSL along and adds work to every fork.
_imports.when_imported(MANAGERS.module, _patch)
