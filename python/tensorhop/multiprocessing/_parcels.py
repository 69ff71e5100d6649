"""A message for which the heap has no room stays in its sender, and the reader fetches it.

Anybody can connect to the sender's socket, or take its name once the sender has ended. So a parcel
has two secrets, which travel through the heap: the reader asks with one, and the sender answers
with the other.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _forks, _frameworks, _native
from .._errors import TensorhopError
from .._stats import stats

_SECRET_BYTES = 16
_RETRY_SECONDS = 0.01

# Those that wait for their readers, by the secret to ask with.
_parcels: dict[bytes, "Parcel"] = {}
# One, unless two threads needed the first at once.
_listeners: list[connection.Listener] = []


def _answer(end: Any) -> None:
    # The reader may die at any point.
    with contextlib.suppress(OSError, EOFError), end:
        if parcel := _parcels.pop(end.recv_bytes(_SECRET_BYTES), None):
            parcel.hand_over(end)


def _serve(listener: connection.Listener) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        try:
            _answer(listener.accept())
        except OSError:  # No descriptor is free just now.
            time.sleep(_RETRY_SECONDS)


@functools.cache
def _address() -> str:
    """It has no file, which would go at exit before the feeders are joined."""
    _watch_forks()
    address = f"\0tensorhop-parcels/{os.urandom(_SECRET_BYTES).hex()}"
    _listeners.append(listener := connection.Listener(address, backlog=128))
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    return address


def _forget() -> None:
    _address.cache_clear()
    _parcels.clear()
    while _listeners:
        _listeners.pop().close()


_watch_forks = _forks.in_children(_forget)


class Parcel:
    """Pickled, this arrives as an object that the receiver fetches from this process.

    The message has the only hold on one shared byte. So the heap shows when the message is gone,
    as it is if its reader was killed before it could fetch anything.
    """

    def __init__(self, obj: object) -> None:
        self.data, self.is_fetched = ForkingPickler.dumps(obj), threading.Event()
        self.address = _address()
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
        return _fetch, (self.address, self.question, self.answer, byte)

    def hand_over(self, end: Any) -> None:
        try:
            end.send_bytes(self.answer)
            end.send_bytes(self.data)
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
            _parcels.pop(self.question, None)
            return True
        return False


def _fetch(address: str, question: bytes, answer: bytes, _byte: object) -> Any:
    with connection.Client(address) as end:
        end.send_bytes(question)
        if end.recv_bytes(_SECRET_BYTES) != answer:
            raise ConnectionRefusedError("the sender of this message ended before it was fetched")
        return ForkingPickler.loads(end.recv_bytes())
