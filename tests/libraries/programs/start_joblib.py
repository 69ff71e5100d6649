"""What scikit-learn's workers know of themselves, and how they were started."""

import multiprocessing
import os
import sys

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

import witness

WORKERS = 3


def look(folder):
    """Each worker takes one of these, since each waits for the others."""
    import time

    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < WORKERS:
        time.sleep(0.01)
    main = sys.modules["__main__"]
    seen = sys.argv[0], main.__spec__.name, os.environ["OMP_NUM_THREADS"], os.getcwd()
    is_child = multiprocessing.parent_process() is not None, os.getppid() == PARENT
    return (*seen, *is_child, multiprocessing.get_start_method(True)), np.random.random()


if __name__ == "__main__":
    import tempfile

    PARENT = os.getpid()
    with tempfile.TemporaryDirectory() as folder:
        replies = Parallel(WORKERS, batch_size=1)(delayed(look)(folder) for _ in range(WORKERS))
    seen, draws = zip(*replies, strict=True)
    starter = sys.modules.get("tensorhop._start.starter")
    witness.report(repr(seen), draws=len(set(draws)), start=starter and starter.describe())
