"""A message for which the heap has no room stays in its sender, and the reader fetches it.

Anybody can connect to the sender's socket, or take its name once the sender has ended. So a parcel
has two secrets, which travel through the heap: the reader asks with one, and the sender answers
with the other.
"""

import contextlib
import functools
import os
import selectors
import socket
import threading
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _forks, _frameworks, _native
from .._channels.service.following import may_block
from .._errors import TensorhopError
from .._stats import stats

_SECRET_BYTES = 16
_RETRY_SECONDS = 0.01

# Those that wait for their readers, by the secret to ask with.
_parcels: dict[bytes, "Parcel"] = {}
# A forked child closes these. They are plain sockets, since gevent makes those cooperative.
_sockets: set[socket.socket] = set()


def _serve(listener: socket.socket) -> None:
    """It waits for all questions at once, so one who connects and is silent delays nobody."""
    (selector := selectors.PollSelector()).register(listener, selectors.EVENT_READ)
    pid = os.getpid()
    while True:
        for key, _ in selector.select():
            _forks.stay_in(pid)
            if (end := key.data) is not None:
                selector.unregister(end)
                _answer(end)
                continue
            try:
                _sockets.add(end := listener.accept()[0])
                selector.register(end, selectors.EVENT_READ, end)
            except OSError:  # No descriptor is free just now.
                time.sleep(_RETRY_SECONDS)


def _answer(end: socket.socket) -> None:
    # The reader may die at any point.
    with contextlib.suppress(OSError), end:
        end.settimeout(None)
        if parcel := _parcels.pop(end.recv(_SECRET_BYTES), None):
            parcel.hand_over(end)
    _sockets.discard(end)


@functools.cache
def _address() -> str:
    """It has no file, which would go at exit before the feeders are joined."""
    _watch_forks()
    _sockets.add(listener := socket.socket(socket.AF_UNIX))
    listener.bind(address := f"\0tensorhop-parcels/{os.urandom(_SECRET_BYTES).hex()}")
    listener.listen()
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    return address


def _forget() -> None:
    _address.cache_clear()
    _parcels.clear()
    while _sockets:
        _sockets.pop().close()


_watch_forks = _forks.in_children(_forget)


class Parcel:
    """Pickled, this arrives as an object that the receiver fetches from this process.

    The message has the only hold on one shared byte. So the heap shows when the message is gone,
    as it is if its reader was killed before it could fetch anything.
    """

    def __init__(self, obj: object) -> None:
        self.data, self.is_fetched = ForkingPickler.dumps(obj), threading.Event()
        self.address, self.size = _address(), len(self.data)
        self.question, self.answer = os.urandom(_SECRET_BYTES), os.urandom(_SECRET_BYTES)
        _parcels[self.question] = self

    def __reduce__(self) -> tuple[Any, ...]:
        byte, policy = (
            _native.empty((1,), (1, 8, 1), -1, 0, _frameworks.GENERIC),
            _native.SendPolicy.DEFAULT,
        )
        # A spent ticket holds nothing, and opens for as long as anybody has its tensor.
        self.ticket = _native.send(byte, _native.Anchor(), policy)
        _native.spend(self.ticket)
        return _fetch, (self.address, self.question, self.answer, self.size, byte)

    def hand_over(self, end: socket.socket) -> None:
        try:
            end.sendall(self.answer, socket.MSG_NOSIGNAL)
            end.sendall(self.data, socket.MSG_NOSIGNAL)
        finally:
            del self.data
            self.is_fetched.set()

    def wait(self, seconds: float) -> bool:
        """Whether it has been fetched, or never will be."""
        if self.is_fetched.wait(seconds):
            return True
        stats()  # This frees what the dead held.
        try:
            _native.receive(self.ticket)
        except TensorhopError:
            self.discard()
            return True
        return False

    def discard(self) -> None:
        _parcels.pop(self.question, None)


class SenderEndedError(ConnectionError):
    pass


def _read(end: socket.socket, size: int) -> bytearray:
    unread = memoryview(data := bytearray(size))
    while unread:
        if not (count := end.recv_into(unread)):
            raise ConnectionResetError
        unread = unread[count:]
    return data


def _fetch(address: str, question: bytes, answer: bytes, size: int, _byte: object) -> Any:
    _watch_forks()
    pid = os.getpid()
    _sockets.add(end := socket.socket(socket.AF_UNIX))
    try:
        end.settimeout(None)
        end.connect(address)
        end.sendall(question, socket.MSG_NOSIGNAL)
        if _read(end, _SECRET_BYTES) != answer:
            raise ConnectionRefusedError
        data = _read(end, size)
    except ConnectionError:
        raise SenderEndedError("the sender of this message ended before it was fetched") from None
    finally:
        if not may_block():
            _forks.stay_in(pid)
        end.close()
        _sockets.discard(end)
    return ForkingPickler.loads(data)
