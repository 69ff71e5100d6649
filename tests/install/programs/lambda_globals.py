"""Functions that go by value have the worker's own globals."""

import sys
import threading

import tensorhop

SCALE, GUARD = 1, threading.Lock()


def configure(scale):
    global SCALE
    SCALE = scale


def scaled(number):
    return number * SCALE


if __name__ == "__main__":
    with tensorhop.get_context(sys.argv[1]).Pool(1, configure, (10,)) as pool:
        assert pool.apply(scaled, (1,)) == 10
        for offset in range(2):
            assert pool.apply(lambda: SCALE + offset) == 10 + offset  # noqa: B023
        if vars(sys.modules["__main__"]) is globals():
            assert not pool.apply(lambda: GUARD.locked())
    print("done")
