"""SIGKILL the workers of a pool, and then of executors, at random, and account for every task.

    python tests/soaks/soak_pool.py --kills 10000 --seed 1

Each task must get exactly one answer: its own result, or `WorkerDiedError`, of which each kill
excuses one. A kill breaks an executor, whose unfinished tasks then end in `BrokenProcessPool`. Some
answers come by callback, and some to a caller that waits.
"""

import collections
import contextlib
import gc
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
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
        if number // 50 % 2:
            self.pool.apply_async(negate, (sent,), callback=on_result, error_callback=on_error)
            return
        try:
            on_result(self.pool.apply(negate, (sent,)))
        except Exception as error:  # noqa: BLE001 - it is counted
            on_error(error)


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


def break_executor(chance: random.Random, outcomes: collections.Counter[str]) -> None:
    """Keep a new one busy until a kill has broken it."""
    sent: collections.deque[tuple[Any, Any]] = collections.deque()
    calls_back, called_back, wanted = chance.random() < 0.5, [], 0

    def take_oldest() -> None:
        array, future = sent.popleft()
        try:
            outcomes["right" if np.array_equal(future.result()[1], -array) else "wrong"] += 1
        except (BrokenProcessPool, CancelledError) as error:
            outcomes[type(error).__name__] += 1

    with ProcessPoolExecutor(WORKERS, mp.get_context("fork")) as executor:
        executor.submit(int).result()
        victim = chance.choice(sorted(executor._processes))
        killer = threading.Timer(chance.uniform(0, 0.003), os.kill, (victim, signal.SIGKILL))
        killer.start()
        with contextlib.suppress(BrokenProcessPool):
            for number in itertools.count():
                array = np.full(LENGTHS[number % len(LENGTHS)], number)
                sent.append((array, future := executor.submit(negate, array)))
                if calls_back:
                    wanted += 1
                    future.add_done_callback(called_back.append)
                if number % 7 == 0:
                    future.cancel()
                if len(sent) > IN_FLIGHT:
                    take_oldest()
        while sent:
            take_oldest()
        killer.join()
    if len(called_back) != wanted or len(set(called_back)) != wanted:
        raise SoakError(f"{wanted} callbacks were due, and {len(called_back)} came")


def run(kills: int, chance: random.Random) -> str:
    # Imports what the workers need, once.
    tensorhop.empty(1, np.int64)
    baseline, of_executors = tensorhop.stats().used_bytes, kills // 4
    outcomes = kill_workers(kills - of_executors, chance)
    if outcomes.keys() - {"right", "died"} or outcomes["died"] > kills - of_executors:
        raise SoakError(f"the pool's tasks ended as {dict(outcomes)}")
    futures = collections.Counter[str]()
    for _ in range(of_executors):
        signal.alarm(DEADLINE_SECONDS)
        break_executor(chance, futures)
    if futures["wrong"] or mp.active_children():
        raise SoakError(f"the executors left {mp.active_children()}, with tasks {dict(futures)}")
    gc.collect()
    return (
        f"{outcomes.total()} tasks of a pool, each answered once: {outcomes['died']} with "
        f"WorkerDiedError, and the rest with the right result\n{futures.total()} tasks of "
        f"{of_executors} executors: {dict(futures)}\n{check_baseline(baseline)}"
    )


if __name__ == "__main__":
    main(__doc__, run)
