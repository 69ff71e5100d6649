"""A replacement for `torch.multiprocessing`, and for `multiprocessing`.

As in PyTorch, a torch tensor that is sent becomes shared, so the sender and every receiver see each
other's writes. NumPy arrays go by value. Queues, locks, events and shared values live on
tensorhop's heap; the rest is the standard library's own.

Importing this changes how `multiprocessing` pickles tensors, and where `share_memory_()` puts them.
"""

import contextlib
import importlib.util
import multiprocessing
import sys
from multiprocessing import (
    AuthenticationError,
    BufferTooShort,
    ProcessError,
    TimeoutError,
    active_children,
    cpu_count,
    current_process,
    parent_process,
)
from typing import Any

from .. import _imports
from .._channels.base import prepare_to_send
from .._patch.registry import EXECUTORS, LOKY_LAUNCH
from .._torch import patches as _torch_patches
from . import _processes, _standard
from ._prctl import _get_thread_name as _get_thread_name
from ._prctl import _prctl_pr_set_pdeathsig as _prctl_pr_set_pdeathsig
from ._prctl import _set_thread_name as _set_thread_name
from ._strategy import get_all_sharing_strategies, get_sharing_strategy, set_sharing_strategy
from .context import Process, _default_context
from .spawn import ENV_VAR_PARALLEL_START as ENV_VAR_PARALLEL_START
from .spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    SpawnContext,
    spawn,
    start_processes,
)

__all__ = [
    "AuthenticationError",
    "BufferTooShort",
    "Process",
    "ProcessContext",
    "ProcessError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SpawnContext",
    "TimeoutError",
    "active_children",
    "cpu_count",
    "current_process",
    "get_all_sharing_strategies",
    "get_sharing_strategy",
    "parent_process",
    "set_sharing_strategy",
    "spawn",
    "start_processes",
]
__all__ += [name for name in multiprocessing.__all__ if name not in __all__]

Array = _default_context.Array
Barrier = _default_context.Barrier
BoundedSemaphore = _default_context.BoundedSemaphore
Condition = _default_context.Condition
Event = _default_context.Event
JoinableQueue = _default_context.JoinableQueue
Lock = _default_context.Lock
Manager = _default_context.Manager
Pipe = _default_context.Pipe
Pool = _default_context.Pool
Queue = _default_context.Queue
RLock = _default_context.RLock
RawArray = _default_context.RawArray
RawValue = _default_context.RawValue
Semaphore = _default_context.Semaphore
SimpleQueue = _default_context.SimpleQueue
Value = _default_context.Value
get_context = _default_context.get_context
get_start_method = _default_context.get_start_method
set_start_method = _default_context.set_start_method

_all_sharing_strategies = get_all_sharing_strategies()


def __getattr__(name: str) -> Any:
    """The other functions are the standard library's, and submodules load on first use."""
    if name in multiprocessing.__all__:
        return getattr(_default_context, name)
    if name in ("SUBDEBUG", "SUBWARNING"):
        return getattr(multiprocessing, name)
    if name == "init_reductions":
        return importlib.import_module(f"{__name__}.reductions").init_reductions
    if name == "_sharing_strategy":
        return get_sharing_strategy()
    if not name.startswith("__") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _patch_executors(_module: object) -> None:
    _imports.load("multiprocessing._executor")


def _load_all() -> None:
    """Later, an import could fail after `chroot` or `setuid`, or be half done at a fork."""
    _imports.when_imported(EXECUTORS.module, _patch_executors)
    _imports.load("_start.spawning")
    _imports.when_imported(LOKY_LAUNCH.module, _imports.load("_start.loky").patch)
    _imports.load("_start.datasets")
    with contextlib.suppress(ImportError):  # Some builds of Python have no ctypes.
        _imports.load("multiprocessing.sharedctypes")
    prepare_to_send()


sys.meta_path.append(_standard.Finder(__name__))
_processes.share_heap_with_children()
_torch_patches.apply_when_imported()
_load_all()
