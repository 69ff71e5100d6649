"""One of four ranks that torchrun starts on two hosts."""

import numpy as np
import torch
import torch.distributed as dist
from tensorhop.distributed import broadcast

dist.init_process_group("gloo")
rank = dist.get_rank()


def make():
    return torch.arange(3 << 20), np.arange(1 << 19), b"x" * (4 << 20)


for src in (1, 2):
    tensor, array, text = broadcast(make() if rank == src else None, src)
    assert torch.equal(tensor, make()[0]) and (array == make()[1]).all()
    assert text == make()[2]
    dist.barrier()
    tensor[rank] = array[rank] = -1
    dist.barrier()
    expected = [-1 if index == rank else index for index in range(4)]
    assert tensor[:4].tolist() == array[:4].tolist() == expected
dist.destroy_process_group()
