"""Workers that use every core stop OpenMP's spinning only while they are in each other's way."""

import ctypes
import os
import sys
import threading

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


def stay_in_the_loader():
    """As threadpoolctl does for a moment: a thread has the loader's lock, and wants the GIL."""

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    def visit(*_):
        is_inside.set()
        threading.Event().wait()

    multiply()
    is_inside, list_libraries = threading.Event(), ctypes.CDLL(None).dl_iterate_phdr
    threading.Thread(target=list_libraries, args=(visit, None), daemon=True).start()
    assert is_inside.wait(DEADLINE)


def has_parked(pool, workers):
    results = [pool.apply_async(multiply) for _ in range(4 * workers)]
    parked, threads, sums = zip(*(result.get(DEADLINE) for result in results), strict=True)
    assert set(threads) == {2}
    SUMS.update(sums)
    return any(parked)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["OMP_NUM_THREADS"] = "2"
    initializer = stay_in_the_loader if "busy loader" in sys.argv else None
    with mp.get_context("spawn").Pool(2, initializer) as pool:
        if "own policy" in sys.argv:
            assert not any(has_parked(pool, 2) for _ in range(6))
        else:
            wait_until(lambda: has_parked(pool, 2))
    assert len(SUMS) == 1, "a second team has changed the rounding"
