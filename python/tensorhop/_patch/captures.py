"""Announcing CUDA graph captures, which releasing a dropped tensor would invalidate.

The driver cannot say whether a capture is under way, so importing this wraps the calls with which
PyTorch and CuPy begin and end one. Memory is then released in the background too, between captures.
Once a library is loaded whose captures cannot be seen, it is released only in tensorhop's calls.
"""

import contextlib
import functools
import sys
from typing import Any

from .. import _imports, _native
from .registry import CUPY_CAPTURES, TORCH_CAPTURES, Patch

# These capture from native code, or, as PyCUDA does, work in contexts of their own, which only the
# program's own threads can wait for.
_UNSEEN = ("cuda.core", "jax", "onnxruntime", "paddle", "pycuda", "tensorflow", "tensorrt", "warp")
_CAPTURE = "_tensorhop_capture"
_has_unseen = False


def _beginning(original: Any) -> Any:
    """The announcement is kept on the object, so that it also ends if that is abandoned."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        capture = _native.Capture()
        try:
            result = original(self, *args, **kwargs)
            vars(self)[_CAPTURE] = capture
        finally:
            del capture  # A traceback would keep it.
        return result

    return method


def _ending(original: Any) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        finally:
            vars(self).pop(_CAPTURE, None)

    return method


def _note_unseen(_module: object) -> None:
    global _has_unseen
    _has_unseen = True
    _native.set_all_captures_announced(False)


def _announce(patch: Patch, module: object) -> None:
    """A version with other classes must still import, and is one whose captures cannot be seen."""
    paths = filter(patch.original, patch.changes)
    with contextlib.suppress(TypeError):  # A native class refuses.
        if patch.wrap({path: _beginning if "begin" in path else _ending for path in paths}):
            return _native.set_all_captures_announced(not _has_unseen)
    _note_unseen(module)


def _is_half_imported(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return bool(getattr(spec, "_initializing", False))


# Only the import of PyTorch, which a channel needs anyway, is waited for. For another,
# the thread that began it may not exist in this process, after a fork.
for _name in _UNSEEN:
    if sys.modules.get(_name) is None:
        _imports.when_imported(_name, _note_unseen)
    else:
        _note_unseen(_name)
if _is_half_imported("cupy"):
    _note_unseen("cupy")
else:
    _imports.when_imported("cupy", functools.partial(_announce, CUPY_CAPTURES))
_imports.when_imported("torch", functools.partial(_announce, TORCH_CAPTURES))
