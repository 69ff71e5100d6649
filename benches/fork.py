"""A fork beside 1 GiB of arrays that came through a queue, and the writes that follow it.

The first fork copies what tensorhop delivered, so the fair comparison is of the whole: receiving
the arrays, forking twice, and writing to all of them. Memory is what they take at the end.
"""

import importlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from apart import apart

TOTAL, RUNS = 1 << 30, 3
SIZES = {"16 KiB": 16 << 10, "16 MiB": 16 << 20}
STEPS = ("receive", "first fork", "second fork", "write")


def send(queue: Any, size: int) -> None:
    array = np.ones(size, np.uint8)
    for _ in range(TOTAL // size):
        queue.put(array)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fork() -> None:
    os.waitpid(os.fork() or os._exit(0), 0)


def memory() -> int:
    """This process's own pages, and those of its heap."""
    with open("/proc/self/status") as status:
        own = next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))
    files = [link.path for link in os.scandir("/proc/self/fd")]
    heaps = [it for it in files if "tensorhop-heap" in os.path.realpath(it)]
    return own + sum(512 * os.stat(it).st_blocks for it in heaps)


def measure(module: str, size: int) -> list[float]:
    context = importlib.import_module(module).get_context("fork")
    queue, arrays, before = context.Queue(8), list[Any](), memory()
    sender = context.Process(target=send, args=(queue, size))
    sender.start()
    receiving = seconds(lambda: arrays.extend(queue.get() for _ in range(TOTAL // size)))
    sender.join()
    times = [receiving, seconds(fork), seconds(fork)]
    times.append(seconds(lambda: [np.add(array, 1, out=array) for array in arrays]))
    assert all(array[0] == array[-1] == 2 for array in arrays)
    return [*times, sum(times), memory() - before]


def main() -> None:
    print("| arrays | queue |", " | ".join(STEPS), "| in all | memory | ratio |")
    print("|---|---|" + "--:|" * (len(STEPS) + 3))
    for label, size in SIZES.items():
        standard = None
        for module in ("multiprocessing", "tensorhop.multiprocessing"):
            runs = [apart(measure, module, size) for _ in range(RUNS)]
            *times, taken = map(statistics.median, zip(*runs, strict=True))
            standard = standard or times[-1]
            cells = [f"{it * 1e3:,.0f} ms" for it in times]
            cells += [f"{taken / (1 << 30):.2f} GiB", f"{standard / times[-1]:.1f}x"]
            print(f"| {label} | `{module}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
