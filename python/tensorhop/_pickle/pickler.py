"""Pickling a message that is more than plain containers, with its tensors left out.

Each tensor leaves an out-of-band buffer in its place, and the unpickler takes the next object that
it is given for each. So no state outside the two calls says which message a tensor belongs to.
Other libraries' out-of-band buffers are among the tensors, and so are the pieces of a long pickle.
"""

import pickle
from typing import Any

from .. import _frameworks, _native
from . import _pieces, by_value

# It is writable, or the unpickler would ask for a read-only view of the tensor in its place.
_GAP = pickle.PickleBuffer(bytearray())
# A smaller buffer costs less inside the pickle.
_LEAST_BUFFER = 4 << 10


def _fill(tensor: Any) -> Any:
    return tensor


def _upload(tensor: Any, device: Any) -> Any:
    return tensor.to(device)


class _Tensors(list[Any]):
    def __init__(self, policy: _native.SendPolicy, least_buffer: int) -> None:
        self.policy, self.least_buffer = policy, least_buffer

    def leave_out(self, tensor: object) -> tuple[Any, ...]:
        self.append(tensor)
        return _fill, (_GAP,)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer is _GAP:
            return False
        row = buffer.raw()
        if len(row) < self.least_buffer and not _native.is_shared_buffer(row, self.policy):
            return True
        self.append(_native.View.of_bytes(row))
        return False


class _HostTensors(_Tensors):
    """For what must lie in host memory. Each unpickling uploads a CUDA tensor anew."""

    def leave_out(self, tensor: Any) -> Any:
        if getattr(tensor, "is_cuda", False):
            # PyTorch's own pickling would write the whole storage for each view of it.
            return _upload, (tensor.cpu(), tensor.device)
        is_on_device = hasattr(tensor, "__cuda_array_interface__")
        return NotImplemented if is_on_device else super().leave_out(tensor)


class _Pickler(by_value.Pickler):
    sending: _frameworks.Sending
    tensors: _Tensors

    reducer_override = by_value.sieve()

    def reduce(self, obj: Any) -> Any:
        if adapter := _frameworks.for_object(obj):
            reduced = _frameworks.reduce(adapter, obj, self.sending, self.tensors.leave_out)
            if reduced is not NotImplemented:
                return reduced
        reducer = by_value.REDUCERS.get(type(obj))
        return reducer(obj) if reducer else self.reduce_code(obj)


def dumps(
    obj: object,
    policy: _native.SendPolicy,
    least_buffer: int = _LEAST_BUFFER,
    from_device: bool = False,
) -> tuple[bytes, list[Any]]:
    """The pickle and the tensors. For a long pickle, the first is the number of its pieces."""
    pieces, tensors = (
        _pieces.Pieces(),
        (_HostTensors if from_device else _Tensors)(policy, least_buffer),
    )
    pickler = _Pickler(pieces, 5, buffer_callback=tensors.is_in_band)
    pickler.sending, pickler.tensors = _frameworks.Sending(policy), tensors
    if policy.code:
        pickler.send_code(policy.code)
    pickler.dump(obj)
    if len(pieces) == 1:
        return pieces[0], tensors
    return b"%d" % len(pieces), [*tensors, *map(_native.View.of_bytes, pieces)]


def loads(data: bytes, tensors: list[Any]) -> Any:
    if data.startswith(pickle.PROTO):
        return pickle.loads(data, buffers=tensors)
    return _pieces.load(tensors[-int(data) :], tensors)
