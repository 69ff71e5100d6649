"""The program of a seed, which never mentions tensorhop. It prints what it saw and used."""

import atexit
import copyreg
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np

CHOICES = {
    "method": ["fork", "spawn", "forkserver"],
    "transport": [
        "Queue",
        "bounded Queue",
        "JoinableQueue",
        "SimpleQueue",
        "Pipe",
        "Pool",
        "executor",
    ],
    "hook": [None, "register", "copyreg", "reducer_override", "persistent_id", "dumps"],
    "hook comes": ["before", "after"],
    "limit": [None, "RLIMIT_FSIZE", "RLIMIT_NOFILE", "budget"],
    "reader": ["quick", "slow"],
    "signals": [False, True],
}
HALF, SEEN = 0.5, set()
LIMITS = {"RLIMIT_FSIZE": 1 << 20, "RLIMIT_NOFILE": 64}
TABLE, SCRATCH = np.arange(1 << 19), np.empty(1 << 15)


def plan_of(seed):
    """Each choice takes turns, in an order of its own, so that a few seeds have them all."""
    plan = {}
    for name, ways in CHOICES.items():
        turn, place = divmod(seed, len(ways))
        plan[name] = random.Random(f"{name} {turn}").sample(ways, len(ways))[place]
    return plan


class Frame:
    def __init__(self, level):
        self.level = level

    def __getstate__(self):
        SCRATCH[:] = self.level
        return {"pixels": SCRATCH[:]}


def as_text(array):
    return str, (f"an array that ends in {array[-1]}",)


def set_hook(hook):
    if hook == "register":
        ForkingPickler.register(np.ndarray, as_text)
    elif hook == "copyreg":
        copyreg.pickle(np.ndarray, as_text)
    elif hook == "reducer_override":
        ForkingPickler.reducer_override = lambda _, obj: (
            as_text(obj) if type(obj) is np.ndarray else NotImplemented
        )
    elif hook == "persistent_id":
        ForkingPickler.persistent_id = lambda _, obj: SEEN.add(obj) if type(obj) is float else None
    elif hook == "dumps":
        dumps = ForkingPickler.dumps
        ForkingPickler.dumps = lambda obj, *rest: dumps("swapped" if obj is HALF else obj, *rest)


def describe(obj):
    if isinstance(obj, Frame):
        return describe(obj.pixels)
    if isinstance(obj, list):
        return list(map(describe, obj))
    return [obj.dtype.str, float(obj.sum())] if isinstance(obj, np.ndarray) else obj


def messages(seed):
    kinds = [HALF, [1, "two"], [TABLE], [TABLE], [TABLE], [np.ones(3)], [Frame(1), Frame(2)]]
    return kinds + random.Random(seed).choices(kinds, k=40)


def read(channel, count, pause, answer):
    time.sleep(pause)
    seen = []
    for _ in range(count):
        seen.append(describe(channel.recv() if hasattr(channel, "recv") else channel.get()))
        getattr(channel, "task_done", int)()
    answer.send_bytes(json.dumps(seen).encode())


def through_a_channel(context, plan, items, between):
    if plan["transport"] == "Pipe":
        channel, end = context.Pipe()
        send = end.send
    else:
        bound, _, kind = plan["transport"].rpartition(" ")
        channel = getattr(context, kind)(*([30] if bound else []))
        send = channel.put
    here, there = context.Pipe()
    pause = 0.4 if plan["reader"] == "slow" else 0
    reader = context.Process(target=read, args=(channel, len(items), pause, there))
    reader.start()
    between()
    for item in items:
        send(item)
    getattr(channel, "join", int)()
    seen = json.loads(here.recv_bytes())
    reader.join()
    return seen


def through_workers(context, plan, items, between):
    start = time.sleep, (0.4 if plan["reader"] == "slow" else 0,)
    if plan["transport"] == "Pool":
        with context.Pool(1, *start) as pool:
            between()
            return list(pool.imap(describe, items))
    with ProcessPoolExecutor(1, context, *start) as executor:
        executor.submit(int).result()
        between()
        return list(executor.map(describe, items))


def main(seed):
    plan = plan_of(seed)
    if plan["limit"] in LIMITS:
        resource.setrlimit(getattr(resource, plan["limit"]), (LIMITS[plan["limit"]],) * 2)
    os.environ["TENSORHOP_BUDGET"] = "64MiB" if plan["limit"] == "budget" else "256MiB"
    if plan["hook comes"] == "before":
        set_hook(plan["hook"])

    def between():
        if plan["hook comes"] == "after":
            set_hook(plan["hook"])
        if plan["signals"]:
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)

    context, has_workers = (
        multiprocessing.get_context(plan["method"]),
        plan["transport"] in ("Pool", "executor"),
    )
    seen = (through_workers if has_workers else through_a_channel)(
        context, plan, messages(seed), between
    )
    signal.setitimer(signal.ITIMER_REAL, 0)
    atexit.register(print, "a handler")
    weakref.finalize(TABLE, print, "a later finalizer")
    import logging

    handler = logging.getLogger().handlers[:] = [logging.Handler()]
    handler[0].close = lambda: print("a later log handler")
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))
    print(json.dumps({"MiB": peak, "descriptors": len(os.listdir("/proc/self/fd"))}))
    print(seen, SEEN)


if __name__ == "__main__":
    main(int(sys.argv[1]))
