"""SIGKILL a pool's workers at random under load, and account for every task.

    python tests/soaks/soak_pool.py --kills 10000 --seed 1

Each task must get exactly one answer: its own result, or `WorkerDiedError`, of which each kill
excuses one.
"""

import collections
import gc
import os
import random
import signal
import threading
import time
from typing import Any

import numpy as np
import tensorhop
import tensorhop.multiprocessing as mp
from soak import DEADLINE_SECONDS, SoakError, check_baseline, main

WORKERS = 3
IN_FLIGHT = 8
# Inside the message's block, and in one of its own.
LENGTHS = (16, 20_000)


def negate(array: Any) -> tuple[int, Any]:
    return os.getpid(), -array


class Load:
    """Keeps the pool busy from a thread of its own."""

    def __init__(self, pool: Any) -> None:
        self.pool, self.room = pool, threading.Semaphore(IN_FLIGHT)
        self.unanswered: set[int] = set()
        self.outcomes: collections.Counter[str] = collections.Counter()
        # The workers that have answered and not been killed. A pool whose workers keep dying as
        # they start gives up on its waiting tasks, rightly, so those are left alone.
        self.working: set[int] = set()
        self.is_ending = False
        self.thread = threading.Thread(target=self.submit_all, daemon=True)
        self.thread.start()

    def submit_all(self) -> None:
        number = 0
        while not self.is_ending:
            self.submit(number := number + 1)
        for _ in range(IN_FLIGHT):
            self.room.acquire()

    def submit(self, number: int) -> None:
        sent = np.full(LENGTHS[number % len(LENGTHS)], number)

        def note(outcome: str) -> None:
            self.outcomes[outcome if number in self.unanswered else "answered twice"] += 1
            self.unanswered.discard(number)
            self.room.release()

        def on_result(answer: tuple[int, Any]) -> None:
            self.working.add(answer[0])
            note("right" if np.array_equal(answer[1], -sent) else "wrong")

        def on_error(error: BaseException) -> None:
            note("died" if isinstance(error, tensorhop.WorkerDiedError) else repr(error))

        self.room.acquire()
        self.unanswered.add(number)
        self.pool.apply_async(negate, (sent,), callback=on_result, error_callback=on_error)


def kill_workers(kills: int, chance: random.Random) -> collections.Counter[str]:
    with mp.get_context("fork").Pool(WORKERS) as pool:
        load, killed = Load(pool), collections.deque[int](maxlen=4 * WORKERS)
        for _ in range(kills):
            signal.alarm(DEADLINE_SECONDS)
            time.sleep(chance.uniform(0, 0.006))
            # A killed worker's last answer can come after its death.
            while not (victims := sorted(load.working.copy() - set(killed))):
                time.sleep(0.0002)
            killed.append(chance.choice(victims))
            os.kill(killed[-1], signal.SIGKILL)
            load.working.difference_update(killed)
        load.is_ending = True
        load.thread.join()
    pool.join()
    return load.outcomes


def run(kills: int, chance: random.Random) -> str:
    # Imports what the workers need, once.
    tensorhop.empty(1, np.int64)
    baseline = tensorhop.stats().used_bytes
    outcomes = kill_workers(kills, chance)
    if outcomes.keys() - {"right", "died"} or outcomes["died"] > kills:
        raise SoakError(f"after {kills} kills, the tasks ended as {dict(outcomes)}")
    gc.collect()
    return (
        f"{outcomes.total()} tasks, each answered once: {outcomes['died']} with WorkerDiedError, "
        f"and the rest with the right result\n{check_baseline(baseline)}"
    )


if __name__ == "__main__":
    main(__doc__, run)
