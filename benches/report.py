"""What `tensorhop run --report` costs: python benches/report.py [JOB...]

Each job times short bursts of its work, under `run` and under `run --report` in turns. The quickest
burst of each is compared, since the machine's noise is larger than the difference.
"""

import multiprocessing
import subprocess
import sys
import timeit

ROUNDS, BURSTS = 7, 40
FORK = multiprocessing.get_context("fork")


def best(step, count):
    return min(timeit.repeat(step, number=count, repeat=BURSTS)) / count


def numbers(message=1):
    """`put` and `get` of a number, in one process"""
    queue = FORK.Queue()
    return best(lambda: (queue.put(message), queue.get()), 2000)


def arrays():
    """The same with an array of 4 KiB"""
    import numpy

    return numbers(numpy.zeros(4096, "u1"))


def echo(there, back):
    for message in iter(there.get, None):
        back.put(message)


def round_trips():
    """A number's round trip through two queues"""
    there, back = FORK.Queue(), FORK.Queue()
    FORK.Process(target=echo, args=(there, back), daemon=True).start()
    return best(lambda: (there.put(1), back.get()), 1000)


def tasks():
    """A pool's task that does nothing"""
    with FORK.Pool(1) as pool:
        return best(lambda: pool.apply(abs, (1,)), 200)


def batches(workers=1):
    """A loader's batch of 8 numbers"""
    from torch.utils.data import DataLoader

    return best(iter(DataLoader(range(1 << 20), 8, num_workers=workers)).__next__, 50)


def own_batches():
    """The same with no worker"""
    return batches(0)


JOBS = {job.__name__: job for job in (numbers, arrays, round_trips, tasks, batches, own_batches)}


def seconds(name, *option):
    command = [sys.executable, "-m", "tensorhop", "run", *option, __file__, "--job", name]
    return float(subprocess.check_output(command))


def main(names):
    print("| | `run` | `run --report` | More |\n|---|--:|--:|--:|")
    for name in names or JOBS:
        pairs = [(seconds(name), seconds(name, "--report=/dev/null")) for _ in range(ROUNDS)]
        off, on = (min(times) * 1e6 for times in zip(*pairs, strict=True))
        cells = JOBS[name].__doc__, f"{off:.2f} µs", f"{on:.2f} µs", f"{on / off - 1:.1%}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(JOBS[sys.argv[2]]())
    else:
        main(sys.argv[1:])
