"""SIGKILL the users of a lock, a recursive lock, a condition and a barrier at random.

    python tests/soaks/soak_locks.py --kills 10000 --seed 1

Whoever has a lock writes its number beside it, and erases that before it releases. So the next one
in must find nothing there, or the number of a worker that was killed.
"""

import contextlib
import os
import random
import threading
import warnings

import numpy as np
import tensorhop
import tensorhop.multiprocessing as mp
from soak import SoakError, Workers, check_baseline, main, zeros

LOCK, RECURSIVE, CONDITION = range(3)


class Soak(Workers):
    def __init__(self, kills: int) -> None:
        super().__init__(kills)
        self.lock, self.recursive = mp.Lock(), mp.RLock()
        self.condition, self.barrier = mp.Condition(), mp.Barrier(2)
        self.inside, self.inherited = zeros((3,), np.int64), zeros((3,), np.int64)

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


def run(kills: int, chance: random.Random) -> str:
    soak = Soak(kills)
    baseline = tensorhop.stats().used_bytes
    soak.run(kills, chance, any)
    return (
        f"{soak.rounds.sum()} rounds: no two workers had one lock at once; "
        f"{soak.inherited.sum()} times a lock passed on from a killed holder\n"
        + check_baseline(baseline)
    )


if __name__ == "__main__":
    main(__doc__, run)
