"""A child with two threads is blocked when its parent is killed."""

import os
import threading
import time

import tensorhop.multiprocessing as mp


def work(index):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    try:
        os.write(1, b"working\n")
        os.read(os.pipe()[0], 1)
    except KeyboardInterrupt:
        print("interrupted")
        raise


if __name__ == "__main__":
    mp.start_processes(work, start_method="forkserver")
