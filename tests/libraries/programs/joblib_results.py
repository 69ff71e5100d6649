"""Results that joblib treats in ways of its own."""

import sys

import joblib
import numpy as np

import witness

SCRATCH = np.empty(1 << 16)


class Frame:
    def __init__(self, level):
        self.level = level

    def __getstate__(self):
        SCRATCH[:] = self.level
        return {"pixels": SCRATCH[:]}


def make(kind, file):
    large = np.arange(1 << 16, dtype=float)
    if kind == "read-only":
        large.flags.writeable = False
    return {
        "frames": lambda: [Frame(1), Frame(2)],
        "file": lambda: [np.asarray(np.memmap(file, mode="r"))[1:]],
        "fortran": lambda: [large.reshape(256, 256).T],
        "strided": lambda: [large[::2]],
        "twice": lambda: [large, large],
    }.get(kind, lambda: [large])()


def describe(array):
    array = getattr(array, "pixels", array)
    flags = array.flags.writeable, array.flags.c_contiguous, array.flags.f_contiguous
    return type(array).__name__, float(array.sum()), *flags


if __name__ == "__main__":
    np.ones(1 << 17, np.uint8).tofile(file := f"{sys.argv[1]}/data.bin")
    kinds = "frames", "file", "fortran", "strided", "twice", "read-only"
    results = joblib.Parallel(2)(joblib.delayed(make)(kind, file) for kind in kinds)
    witness.report(repr([(*map(describe, it), it[0] is it[-1]) for it in results]))
