"""One child is still cleaning up after its parent's death when its sibling ends."""

import os
import time

import tensorhop.multiprocessing as mp
from support import wait_until
from support.processes import is_running


def work(index, pids, is_cleaning):
    try:
        pids[index] = os.getpid()
        wait_until(lambda: all(pids))
        os.write(1, b"working\n")
        time.sleep(600)
    except KeyboardInterrupt:
        if index == 0:
            is_cleaning.value = True
            wait_until(lambda: not is_running(pids[1]))
            os.write(1, b"clean\n")
        else:
            wait_until(lambda: is_cleaning.value)


if __name__ == "__main__":
    mp.start_processes(work, (mp.RawArray("i", 2), mp.RawValue("b")), 2, start_method="fork")
