"""Kill or stop templates, their keepers and their children at random, while children are started.

    python tests/soaks/soak_start.py --kills 10000 --seed 1

No start may hang or fail, each child that was left alone must give the right answer, and no process
may be left.
"""

import collections
import contextlib
import gc
import os
import random
import signal
import sys
import threading
import time
from multiprocessing import resource_tracker
from typing import Any

import numpy as np
import psutil
import tensorhop.multiprocessing as mp
from soak import DEADLINE_SECONDS, SoakError, main
from tensorhop._start import starter

MARK = "SOAK_START_OF"


def answer(number: int) -> None:
    sys.exit(2 * int(np.arange(number + 1)[-1]) + (gc.get_freeze_count() > 1000))


def start_children(outcomes: collections.Counter[str], ending: threading.Event) -> None:
    number = 0
    while not ending.is_set():
        number = number % 100 + 1
        try:
            child = mp.get_context("spawn").Process(target=answer, args=(number,))
            child.start()
        except BrokenPipeError:
            # From Python 3.12 on, the standard error for a child that is killed as it starts.
            outcomes["killed"] += 1
            continue
        # As without tensorhop, `join` can return while another thread's `start` is reaping it.
        while child.exitcode is None:
            child.join()
        known = {2 * number: "real", 2 * number + 1: "warm", -signal.SIGKILL: "killed"}
        outcomes[known.get(child.exitcode, f"exit code {child.exitcode}")] += 1


def descendants() -> list[Any]:
    """Also those that have been orphaned. The resource tracker is the standard library's."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == str(os.getpid()) and process.pid != os.getpid():
                found.append(process)
    return found


def run(kills: int, chance: random.Random) -> str:
    resource_tracker.ensure_running()
    os.environ[MARK] = str(os.getpid())
    # It would soon give up on templates, rightly, and wait long for each that is stopped.
    starter._MOST_FAILURES, starter._FORK_SECONDS = sys.maxsize, 0.2
    outcomes, ending = collections.Counter[str](), threading.Event()
    threads = [threading.Thread(target=start_children, args=(outcomes, ending)) for _ in range(2)]
    # The first child is left alone: if it dies, there is nothing to make a template of.
    (first := mp.get_context("spawn").Process(target=answer, args=(1,))).start()
    first.join()
    for thread in threads:
        thread.start()
    for _ in range(kills):
        signal.alarm(DEADLINE_SECONDS)
        goal = outcomes.total() + chance.choice((0, 0, 1, 4))
        while outcomes.total() < goal or not (victims := descendants()):
            time.sleep(0.002)
        with contextlib.suppress(psutil.Error):
            victim = chance.choice(victims)
            if chance.random() < 0.2:
                victim.suspend()
                time.sleep(chance.uniform(0, 0.3))
            victim.kill()
    ending.set()
    for thread in threads:
        thread.join()
    starter._end_templates()
    while descendants():
        time.sleep(0.01)
    if len(left := psutil.Process().children()) != 1:
        raise SoakError(f"besides the resource tracker, there are still some of {left}")
    if outcomes.keys() - {"real", "warm", "killed"} or outcomes["killed"] > kills:
        raise SoakError(f"after {kills} kills, the children ended as {dict(outcomes)}")
    if not outcomes["warm"]:
        raise SoakError(f"no child started warm: {starter.describe()}")
    return f"the children ended as {dict(outcomes)}, and no process is left"


if __name__ == "__main__":
    main(__doc__, run)
