"""What the stubs of `tensorhop.install()` call. Importing this completes the installation."""

from multiprocessing import connection as standard
from multiprocessing import process, reduction
from typing import Any

from .._patch.install import install
from .._patch.registry import is_standard, original, replace
from . import _processes, connection
from .connection import Connection
from .context import BaseContext

__all__ = ["BaseContext", "Connection", "Process", "connection"]

_start, _join = (original(process.BaseProcess, name) for name in ("start", "join"))


class _Installer:
    """Installs tensorhop in a child that ignores `PYTHONPATH`, or has been given another."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


class Process:
    def start(self: Any) -> None:
        self._config["tensorhop_installer"] = _Installer()
        _processes.start(self, _start)

    def join(self: Any, timeout: float | None = None) -> None:
        _processes.join(self, _join, timeout)


replace(process.BaseProcess, "join", Process.join)
replace(process.BaseProcess, "__reduce_ex__", _processes.reduce)
# The class itself is changed, since other libraries' picklers know a connection by its exact type.
for _name in (
    *("send", "recv", "_send_bytes", "_recv_bytes", "_poll", "close", "__getstate__"),
    *("_anchor", "_code", "_unread"),
):
    if is_standard(standard.Connection, _name):
        replace(standard.Connection, _name, vars(Connection)[_name])
reduction.register(standard.Connection, connection.reduce)
