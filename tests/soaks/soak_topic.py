"""SIGKILL the publishers and subscribers of a topic at random.

    python tests/soaks/soak_topic.py --kills 1000 --seed 1

One subscriber, the witness, is never killed, and writes down the order in which it gets the
messages. Each publisher's must be there with no gap, up to the last that it knew to be sent. What
any other subscriber got must be an unbroken stretch of that order. One that drops its oldest
messages may skip as many as it has counted. Every reader checks each byte, and then overwrites it.
"""

import os
import random
import signal
import time
from collections.abc import Callable

import numpy as np
import tensorhop
from soak import (
    DEADLINE_SECONDS,
    MAX_PER_PRODUCER,
    SoakError,
    check_baseline,
    daemonise_some,
    main,
    make,
    verify,
    work,
    zeros,
)

PUBLISHERS, SUBSCRIBERS, WITNESS = 2, 3, 0
BOUNDS = (
    {"maxsize": 8},
    {"maxsize": 1},
    {"maxbytes": 300_000},
    {},
    {"maxsize": 2, "overflow": "drop_oldest"},
)
# The most messages that one subscriber writes down, and the witness for each kill.
MAX_PER_SUBSCRIBER, MAX_PER_KILL = 1 << 14, 1 << 12


class Soak:
    """Every worker ever started has its own number."""

    def __init__(self, kills: int) -> None:
        workers = kills + PUBLISHERS + SUBSCRIBERS + 1
        self.topic = tensorhop.Topic()
        # For each worker: the messages that it knows to be sent, or has written down.
        self.done = zeros((workers,), np.int64)
        self.order = zeros((workers * MAX_PER_KILL,), np.int64)
        # For each other subscriber: each message, and its count of missed ones just after that.
        self.seen = zeros((workers, MAX_PER_SUBSCRIBER, 2), np.int64)
        self.roles: list[Callable[[int], None]] = []
        self.running: dict[int, int] = {}

    def publish(self, me: int) -> None:
        daemonise_some(me)
        for index in range(MAX_PER_PRODUCER):
            self.topic.publish(make(me, index))
            self.done[me] = index + 1
        signal.pause()

    def subscribe(self, me: int) -> None:
        daemonise_some(me)
        with self.topic.subscribe(**BOUNDS[me % len(BOUNDS)]) as messages:
            for count, (sender, index, arrays) in enumerate(messages):
                verify(sender, index, arrays)
                for array in arrays:
                    array.fill(-1)
                if me == WITNESS:
                    self.order[count] = sender * MAX_PER_PRODUCER + index
                elif count < MAX_PER_SUBSCRIBER:
                    self.seen[me, count] = sender * MAX_PER_PRODUCER + index, messages.dropped
                self.done[me] = count + 1

    def start(self, role: Callable[[int], None]) -> None:
        self.roles.append(role)
        number = len(self.roles) - 1
        self.running[number] = os.fork() or work(role, number)

    def end(self, number: int, *, kill: bool) -> None:
        pid = self.running.pop(number)
        if kill:
            os.kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code != (-signal.SIGKILL if kill else 0):
            raise SoakError(f"worker {number} ended with {code}")

    def await_messages(self, count: int) -> None:
        """The survivors must not be stuck behind the one that was killed."""
        enough = self.done[WITNESS] + count
        while self.done[WITNESS] < enough:
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                raise SoakError("a worker ended by itself")
            time.sleep(0.0002)

    def audit(self) -> str:
        order = self.order[: self.done[WITNESS]]
        if len(order) != (puts := tensorhop.stats().heaps[0].channels[0].puts):
            raise SoakError(f"the witness got {len(order)} of {puts} messages")
        place_of = {message: place for place, message in enumerate(order.tolist())}
        senders, indices = np.divmod(order, MAX_PER_PRODUCER)
        for number, role in enumerate(self.roles[1:], 1):
            if role == self.publish:
                # It may have died after its last message was out, but before it knew.
                got, known = indices[senders == number].tolist(), self.done[number]
                if got != list(range(len(got))) or len(got) - known not in (0, 1):
                    raise SoakError(f"publisher {number} sent {known}, and the witness got {got}")
            elif len(seen := self.seen[number, : self.done[number]]):
                places = np.array([place_of.get(message, -1) for message in seen[:, 0].tolist()])
                skipped = places - places[0] - np.arange(len(places))
                if places.min() < 0 or (np.diff(places) < 1).any() or (skipped > seen[:, 1]).any():
                    raise SoakError(f"subscriber {number} got the witness's messages {places}")
        return f"{len(order)} messages: no gap, no difference in order, none torn"


def run(kills: int, chance: random.Random) -> str:
    soak = Soak(kills)
    # Imports what the workers need, once.
    tensorhop.empty(1, np.int64)
    baseline = tensorhop.stats().used_bytes
    try:
        soak.start(soak.subscribe)
        soak.topic.wait_for_subscribers(1, DEADLINE_SECONDS)
        for role in [soak.publish] * PUBLISHERS + [soak.subscribe] * SUBSCRIBERS:
            soak.start(role)
        for _ in range(kills):
            signal.alarm(DEADLINE_SECONDS)
            time.sleep(chance.uniform(0, 0.006))
            victim = chance.choice([number for number in soak.running if number != WITNESS])
            soak.end(victim, kill=True)
            # Half of the time, they must recover with no help from a newcomer. It is more than
            # any backlog that the witness can have.
            if chance.random() < 0.5:
                soak.await_messages(10)
            soak.start(soak.roles[victim])
        for number in [each for each in soak.running if soak.roles[each] == soak.publish]:
            soak.end(number, kill=True)
        soak.topic.shutdown()
        for number in list(soak.running):
            soak.end(number, kill=False)
    finally:
        for pid in soak.running.values():
            os.kill(pid, signal.SIGKILL)
    return f"{soak.audit()}\n{check_baseline(baseline)}"


if __name__ == "__main__":
    main(__doc__, run)
