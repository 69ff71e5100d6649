"""Any other object with `__cuda_array_interface__` or `__dlpack__`, such as PyCUDA's arrays.

It arrives as a `_native.Array`, which has both. One that says how to pickle itself, or that lies on
the CPU and can be pickled, goes that way instead and keeps its type.
"""

from typing import Any

from .. import _native
from . import GENERIC, Sending, for_object

NUMBER = GENERIC
CUDA_DEVICE_TYPES = (2, 13)
# The legacy default stream, in DLPack and in the array interface alike.
DEFAULT_STREAM = 1
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


def dlpack_dtype(typestr: str) -> tuple[int, int, int] | None:
    """DLPack's code, bits and lanes for an array interface's type, if it has any."""
    order, kind, size = typestr[0], typestr[1], typestr[2:]
    if order == ">" or kind not in _CODES or int(size) > (16 if kind == "c" else 8):
        return None
    return _CODES[kind], 8 * int(size), 1


def from_interface(array: Any, framework: int, usual: int | None = None) -> _native.View | None:
    """Describe an object through its `__cuda_array_interface__`.

    If that names no stream, its owner works on the `usual` one. None is for an unknown owner.
    """
    interface = array.__cuda_array_interface__
    dtype = dlpack_dtype(interface["typestr"])
    if dtype is None or interface.get("mask") is not None:
        return None
    return _native.View(
        array,
        interface["data"][0] or 0,
        interface["shape"],
        interface.get("strides"),
        dtype,
        framework=framework,
        device=None,
        stream=interface.get("stream") or usual,
        read_only=bool(interface["data"][1]),
    )


def from_dlpack(array: Any, framework: int) -> _native.View:
    """Describe an object through `__dlpack__`, which orders its work before the default stream."""
    on_cuda = array.__dlpack_device__()[0] in CUDA_DEVICE_TYPES
    options = {"stream": DEFAULT_STREAM} if on_cuda else {}
    try:
        # Only DLPack 1.0 can say that an array is read-only.
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    return _native.View.from_dlpack(capsule, framework)


def lies_in_shared_memory(array: Any, policy: _native.SendPolicy) -> bool:
    """For every adapter whose reader is a function that gives a `_native.View`."""
    adapter = for_object(array)
    describe = adapter and adapter.reader(type(array))
    view = describe(array) if describe else None
    return view is not None and _native.is_shared(view, policy)


def pickle_unless_plain(array: Any, sending: Sending) -> Any:
    return None if _native.is_plain(array) else NotImplemented


def copy_array(array: Any, policy: _native.SendPolicy) -> Any:
    """For NumPy and CuPy, as is the next."""
    return array.copy("A" if policy.shares_only_on_request else "K")


def has_same_bits(array: Any, copy: Any) -> bool:
    bits = f"u{array.itemsize}" if array.itemsize <= 8 else array.dtype
    return array.shape == copy.shape and bool((array.view(bits) == copy.view(bits)).all())


def lend_or_copy(arrays: list[Any]) -> list[Any]:
    """Share CUDA arrays where they lie if their allocator allows it, and copy the others."""
    shared = [array if _native.adopt(array) else _native.lend(array) for array in arrays]
    left = [array for array, lent in zip(arrays, shared, strict=True) if lent is None]
    copies = iter(_native.copies(left))
    return [next(copies) if lent is None else lent for lent in shared]


def _pickles_itself(cls: type) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__")
    return any(getattr(cls, hook) is not getattr(object, hook) for hook in hooks)


def _describe(obj: Any) -> _native.View | None:
    if isinstance(obj, _native.View):
        return obj
    if isinstance(obj, _native.Array):
        return from_dlpack(obj, NUMBER)
    if _pickles_itself(type(obj)):
        return None
    if hasattr(obj, "__cuda_array_interface__"):
        return from_interface(obj, NUMBER)
    if not hasattr(obj, "__dlpack_device__"):
        return None
    if obj.__dlpack_device__()[0] not in CUDA_DEVICE_TYPES:
        try:
            obj.__reduce_ex__(5)
            return None
        except TypeError:
            pass
    return from_dlpack(obj, NUMBER)


def builder(array: _native.Array) -> _native.Array:
    return array


def reader(cls: type) -> Any:
    return _describe


def take_apart(obj: Any, sending: Sending) -> Any:
    if isinstance(obj, _native.View):
        return None
    if view := _describe(obj):
        return builder, (view,)
    if hasattr(obj, "__cuda_array_interface__") and not _pickles_itself(type(obj)):
        raise TypeError(
            f"a {type(obj).__name__} with a mask or a dtype that DLPack lacks cannot be sent: "
            "view it as a plain number type"
        )
    return NotImplemented


def share(tensors: list[Any]) -> list[Any]:
    views = [_describe(tensor) for tensor in tensors]
    shared = iter(lend_or_copy([view for view in views if view]))
    made = [next(shared) if view else view for view in views]
    return [
        old if new is view else new for old, view, new in zip(tensors, views, made, strict=True)
    ]
