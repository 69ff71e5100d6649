"""Where in the program something happens, and in which of its processes."""

import functools
import os
import sys
import threading
from multiprocessing import current_process, parent_process
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any

from .._start.libraries import is_installed

# A file and a line.
Place = tuple[str, int]

# Their lines never tell one use from another.
_PLUMBING = frozenset(("tensorhop", "torch", *sys.stdlib_module_names))


class _Loading(threading.local):
    # That of the loader whose epoch this thread is starting.
    place: Place | None = None


loading = _Loading()


def _is_plumbing(frame: FrameType) -> bool:
    is_library = (file := frame.f_code.co_filename).startswith("<frozen") or is_installed(file)
    return is_library and str(frame.f_globals.get("__name__")).partition(".")[0] in _PLUMBING


def here() -> tuple[Place, bool]:
    """The program's innermost line, and whether that made the call with no library in between."""
    frame: FrameType | None = sys._getframe(1)
    library: Place | None = None
    while frame:
        file = str(frame.f_code.co_filename)
        if not _is_plumbing(frame):
            # An installed program's only other frame is that of its command, or of `python -c`.
            is_launcher = not frame.f_back and not file.endswith(".py")
            if not is_installed(file) and not is_launcher:
                return (file, frame.f_lineno), library is None
            library = library or (file, frame.f_lineno)
        frame = frame.f_back
    return library or ("", 0), False


def name_of(process: Any) -> str:
    """Its target's or its class's, since "Process-3" says little."""
    target: Any = vars(process).get("_target")
    # Only by its type: the program's own `__getattr__` must not run.
    while type(target) in (functools.partial, MethodType):
        target = target.func if type(target) is functools.partial else target.__func__
    if issubclass(type(target), (FunctionType, BuiltinFunctionType, type)):
        return str(target.__name__)
    return type(process if target is None else target).__name__


def who() -> dict[str, object]:
    """How this process is known. A worker has its parent's rank."""
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", ""))
    ranks: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if hasattr(ranks, "is_initialized") and ranks.is_initialized():
        rank = str(ranks.get_rank())
    program = os.path.basename(str(sys.argv[0])) if sys.argv else ""
    name = name_of(current_process()) if parent_process() else program
    return {"rank": int(rank) if rank.isdecimal() else None, "name": name}
