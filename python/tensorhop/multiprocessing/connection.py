"""Pipes whose large messages go through the heap, and whose tensors outlive their sender."""

import io
import os
import pickle
import select
import socket
from collections.abc import Iterable
from multiprocessing import connection, reduction
from typing import Any

from .. import _native
from .._patch import own_pickling
from .._patch.registry import PIPES
from .._patch.standing_aside import heap_serves
from .._pickle import by_value, spawning, tickets
from .._waiting import is_readable
from . import _standard

__all__ = ["Client", "Listener", "Pipe", "wait"]
__getattr__ = _standard.fallback("multiprocessing.connection")

_Standard: Any = connection.Connection
_send, _recv, _send_bytes, _recv_bytes, _close = (
    PIPES.original(f"Connection.{name}")
    for name in ("send", "recv", "_send_bytes", "_recv_bytes", "close")
)
_wait = PIPES.original("wait")


class Connection(connection.Connection):
    """An end of a pipe. Tensors in the pipe last until they are read, or every end is closed."""

    # `install` copies all of this to the standard class, so nothing here may call `super()`.
    _handle: Any
    _readable: bool
    _writable: bool
    _check_closed: Any
    _anchor: _native.Anchor | None = None
    _by_value = by_value.NOTHING
    # A message that could not be opened for now, and the process that read it from the pipe.
    _unread: tuple[Any, int] | None = None

    def send(self, obj: object) -> None:
        if not (self._handle is not None and self._writable and _is_usual(self)):
            return _send(self, obj)  # type: ignore[no-any-return]
        if not _native.write_small(self._handle, obj):
            send_under(self, obj, None)

    def recv(self) -> Any:
        """Return the next object. After a transient error, it is the next again."""
        if not (self._handle is not None and self._readable and _is_usual(self)):
            return _recv(self)
        message = _native.read_message(self._handle, None) if self._unread is None else _take(self)
        return _open(self, message)

    def _send_bytes(self, buf: Any) -> None:
        if has_usual_bytes(self):
            return _native.write_bytes(self._handle, buf)
        with _native.Wait(_native.Operation.SEND, self._handle):
            _send_bytes(self, buf)

    def _recv_bytes(self, maxsize: int | None = None) -> Any:
        if not has_usual_bytes(self):
            return _recv_bytes(self, maxsize)
        if (message := _take(self, maxsize)) is None:
            return None
        file = io.BytesIO(message if type(message) is bytes else b"".join(message.in_band))
        file.seek(0, os.SEEK_END)
        return file

    def _poll(self, timeout: float | None) -> bool:
        if is_readable(self._handle, 0):
            return True
        return (timeout != 0 or self._unread is not None) and bool(wait([self], timeout))

    def close(self) -> None:
        self._anchor = self._unread = None
        _close(self)

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle copies the descriptor's number, which is of use to a forked child."""
        return {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}


_OURS = (Connection, _Standard)
_USUAL = {
    getattr(cls, name, None)
    for cls in _OURS
    for name in ("_send_bytes", "_recv_bytes", "_send", "_recv")
    if PIPES.is_standard(f"Connection.{name}") or (cls is Connection and name in vars(cls))
}
_NOT_PICKLED = ("_anchor", "_unread", "_by_value")


def has_usual_bytes(end: Any) -> bool:
    """False if the program has a subclass, or has replaced how a connection reads or writes."""
    return (
        type(end) in _OURS
        and _Standard._send_bytes in _USUAL
        and _Standard._recv_bytes in _USUAL
        and _Standard._send in _USUAL
        and _Standard._recv in _USUAL
    )


def _is_usual(end: Connection) -> bool:
    """Whether the standard `send` and `recv` would call nothing of the program's own."""
    is_usual = has_usual_bytes(end) and own_pickling.is_usual_in(connection)
    return is_usual and (end._anchor is not None or heap_serves())


def send_under(end: Connection, obj: object, lock: Any) -> None:
    """Pickle `obj`, and write it while holding `lock`, if there is one."""
    output = tickets.TicketOutput(end._anchor)
    try:
        output.dump_whole(obj, end._by_value)
        if lock is None:
            return _native.write_pickle(end._handle, output, end._anchor)
        with lock:
            end._check_closed()
            _native.write_pickle(end._handle, output, end._anchor)
    except BaseException:
        output.cancel()
        raise


