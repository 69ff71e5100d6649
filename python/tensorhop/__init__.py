"""Hand CPU and CUDA tensors between processes in microseconds.

A shared tensor travels by reference; anything else is copied once, at `put`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _hooks, _native, cuda
from ._channels.frozen import FrozenDict, FrozenList, freeze
from ._channels.latest import Latest
from ._channels.queue import Queue
from ._channels.service import Service
from ._channels.store import Store
from ._channels.topic import Topic
from ._errors import BadForkError, OutOfMemoryError, ShutDown, TensorhopError, WorkerDiedError
from ._patch.install import install
from ._share import empty, is_shared, share
from ._stats import stats

if TYPE_CHECKING:
    from .multiprocessing.context import BaseContext

__all__ = [
    "BadForkError",
    "FrozenDict",
    "FrozenList",
    "Latest",
    "OutOfMemoryError",
    "Queue",
    "Service",
    "ShutDown",
    "Store",
    "TensorhopError",
    "Topic",
    "WorkerDiedError",
    "cuda",
    "empty",
    "freeze",
    "get_context",
    "install",
    "is_shared",
    "share",
    "stats",
]
__version__: str = _native.VERSION

_native.install(_hooks)


def get_context(method: str | None = None, *, pin_memory: bool = False) -> "BaseContext":
    """Return a context of `tensorhop.multiprocessing`, which this imports.

    `method` is "fork", "spawn", "forkserver", None for the program's default, or "auto". That one
    forks while no library has initialised CUDA, nor PyTorch another kind of GPU, and otherwise
    spawns; it decides anew for each process.

    With `pin_memory`, the CPU tensors in the context's queues arrive in pinned memory, and a
    `DataLoader`'s workers collate straight into it.
    """
    from .multiprocessing import get_context

    return get_context(method, pin_memory=pin_memory)


def __getattr__(name: str) -> Any:
    if name in ("multiprocessing", "distributed"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
