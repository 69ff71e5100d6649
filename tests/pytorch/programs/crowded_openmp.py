"""Workers that use every core stop OpenMP's spinning only while they are in each other's way."""

import os
import sys

import tensorhop.multiprocessing as mp
import torch
from support import DEADLINE, wait_until

SUMS = set()


def multiply():
    matrix = torch.rand(300, 300, generator=torch.Generator().manual_seed(0)) / 10
    for _ in range(5):
        product = (matrix @ matrix).exp()
    names = [open(f"/proc/self/task/{it}/comm").read() for it in os.listdir("/proc/self/task")]  # noqa: SIM115
    return "tensorhop-omp\n" in names, torch.get_num_threads(), product.sum().item()


def has_parked(pool, workers):
    results = [pool.apply_async(multiply) for _ in range(4 * workers)]
    parked, threads, sums = zip(*(result.get(DEADLINE) for result in results), strict=True)
    assert set(threads) == {2}
    SUMS.update(sums)
    return any(parked)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["OMP_NUM_THREADS"] = "2"
    with mp.get_context("spawn").Pool(2) as pool:
        if sys.argv[1:]:
            assert not any(has_parked(pool, 2) for _ in range(6))
        else:
            wait_until(lambda: has_parked(pool, 2))
    assert len(SUMS) == 1, "a second team has changed the rounding"
