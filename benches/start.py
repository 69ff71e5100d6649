"""Times whole programs with workers, start-up included, plain and under `tensorhop run`.

The programs are in `spawning/`, and know nothing of tensorhop. Each prints its results, which must
be the same in both runs. It needs the packages of requirements-libraries.txt.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from tensorhop import _native

PROGRAMS = {
    "fit": "Lightning, 4 epochs with training and validation loaders",
    "batches": "A loader with a Hugging Face collator, 6 epochs",
    "arrays": "A `Pool` that maps 200 arrays of 8 MiB",
    "graphs": "Dask's process scheduler, 4 computations",
    "rollouts": "Stable-Baselines3, PPO on a `SubprocVecEnv`",
    "photos": "A loader whose forked workers decode JPEGs",
}


def cpu_seconds() -> float:
    """Of all descendants, once they have ended. This process adopts those that are orphaned."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(name: str, workers: int, *launcher: str) -> tuple[float, float, str]:
    program = Path(__file__).with_name("spawning") / f"{name}.py"
    env = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *launcher, str(program), str(workers)]
    began, used = time.perf_counter(), cpu_seconds()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{name} ended with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - began, cpu_seconds() - used, done.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "programs", nargs="*", help=f"some of {', '.join(PROGRAMS)}; by default all"
    )
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    _native.set_subreaper(True)
    print("| Program | `python` | `tensorhop run` | CPU time | Less CPU |\n|---|--:|--:|--:|--:|")
    for name in options.programs or PROGRAMS:
        theirs, their_cpu, expected = measure(name, options.workers)
        ours, our_cpu, found = measure(name, options.workers, "-m", "tensorhop", "run")
        if found != expected:
            sys.exit(f"{name}: the results differ under tensorhop")
        cpu = f"{their_cpu:.1f} s to {our_cpu:.1f} s", f"{their_cpu / our_cpu:.1f}x"
        print(
            f"| {PROGRAMS[name]} | {theirs:.1f} s | {ours:.1f} s | {' | '.join(cpu)} |", flush=True
        )


if __name__ == "__main__":
    main()
