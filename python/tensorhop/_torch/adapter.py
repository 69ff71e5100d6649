"""PyTorch's tensors and storages.

A plain tensor is strided memory and nothing else, and the native module reads it. Any other is
taken apart here, one layer at a time, until plain ones remain.
"""

import sys
from typing import Any, NamedTuple

import torch

from .. import _native
from .._frameworks import TORCH, Sending
from .._frameworks.generic import CUDA_DEVICE_TYPES
from . import collecting, moving, other_devices, peers, private, record_stream
from .attributes import Attributes, set_state
from .moving import Move

NUMBER = TORCH

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# By size, the types that carry the bytes of those that DLPack or a copy kernel lacks.
CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_USUAL_PICKLING = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)

_DLPACK_DTYPES = {
    dtype: (code, 8 * dtype.itemsize, 1)
    for code, dtypes in {
        2: (torch.float32, torch.float16, torch.float64),
        0: (torch.int64, torch.int32, torch.int16, torch.int8),
        1: (torch.uint8, torch.uint16, torch.uint32, torch.uint64),
        4: (torch.bfloat16,),
        5: (torch.complex64, torch.complex128),
        6: (torch.bool,),
    }.items()
    for dtype in dtypes
}


class _Calls(NamedTuple):
    """See `Calls` in the binding's `access.rs`."""

    dtypes: list[Any]
    from_dlpack: Any
    current_stream: Any


CALLS = _Calls(list(_DLPACK_DTYPES.items()), private.from_dlpack, private.current_stream)
builder = _native.Exchange(NUMBER, sys.modules[__name__])


def reader(cls: type) -> Any:
    return builder if cls is torch.Tensor else None


def prepare(device_type: int, index: int) -> torch.UntypedStorage:
    """Make PyTorch ready for a device. The binding reads its allocator from the result."""
    device = torch.device("cpu")
    if device_type in CUDA_DEVICE_TYPES:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        record_stream.tolerate_our_memory()
        collecting.apply()
        peers.allow_copies(index)
        device = torch.device("cuda", index)
    return torch.UntypedStorage(0, device=device)  # type: ignore[no-untyped-call]


def prepare_for_pinning() -> None:
    """The binding calls this before the first tensor in pinned memory."""
    if torch.cuda.is_available():
        torch.cuda.init()  # type: ignore[no-untyped-call]


def rebase(tensor: Any, storage: torch.UntypedStorage, offset: int) -> Any:
    """Put a new tensor on a storage that has the same bytes. The binding calls this."""
    return tensor.set_(storage, offset, tensor.shape, tensor.stride())


def share_for_send(users: list[Any], pinned: bool, timeout: float | None) -> bool:
    """Share storages, each with a tensor on it, as the drop-in does. The binding calls this."""
    return moving.share(builder, users, Move(False, pinned=pinned, timeout=timeout))


def _users(obj: Any) -> list[tuple[torch.UntypedStorage, torch.Tensor | None]]:
    """The storages under a tensor of any kind, each with a tensor that is directly on it."""
    if other_devices.holds(obj):
        return []
    if isinstance(obj, torch.UntypedStorage):
        return [(obj, None)]
    if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return [user for inner in private.inner_tensors(obj) for user in _users(inner)]
    with private.without_subclasses():
        if obj.layout in _SPARSE:
            return [(part.untyped_storage(), None) for part in private.sparse_parts(obj.data)]
        if not private.has_storage(obj) or private.is_all_zeros(obj):
            return []
        return [(obj.untyped_storage(), obj)]


def share(tensors: list[Any]) -> list[Any]:
    users = [user for obj in tensors for user in _users(obj)]
    moving.share(builder, users, Move(True, as_in_torch=False))
    return tensors


def share_memory_(obj: Any) -> Any:
    moving.share(builder, _users(obj), Move(True))
    return obj


is_left_to_torch = moving.is_left_to_torch


def lies_in_shared_memory(obj: Any, policy: _native.SendPolicy) -> bool:
    storages = [storage for storage, _ in _users(obj) if storage.nbytes()]
    is_shared = builder.is_shared if policy.shares_only_on_request else moving.is_ours
    return bool(storages) and all(map(is_shared, storages))


def copy_of(tensor: torch.Tensor, policy: _native.SendPolicy) -> torch.Tensor | None:
    return None if policy.shares_torch_tensors else tensor.clone()


