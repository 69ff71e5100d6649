"""Making PyTorch's storages shared, in place, so that every view of one follows.

This handles every storage, on any build of PyTorch. A send first tries the binding's `moving.rs`,
which takes only those whose old memory nothing else can reach, and needs no Python call for them.
"""

import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .. import _native
from .._errors import TensorhopError
from .._frameworks import GENERIC
from .._patch import captures
from . import leftovers, private

_BYTE = (1, 8, 1)
# Looking through every Python object takes about as long as sharing this much.
_REVIEW_FROM_BYTES = 64 << 20
_REVIEW_FROM_BYTES_IF_ASKED = 4 << 20
# On a storage: the address at which it was found to be neither lendable nor movable.
_STUCK_AT = "_tensorhop_stuck_at"

# A storage must not lose its memory to one thread while another is copying it.
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_native.forget_readers)


class Move(NamedTuple):
    """How storages are to be shared."""

    # The program asked for it, rather than just sending them. It can then wait a little.
    explicit: bool
    # By PyTorch's rules, under which a storage that merely lies in another's memory is not shared.
    as_in_torch: bool = True
    pinned: bool = False
    timeout: float | None = None


def is_ours(storage: torch.UntypedStorage) -> bool:
    return _native.is_shared_range(storage.data_ptr(), storage.nbytes())


def _is_stuck(storage: torch.UntypedStorage) -> bool:
    return _STUCK_AT in vars(storage) and vars(storage)[_STUCK_AT] == storage.data_ptr()


def is_left_to_torch(storage: torch.UntypedStorage) -> bool:
    """Whether the drop-in must leave a storage to PyTorch's own sharing."""
    if _is_stuck(storage):
        return True
    if private.can_swap_data():
        return private.is_shared_by_torch(storage)
    return storage.nbytes() > 0 and not is_ours(storage)


def _view(storage: torch.UntypedStorage, owner: object) -> _native.View:
    device = storage.device
    on_cuda = device.type == "cuda"
    return _native.View(
        owner,
        storage.data_ptr(),
        (storage.nbytes(),),
        None,
        _BYTE,
        framework=GENERIC,
        device=device.index if on_cuda else -1,
        stream=torch.cuda.current_stream(device).cuda_stream if on_cuda else 0,
    )


def adopt(storage: torch.UntypedStorage) -> None:
    """Have a storage in another's shared memory travel by reference in the drop-in too."""
    _native.adopt(_view(storage, storage))


class _Unshared(NamedTuple):
    """A storage that is to be shared, a tensor on it, and the memory that it had then."""

    storage: torch.UntypedStorage
    tensor: torch.Tensor | None
    address: int
    size: int

    def has_changed(self) -> bool:
        """Waits let other threads resize it, and signal handlers share it."""
        return (self.storage.data_ptr(), self.storage.nbytes()) != (self.address, self.size)


def share(
    exchange: _native.Exchange,
    users: Iterable[tuple[torch.UntypedStorage, torch.Tensor | None]],
    move: Move,
) -> bool:
    """Share storages, each given with a tensor on it. False if one was left as it is."""
    all_shared, pending = True, list({private.identity(user[0]): user for user in users}.values())
    with lock, private.without_subclasses():
        while pending:
            chosen = []
            for storage, tensor in pending:
                if not storage.nbytes() or storage.device.type not in private.DEVICE_TYPES:
                    continue
                if exchange.is_shared(storage):
                    continue
                if not move.as_in_torch and is_ours(storage):
                    adopt(storage)
                elif move.as_in_torch and is_left_to_torch(storage):
                    all_shared = False
                else:
                    chosen.append(_Unshared(storage, tensor, storage.data_ptr(), storage.nbytes()))
            to_copy = [one for one in chosen if not _lend(exchange, one) and _may_move(one, move)]
            all_shared &= not any(_is_stuck(one.storage) for one in chosen)
            # Views that are copied together still overlap. In PyTorch, storages on somebody else's
            # memory part when they are shared, as two from one NumPy array do.
            together, batches = [], []
            for one in to_copy:
                if move.as_in_torch and not one.storage.resizable():
                    batches.append([one])
                else:
                    together.append(one)
            left = [one for batch in (together, *batches) for one in _copy(exchange, batch, move)]
            pending = [(one.storage, one.tensor) for one in left]
        leftovers.review(_REVIEW_FROM_BYTES_IF_ASKED if move.explicit else _REVIEW_FROM_BYTES)
    return all_shared


def _lend(exchange: _native.Exchange, one: _Unshared) -> bool:
    """Share a CUDA storage where it lies, if its allocator allows that."""
    if one.storage.device.type != "cuda":
        return False
    # The loan keeps this list, which comes to own the memory.
    owner: list[Any] = [one.storage]
    lent = _native.lend(_view(one.storage, owner))
    if lent is None or one.has_changed():
        return False
    owner[0] = _take_memory(exchange, one.storage, lent)
    return True


def _may_move(one: _Unshared, move: Move) -> bool:
    """Whether to move a storage that was not lent."""
    if one.storage.device.type != "cuda" or one.has_changed():
        return True
    # Nobody can write to a stored value, so the copy that a message makes of it is as good.
    if not move.explicit and _native.is_read_only_on_device(one.address):
        return False
    if not captures.may_have_used(one.address):
        return True
    # PyTorch has further ways to share the memory of its default allocator, such as fabric handles.
    if move.as_in_torch and torch.cuda.get_allocator_backend() == "native":
        vars(one.storage)[_STUCK_AT] = one.address
        return False
    raise TensorhopError(
        "this CUDA tensor cannot be shared where it lies, and a CUDA graph may have captured its "
        "address, so it cannot be moved: share it before the capture, send a clone, or use "
        "PyTorch's default allocator"
    )


def _copy(exchange: _native.Exchange, batch: list[_Unshared], move: Move) -> list[_Unshared]:
    """Move storages to shared copies, and return those that other code has changed meanwhile."""
    if not batch:
        return []
    views = [_view(one.storage, one.storage) for one in batch]
    copies = _native.copies(views, pinned=move.pinned, timeout=move.timeout, exchange=exchange)
    if not copies:
        return batch
    changed = []
    for one, copy in zip(batch, copies, strict=True):
        if one.has_changed():
            changed.append(one)
        else:
            old = _take_memory(exchange, one.storage, copy)
            leftovers.keep_if_needed(one.storage, old, one.tensor)
    return changed


def _take_memory(
    exchange: _native.Exchange, storage: torch.UntypedStorage, shared: _native.Array
) -> torch.UntypedStorage:
    """Give `storage` the memory of `shared`, and return a storage that has its old memory."""
    other: torch.UntypedStorage = exchange.wrap(shared).untyped_storage()
    private.swap_data(storage, other)
    exchange.register_storage(storage)
    return other
