"""A short exit: all that Python's own does, but for taking the vetted libraries apart.

That would take longer than a warm child's whole start, and touch every page that it shares. Exit
handlers and the joining of threads are Python's own. This steps in as Python turns to the modules.
"""

import gc
import io
import sys
import threading
import weakref
from typing import Any

from .. import _native
from . import libraries

# In the order of closing: each may write to the next as it closes.
_LAYERS: Any = (io.TextIOWrapper, object, (io.BufferedWriter, io.BufferedRandom), io.FileIO)


def _order(obj: object) -> int:
    if not issubclass(type(obj), io._io._IOBase):  # type: ignore[attr-defined]
        return -1
    return next((n for n in (0, 2, 3) if issubclass(type(obj), _LAYERS[n])), 1)


def _layers_of(*streams: Any) -> set[int]:
    buffers = [getattr(stream, "buffer", None) for stream in streams]
    return {*map(id, (*streams, *buffers, *(getattr(it, "raw", None) for it in buffers)))}


class Leaving:
    """Made when the libraries have been imported. It keeps their modules alive for good."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self.modules, self.cycle = modules, self
        self.shared_libraries = len(_native.shared_libraries())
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
        added = _native.shared_libraries()[self.shared_libraries :]
        # A daemon thread's objects must be left alone. Another library may need its destructors.
        if threading.active_count() > 1 or not all(map(libraries.is_of_a_vetted_package, added)):
            gc.unfreeze()
            gc.collect()
            return
        sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
        # A library's cache may refer to the program's objects, and would now keep them for good.
        # So their finalizers are run as the collector would, with every object still whole.
        objects = gc.get_objects()
        classes = {cls for cls in set(map(type, objects)) if hasattr(cls, "__del__")}
        streams = _layers_of(sys.stdin, sys.stdout, sys.stderr)
        for obj in sorted((it for it in objects if type(it) in classes), key=_order):
            if type(obj) is not _OnDrop and id(obj) not in streams:
                _native.finalize(obj)
        # A loader's worker keeps its dataset in PyTorch, so collecting would only walk through it.
        if getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None):
            gc.freeze()
        for name in self.modules.keys() - {"sys", "builtins", "__main__", "__mp_main__"}:
            sys.modules.pop(name, None)
        # `sys` is cleared after every other module. What comes then only frees memory.
        vars(sys)["tensorhop_exit"] = _OnDrop(_exit, status, (sys.stdout, sys.stderr), self)


def _exit(status: int, streams: Any, _kept_alive: Leaving) -> None:
    for stream in streams:
        try:
            if stream is not None and not stream.closed:
                stream.flush()
        except Exception:  # noqa: BLE001 - Python's own status for this
            status = 120
    _native.exit_to_mark(status & 0xFF)


class _OnDrop:
    def __init__(self, function: Any, *args: object) -> None:
        self.function, self.args, self.is_finalizing = function, args, sys.is_finalizing

    def __del__(self) -> None:
        if self.is_finalizing():
            self.function(*self.args)
