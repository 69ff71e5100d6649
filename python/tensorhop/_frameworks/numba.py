"""Numba's device arrays."""

from typing import Any

from numba import cuda

from .. import _native
from . import NUMBA, Sending, generic
from .generic import from_interface, lend_or_copy

NUMBER = NUMBA


def _describe(array: Any) -> _native.View | None:
    return from_interface(array, NUMBER, generic.DEFAULT_STREAM)


def builder(array: _native.Array) -> Any:
    with cuda.gpus[array.__dlpack_device__()[1]]:
        return cuda.from_cuda_array_interface(array.__cuda_array_interface__, array, sync=False)


def reader(cls: type) -> Any:
    return _describe


def take_apart(array: Any, sending: Sending) -> Any:
    if not _native.is_plain(array):
        raise TypeError(f"a device array of {array.dtype} cannot be sent: view it as a number type")
    return None


lies_in_shared_memory = generic.lies_in_shared_memory
share = lend_or_copy
