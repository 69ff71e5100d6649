"""An object as flat buffers of bytes, and back as views of such buffers.

The first buffer is the pickle, with the place of each tensor in the others. The tensors are
laid out by the plan that a queue's messages use, so they get the same strides and aliases.
"""

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from .._frameworks.buffer import is_buffer
from .._pickle import pickler
from .._torch.adapter import CARRIERS, builder, part_of

# Small spans share a buffer up to this size, which is all that one kept tensor can pin.
_PACKED_BYTES = 1 << 20
_ALIGN = 256


class Buffer(NamedTuple):
    """What a rank must know to make room for one buffer."""

    size: int
    on_cuda: bool
    # Part of a frozen container, which nobody can write to.
    is_frozen: bool = False


class _Location(NamedTuple):
    """Where a tensor lies. Its offset in the span, and its strides, are in bytes."""

    buffer: int
    span: tuple[int, int]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class _Segment(NamedTuple):
    """A buffer that is part of a frozen container."""

    buffer: int


def _spans(tensors: list[Any]) -> Iterator[tuple[int, list[tuple[int, int, Sequence[int]]]]]:
    """The size of each span, with the index, offset and strides of each tensor in it."""
    for index, tensor in enumerate(tensors):
        if 0 in tensor.shape:
            is_array = isinstance(tensor, np.ndarray)
            strides = tensor.strides if is_array else [s * tensor.itemsize for s in tensor.stride()]
            yield 0, [(index, 0, strides)]
    for size, placements in _native.plan_copy(tensors):
        yield size, [(placed.index, placed.offset, placed.strides) for placed in placements]


def _lay_out(tensors: list[Any]) -> tuple[list[Buffer], list[_Location]]:
    """The buffers that `tensors` need, and the place of each tensor."""
    buffers: list[Buffer] = []
    places = {}
    with_room: dict[bool, int] = {}
    for size, members in _spans(tensors):
        on_cuda = getattr(tensors[members[0][0]], "is_cuda", False)
        buffer = with_room.get(on_cuda)
        if buffer is None or buffers[buffer].size + size > _PACKED_BYTES:
            buffer = len(buffers)
            buffers.append(Buffer(0, on_cuda))
        if size < _PACKED_BYTES:
            with_room[on_cuda] = buffer
        at = buffers[buffer].size
        buffers[buffer] = Buffer(at + max(size, 1) + -max(size, 1) % _ALIGN, on_cuda)
        for index, offset, strides in members:
            shape, dtype = tuple(tensors[index].shape), tensors[index].dtype
            places[index] = _Location(buffer, (at, at + size), offset, shape, tuple(strides), dtype)
    return buffers, [places[index] for index in range(len(tensors))]


def _viewer(buffers: list[torch.Tensor]) -> Callable[[_Location], Any]:
    # A storage for each span, so that `torch.save` of one tensor does not write its neighbours.
    @functools.cache
    def storage(buffer: int, start: int, stop: int) -> Any:
        return part_of(buffers[buffer].untyped_storage(), start, stop)

    def view(place: _Location) -> Any:
        buffer, (start, stop) = buffers[place.buffer], place.span
        if not isinstance(place.dtype, torch.dtype):
            offset = start + place.offset
            return np.ndarray(place.shape, place.dtype, buffer.numpy(), offset, place.strides)
        offset, skew = divmod(place.offset, place.dtype.itemsize)
        strides = [stride // place.dtype.itemsize for stride in place.strides]
        tensor = torch.empty(0, dtype=place.dtype, device=buffer.device)
        return tensor.set_(storage(place.buffer, start + skew, stop), offset, place.shape, strides)

    return view


def _copy(target: Any, source: Any, strides: Sequence[int]) -> None:
    """A dimension in which the target has a stride of 0 is written once."""
    once = (*(slice(None if stride else 1) for stride in strides), ...)
    if isinstance(target, np.ndarray):
        target[once] = source[once]
    else:
        carrier = CARRIERS[target.itemsize]
        target[once].view(carrier).copy_(source[once].view(carrier))


def pack(
    obj: object, allocate: Callable[[Buffer], torch.Tensor]
) -> tuple[list[Buffer], list[torch.Tensor]]:
    """Copy `obj` into buffers from `allocate`. Other frameworks' arrays go into the pickle."""
    data, tensors = pickler.dumps(obj, _native.SendPolicy.SNAPSHOT)
    plain_bytes = {index for index, tensor in enumerate(tensors) if is_buffer(tensor)}
    for index in plain_bytes:
        tensors[index] = np.frombuffer(tensors[index].owner, np.uint8)
    sources = {
        # Another thread may rebind the tensor itself while it is being read.
        index: tensor.data if isinstance(tensor, torch.Tensor) else tensor
        for index, tensor in enumerate(tensors)
        if isinstance(tensor, torch.Tensor | np.ndarray)
    }
    wanted, laid_out = _lay_out(list(sources.values()))
    places = dict(zip(sources, laid_out, strict=True))
    listed = [places.get(*numbered) for numbered in enumerate(tensors)]
    # A frozen container is shared already, so its segments serve as buffers as they are.
    segments: list[torch.Tensor] = []
    for index, tensor in enumerate(tensors):
        if type(tensor) is _native.View and (segment := tensor.segment):
            listed[index] = _Segment(len(wanted) + len(segments))
            segments.append(builder.build(segment))
    body = pickle.dumps((data, listed, plain_bytes), 5)
    wanted.insert(0, Buffer(len(body), on_cuda=False))
    buffers = [*map(allocate, wanted), *segments]
    wanted += [Buffer(len(segment), on_cuda=False, is_frozen=True) for segment in segments]
    buffers[0].numpy()[:] = np.frombuffer(body, np.uint8)
    view = _viewer(buffers[1:])
    for index, place in places.items():
        _copy(view(place), sources[index], place.strides)
    return wanted, buffers


def unpack(buffers: list[torch.Tensor]) -> Any:
    """The object, whose tensors lie in `buffers`."""
    data, listed, plain_bytes = pickle.loads(buffers[0].numpy().data)
    view = _viewer(buffers[1:])
    tensors = [view(each) if isinstance(each, _Location) else each for each in listed]
    for index, each in enumerate(listed):
        if isinstance(each, _Segment):
            tensors[index] = _native.View.of_bytes(buffers[1 + each.buffer].numpy())
    for index in plain_bytes:
        tensors[index] = tensors[index].data
    return pickler.loads(data, tensors)
