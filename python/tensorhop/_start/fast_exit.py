"""A fast exit: all that Python's own does, but for taking the vetted libraries apart.

That would take longer than a warm child's whole start, and touch every page that it shares. Exit
handlers and the joining of threads are Python's own. This steps in as Python turns to the modules.
"""

import _thread
import contextlib
import gc
import io
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import _native
from . import libraries

# In the order of closing: each may write to the next as it closes.
_LAYERS: Any = (io.TextIOWrapper, object, (io.BufferedWriter, io.BufferedRandom), io.FileIO)
# Putting more objects than this in order would take longer than Python's own exit.
_MOST_FINALIZERS = 2000
# How many objects are looked at to find what one holds.
_MOST_PARTS = 200


def _order(obj: object) -> int:
    if not issubclass(type(obj), io._io._IOBase):  # type: ignore[attr-defined]
        return -1
    return next((n for n in (0, 2, 3) if issubclass(type(obj), _LAYERS[n])), 1)


def _parts(obj: object) -> Iterator[int]:
    """The addresses of the object and of what it holds, the nearest first."""
    parts, seen = [obj], {id(obj)}
    for part in parts:
        yield id(part)
        for inner in filter(gc.is_tracked, gc.get_referents(part)[:_MOST_PARTS]):
            # These lead to everything.
            is_code = issubclass(type(inner), (type, FunctionType, ModuleType))
            if not is_code and len(parts) < _MOST_PARTS and id(inner) not in seen:
                seen.add(id(inner))
                parts.append(inner)


def _outermost_first(objects: list[Any]) -> list[Any]:
    """A finalizer may use what its object holds, and any file. Otherwise the oldest is first."""
    holders: Counter[int] = Counter()
    in_files: set[int] = set()
    for obj in objects:
        holders.update(parts := [*_parts(obj)])
        if _order(obj) >= 0:
            in_files.update(parts)
    return sorted(objects, key=lambda it: (id(it) in in_files, holders[id(it)], _order(it)))


def _has_arrow_writer(objects: list[Any]) -> bool:
    """It writes its buffer only when it is freed, and the collector does not list it."""
    arrow: Any = sys.modules.get("pyarrow.lib")
    if not arrow or not arrow.total_allocated_bytes():
        return False
    held = gc.get_referents(*objects)
    held += gc.get_referents(*itertools.filterfalse(gc.is_tracked, held))
    writers = arrow.NativeFile, arrow._CRecordBatchWriter
    return any(issubclass(cls, writers) for cls in set(map(type, held)))


def _to_finalize() -> list[Any] | None:
    """The objects that have a finalizer, in order. None if only Python's own exit will do."""
    objects = gc.get_objects(2) + gc.get_objects(1) + gc.get_objects(0)
    try:
        classes = {cls for cls in set(map(type, objects)) if hasattr(cls, "__del__")} - {_OnDrop}
        found = [it for it in objects if type(it) in classes]
        if len(found) > _MOST_FINALIZERS or _has_arrow_writer(objects):
            return None
    except Exception:  # noqa: BLE001 - a metaclass may refuse `hash` or `hasattr`
        return None
    return _outermost_first(found)


def _flush(*streams: Any) -> bool:
    """Returns whether all went well."""
    went_well = True
    for stream in streams:
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:  # noqa: BLE001 - Python has reported it already, if it would
            went_well = False
    return went_well


def _layers_of(*streams: Any) -> set[int]:
    layers = {*map(id, streams)}
    for stream in streams:
        # It may be None, unbuffered or detached.
        with contextlib.suppress(AttributeError, ValueError):
            layers.add(id(stream.buffer))
            layers.add(id(stream.buffer.raw))
    return layers


class FastExit:
    """Made when the libraries have been imported. It keeps their modules alive for good."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self.modules, self.cycle = modules, self
        self.shared_libraries = len(_native.shared_libraries())
        self.has_preloaded = libraries.is_a_tool_preloaded()
        _native.mark_exit_handlers()

    def plan(self, status: int) -> None:
        """The child's work is done, and its exit handlers are about to run."""
        # PyTorch would take each of its operators out of its tables.
        for info in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
            if getattr(info.func, "__module__", None) == "torch.library":
                info.atexit = False
        # Python would collect after the handlers. `leave` finalizes garbage with all the rest.
        if threading.active_count() == 1:
            gc.disable()
        # Python drops this attribute first, after the exit handlers and once no thread can run.
        sys.ps2 = _OnDrop(self.leave, status)

    def leave(self, status: int) -> None:
        # A daemon thread's objects must be left alone. Another library may need its destructors.
        is_alone = threading.active_count() == 1 and not _thread._count()
        added = _native.shared_libraries()[self.shared_libraries :] if is_alone else []
        is_plain = is_alone and all(map(libraries.is_of_a_vetted_package, added))
        if not is_plain or self.has_preloaded or (objects := _to_finalize()) is None:
            gc.unfreeze()
            gc.collect()
            return
        # Python's own status for this. It goes by the streams in use, not by the original ones.
        if not _flush(getattr(sys, "stdout", None), getattr(sys, "stderr", None)):
            status = 120
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        # A library's cache may refer to the program's objects, and would now keep them for good.
        # So their finalizers are run as the collector would, with every object still whole.
        streams = _layers_of(sys.stdin, sys.stdout, sys.stderr)
        for obj in objects:
            if id(obj) not in streams:
                _native.finalize(obj)
        # A loader's worker keeps its dataset in PyTorch, so collecting would only walk through it.
        if getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None):
            gc.freeze()
        for name in self.modules.keys() - {"sys", "builtins", "__main__", "__mp_main__"}:
            sys.modules.pop(name, None)
        # `sys` is cleared after every other module. What comes then only frees memory.
        vars(sys)["tensorhop_exit"] = _OnDrop(_exit, status, (sys.stdout, sys.stderr), self)


def _exit(status: int, streams: Any, _kept_alive: FastExit) -> None:
    _flush(*streams)
    _native.exit_to_mark(status & 0xFF)


class _OnDrop:
    def __init__(self, function: Any, *args: object) -> None:
        self.function, self.args, self.is_finalizing = function, args, sys.is_finalizing

    def __del__(self) -> None:
        if self.is_finalizing():
            self.function(*self.args)
