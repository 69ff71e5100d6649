"""Zeroed memory for shared values: on the heap, or in a file in memory if the heap cannot spare it.

The standard library's values have no budget, so running out of tensorhop's must not fail them.
"""

import mmap
import os
import sys
import weakref
from multiprocessing import context, heap, reduction
from typing import Any

from .. import _native
from .._pickle import spawning

# Values share a file of this size, since each file costs descriptors. Only written pages are made.
_FILE_BYTES = 16 << 20
_ALIGNMENT = 64


class _File:
    """It is handed out from start to end, once, and goes when the last value in it does."""

    def __init__(self, fd: int, size: int) -> None:
        weakref.finalize(self, os.close, fd).atexit = False
        os.ftruncate(fd, size)
        self.fd, self.memory, self.used = fd, mmap.mmap(fd, size), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_file, (reduction.DupFd(self.fd), len(self.memory))


def _open_file(passed: Any, size: int) -> _File:
    return _File(passed.detach(), size)


# The file that has room. A thread takes it out while it uses it, and a child starts its own.
_unfilled: list[weakref.ref[_File]] = []
os.register_at_fork(after_in_child=_unfilled.clear)


def _place_in_a_file(size: int) -> tuple[_File, int]:
    if size > _FILE_BYTES // 2:
        return _File(os.memfd_create("tensorhop-values"), size), 0
    try:
        file = _unfilled.pop()()
    except IndexError:
        file = None
    if file is None or file.used + size > _FILE_BYTES:
        file = _File(os.memfd_create("tensorhop-values"), _FILE_BYTES)
    start = file.used
    file.used += size + -size % _ALIGNMENT
    _unfilled.append(weakref.ref(file))
    return file, start


class BufferWrapper(heap.BufferWrapper):
    """A shared ctypes object's `_wrapper`. Its bytes last while any process has it."""

    _owner: _native.Storage | _File

    def __init__(self, size: int) -> None:
        if size >= sys.maxsize:
            raise OverflowError(f"Size {size:n} too large")
        on_heap = _native.Storage.create(size)
        self._owner, self._start = (on_heap, 0) if on_heap else _place_in_a_file(size)
        self._size = size

    def __getstate__(self) -> dict[str, Any]:
        context.assert_spawning(self)
        owner = self._owner
        sent = owner if isinstance(owner, _File) else spawning.Ticketed(owner)
        return {**vars(self), "_owner": sent}

    def create_memoryview(self) -> memoryview:
        memory = self._owner.memory if isinstance(self._owner, _File) else self._owner
        return memoryview(memory)[self._start : self._start + self._size]
