"""Messages for a transport that carries bytes: a pipe, or the start of a spawned child.

Each is an ordinary pickle that any Python can load, unless it has tickets for shared tensors. A
large one can also go through the heap in pieces. Its buffers are then used where they arrive.
"""

import pickle
import sys
from typing import Any

from .. import _frameworks, _native
from .._native import SendPolicy, View
from .._pickle import _pieces, by_value, tickets

# What stands for the opcode and the length that come before a buffer, if it is out of band.
_WRITABLE, _READ_ONLY = pickle.NEXT_BUFFER, pickle.NEXT_BUFFER + pickle.READONLY_BUFFER


class Message(list[Any]):
    """The pieces of a pickle, for a pipe with this `anchor`. The rest is made on demand."""

    write = list.append
    anchor: _native.Anchor | None = None
    _issuer: tickets.Issuer | None = None
    # The buffers that travel by reference.
    shared: tuple[View, ...] | list[View] = ()

    @property
    def issuer(self) -> tickets.Issuer:
        self._issuer = self._issuer or tickets.Issuer(self.anchor)
        return self._issuer

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if _native.is_shared_buffer(row := buffer.raw(), SendPolicy.DROP_IN):
            vars(self).setdefault("shared", []).append(View.of_bytes(row))
            return False
        return True

    def dump(self, obj: object, code: int) -> None:
        """`code` says which functions and classes go by value."""
        pickler = _Pickler(self, 5, True, self.is_in_band)
        pickler.message = self
        if code:
            pickler.send_code(code)
        pickler.dump(obj)
        if self.shared:
            inner = Call(_pieces.load, [b"".join(flat(self))], vars(self).pop("shared"))
            self.clear()
            self.dump(inner, 0)


class _Pickler(by_value.Pickler):
    message: Message
    reducer_override = by_value.sieve(reduces_arrays=True)

    def reduce(self, obj: Any) -> Any:
        if adapter := _frameworks.for_object(obj):
            reduced = self.message.issuer.reduce(adapter, obj)
            if reduced is not NotImplemented:
                return reduced
        cls = type(obj)
        if reducer := by_value.REDUCERS.get(cls):
            return reducer(obj)
        if adapter and cls is getattr(sys.modules.get("numpy"), "ndarray", None):
            return NotImplemented if _frameworks.has_own_reducer(cls) else _reduce_array(obj)
        return self.reduce_code(obj)


def _reduce_array(array: Any) -> Any:
    """An array arrives as it does with the default protocol: writable, and dense."""
    if array.nbytes < _pieces.LARGE or array.dtype.hasobject:
        return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    # `flags.writeable` is true, and warns, for a broadcast array whose buffer is read-only.
    is_ready = array.flags.forc and not array.__array_interface__["data"][1]
    return (array if is_ready else array.copy("A")).__reduce_ex__(5)


class Call:
    """Pickled, this arrives as the result of a call."""

    def __init__(self, function: Any, *args: object) -> None:
        self.reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def flat(pieces: list[Any]) -> list[Any]:
    """The same pieces, each as a row of bytes."""
    return [piece.raw() if type(piece) is pickle.PickleBuffer else piece for piece in pieces]


def _heading(buffer: memoryview) -> bytes:
    """What a pickler writes before a buffer that is in band."""
    size = buffer.nbytes
    if not buffer.readonly:
        return pickle.BYTEARRAY8 + size.to_bytes(8, "little")
    if size < 1 << 32:
        return pickle.BINBYTES + size.to_bytes(4, "little")
    return pickle.BINBYTES8 + size.to_bytes(8, "little")


def for_heap(pieces: list[Any]) -> list[tuple[View | bytes, int, bytes]]:
    """Each piece, and for a buffer, the length of its heading and what can replace that."""
    message, previous = [], b""
    for piece, row in zip(pieces, flat(pieces), strict=True):
        cut, opcodes = 0, b""
        if row is not piece and previous.endswith(heading := _heading(row)):
            cut, opcodes = len(heading), _READ_ONLY if row.readonly else _WRITABLE
        is_short = type(row) is bytes and len(row) < _pieces.LARGE
        message.append((row if is_short else View.of_bytes(row), cut, opcodes))
        previous = piece if type(piece) is bytes else b""
    return message


def load_from_heap(message: list[tuple[memoryview | bytes, int, bytes]]) -> Any:
    """Unpickle what `for_heap` gave, once it has arrived."""
    pieces: list[Any] = []
    buffers = []
    for piece, cut, opcodes in message:
        if cut:
            pieces[-1] = bytes(pieces[-1][:-cut]) + opcodes
            buffers.append(piece)
        else:
            pieces.append(piece)
    return _pieces.load(pieces, buffers)
