"""JAX's arrays. One that is sharded, weakly typed or of a type that DLPack lacks is pickled."""

from typing import Any

import jax.dlpack

from .. import _native
from . import JAX, generic
from .generic import from_dlpack

NUMBER = JAX


def _describe(array: Any) -> _native.View | None:
    if array.weak_type or not array.size or len(array.sharding.device_set) != 1:
        return None
    try:
        return from_dlpack(array, NUMBER)
    except (BufferError, ValueError, jax.errors.JaxRuntimeError):
        return None


def reader(cls: type) -> Any:
    is_concrete = hasattr(cls, "unsafe_buffer_pointer") and "Tracer" not in cls.__name__
    return _describe if is_concrete else None


builder = jax.dlpack.from_dlpack
take_apart = generic.pickle_unless_plain
lies_in_shared_memory = generic.lies_in_shared_memory


def share(arrays: list[Any]) -> list[Any]:
    """Each is replaced by a shared copy: JAX may reuse the original's buffer when it is donated."""
    moving = [array for array in arrays if array.size and not _native.adopt(array)]
    made = dict(zip(map(id, moving), _native.copies(moving), strict=True))
    return [made.get(id(array), array) for array in arrays]