def recv_under(end: Connection, lock: Any) -> Any:
    """Read a message while holding `lock`, and unpickle it."""
    with lock:
        end._check_closed()
        message = _take(end)
    return _open(end, message)


def _has_unread(end: object) -> bool:
    unread = getattr(end, "_unread", None) if type(end) in _OURS else None
    return unread is not None and unread[1] == os.getpid()


def _take(end: Connection, maxsize: int | None = None) -> Any:
    if end._unread is not None and _has_unread(end):
        return vars(end).pop("_unread")[0]
    return _native.read_message(end._handle, maxsize)


def _open(end: Connection, message: Any) -> Any:
    if (obj := _native.load_small(message)) is not message:
        return obj
    try:
        return tickets.load(pickle.loads if type(message) is bytes else tickets.unpickle, message)
    except BaseException as error:
        if tickets.is_transient(error):
            end._unread = message, os.getpid()
        raise


def _ready_now(objects: list[Any]) -> list[Any] | None:
    """Without the cost of a selector. None where that would raise."""
    by_fd, poll = {}, select.poll()
    try:
        for obj in objects:
            by_fd[fd := obj if type(obj) is int else obj.fileno()] = obj
            poll.register(fd, select.POLLIN)
    except Exception:  # noqa: BLE001 - the standard one raises it in its own words
        return None
    return [by_fd[fd] for fd, _ in poll.poll(0)] if len(by_fd) == len(objects) else None


def wait(object_list: Iterable[Any], timeout: float | None = None) -> list[Any]:
    """Wait until some of the objects are ready, and return those, as the standard one does."""
    objects = list(object_list)
    if unread := list(filter(_has_unread, objects)):
        return unread + [obj for obj in _wait(objects, 0) if obj not in unread]
    if at_once := _ready_now(objects):
        return at_once
    if timeout is not None and timeout <= 0:
        return _wait(objects, timeout) if at_once is None else at_once
    fd = objects[0]._handle if len(objects) == 1 and type(objects[0]) in _OURS else None
    operation = _native.Operation.SELECT if fd is None else _native.Operation.RECV
    with _native.Wait(operation, len(objects) if fd is None else fd) as shown:
        ready: list[Any] = _wait(objects, timeout)
        if not ready:
            shown.time_out()
    return ready


def _adopt(
    end: Any, anchor: _native.Anchor | None = None, wanted: _native.ByValue = by_value.NOTHING
) -> Connection:
    # After `install` the standard class will do, and other libraries' picklers know only that one.
    if type(end) is _Standard and not hasattr(_Standard, "_anchor") and PIPES.fits():
        end.__class__ = Connection
    end._anchor, end._by_value = anchor, wanted
    adopted: Connection = end
    return adopted


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Return the two ends of a pipe."""
    return pipe_for(None, duplex)


def _is_pipe_standard() -> bool:
    """False if the program has replaced a part of it, as gevent does to make it non-blocking."""
    return (
        getattr(connection.Pipe, "__globals__", None) is vars(connection)
        and getattr(socket.socketpair, "__globals__", None) is vars(socket)
        and socket.socket.__module__ == "socket"
        and connection.Connection is _Standard
    )


def pipe_for(ctx: object, duplex: bool) -> tuple[Connection, Connection]:
    anchor, wanted = _native.Anchor() if heap_serves() else None, by_value.for_messages(ctx)
    # The standard one spends half of its time on socket objects, which it then throws away.
    if duplex and _is_pipe_standard():
        first, second = map(_Standard, _native.socket_pair())
    else:
        first, second = connection.Pipe(duplex)
    return _adopt(first, anchor, wanted), _adopt(second, anchor, wanted)


class Listener(connection.Listener):
    """The standard one. Within a family of processes, large messages go through the heap."""

    def accept(self) -> Connection:
        return _adopt(super().accept())


def Client(address: Any, family: str | None = None, authkey: bytes | None = None) -> Connection:
    """Return a connection to the address of a `Listener`."""
    return _adopt(connection.Client(address, family, authkey))


def reduce(end: Connection) -> tuple[Any, ...]:
    rebuild, arguments = connection.reduce_connection(end)  # type: ignore[attr-defined]
    if end._anchor is None:
        return rebuild, arguments
    return _rebuild, (rebuild, arguments, spawning.Ticketed(end._anchor))


def _rebuild(rebuild: Any, arguments: tuple[Any, ...], anchor: _native.Anchor) -> Connection:
    return _adopt(rebuild(*arguments), anchor)


reduction.register(Connection, reduce)
