"""Letting `Tensor.record_stream` take a tensor on tensorhop's memory, under every allocator.

PyTorch's default allocator passes over memory that is not its own, but `cudaMallocAsync` fails an
assertion. There is nothing to record: such memory waits for all streams when it is dropped.
"""

import functools
from typing import Any

import torch

from .._patch.registry import RECORD_STREAM


def _tolerant(original: Any) -> Any:
    def record_stream(self: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, *args, **kwargs)
        except RuntimeError as error:
            # The backend has no call that says whether memory is its own.
            if "not found in ptr_info" not in str(error):
                raise

    return record_stream


@functools.cache
def tolerate_our_memory() -> None:
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        RECORD_STREAM.wrap({"Tensor.record_stream": _tolerant})
