"""Announcing CUDA graph captures, which releasing a dropped tensor would invalidate.

The driver cannot say whether a capture is under way, so importing this wraps the calls with which
PyTorch and CuPy begin and end one. Memory is then released in the background too, between captures.
Once a library is loaded whose captures cannot be seen, it is released only in tensorhop's calls.

A graph keeps the addresses that it has captured, so this also knows which memory must not move.
"""

import contextlib
import functools
import gc
import math
import sys
from typing import Any

from .. import _imports, _native
from .registry import CUPY_CAPTURES, TORCH_CAPTURES, Patch

# These capture from native code, or, as PyCUDA does, work in contexts of their own, which only the
# program's own threads can wait for.
_UNSEEN = ("cuda.core", "jax", "onnxruntime", "paddle", "pycuda", "tensorflow", "tensorrt", "warp")
# Of those, these keep no tensor's address: XLA updates its graphs whenever an argument has moved.
_KEEP_NO_ADDRESS = ("jax", "pycuda", "tensorflow")
_CAPTURE = "_tensorhop_capture"
# The names of the loaded libraries whose captures cannot be seen.
_unseen: set[str] = set()
# No graph has captured an allocation with a higher `_native.pool_allocation_id`.
_newest_captured = -math.inf


def _note_capture(has_ended: bool) -> None:
    """Only under cudaMallocAsync is each tensor an allocation, whose id tells when it was made."""
    global _newest_captured
    _newest_captured = math.inf
    torch: Any = sys.modules.get("torch")
    if not (has_ended and torch and torch.cuda.is_initialized()):
        return
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        with contextlib.suppress(RuntimeError):
            probe = torch.empty(1, device="cuda")
            _newest_captured = _native.pool_allocation_id(probe.data_ptr()) or math.inf


@functools.cache
def _look_for_earlier_graphs() -> None:
    """They may have been captured before this module was imported."""
    cls = sys.modules["torch"].cuda.CUDAGraph
    if _newest_captured < 0 and any(issubclass(type(obj), cls) for obj in gc.get_objects()):
        _note_capture(has_ended=True)


def may_have_used(address: int) -> bool:
    """Whether a graph may have captured the address of a torch tensor."""
    _look_for_earlier_graphs()
    if not _unseen.issubset(_KEEP_NO_ADDRESS):
        return True
    # A graph's own memory is from no pool, and gets its id only when the graph is launched.
    return (_native.pool_allocation_id(address) or 0) <= _newest_captured


def _beginning(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The announcement is kept on the object, so that it also ends if that is abandoned."""
    _note_capture(has_ended=False)
    capture = _native.Capture()
    try:
        result = original(self, *args, **kwargs)
        vars(self)[_CAPTURE] = capture
    finally:
        del capture  # A traceback would keep it.
    return result


def _ending(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        result = original(self, *args, **kwargs)
    finally:
        vars(self).pop(_CAPTURE, None)
    _note_capture(has_ended=True)
    return result


def _note_unseen(name: str, _module: object = None) -> None:
    _unseen.add(name)
    _native.set_all_captures_announced(False)


def _announce(patch: Patch, _module: object) -> None:
    """A version with other classes must still import, and is one whose captures cannot be seen."""
    paths = filter(patch.original, patch.changes)
    with contextlib.suppress(TypeError):  # A native class refuses.
        if patch.surround({path: _beginning if "begin" in path else _ending for path in paths}):
            return _native.set_all_captures_announced(not _unseen)
    _note_unseen(patch.name)


for _name in _UNSEEN:
    _imports.when_imported(_name, functools.partial(_note_unseen, _name))
_imports.when_imported("cupy", functools.partial(_announce, CUPY_CAPTURES))
_imports.when_imported("torch", functools.partial(_announce, TORCH_CAPTURES))
