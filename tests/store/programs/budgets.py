"""Run with a budget of 16 MiB."""

import numpy as np
import tensorhop
from support import finish, kill
from support.heap_probes import MIB, idle, raises, started


def store():
    cache = tensorhop.Store()
    cache["a"] = np.ones(MIB, np.uint8)
    for size, phrase in ((17, "can never fit"), (15, "store")):
        with raises(tensorhop.OutOfMemoryError, phrase):
            cache["a"] = np.zeros(size * MIB, np.uint8)
    assert cache["a"].all()


def evicting():
    for maxbytes, size in ((1 << 30, MIB), (12 * MIB, 10 * MIB), (1 << 30, 8)):
        with tensorhop.Store(maxbytes, overflow="evict") as cache:
            for key in range(min(100_000, 50 * MIB // size)):
                cache[key] = np.full(size, key % 251, np.uint8)
            assert cache[key][-1] == key % 251 and 0 not in cache


def pinned_by_the_dead():
    cache, ready = tensorhop.Store(), tensorhop.Queue()
    cache["a"] = np.ones(10 * MIB, np.uint8)
    reader = started(lambda: (cache["a"], ready.put(None), idle()))
    ready.get()
    finish(started(cache.clear))
    kill(reader)
    ready.put(np.ones(10 * MIB, np.uint8))


def frozen_value():
    """It goes by reference, so nothing has to make room on the heap for it."""
    cache = tensorhop.Store(maxbytes=15 << 20, overflow="evict")
    for number in range(6):
        cache[number] = np.ones(1 << 20, np.uint8)
    cache["frozen"] = tensorhop.freeze(np.ones(1 << 20, np.uint8) for _ in range(6))
    assert len(cache) == 7
