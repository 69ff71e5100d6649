"""SIGKILL the users of a lock, a recursive lock, a condition and a barrier at random.

    python tests/soaks/soak_locks.py --kills 10000 --seed 1

Whoever has a lock writes its number beside it, and erases that before it releases. So the next one
in must find nothing there, or the number of a worker that was killed.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import tensorhop
import tensorhop.multiprocessing as mp
from soak import DEADLINE_SECONDS, SoakError, check_baseline, main, work, zeros

WORKERS = 4
LOCK, RECURSIVE, CONDITION = range(3)


class Soak:
    """Every worker ever started has its own number, from 1."""

    def __init__(self, kills: int) -> None:
        self.lock, self.recursive = mp.Lock(), mp.RLock()
        self.condition, self.barrier = mp.Condition(), mp.Barrier(2)
        self.inside, self.inherited = zeros((3,), np.int64), zeros((3,), np.int64)
        self.is_killed = zeros((kills + WORKERS + 1,), np.bool_)
        self.rounds = zeros((kills + WORKERS + 1,), np.int64)
        self.numbers = itertools.count(1)
        self.running: dict[int, int] = {}

    def occupy(self, which: int, me: int) -> None:
        if before := self.inside[which]:
            if not self.is_killed[before]:
                raise SoakError(f"workers {before} and {me} both had lock {which}")
            self.inherited[which] += 1
        self.inside[which] = me
        os.sched_yield()
        if self.inside[which] != me:
            raise SoakError(f"worker {self.inside[which]} came in while {me} had lock {which}")
        self.inside[which] = 0

    def use(self, me: int) -> None:
        warnings.filterwarnings("ignore", "the process that held this lock", RuntimeWarning)
        while True:
            with self.lock:
                self.occupy(LOCK, me)
            with self.recursive, self.recursive:
                self.occupy(RECURSIVE, me)
            with self.condition:
                self.condition.notify()
                self.condition.wait(0.0002)
                self.occupy(CONDITION, me)
            with contextlib.suppress(threading.BrokenBarrierError):
                self.barrier.wait(0.001)
            if self.barrier.broken:
                self.barrier.reset()
            self.rounds[me] += 1

    def start(self) -> None:
        number = next(self.numbers)
        self.running[number] = os.fork() or work(self.use, number)

    def kill(self, number: int) -> None:
        pid, self.is_killed[number] = self.running.pop(number), True
        os.kill(pid, signal.SIGKILL)
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            raise SoakError(f"worker {number} ended by itself, with {code}")

    def await_whole_round(self) -> None:
        """Two more ends of a round, in one worker, have a whole round between them."""
        survivors = list(self.running)
        before = self.rounds[survivors]
        while (self.rounds[survivors] - before).max() < 2:
            time.sleep(0.0002)


def run(kills: int, chance: random.Random) -> str:
    soak = Soak(kills)
    baseline = tensorhop.stats().used_bytes
    try:
        for _ in range(WORKERS):
            soak.start()
        for _ in range(kills):
            signal.alarm(DEADLINE_SECONDS)
            time.sleep(chance.uniform(0, 0.003))
            soak.kill(chance.choice(list(soak.running)))
            soak.await_whole_round()
            soak.start()
        for number in list(soak.running):
            soak.kill(number)
    finally:
        for pid in soak.running.values():
            os.kill(pid, signal.SIGKILL)
    return (
        f"{soak.rounds.sum()} rounds: no two workers had one lock at once; "
        f"{soak.inherited.sum()} times a lock passed on from a killed holder\n"
        + check_baseline(baseline)
    )


if __name__ == "__main__":
    main(__doc__, run)
