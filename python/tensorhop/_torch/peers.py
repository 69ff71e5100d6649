"""Letting PyTorch copy between tensorhop's memory and a GPU that is no peer of its device.

Without peer access, as on most GeForce machines, `cudaMemcpyAsync` refuses `cuMemMap` memory of
another device, and the pool is such memory. `cudaMemcpyPeerAsync` takes it, but PyTorch's default
allocator chooses that call only if it has an expandable segment on one of the two devices. So it is
given one, of 2 MiB.
"""

import torch

from . import private

_OPTION = "expandable_segments"
# By device, a tensor that keeps such a segment.
_anchors: dict[int, torch.Tensor] = {}


def _has_only_peers(index: int) -> bool:
    others = (other for other in range(torch.cuda.device_count()) if other != index)
    can_reach = torch.cuda.can_device_access_peer
    return all(can_reach(index, other) and can_reach(other, index) for other in others)


def _allocate_in_expandable_segment(index: int) -> torch.Tensor:
    """The option must be on. What a stream has cached is used first, so this takes a rare one."""
    with torch.cuda.stream(torch.cuda.Stream(index, priority=-1)):  # type: ignore[no-untyped-call]
        reserved, cached = torch.cuda.memory_reserved(index), []
        tensor = torch.empty(1, dtype=torch.uint8, device=index)
        while torch.cuda.memory_reserved(index) == reserved != 0:
            cached.append(tensor)
            tensor = torch.empty(1 << 20, dtype=torch.uint8, device=index)
        return tensor


def allow_copies(index: int) -> None:
    """Call this before PyTorch is given a tensor on that device."""
    if (
        index in _anchors
        or torch.cuda.get_allocator_backend() != "native"
        or _has_only_peers(index)
    ):
        return
    settings = private.allocator_settings()
    # Any option that a text leaves out may go back to its default, apart from this one.
    text = settings["PYTORCH_CUDA_ALLOC_CONF"]
    others = [part for part in text.split(",") if part.strip() and _OPTION not in part]
    private.set_allocator_settings(",".join([*others, f"{_OPTION}:True"]))
    try:
        _anchors[index] = _allocate_in_expandable_segment(index)
    finally:
        private.set_allocator_settings(",".join([*others, f"{_OPTION}:{settings[_OPTION]}"]))
        private.set_allocator_settings(text)
