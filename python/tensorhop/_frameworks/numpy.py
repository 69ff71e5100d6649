"""NumPy's arrays."""

import importlib.util
import pickle
from typing import Any

import numpy as np

from .. import _native
from .._patch.registry import CONTEXTS
from . import CUPY, GENERIC, NUMPY, Sending, generic
from .generic import dlpack_dtype

NUMBER = NUMPY

# `long` comes before `longlong`, so that a 64-bit integer arrives as the former.
_DTYPES = [(dtype, dlpack_dtype(dtype.str)) for dtype in map(np.dtype, "fdl?BibheHILFDqQ")]
_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
_API = importlib.import_module(f"{_CORE}._multiarray_umath")._ARRAY_API
builder = _native.Buffers(NUMBER, np.ndarray, np.array, _DTYPES, _API)


def reader(cls: type) -> Any:
    return builder if cls is np.ndarray else None


def _as_bytes(array: Any) -> Any:
    """The array with one more dimension, over each element's bytes. None if that cannot be."""
    if array.dtype.hasobject or not array.dtype.itemsize or array.ndim >= 32:
        return None
    return np.asarray(array)[..., None].view(np.uint8)


def _as_plain(array: Any) -> Any:
    """The same memory as an array that the native module reads. None if that cannot be."""
    bare = np.asarray(array)
    return bare if _native.is_plain(bare) else _as_bytes(bare)


def _from_bytes(raw: Any, dtype: Any) -> Any:
    return raw.view(dtype)[..., 0]


def _is_only_elements(cls: type) -> bool:
    """Whether a class leaves pickling to `ndarray`, which keeps nothing but the elements."""
    methods = "__reduce__", "__reduce_ex__", "__setstate__"
    return all(getattr(cls, name) is getattr(np.ndarray, name) for name in methods)


def _by_value(array: Any) -> Any:
    """A private and writable copy, as the standard library makes."""
    if not array.dtype.isnative:
        # NumPy's own pickling can change the byte order, and with it the dtype. The drop-in keeps
        # it, but a program that was not written for tensorhop may count on the change.
        if CONTEXTS.is_applied:
            return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return np.ndarray.view, (array.view(f"V{array.itemsize}"), array.dtype)
    return NotImplemented if array.flags.writeable else array.__reduce__()


def take_apart(array: Any, sending: Sending) -> Any:
    if _native.is_plain(array):
        return None
    cls, raw = type(array), _as_bytes(array)
    if raw is None:
        return NotImplemented
    if sending.policy.shares_only_on_request and not lies_in_shared_memory(array, sending.policy):
        return _by_value(array) if cls is np.ndarray else NotImplemented
    if cls is np.ndarray:
        return _from_bytes, (raw, array.dtype)
    if _is_only_elements(cls):
        return np.ndarray.view, (np.asarray(array), cls)
    return NotImplemented


def lies_in_shared_memory(array: Any, policy: _native.SendPolicy) -> bool:
    raw = _as_plain(array)
    return raw is not None and raw.size > 0 and _native.is_shared(raw, policy)


copy_of, has_same_bits = generic.copy_array, generic.has_same_bits


def _adopt(array: Any) -> bool:
    raw = _as_plain(array)
    return raw is not None and _native.adopt(raw)


def share(arrays: list[Any]) -> list[Any]:
    """Nothing can move an array, so each is replaced by a shared copy."""
    moving = [array for array in arrays if array.size and not _adopt(array)]
    for array in moving:
        if _as_plain(array) is None or not _is_only_elements(type(array)):
            raise TypeError(
                f"a {type(array).__name__} of {array.dtype} is more than its bytes, and cannot be "
                "shared: send it as it is, and it is copied"
            )
    copies = _native.copies([_as_plain(array) for array in moving])
    made = {}
    for array, copy in zip(moving, copies, strict=True):
        bare = copy if copy.ndim == array.ndim else _from_bytes(copy, array.dtype)
        made[id(array)] = bare.view(type(array))
    return [made.get(id(array), array) for array in arrays]


def empty(shape: tuple[int, ...], dtype: Any, device: int, pinning: int) -> Any:
    """A shared array; see `_native.empty`."""
    dtype = np.dtype(dtype)
    code = dlpack_dtype(dtype.str)
    if device >= 0:
        if code is None:
            raise TypeError(f"a CUDA array cannot hold {dtype}: use a plain number type")
        framework = CUPY if importlib.util.find_spec("cupy") else GENERIC
        return _native.empty(shape, code, device, pinning, framework)
    if code is not None:
        return _native.empty(shape, code, device, pinning, NUMBER)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"an array of {dtype} cannot be shared: use a dtype of fixed size")
    return _from_bytes(empty((*shape, dtype.itemsize), np.uint8, device, pinning), dtype)
