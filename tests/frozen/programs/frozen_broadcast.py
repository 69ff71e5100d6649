"""Ranks of different users cannot share a heap, so as root, the last two count as another host."""

import os

import numpy as np
import tensorhop
import tensorhop.distributed
import torch.distributed as dist
from support.heap_probes import MIB, used
from support.ranks import run_ranks


def body(rank):
    # First, while the interpreter's files can still be read.
    tensorhop.distributed.broadcast(tensorhop.freeze([np.ones(1)]), 0, dist.new_group())[0]
    if os.geteuid() == 0 and rank >= 2:
        os.seteuid(65534)
    own = (
        tensorhop.freeze(np.full(MIB, number, np.uint8) for number in range(8)) if rank == 0 else 0
    )
    found = tensorhop.distributed.broadcast({"records": own, "other": np.arange(3)})
    assert type(found["records"]) is tensorhop.FrozenList and found["other"].tolist() == [0, 1, 2]
    for _ in range(2):
        for number, array in enumerate(found["records"]):
            assert (array == number).all()
            array[:] = 255
        dist.barrier()
    assert 8 * MIB < used() < 10 * MIB, used()
    dist.barrier()
    os.seteuid(os.getuid())


if __name__ == "__main__":
    run_ranks(body, 4)
