"""Making tensors that travel by reference, and finding those of an object, at any depth."""

import functools
import gc
import operator
import reprlib
import sys
import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

from . import _frameworks, _imports, _native, cuda
from ._native import SendPolicy

T = TypeVar("T")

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
        data, tensors = dumps(obj, SendPolicy.DEFAULT, 1)
        # Not the pieces of a long pickle, which are `bytes` that the object gets copies of.
        own = tensors[: len(tensors) - (int(data) if data.isdigit() else 0)]
        again = dumps(obj, SendPolicy.DEFAULT, 1)[1] if own else []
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


def _device_index(device: object, is_torch: bool) -> int:
    """The CUDA index that `device` names, or -1 for the CPU."""
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    kind, _, index = text.partition(":")
    if device is None or text in ("cpu", "cpu:0"):
        return -1
    if text == "cuda" and is_torch and sys.modules["torch"].version.hip:
        return 0  # The adapter says why it cannot be.
    if text == "cuda":
        current = cuda.current_device()
        return int(sys.modules["torch"].cuda.current_device()) if is_torch else current
    if kind == "cuda" and index.isdecimal() and int(index) < 1 << 31:
        return int(index)
    raise ValueError(f"there is no device {text!r}: give 'cpu', 'cuda', or 'cuda:N' with N from 0")


def _sizes(shape: Any) -> tuple[int, ...]:
    has_many = isinstance(shape, Sequence) or getattr(shape, "ndim", 0) > 0
    try:
        return tuple(map(operator.index, shape if has_many else (shape,)))
    except TypeError:
        raise TypeError(
            f"{reprlib.repr(shape)} is no shape: give an integer, or a sequence of them"
        ) from None


def empty(
    shape: int | Sequence[int], dtype: Any, device: Any = "cpu", *, pin_memory: bool = False
) -> Any:
    """Return a shared tensor, whose values are whatever its memory held last.

    The `dtype` chooses the type. PyTorch's give a `torch.Tensor`. NumPy's give a NumPy array on the
    CPU and a CuPy array on a GPU; without CuPy, that is an object with `__dlpack__` and
    `__cuda_array_interface__`.

    `device` is "cpu", "cuda", "cuda:N", an index or a `torch.device`. With `pin_memory`, a CPU
    tensor is pinned here, and in every receiver that can use CUDA.
    """
    is_torch = isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))
    adapter: Any = _frameworks.for_number(_frameworks.TORCH if is_torch else _frameworks.NUMPY)
    return adapter.empty(
        _sizes(shape), dtype, _device_index(device, is_torch), 2 if pin_memory else 0
    )


def _rebuild(packed: Packed, shared: dict[int, Any]) -> Any:
    """The object again, on the `shared` tensors that replace its own."""
    tensors = [shared.get(id(tensor), tensor) for tensor in packed.tensors]
    is_buffer = _imports.load("_frameworks.buffer").is_buffer
    as_arrived = [tensor.owner if is_buffer(tensor) else tensor for tensor in tensors]
    return _imports.load("_pickle.pickler").loads(packed.data, as_arrived)


def share(obj: T) -> T:
    """Make every tensor in `obj`, at any depth, travel by reference from now on.

    A torch tensor is shared in place, with all its views, so a model or a state dict comes back as
    the same object. Arrays of other frameworks cannot move: use the result, which has shared ones
    in their place. So it is for objects with pickle's out-of-band buffers, such as Arrow tables and
    data frames. Only the containers that lead to any of those are copied.
    """
    contents = Contents(obj)
    replacements = {
        id(old): new
        for adapter, tensors in contents.tensors().items()
        for old, new in zip(tensors, adapter.share(tensors), strict=True)
        if new is not old
    }
    for packed in contents.packed:
        if any(id(tensor) in replacements for tensor in packed.tensors):
            replacements[id(packed.obj)] = _rebuild(packed, replacements)
    if not replacements:
        return obj
    memo = contents.graph.apart_from(list(replacements)) | replacements
    return cast(T, _imports.import_safely("copy").deepcopy(obj, memo))


def _has_no_elements(tensor: Any) -> bool:
    return not getattr(tensor, "is_nested", False) and 0 in getattr(tensor, "shape", ())


def is_shared(obj: object) -> bool:
    """Return whether `obj` is a tensor that travels by reference, or holds only such tensors.

    That is so for one that comes from `empty`, went through `share`, or arrived by reference.
    """
    found = Contents(obj).tensors()
    return bool(found) and all(
        adapter.lies_in_shared_memory(tensor, SendPolicy.DEFAULT) or _has_no_elements(tensor)
        for adapter, tensors in found.items()
        for tensor in tensors
    )
