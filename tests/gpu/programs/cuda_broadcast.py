"""Broadcasts CUDA tensors. Arguments: the backend, the number of ranks."""

import sys

import numpy as np
import pytest
import tensorhop
import torch
import torch.distributed as dist
from support.ranks import run_ranks
from tensorhop.distributed import broadcast

backend, size = sys.argv[1], int(sys.argv[2])


def make():
    grid = torch.arange(6_000_000, device="cuda").reshape(2000, 3000)
    return {
        "grid": grid,
        "row": grid[5],
        "gaps": torch.arange(100.0, device="cuda").bfloat16()[::7],
        "none": torch.empty(0, 3, device="cuda"),
        "weight": torch.nn.Parameter(torch.ones(3, device="cuda")),
        "host": torch.arange(5),
    }


def body(rank):
    for src in range(size):
        got, array = broadcast((make(), np.arange(4)) if rank == src else None, src)
        assert array.tolist() == [0, 1, 2, 3]
        torch.testing.assert_close(got, make(), rtol=0, atol=0)
        assert got["weight"].requires_grad and not tensorhop.is_shared(got)
        assert got["row"].data_ptr() == got["grid"][5].data_ptr()

        assert got["host"].add_(1).tolist() == [1, 2, 3, 4, 5]
        if size == 1:
            assert got["grid"].zero_().sum() == 0
        else:
            with pytest.raises(RuntimeError, match="invalid argument"):
                got["row"].copy_(got["grid"][0])
        dist.barrier()
        assert got["host"].tolist() == [1, 2, 3, 4, 5]
        # The pool has this round's grid and perhaps the last one's, but not one for each rank.
        pools = sum(heap.device_pool_bytes for heap in tensorhop.stats().heaps)
        assert pools < (src + 2) * got["grid"].nbytes, "the GPU has several copies"

    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros(1000, device="cuda")
        torch.cuda._sleep(200_000_000)
        assert broadcast(late.add_(rank + 1)).sum().item() == 1000


run_ranks(body, size, backend)
