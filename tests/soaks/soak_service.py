"""SIGKILL the servers and the callers of a service at random, and account for every call.

    python tests/soaks/soak_service.py --kills 10000 --seed 1

Callers block, await or submit. Servers spoil each request after reading it, so a retry that saw
that would give a wrong reply. A call has no timeout unless it is meant to run out, so one that is
lost stops its caller, which shows.
"""

import asyncio
import collections
import itertools
import os
import random
import signal
import time
from typing import Any

import numpy as np
import tensorhop
from soak import DEADLINE_SECONDS, SoakError, check_baseline, main, work, zeros

RETRIES, AT_ONCE, SIZES = 1, 6, (8, 4096, 100_000)
ENDINGS = ("replied", "raised", "timed out", "lost their servers")
# How often each caller's latest calls have been started.
REMEMBERED = 1 << 12
starts: Any = None


def place_of(number: int) -> tuple[int, int]:
    return number >> 32, number % REMEMBERED


def request_for(number: int) -> tuple[int, Any]:
    return number, np.full(SIZES[number % len(SIZES)], 1 + number % 251, np.uint8)


def handle(request: tuple[int, Any]) -> tuple[int, Any]:
    number, array = request
    starts[place_of(number)] += 1
    reply = array.copy()
    array[:] = 0
    os.sched_yield()
    if number % 17 == 0:
        raise KeyError(number)
    return number, reply


class Soak:
    """Every worker ever started has its own number, from 1."""

    def __init__(self, kills: int) -> None:
        global starts
        starts = zeros((kills + 8, REMEMBERED), np.uint8)
        self.service = tensorhop.Service(8, retries=RETRIES)
        self.callers = [self.block, self.wait_in_asyncio, self.submit]
        self.ended = zeros((kills + 8, len(ENDINGS)), np.int64)
        self.numbers = itertools.count(1)
        self.running: dict[int, tuple[int, Any]] = {}

    def serve_singly(self, _me: int) -> None:
        self.service.serve(handle)

    def serve_batches(self, _me: int) -> None:
        self.service.serve(lambda batch: [*map(handle, batch)], max_batch=4, max_wait=0.0002)

    def enter(self, me: int, number: int, outcome: Any) -> None:
        if isinstance(outcome, tuple):
            if outcome[0] != number or not np.array_equal(outcome[1], request_for(number)[1]):
                raise SoakError(f"call {number} got a wrong reply")
            ending = 0
        elif isinstance(outcome, KeyError) and outcome.args[0] % 17 == 0:
            ending = 1
        elif isinstance(outcome, TimeoutError) and self.timeout(number):
            ending = 2
        elif isinstance(outcome, tensorhop.WorkerDiedError):
            ending = 3
        else:
            raise SoakError(f"call {number} ended in {outcome!r}")
        # A server may die between starting a call and counting it.
        count = starts[place_of(number)]
        if count > RETRIES + 1 or (ending == 0 and not count):
            raise SoakError(f"call {number} was started {count} times, and {ENDINGS[ending]}")
        starts[place_of(number + REMEMBERED // 2)] = 0
        self.ended[me, ending] += 1

    @staticmethod
    def timeout(number: int) -> float | None:
        return 0.0002 if number % 13 == 0 else None

    def block(self, me: int) -> None:
        for number in itertools.count(me << 32):
            try:
                outcome = self.service.call(request_for(number), self.timeout(number))
            except Exception as error:  # noqa: BLE001 - `enter` judges it
                outcome = error
            self.enter(me, number, outcome)

    def wait_in_asyncio(self, me: int) -> None:
        async def run() -> None:
            for first in itertools.count(me << 32, AT_ONCE):
                numbers = range(first, first + AT_ONCE)
                calls = (self.service.call_async(request_for(n), self.timeout(n)) for n in numbers)
                outcomes = await asyncio.gather(*calls, return_exceptions=True)
                for number, outcome in zip(numbers, outcomes, strict=True):
                    self.enter(me, number, outcome)

        asyncio.run(run())

    def submit(self, me: int) -> None:
        futures: collections.deque[Any] = collections.deque()
        for number in itertools.count(me << 32):
            futures.append((number, self.service.submit(request_for(number))))
            if len(futures) > AT_ONCE:
                oldest, future = futures.popleft()
                self.enter(me, oldest, future.exception() or future.result())

    def start(self, role: Any) -> None:
        number = next(self.numbers)
        self.running[number] = os.fork() or work(role, number), role

    def kill(self, number: int) -> Any:
        pid, role = self.running.pop(number)
        os.kill(pid, signal.SIGKILL)
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            raise SoakError(f"worker {number} ended by itself, with {code}")
        return role

    def await_every_caller(self) -> None:
        """Each must end more calls than it can have had under way."""
        callers = [number for number, (_, role) in self.running.items() if role in self.callers]
        before = self.ended[callers].sum(1)
        while (self.ended[callers].sum(1) - before).min() <= AT_ONCE + 1:
            if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                raise SoakError(f"process {ended.si_pid} ended by itself")
            time.sleep(0.0005)


def run(kills: int, chance: random.Random) -> str:
    soak = Soak(kills)
    # Imports what the workers need, once.
    for module in ("aio", "service.client", "service.server"):
        __import__(f"tensorhop._channels.{module}")
    baseline, servers = tensorhop.stats().used_bytes, [soak.serve_singly, soak.serve_batches]
    try:
        for role in servers + soak.callers:
            soak.start(role)
        for turn in range(kills):
            signal.alarm(DEADLINE_SECONDS)
            time.sleep(chance.uniform(0, 0.003))
            soak.start(soak.kill(chance.choice(list(soak.running))))
            # Not each time, so that a retry may meet a second death.
            if turn % 3 == 2 or turn == kills - 1:
                soak.await_every_caller()
        for number in list(soak.running):
            soak.kill(number)
    finally:
        for pid, _ in soak.running.values():
            os.kill(pid, signal.SIGKILL)
    counts = ", ".join(f"{n} {how}" for n, how in zip(soak.ended.sum(0), ENDINGS, strict=True))
    return (
        f"no reply was wrong, and no call was lost or started too often: {counts}\n"
        + check_baseline(baseline)
    )


if __name__ == "__main__":
    main(__doc__, run)
