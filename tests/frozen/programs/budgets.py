"""Run with a budget of 16 MiB."""

import itertools

import numpy as np
import tensorhop
from support.heap_probes import KIB, MIB, raises, used


def frozen():
    with raises(tensorhop.OutOfMemoryError, "can never fit"):
        tensorhop.freeze([1, np.zeros(17 * MIB, np.uint8)])
    with raises(tensorhop.OutOfMemoryError, "the heap is full"):
        tensorhop.freeze(itertools.repeat(np.zeros(KIB)))
    assert used() == 0
    assert len(tensorhop.freeze(itertools.repeat(np.zeros(KIB), 1800))) == 1800
