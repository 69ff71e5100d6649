"""Shared ctypes objects whose bytes and locks are on the heap, in the standard wrappers.

The standard library's values have no budget, so running out of tensorhop's must not fail them. What
the heap cannot spare goes in a file in memory.
"""

import ctypes
import mmap
import os
import sys
import weakref
from multiprocessing import context, heap, reduction, sharedctypes
from typing import Any

from .. import _libc, _native
from .._on_drop import OnDrop
from .._pickle import spawning
from . import _standard
from .synchronize import RLock

__all__ = ["Array", "RawArray", "RawValue", "Value", "copy", "synchronized"]
__getattr__ = _standard.fallback("multiprocessing.sharedctypes")

_base: Any = sharedctypes
# Values share a file of this size, since each file costs descriptors. Only written pages are made.
_FILE_BYTES = 16 << 20
_ALIGNMENT = 64


class _File:
    """It is handed out from start to end, once, and goes when the last value in it does."""

    def __init__(self, fd: int, size: int) -> None:
        OnDrop(self, os.close, fd)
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
        return _File(_libc.memfd_create("tensorhop-values"), size), 0
    try:
        file = _unfilled.pop()()
    except IndexError:
        file = None
    if file is None or file.used + size > _FILE_BYTES:
        file = _File(_libc.memfd_create("tensorhop-values"), _FILE_BYTES)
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


def _ctype(typecode_or_type: Any) -> Any:
    return _base.typecode_to_type.get(typecode_or_type, typecode_or_type)


def _new_value(ctype: Any) -> Any:
    """An instance whose bytes are zero, and whose `__init__` has not run."""
    try:
        size = ctypes.sizeof(ctype)
    except TypeError:
        size = None
    if size is None:
        return _base._new_value(ctype)  # It raises, in the words of this Python.
    return _base.rebuild_ctype(ctype, BufferWrapper(size), None)


def _with_lock(raw: Any, lock: Any, ctx: Any) -> Any:
    if lock is False:
        return raw
    if lock in (True, None):
        return synchronized(raw, None, ctx)
    if not hasattr(lock, "acquire"):
        raise AttributeError(f"{lock!r} has no method 'acquire'")
    return synchronized(raw, lock, ctx)


def RawValue(typecode_or_type: Any, *args: Any) -> Any:
    """Return a ctypes object in shared memory."""
    value = _new_value(_ctype(typecode_or_type))
    value.__init__(*args)
    return value


def RawArray(typecode_or_type: Any, size_or_initializer: Any) -> Any:
    """Return a ctypes array in shared memory: of this many zeros, or of these items."""
    item = _ctype(typecode_or_type)
    if isinstance(size_or_initializer, int):
        return _new_value(item * size_or_initializer)
    return RawValue(item * len(size_or_initializer), *size_or_initializer)


def Value(typecode_or_type: Any, *args: Any, lock: Any = True, ctx: Any = None) -> Any:
    """Return a `RawValue` in a wrapper that locks it, unless `lock` is False."""
    return _with_lock(RawValue(typecode_or_type, *args), lock, ctx)


def Array(
    typecode_or_type: Any, size_or_initializer: Any, *, lock: Any = True, ctx: Any = None
) -> Any:
    """Return a `RawArray` in a wrapper that locks it, unless `lock` is False."""
    return _with_lock(RawArray(typecode_or_type, size_or_initializer), lock, ctx)


def copy(obj: Any) -> Any:
    """Return a copy of a ctypes object, in shared memory."""
    duplicate = _new_value(type(obj))
    # Unlike a copy of the bytes, this keeps alive what any pointers among them refer to.
    ctypes.pointer(duplicate)[0] = obj
    return duplicate


def synchronized(obj: Any, lock: Any = None, ctx: Any = None) -> Any:
    """Return a wrapper that takes `lock`, or a new `RLock`, around each access to `obj`."""
    return _base.synchronized(obj, lock or RLock(), ctx)
