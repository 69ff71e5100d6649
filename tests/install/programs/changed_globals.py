"""A program that runs a task itself if it cannot be pickled never gets an outdated global."""

import dataclasses
import json
import math
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

SCALE, OFFSET, SHAPE = 1, 0, (float("nan"), abs)


def configure():
    global OFFSET
    OFFSET = 10


def shifted(x):
    return x + OFFSET


def scaled(x):
    return x * SCALE


@dataclasses.dataclass
class Point:
    x: int = 0
    limit = 1

    def norm(self):
        return math.sqrt(self.x) + len(json.dumps([]))


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(1, configure) as pool, ProcessPoolExecutor(1, context, configure) as executor:
        for run in (pool.map, executor.map):
            assert list(run(lambda x: x + OFFSET + len(SHAPE), [1])) == [13]
            assert list(run(lambda x: shifted(x) + scaled(x) + Point(x).norm(), [4])) == [22]
        SCALE = Point.limit = 2
        for run in (pool.map, executor.map):
            for task in (lambda x: x * SCALE, lambda x: scaled(x), lambda x: Point.limit):
                try:
                    print(list(run(task, [1])))
                except pickle.PicklingError as error:
                    assert "another value in the worker" in "".join(error.__notes__)
    print("done")
