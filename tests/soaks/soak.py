"""SIGKILL producers and consumers at random under load, and account for every message.

    python tests/soaks/soak.py --kills 10000 --seed 1

The seed fixes who is killed and after what pause; where that finds the victim is up to the
scheduler. The accounts are kept in an anonymous mapping, which owes nothing to tensorhop. Each
word of it has one writer at a time, and is written with one store.

For the first half of the kills only producers die, and no message may be missing. After that, each
killed consumer excuses one message, if it was inside `get` or had not yet entered what that gave.

A quarter of the workers close their descriptors, as daemons do, and some consumers fork.
"""

import argparse
import itertools
import mmap
import os
import random
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import tensorhop

PRODUCERS = CONSUMERS = 3
MAXSIZE = 16
# No progress for this long is a hang.
DEADLINE_SECONDS = 30
# A producer that has sent this many waits to be killed.
MAX_PER_PRODUCER = 1 << 14
# Each consumer keeps this many messages and checks them again, to see memory reused too early.
KEPT = 4
# The lengths of a message's arrays: inside the message's block, in blocks of their own, shared.
KINDS = ((16,), (4, 9000, 20_000), (16,), (2000, 2000))
SHARED_KIND = 3


class SoakError(Exception):
    """A promise was broken."""


def zeros(shape: tuple[int, ...], dtype: type) -> Any:
    """An array that forked children share. Only the pages that are written take memory."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)


def stamp(sender: int, index: int, part: int) -> int:
    """What every element of one array holds."""
    return (sender * MAX_PER_PRODUCER + index) * 4 + part


def make(sender: int, index: int) -> tuple[int, int, list[Any]]:
    kind = (sender + index) % len(KINDS)
    allocate: Any = tensorhop.empty if kind == SHARED_KIND else np.empty
    arrays = [allocate(length, np.int64) for length in KINDS[kind]]
    for part, array in enumerate(arrays):
        array[:] = stamp(sender, index, part)
    return sender, index, arrays


def verify(sender: int, index: int, arrays: list[Any]) -> None:
    is_whole = tuple(map(len, arrays)) == KINDS[(sender + index) % len(KINDS)] and all(
        (array == stamp(sender, index, part)).all() for part, array in enumerate(arrays)
    )
    if not is_whole:
        raise SoakError(f"message {index} of producer {sender} is torn")


def daemonise_some(worker: int) -> None:
    if worker % 4 == 2:
        os.closerange(3, 1024)


def overwrite_in_a_child(messages: Iterable[Any]) -> None:
    """The copies among them must be none the worse for it."""
    if not (child := os.fork()):
        for _, _, arrays in messages:
            for array in itertools.filterfalse(tensorhop.is_shared, arrays):
                array.fill(-1)
        os._exit(0)
    os.waitpid(child, 0)


class Soak:
    """The queue, its workers and the accounts. Every worker ever started has its own number."""

    def __init__(self, kills: int) -> None:
        workers = kills + 2 * (PRODUCERS + CONSUMERS) + 1
        self.queue = tensorhop.Queue(MAXSIZE)
        # For each worker: the puts that have returned, or the messages that it has entered.
        self.done = zeros((workers,), np.int64)
        # For each consumer: whether it may have a message that it has not entered.
        self.is_taking = zeros((workers,), np.bool_)
        self.died_with_a_message = self.stops = 0
        # For each message: how often it was received.
        self.received = zeros((workers, MAX_PER_PRODUCER), np.uint8)
        self.roles: list[Callable[[int], None]] = []
        self.running: dict[int, int] = {}

    def produce(self, me: int) -> None:
        daemonise_some(me)
        for index in range(MAX_PER_PRODUCER):
            self.queue.put(make(me, index))
            self.done[me] = index + 1
        signal.pause()

    def consume(self, me: int) -> None:
        daemonise_some(me)
        kept: deque[Any] = deque()
        latest: dict[int, int] = {}
        self.is_taking[me] = True
        while (message := self.queue.get()) is not None:
            sender, index, _ = message
            self.received[sender, index] += 1
            self.is_taking[me] = False
            self.done[me] += 1
            if index <= latest.get(sender, -1):
                raise SoakError(f"message {index} of producer {sender} came out of order")
            latest[sender] = index
            verify(*message)
            kept.append(message)
            if len(kept) > KEPT:
                verify(*kept.popleft())
            if me % 4 == 1 and self.done[me] % 16 == 0:
                overwrite_in_a_child(kept)
            self.is_taking[me] = True

    def start(self, role: Callable[[int], None]) -> None:
        number = len(self.roles)
        self.roles.append(role)
        self.running[number] = os.fork() or work(role, number)

    def kill(self, number: int) -> None:
        kill(number, self.running.pop(number))
        self.died_with_a_message += bool(self.is_taking[number])

    def having(self, role: Callable[[int], None]) -> list[int]:
        return [number for number in self.running if self.roles[number] == role]

    def await_progress(self) -> None:
        """Wait until the survivors have received another message."""
        consumers = self.having(self.consume)
        before = self.done[consumers].sum()
        while self.done[consumers].sum() == before:
            if (self.done[self.having(self.produce)] == MAX_PER_PRODUCER).all():
                return
            time.sleep(0.0002)

    def drain(self) -> None:
        """Kill the producers, and have the consumers empty the queue and exit."""
        for number in self.having(self.produce):
            self.kill(number)
        for _ in self.running:
            self.queue.put(None)
            self.stops += 1
        for number, pid in list(self.running.items()):
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            del self.running[number]
            if code:
                raise SoakError(f"consumer {number} ended with {code}")

    def audit(self) -> str:
        """Compare what was sent with what was received."""
        acknowledged = missing = delivered = 0
        for sender in (n for n, role in enumerate(self.roles) if role == self.produce):
            # A producer may have died after its last message was in the queue, but before it knew.
            sent = int(self.done[sender])
            counts = self.received[sender, : sent + 1]
            if counts.max() > 1:
                raise SoakError(f"a message of producer {sender} was received twice")
            acknowledged += sent
            missing += sent - int(counts[:sent].sum())
            delivered += int(counts.sum())
        # The queue's own count includes those unacknowledged messages, and the consumers' stops.
        (channel,) = tensorhop.stats().heaps[0].channels
        excused, puts = self.died_with_a_message, channel.puts - self.stops
        if max(missing, puts - delivered) > excused or puts < delivered or channel.depth:
            raise SoakError(
                f"{puts} messages were put, {delivered} received and {channel.depth} left; "
                f"{missing} acknowledged ones are missing; {excused} consumers may have had one"
            )
        return (
            f"{acknowledged} acknowledged messages: none torn, duplicated or out of order; "
            f"{missing} missing, and {excused} consumers killed while they took one"
        )


def work(role: Callable[[int], None], number: int) -> NoReturn:
    try:
        role(number)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


class Workers:
    """Workers that all do the same, round after round. Each has its own number, from 1."""

    COUNT = 4

    def __init__(self, kills: int) -> None:
        self.is_killed = zeros((kills + self.COUNT + 1,), np.bool_)
        self.rounds = zeros((kills + self.COUNT + 1,), np.int64)
        self.numbers = itertools.count(1)
        self.running: dict[int, int] = {}

    def use(self, me: int) -> None:
        raise NotImplementedError

    def start(self) -> None:
        number = next(self.numbers)
        self.running[number] = os.fork() or work(self.use, number)

    def kill(self, number: int) -> None:
        self.is_killed[number] = True
        kill(number, self.running.pop(number))

    def await_whole_round(self, of: Callable[[Any], Any]) -> None:
        """Of `any` survivor, or of `all`. Two ends of a round have a whole one between them."""
        survivors = list(self.running)
        before = self.rounds[survivors]
        while not of(self.rounds[survivors] - before >= 2):
            if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                raise SoakError(f"process {ended.si_pid} ended by itself")
            time.sleep(0.0002)

    def run(self, kills: int, chance: random.Random, going_on: Callable[[Any], Any]) -> None:
        try:
            for _ in range(self.COUNT):
                self.start()
            for _ in range(kills):
                signal.alarm(DEADLINE_SECONDS)
                time.sleep(chance.uniform(0, 0.003))
                self.kill(chance.choice(list(self.running)))
                self.await_whole_round(going_on)
                self.start()
            for number in list(self.running):
                self.kill(number)
        finally:
            for pid in self.running.values():
                os.kill(pid, signal.SIGKILL)


def kill(number: int, pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
        raise SoakError(f"worker {number} ended by itself, with {code}")


def on_alarm(*_: object) -> None:
    raise SoakError(f"nothing moved for {DEADLINE_SECONDS} s")


def check_baseline(baseline: int) -> str:
    (heap,) = tensorhop.stats().heaps
    if heap.used_bytes != baseline or len(heap.processes) != 1:
        raise SoakError(f"the heap began with {baseline} bytes in use, and ends as {heap}")
    return f"no hang; the heap is back at its baseline of {baseline} bytes"


def run(kills: int, chance: random.Random) -> str:
    soak = Soak(kills)
    # Imports what the workers need, once.
    tensorhop.empty(1, np.int64)
    baseline = tensorhop.stats().used_bytes
    try:
        for count, spares_consumers in ((kills // 2, True), (kills - kills // 2, False)):
            for role in [soak.produce] * PRODUCERS + [soak.consume] * CONSUMERS:
                soak.start(role)
            for _ in range(count):
                signal.alarm(DEADLINE_SECONDS)
                time.sleep(chance.uniform(0, 0.006))
                victim = chance.choice(
                    soak.having(soak.produce) if spares_consumers else [*soak.running]
                )
                soak.kill(victim)
                # Half of the time, the survivors must recover with no help from a newcomer's fork.
                if chance.random() < 0.5:
                    soak.await_progress()
                soak.start(soak.roles[victim])
            soak.drain()
            report = soak.audit()
    finally:
        for pid in soak.running.values():
            os.kill(pid, signal.SIGKILL)
    return f"{report}\n{check_baseline(baseline)}"


def main(about: str, run: Callable[[int, random.Random], str]) -> None:
    """The command line of each soak. `run` renews the alarm at each kill, and returns a report."""
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    signal.signal(signal.SIGALRM, on_alarm)
    began = time.monotonic()
    try:
        report = run(options.kills, random.Random(options.seed))
    except SoakError as error:
        sys.exit(f"FAILED: {error}")
    signal.alarm(0)
    print(f"{options.kills} kills in {time.monotonic() - began:.0f} s, seed {options.seed}")
    print(report)


if __name__ == "__main__":
    main(__doc__, run)
