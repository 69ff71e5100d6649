"""CuPy's arrays."""

from typing import Any

import cupy

from .. import _native
from . import CUPY, generic
from .generic import dlpack_dtype, lend_or_copy

NUMBER = CUPY
_DTYPES = {dlpack_dtype(dtype.str): dtype for dtype in map(cupy.dtype, "?bhilBHILefdFD")}


def _describe(array: Any) -> _native.View | None:
    dtype, device = dlpack_dtype(array.dtype.str), array.device.id
    if dtype is None or any(stride % array.itemsize for stride in array.strides):
        return None
    return _native.View(
        array,
        array.data.ptr,
        array.shape,
        array.strides,
        dtype,
        framework=NUMBER,
        device=device,
        stream=cupy.cuda.get_current_stream(device).ptr,
    )


def builder(array: _native.Array) -> Any:
    first, start, end = array._extent
    memory = cupy.cuda.UnownedMemory(start, end - start, array, array.__dlpack_device__()[1])
    pointer = cupy.cuda.MemoryPointer(memory, first - start)
    return cupy.ndarray(array.shape, _DTYPES[array._dtype], pointer, array.strides)


def reader(cls: type) -> Any:
    return _describe if cls is cupy.ndarray else None


take_apart = generic.pickle_unless_plain
lies_in_shared_memory = generic.lies_in_shared_memory
share = lend_or_copy
copy_of, has_same_bits = generic.copy_array, generic.has_same_bits
