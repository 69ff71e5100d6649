"""SIGKILL the users of a store and of frozen containers at random.

    python tests/soaks/soak_store.py --kills 10000 --seed 1

Each worker writes, reads, keeps, removes and makes values, in a store that evicts. Every byte of a
value follows from its number, so a torn or reused one shows. Some values are frozen containers.
"""

import collections
import os
import random
from typing import Any

import numpy as np
import tensorhop
from soak import SoakError, Workers, check_baseline, main, zeros

KEYS, MAXBYTES = 24, 1 << 20
SIZES = (10, 3000, 40_000, 150_000)


def value(number: int) -> Any:
    array = np.full(SIZES[number % len(SIZES)], number % 251, np.uint8)
    if number % 5 == 0:
        return number, tensorhop.freeze(array for _ in range(3))
    return number, [array, array + 0][: 1 + number % 3]


def check(found: Any) -> None:
    number, arrays = found
    for array in arrays:
        if len(array) != SIZES[number % len(SIZES)] or (array != number % 251).any():
            raise SoakError(f"value {number} is torn")


class Soak(Workers):
    def __init__(self, kills: int) -> None:
        super().__init__(kills)
        self.store = tensorhop.Store(MAXBYTES, overflow="evict")
        self.makers, self.takeovers = zeros((KEYS,), np.int64), zeros((1,), np.int64)

    def make(self, key: int, me: int, number: int) -> Any:
        if before := self.makers[key]:
            if not self.is_killed[before]:
                raise SoakError(f"workers {before} and {me} both made key {key}")
            self.takeovers[0] += 1
        self.makers[key] = me
        made = value(number)
        os.sched_yield()
        self.makers[key] = 0
        return made

    def use(self, me: int) -> None:
        chance, store = random.Random(me), self.store
        kept: collections.deque[Any] = collections.deque([value(1)], 8)
        while True:
            key, number = chance.randrange(KEYS), chance.randrange(1 << 30)
            store[key] = value(number)
            kept.append(store.get(chance.randrange(KEYS), kept[0]))
            if scribbled := store.pop(chance.randrange(KEYS), None):
                check(scribbled)
                scribbled[1][0].fill(255)
            key = chance.randrange(KEYS)
            kept.append(store.get_or_create(key, lambda k=key, n=number: self.make(k, me, n)))
            check(kept[0])
            check(kept[-1])
            self.rounds[me] += 1


def run(kills: int, chance: random.Random) -> str:
    soak = Soak(kills)
    baseline = tensorhop.stats().used_bytes
    # No survivor may be stuck behind the one that was killed.
    soak.run(kills, chance, all)
    while soak.store:
        check(soak.store.popitem()[1])
    return (
        f"{soak.rounds.sum()} rounds: no value was torn, and no key had two makers at once; "
        f"{soak.takeovers[0]} times a killed maker's key was made by another\n"
        + check_baseline(baseline)
    )


if __name__ == "__main__":
    main(__doc__, run)
