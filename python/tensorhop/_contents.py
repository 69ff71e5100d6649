"""Finding the tensors in an object, at any depth."""

import functools
import gc
import sys
import types
from collections import defaultdict
from typing import Any, NamedTuple

from . import _frameworks, _imports, _native

# What these refer to is not part of a value.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.BuiltinFunctionType)
# Their classes hide no tensors.
_KNOWN = {*sys.stdlib_module_names, "numpy", "torch", "tensorhop"}


class Packed(NamedTuple):
    """An object whose memory only its pickle reveals, such as an Arrow table or a data frame."""

    obj: object
    data: bytes
    tensors: list[Any]
    # Those of them that lie in the object's own memory. Pickling has made the others.
    own: list[Any]


def _definitions(cls: type, name: str) -> list[Any]:
    bases = (base for base in cls.__mro__ if str(base.__module__).partition(".")[0] not in _KNOWN)
    return [vars(base)[name] for base in bases if name in vars(base)]


@functools.lru_cache(4096)
def _hides_arrays(cls: type) -> bool:
    """Whether it pickles in native code, or copies its parts without asking `deepcopy` for them."""
    pickling = _definitions(cls, "__reduce__") + _definitions(cls, "__reduce_ex__")
    codes = [getattr(method, "__code__", None) for method in _definitions(cls, "__deepcopy__")]
    return any(not isinstance(method, types.FunctionType) for method in pickling) or any(
        code is None or "deepcopy" not in code.co_names for code in codes
    )


@functools.lru_cache(4096)
def _may_hide_memory(cls: type) -> bool:
    """Only `__reduce_ex__` knows the protocol, and so whether it may make a `PickleBuffer`."""
    return _hides_arrays(cls) or bool(_definitions(cls, "__reduce_ex__"))


def _pack(obj: object) -> Packed | None:
    """None unless it has buffers, or hidden arrays. torch's tensors move in place anyway."""
    dumps = _imports.load("_pickle.pickler").dumps
    try:
        data, tensors = dumps(obj, _native.SendPolicy.DEFAULT, 1)
        # Not the pieces of a long pickle, which are `bytes` that the object gets copies of.
        own = tensors[: len(tensors) - (int(data) if data.isdigit() else 0)]
        again = dumps(obj, _native.SendPolicy.DEFAULT, 1)[1] if own else []
        lasting = set(map(_native.address_of, again))
    except Exception:  # noqa: BLE001 - what does not pickle may still hold tensors
        return None
    own = [tensor for tensor in own if _native.address_of(tensor) in lasting]
    cls: type = type(obj)
    numbers = {getattr(_frameworks.for_object(tensor), "NUMBER", None) for tensor in own}
    has_arrays = _hides_arrays(cls) and bool(numbers - {_frameworks.TORCH})
    has_buffers = any(map(_imports.load("_frameworks.buffer").is_buffer, own))
    return Packed(obj, data, tensors, own) if has_arrays or has_buffers else None


class Contents:
    """All that an object refers to."""

    def __init__(self, root: object) -> None:
        self.found: dict[int, Any] = {}
        self.packed: list[Packed] = []
        self.graph = _native.Graph(root, self._parts_of)

    def _parts_of(self, obj: object) -> list[Any]:
        cls: type = type(obj)
        if _frameworks.for_object(obj):
            self.found[id(obj)] = obj
        elif isinstance(obj, _OPAQUE):
            pass
        elif _may_hide_memory(cls) and (packed := _pack(obj)):
            self.packed.append(packed)
            self.found.update((id(tensor), tensor) for tensor in packed.own)
        else:
            return gc.get_referents(obj)
        return []

    def tensors(self) -> dict[Any, list[Any]]:
        """By their adapter."""
        grouped = defaultdict(list)
        for tensor in self.found.values():
            grouped[_frameworks.for_object(tensor)].append(tensor)
        return grouped
