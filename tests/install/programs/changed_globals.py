"""A program that runs a task itself if it cannot be pickled never gets an outdated global."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

SCALE, OFFSET, SHAPE = 1, 0, (float("nan"), abs)


def configure():
    global OFFSET
    OFFSET = 10


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(1, configure) as pool, ProcessPoolExecutor(1, context, configure) as executor:
        for run in (pool.map, executor.map):
            assert list(run(lambda x: x + OFFSET + len(SHAPE), [1])) == [13]
        SCALE = 2
        for run in (pool.map, executor.map):
            try:
                print(list(run(lambda x: x * SCALE, [1])))
            except pickle.PicklingError as error:
                assert "'SCALE'" in "".join(error.__notes__)
    print("done")
