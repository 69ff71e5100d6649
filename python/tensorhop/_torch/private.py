"""What tensorhop takes from PyTorch beyond its public API, apart from what it patches.

tensorhop also relies on where some fields lie in PyTorch's C++ objects. Their places are found by
looking at live objects, and are used only if trying them out has the expected effect:

- The two that let a storage grow are needed on every version. A tensor on a fixed storage is left
  reaching into its neighbours when `out=` or `resize_` fails, and no call makes one resizable.
- The others serve the native fast path, and `swap_data` before PyTorch 2.12. A trial cannot show
  all that a later version means by them, so they are used only on the tested minor versions.
"""

import ctypes
import operator
from typing import Any, NamedTuple

import torch

from .. import _native
from .._errors import TensorhopError
from . import versions

if versions.of(torch) < versions.OLDEST:
    raise TensorhopError(
        f"PyTorch {torch.__version__} is too old for tensorhop: install 2.6 or later"
    )

# The kinds of device whose memory tensorhop can share. A ROCm build calls AMD's devices "cuda".
DEVICE_TYPES = ("cpu",) if torch.version.hip else ("cpu", "cuda")
_IS_RECENT = versions.has_all_of(torch, (2, 10))
EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None) if _IS_RECENT else None
# Before 2.10, a tensor or storage that came from a weak reference or the garbage collector may be
# one that another thread is destroying.
OBJECTS_KEEP_ALIVE = _IS_RECENT

_WORD = 8
# In a StorageImpl: after the vtable and the counts come the pointer, its deleter and its context,
# then the device and the size. Its flags and its allocator come after those, and before this end.
_REFERENCES, _DATA, _CONTEXT, _SIZE, _SEARCHED = 8, 16, 32, 48, 96

_is_shared = torch._C.StorageBase.is_shared  # type: ignore[attr-defined]
_storage_use_count = torch._C._storage_Use_Count
_use_count = torch.Tensor._use_count
has_storage = torch._C._has_storage
# Whether it is one of autograd's zero tensors, which have no memory.
is_all_zeros = torch.Tensor._is_zerotensor
base_of, identity = operator.attrgetter("_base"), operator.attrgetter("_cdata")
without_subclasses: Any = torch._C.DisableTorchFunction
negated = torch._neg_view
from_dlpack = torch._C._from_dlpack
make_subclass = torch.Tensor._make_subclass
get_state: Any = torch._utils._get_obj_state
set_state: Any = torch._utils._set_obj_state


class Resizing(NamedTuple):
    """See `Resizing` in the binding's `storage.rs`."""

    storage_object: int
    resizable: int
    allocator: int


class Offsets(NamedTuple):
    """See `Offsets` there."""

    resizing: Resizing
    tensor: int
    storage: int
    references: int
    data: int
    size: int


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find(address: int, words: int, value: int) -> int | None:
    return next((at for at in range(0, words * _WORD, _WORD) if _word(address + at) == value), None)


def _owned(size: int, value: int) -> torch.Tensor:
    return torch.full((size,), value, dtype=torch.uint8, device="cpu")


def _is_resizable_flag(storage: torch.UntypedStorage, at: int) -> bool:
    flag = ctypes.c_uint8.from_address(storage._cdata + at)
    if flag.value != 1:
        return False
    flag.value = 0
    is_fixed = not storage.resizable()
    flag.value = 1
    return is_fixed


