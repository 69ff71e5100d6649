"""Three children in turn, which import NumPy. With SLOW, one that is really spawned takes long."""

import os
import time

if __name__ != "__main__" and os.environ.get("SLOW"):
    time.sleep(0.3)

import multiprocessing as mp
import sys

import numpy  # noqa: F401

if __name__ == "__main__":
    mp.set_forkserver_preload(os.environ.get("PRELOAD", "").split())
    for number in range(3):
        if sys.argv[2:]:
            os.environ[sys.argv[2]] = str(number)
        (child := mp.get_context(sys.argv[1]).Process()).start()
        child.join()
