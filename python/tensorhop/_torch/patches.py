"""Telling PyTorch about tensorhop's memory.

Left alone, PyTorch would report a moved storage as private, move it away again in
`share_memory_()`, and collate batches into files of its own.
"""

import functools
import sys
from typing import Any

from .. import _frameworks, _imports
from .._errors import OutOfMemoryError
from .._frameworks.unserved import Unserved
from .._native import SendPolicy
from .._patch.registry import CONTEXTS, SHARE_MEMORY
from .._patch.standing_aside import heap_serves
from . import loaders, versions

# In a process's configuration: it allocates memory that its receivers will pin.
PINNED = "tensorhop_pinned"
# See `_native.empty`.
_BY_RECEIVERS, _FOR_PIN_THREAD = 1, 3


def _apply(torch: Any) -> None:
    if versions.of(torch) < versions.OLDEST or not SHARE_MEMORY.fits():
        return
    storage_class, tensor_class = torch.UntypedStorage, torch.Tensor
    is_shared, new_shared = storage_class.is_shared, storage_class._new_shared
    share_storage, share_tensor = storage_class.share_memory_, tensor_class.share_memory_

    def adapter() -> Any:
        return _frameworks.for_number(_frameworks.TORCH)

    def is_ours(storage: Any) -> bool:
        on_cpu = storage.device.type == "cpu"
        return bool(on_cpu and adapter().lies_in_shared_memory(storage, SendPolicy.DROP_IN))

    def can_move(storage: Any) -> bool:
        return (
            storage.device.type == "cpu"
            and storage.nbytes() > 0
            and heap_serves()
            and not isinstance(adapter(), Unserved)
            and not adapter().is_left_to_torch(storage)
        )

    def storage_is_shared(self: Any) -> bool:
        return is_ours(self) or bool(is_shared(self))

    def storage_share_memory_(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            adapter().share_memory_(self)
            if can_move(self)
            else share_storage(self, *args, **kwargs)
        )

    def tensor_share_memory_(self: Any) -> Any:
        # Knowing the tensor shows at once whether anything else still needs the old memory.
        if (
            torch._C._has_storage(self)
            and not torch.overrides.has_torch_function_unary(self)
            and can_move(self.untyped_storage())
        ):
            return adapter().share_memory_(self)
        return share_tensor(self)

    def storage_new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        if (
            torch.device(device).type != "cpu"
            or isinstance(adapter(), Unserved)
            or not heap_serves()
        ):
            return new_shared(size, device=device)
        if PINNED in sys.modules["multiprocessing"].current_process()._config:
            pinning = _BY_RECEIVERS
        else:
            pinning = _FOR_PIN_THREAD if loaders.is_worth_pinning(size) else 0
        return adapter().empty((size,), torch.uint8, -1, pinning).untyped_storage()

    def or_else(ours: Any, torchs: Any) -> Any:
        """A program that was not written for tensorhop knows of no budget."""

        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return ours(*args, **kwargs)
            except OutOfMemoryError:
                if not CONTEXTS.is_applied:
                    raise
            return torchs(*args, **kwargs)

        return functools.wraps(torchs)(method)

    SHARE_MEMORY.apply(
        {
            "UntypedStorage.is_shared": storage_is_shared,
            "UntypedStorage.share_memory_": or_else(storage_share_memory_, share_storage),
            "UntypedStorage._new_shared": classmethod(
                or_else(storage_new_shared, new_shared.__func__)
            ),
            "Tensor.share_memory_": functools.wraps(share_tensor)(tensor_share_memory_),
        }
    )


@functools.cache
def apply_when_imported() -> None:
    _imports.when_imported("torch", _apply)
