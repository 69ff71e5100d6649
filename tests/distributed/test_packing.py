"""A broadcast lays tensors out as a queue does."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import tensorhop
import torch
from support.buffers import Blob
from tensorhop.distributed import _packing


def grid() -> torch.Tensor:
    return torch.arange(120.0).reshape(2, 3, 4, 5)


VIEWS: dict[str, Callable[[], Any]] = {
    "channels last, cropped": lambda: grid().contiguous(memory_format=torch.channels_last)[..., 1:],
    "transposed, with gaps": lambda: grid()[0, 0].t()[::2],
    "Fortran's order, with gaps": lambda: np.asfortranarray(grid().numpy())[:, ::2],
    "backwards": lambda: np.arange(12.0).reshape(3, 4)[::-1],
    "backwards, with gaps": lambda: np.arange(40)[::-7],
    "expanded, with gaps": lambda: torch.arange(9)[::3].expand(5, 3),
    "one row, with gaps": lambda: grid()[0, 0, :1, ::2],
    "windows": lambda: torch.arange(9).unfold(0, 3, 1),
    "no elements": lambda: torch.empty(3, 0, 2),
}


def through_buffers(obj: object) -> Any:
    _, buffers = _packing.pack(obj, lambda buffer: tensorhop.empty(buffer.size, torch.uint8))
    return _packing.unpack(buffers)


def strides(tensor: Any) -> Any:
    return tensor.strides if isinstance(tensor, np.ndarray) else tensor.stride()


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_gets_the_strides_that_a_queue_gives_it(name: str) -> None:
    view, queue = VIEWS[name](), tensorhop.Queue()
    queue.put(view)
    got = through_buffers(view)
    assert got.tolist() == view.tolist()
    assert strides(got) == strides(queue.get())


def test_a_cropped_image_stays_channels_last() -> None:
    got = through_buffers(VIEWS["channels last, cropped"]())
    assert got.is_contiguous(memory_format=torch.channels_last)


def test_pytorch_can_take_an_array_that_ran_backwards() -> None:
    view = VIEWS["backwards"]()
    assert torch.from_numpy(through_buffers(view)).tolist() == view.tolist()


def test_out_of_band_buffers_are_not_copied_again_and_long_bytes_arrive() -> None:
    data = bytes(range(256)) * 1000
    blob, long = through_buffers((Blob(data), data[1:]))
    assert tensorhop.is_shared(blob) and blob.data == data and blob.data.readonly
    assert type(long) is bytes and long == data[1:]
