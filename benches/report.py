"""What `tensorhop run --report` costs: python benches/report.py

Each job times itself under `run`, and under `run --report`, in turns. The best of each is compared.
"""

import multiprocessing
import subprocess
import sys
import time

ROUNDS = 9
FORK = multiprocessing.get_context("fork")


def put_and_get(message, count):
    queue, began = FORK.Queue(), time.perf_counter()
    for _ in range(count):
        queue.put(message)
        queue.get()
    return (time.perf_counter() - began) / count


def numbers():
    return put_and_get(1, 200_000)


def arrays():
    import numpy

    return put_and_get(numpy.zeros(4096, "u1"), 100_000)


def echo(there, back):
    for message in iter(there.get, None):
        back.put(message)


def round_trips():
    there, back, count = FORK.Queue(), FORK.Queue(), 50_000
    FORK.Process(target=echo, args=(there, back), daemon=True).start()
    began = time.perf_counter()
    for number in range(count):
        there.put(number)
        back.get()
    return (time.perf_counter() - began) / count


def tasks():
    with FORK.Pool(1) as pool:
        count, began = 5000, time.perf_counter()
        for number in range(count):
            pool.apply(abs, (number,))
        return (time.perf_counter() - began) / count


def batches():
    import torch

    loader, began = (
        torch.utils.data.DataLoader(range(20_000), 8, num_workers=1),
        time.perf_counter(),
    )
    count = sum(1 for _ in loader)
    return (time.perf_counter() - began) / count


def seconds(job, *option):
    command = [sys.executable, "-m", "tensorhop", "run", *option, __file__, "--job", job]
    return float(subprocess.check_output(command))


def main(jobs):
    for job in jobs or ("numbers", "arrays", "round_trips", "tasks", "batches"):
        pairs = [(seconds(job), seconds(job, "--report=/dev/null")) for _ in range(ROUNDS)]
        off, on = map(min, zip(*pairs, strict=True))
        print(f"{job:12} {off * 1e6:8.3f} µs, with the report {on * 1e6:8.3f}: {on / off - 1:+.1%}")


if __name__ == "__main__":
    print(globals()[sys.argv[2]]()) if sys.argv[1:2] == ["--job"] else main(sys.argv[1:])