def has_same_bits(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    carrier = CARRIERS[copy.itemsize]
    return tensor.dtype == copy.dtype and torch.equal(tensor.view(carrier), copy.view(carrier))


def take_apart(obj: Any, sending: Sending) -> Any:
    policy, is_storage = sending.policy, isinstance(obj, torch.UntypedStorage)
    is_plain = not is_storage and _native.is_plain(obj)
    if is_plain:
        return _take_plain_apart(obj) if policy.shares_torch_tensors else None
    if policy.shares_torch_tensors and other_devices.holds(obj):
        return NotImplemented
    cls: Any = type(obj)
    # PyTorch's reducers take only these classes. They send any other as `pickle` does, as a leaf.
    is_torchs = cls in (torch.Tensor, torch.nn.Parameter)
    is_refused = is_torchs or not policy.replaces_torch_reducers
    if is_refused and not is_storage and obj.requires_grad and not obj.is_leaf:
        raise RuntimeError(
            "Cowardly refusing to serialize non-leaf tensor which requires_grad, since autograd "
            "does not cross processes. Call detach() on the tensor before sending it."
        )
    # First, while no alias made here obscures who else uses the old memory.
    if policy.shares_torch_tensors:
        moving.share(builder, _users(obj), Move(False, pinned=policy.pins_moved_tensors))
    # Only what is plain may be left to PyTorch, which would drop the conjugate bit, for one.
    if is_storage:
        is_left = policy.shares_torch_tensors and is_left_to_torch(obj)
        return NotImplemented if is_left else _take_storage_apart(obj)
    is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if (
        is_wrapper
        or cls.__reduce_ex__ not in _USUAL_PICKLING
        or cls.__reduce__ is not object.__reduce__
    ):
        return obj.__reduce_ex__(5)
    state = private.get_state(obj)
    if policy.replaces_torch_reducers and is_torchs and state:
        state = Attributes.of(sending).sendable(obj, state)
    elif policy.replaces_torch_reducers and cls.__reduce_ex__ is torch.nn.Parameter.__reduce_ex__:
        # PyTorch pickles any subclass of Parameter as a Parameter, so it need not have a name.
        cls = cls if Attributes.of(sending).pickles(cls) else torch.nn.Parameter
    # `detach` would let go of the GIL, and read the tensor while another thread rebinds it.
    with private.without_subclasses():
        bare, requires_grad = obj.data, obj.requires_grad
    if cls is not torch.Tensor or requires_grad or private.get_state(obj):
        torch.utils.hooks.warn_if_has_hooks(obj)
        return (
            _restore_class,
            (bare, cls, requires_grad),
            state or None,
            None,
            None,
            set_state,
        )
    return _take_bare_apart(bare)


def _take_plain_apart(tensor: torch.Tensor) -> Any:
    """In the drop-in, a plain tensor goes as it is only if that shares its whole storage."""
    storage = tensor.untyped_storage()
    if is_left_to_torch(storage):
        return NotImplemented
    if tensor.numel() or not storage.nbytes():
        return None
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _on_storage, (storage, tensor.dtype, *place)


def _take_storage_apart(storage: torch.UntypedStorage) -> Any:
    if other_devices.holds(storage):
        return other_devices.through_host(storage)
    if storage.device.type == "meta":
        return NotImplemented
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return _storage_of, (whole,)


def _take_bare_apart(tensor: torch.Tensor) -> Any:
    """Reduce a tensor of the base class with no attributes and no gradient."""
    if tensor.layout in _SPARSE:
        is_coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
        return _sparse, (private.sparse_parts(tensor), tensor.shape, tensor.layout, is_coalesced)
    if other_devices.holds(tensor):
        return other_devices.through_host(tensor)
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]
    if private.is_all_zeros(tensor):
        return torch.Tensor.detach, (tensor.clone(),)
    if tensor.is_conj():
        return _conjugate, (tensor.conj(),)
    if tensor.is_neg():
        return _negate, (private.negated(tensor),)
    carrier = tensor.view(CARRIERS[tensor.element_size()])
    if carrier.dtype == tensor.dtype or not _native.is_plain(carrier):
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} cannot be sent: its storage has been resized "
            "to nothing, or it has more than the limit of 64 dimensions"
        )
    return _retype, (carrier, tensor.dtype)


def _restore_class(
    tensor: torch.Tensor, cls: type[torch.Tensor], requires_grad: bool
) -> torch.Tensor:
    if cls is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    return private.make_subclass(cls, tensor, requires_grad)


def _storage_of(whole: torch.Tensor) -> Any:
    storage, start = whole.untyped_storage(), int(whole.storage_offset())
    return (
        storage if storage.nbytes() == len(whole) else part_of(storage, start, start + len(whole))
    )


def part_of(storage: torch.UntypedStorage, start: int, stop: int) -> torch.UntypedStorage:
    """A storage on some of another's bytes, which a resize cannot take into their neighbours."""
    part: torch.UntypedStorage = storage[start:stop]
    builder.make_resizable(part, part.device.index if part.device.type == "cuda" else -1)
    if moving.is_ours(part):
        moving.adopt(part)
    return part


def _on_storage(storage: torch.UntypedStorage, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)


def _sparse(parts: Any, shape: torch.Size, layout: torch.layout, is_coalesced: bool) -> Any:
    options: Any = {"size": shape, "device": parts[0].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.conj().detach()


def _negate(tensor: torch.Tensor) -> torch.Tensor:
    return private.negated(tensor).detach()


def _retype(carrier: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return carrier.view(dtype).detach()


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: int, pinning: int) -> torch.Tensor:
    """A shared tensor; see `_native.empty`."""
    if device >= 0 and "cuda" not in private.DEVICE_TYPES:
        raise ValueError("tensorhop cannot allocate on an AMD GPU: use torch.empty, or the CPU")
    if dtype in _DLPACK_DTYPES:
        made: torch.Tensor = _native.empty(shape, _DLPACK_DTYPES[dtype], device, pinning, NUMBER)
        return made
    if str(dtype).startswith("torch.q"):
        raise TypeError(f"a {dtype} tensor needs a scale: quantize one, then share() it")
    return _retype(empty(shape, CARRIERS[dtype.itemsize], device, pinning), dtype)
