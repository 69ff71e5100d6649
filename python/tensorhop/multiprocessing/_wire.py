"""Large messages of a pipe, in the standard library's format.

That is a length, and then the bytes. A pickle that is larger than the pipe starts with a string
that unpickling throws away, and that holds a ticket. A reader with the same heap redeems it, and
gets the whole message there. Any other gets the rest through the pipe: see `link/handoff.rs`.
"""

import pickle
from typing import Any

from .._native import Handoff, read_on, write_rows
from .._pickle._pieces import LARGE
from . import _flat_pickle

_TICKET_BYTES = 24
_MARK = b"tensorhop"
_BEFORE_TICKET = (
    pickle.PROTO + bytes([5]) + pickle.SHORT_BINBYTES + bytes([len(_MARK) + _TICKET_BYTES]) + _MARK
)
_START_BYTES = len(_BEFORE_TICKET) + _TICKET_BYTES + len(pickle.POP)


class Claimed:
    """A message that came through the heap."""

    def __init__(self, start: bytes, pieces: list[Any]) -> None:
        self.start, self.pieces = start, pieces

    def __bytes__(self) -> bytes:
        return b"".join([self.start, *(piece for piece, _, _ in self.pieces)])


def write(fd: int, message: _flat_pickle.Message) -> None:
    rows = message if len(message) == 1 else _flat_pickle.flat(message)
    size, anchor = sum(map(len, rows)), message.anchor
    is_large = size > LARGE and Handoff.suits(fd, size)
    handoff = Handoff.begin(_flat_pickle.for_heap(message), anchor) if is_large else None
    if handoff is None:
        return write_rows(fd, size, rows)
    try:
        write_rows(fd, _START_BYTES + size, [_BEFORE_TICKET + handoff.ticket + pickle.POP])
        if handoff.await_claim(fd):
            return
    except BaseException as error:
        # After an interruption the reader can still have it whole, if the pipe keeps it.
        if anchor is None or isinstance(error, BrokenPipeError):
            handoff.withdraw()
        raise
    write_rows(fd, None, rows)


def read_large(fd: int, size: int) -> bytes | Claimed:
    """A message whose length has been read."""
    # The writer takes an empty pipe to mean that nobody will claim the message.
    start = read_on(fd, b"", _START_BYTES - 1)
    if start.startswith(_BEFORE_TICKET) and (pieces := Handoff.claim(start[-_TICKET_BYTES:])):
        return Claimed(read_on(fd, start, _START_BYTES), pieces)
    return read_on(fd, start, size)