def _find_resizing() -> Resizing | None:
    memory = bytearray(b"\1" * 64)
    foreign = torch.frombuffer(memory, dtype=torch.uint8, count=8)
    first, second, fixed = (it.untyped_storage() for it in (_owned(8, 0), _owned(9, 0), foreign))
    in_object = _find(id(first), 4, first._cdata)
    # Each search stops at its find. Further on lie pointers, and perhaps the end of the object.
    flag = next((at for at in range(_SIZE, _SEARCHED) if _is_resizable_flag(first, at)), None)
    if in_object is None or flag is None:
        return None
    # The allocator is the first other word that owned storages share and a foreign one lacks.
    allocators = (
        at
        for at in range(_SIZE, _SEARCHED, _WORD)
        if _word(first._cdata + at) == _word(second._cdata + at) != _word(fixed._cdata + at) == 0
        and not at <= flag < at + _WORD
    )
    if (allocator := next(allocators, None)) is None:
        return None
    ctypes.memmove(fixed._cdata + allocator, first._cdata + allocator, _WORD)
    ctypes.memmove(fixed._cdata + flag, first._cdata + flag, 1)
    torch.add(_owned(64, 1), 1, out=foreign.resize_(0))
    has_grown = foreign.tolist() == [2] * 64 and memory == b"\1" * 64
    return Resizing(in_object, flag, allocator) if has_grown else None


def _measure(resizing: Resizing) -> Offsets | None:
    owned, other = _owned(24, 1), _owned(24, 2)
    view, first, second = other[:2], owned.untyped_storage(), other.untyped_storage()
    for storage in first, second:
        found = [_word(storage._cdata + at) for at in (_DATA, _CONTEXT, _SIZE)]
        if found != [storage.data_ptr(), storage.data_ptr(), storage.nbytes()]:
            return None
    tensor_at = _find(id(owned), 4, owned._cdata)
    storage_at = _find(owned._cdata, 4, first._cdata)
    # The references from C++, as `is_used_only_by` in the binding reads them. A view adds one to
    # its base and one to its storage.
    objects = (owned, other, first, second)
    counts = [(_word(obj._cdata + _REFERENCES) & 0xFFFFFFFF) - 1 for obj in objects]
    if tensor_at is None or storage_at is None or counts != [0, 1, 1, 2]:
        return None
    offsets = Offsets(resizing, tensor_at, storage_at, _REFERENCES, _DATA, _SIZE)
    _native.swap_memory(first, second, offsets)
    return offsets if (owned.tolist(), view.tolist()) == ([2] * 24, [1, 1]) else None


with without_subclasses(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
    RESIZING = _find_resizing()
    if RESIZING is None:
        raise TensorhopError(
            f"the storages of PyTorch {torch.__version__} have changed too much: upgrade tensorhop"
        )
    OFFSETS = _measure(RESIZING) if versions.is_tested(torch) else None
_swap_data_ptr = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def can_swap_data() -> bool:
    return _swap_data_ptr is not None or OFFSETS is not None


def swap_data(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size and device, under all their views."""
    if first.nbytes() != second.nbytes():
        raise RuntimeError("a tensor changed while it was being shared: another thread resized it")
    if _swap_data_ptr is not None:
        _swap_data_ptr(first, second)
    elif OFFSETS is not None:
        _native.swap_memory(first, second, OFFSETS)
    else:
        raise TensorhopError(
            f"PyTorch {torch.__version__} cannot move a tensor to shared memory: upgrade it, "
            "or allocate with tensorhop.empty"
        )


def current_stream(index: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(index))


def allocator_settings() -> dict[str, Any]:
    """Those of the CUDA allocator, with the text that they were last set from."""
    settings: dict[str, Any] = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings


def set_allocator_settings(text: str) -> None:
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)(text)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage, in Python or not."""
    return int(_storage_use_count(storage._cdata)) - 1


def references_to(tensor: torch.Tensor) -> int:
    """Those from C++: from its views, from autograd and from DLPack exports."""
    return int(_use_count(tensor)) - 1


def is_shared_by_torch(storage: Any) -> bool:
    """Whether other processes may already have it through PyTorch, so that it must not move."""
    if not _is_shared(storage) or storage.device.type != "cpu":
        return False
    try:
        return bool(storage._get_filename() is not None or storage._get_shared_fd() >= 0)
    except RuntimeError:  # The "file_system" strategy has no descriptor to ask for.
        return True


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a wrapper subclass, such as a jagged nested tensor, is made of."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []
