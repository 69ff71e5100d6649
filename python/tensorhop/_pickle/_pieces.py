"""A pickle as the list of pieces that its pickler wrote.

A pickler writes its frames one at a time, and passes any object of 64 KiB or more to `write` as it
is. So the pieces refer to large `bytes` and buffers, and have not copied them.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any

LARGE = 64 << 10


class Pieces(list[Any]):
    """The file to pickle into."""

    write = list.append


class _Reader(io.RawIOBase):
    def __init__(self, pieces: list[Any]) -> None:
        self.unread = [memoryview(piece) for piece in reversed(pieces)]

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> int:
        if not self.unread:
            return 0
        piece = self.unread.pop()
        size = min(len(piece), len(room))
        room[:size] = piece[:size]
        if size < len(piece):
            self.unread.append(piece[size:])
        return size


def load(pieces: list[Any], buffers: Iterable[Any]) -> Any:
    """Unpickle pieces that are not empty, with one copy of each large `bytes`."""
    if sum(map(len, pieces)) < LARGE:
        return pickle.loads(b"".join(pieces), buffers=buffers)
    return pickle.load(io.BufferedReader(_Reader(pieces)), buffers=buffers)
