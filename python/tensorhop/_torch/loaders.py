"""Sparing a `DataLoader(pin_memory=True)` its second copy of each batch.

Its pin thread copies every tensor that is not pinned. So its workers collate large tensors into
memory that can be pinned where it lies, which is done as the thread receives them. But the copy
also parts a tensor from whatever else has its memory, such as a worker's cache or another key of
the batch. So a tensor is left to be copied unless it certainly has that memory to itself.
"""

import functools
import sys
from collections import Counter, OrderedDict
from types import FrameType
from typing import Any

from .. import _imports, _native
from .._patch.registry import PIN_THREAD

# A smaller tensor is copied in no time.
_LEAST_BYTES = 1 << 20
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))

# Whether this process is a worker of such a loader.
_feeds_pin_thread = False


def is_worth_pinning(size: int) -> bool:
    """For a tensor that this process collates."""
    return _feeds_pin_thread and size >= _LEAST_BYTES


def _is_pinning_worker() -> bool:
    """Whether the child that is being started is such a loader's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != "_MultiProcessingDataLoaderIter.__init__":
        frame = frame.f_back
    pins = frame and getattr(frame.f_locals.get("self"), "_pin_memory", False)
    return bool(pins) and _wrap_pin_thread()


def before_start() -> bool:
    """Call this as a child is started. It says whether that is such a loader's worker."""
    if is_worker := "torch" in sys.modules and _is_pinning_worker():
        # Otherwise it would allocate beside the last epoch's batches, which nobody has released.
        _native.release_dropped()
    return is_worker


def after_start(is_worker: bool | None = None) -> None:
    """Call this in the child. A forked one can tell for itself."""
    global _feeds_pin_thread
    _feeds_pin_thread = _is_pinning_worker() if is_worker is None else is_worker


def _is_plain_tuple(item: object) -> bool:
    return isinstance(item, tuple) and not hasattr(item, "pin_memory")


def _lone_tensors(batch: object) -> list[Any]:
    """Those that occur once. There are none if the batch has an object that could hide others."""
    tensor_class, tensors, pending = sys.modules["torch"].Tensor, [], [batch]
    containers: set[int] = set()
    while pending:
        item: Any = pending.pop()
        if type(item) in _ATOMS:
            continue
        if id(item) in containers or getattr(item, "__dict__", None):
            return []
        if type(item) is tensor_class:
            tensors.append(item)
        elif type(item) not in (list, dict, OrderedDict) and not _is_plain_tuple(item):
            return []
        elif item:
            containers.add(id(item))
            pending += (*item, *item.values()) if isinstance(item, dict) else item
    counts = Counter(map(id, tensors))
    return [tensor for tensor in tensors if counts[id(tensor)] == 1]


class _PinningQueue:
    """The workers' results, as the pin thread sees them."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def get(self, *args: Any, **kwargs: Any) -> Any:
        _native.release_dropped()
        result = self._queue.get(*args, **kwargs)
        for tensor in _lone_tensors(result):
            if (
                _native.is_plain(tensor)
                and tensor.nbytes >= _LEAST_BYTES
                and _imports.load("_torch.private").tensors_on(tensor.untyped_storage()) == 1
                and (twin := _native.pinned_twin(tensor)) is not None
            ):
                tensor.data = twin
        return result


@functools.cache
def _wrap_pin_thread() -> bool:
    """A loader looks the thread's function up after it has started its workers."""

    def pinning(loop: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        return loop(_PinningQueue(results), *args, **kwargs)

    return PIN_THREAD.surround({"_pin_memory_loop": pinning})
