"""Jobs that need no PyTorch: `plain.py FUNCTION ARGUMENTS...`"""

import ast
import asyncio
import contextlib
import ctypes
import hashlib
import multiprocessing as mp
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from unittest import mock

FORK, SPAWN = mp.get_context("fork"), mp.get_context("spawn")
TASKS = [bytes(100_000)] * 16


def run_all(target, *args, count=1, context=FORK):
    children = [context.Process(target=target, args=args) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()


def produce(queue, count, size, pause):
    for _ in range(count):
        time.sleep(pause)
        queue.put(bytes(size))


def stream(method, senders_pause, receivers_pause):
    context = mp.get_context(method)
    queue = context.Queue(1)  # the stream
    child = context.Process(target=produce, args=(queue, 10, 100_000, senders_pause))
    child.start()
    for _ in range(10):
        queue.get()
        time.sleep(receivers_pause)
    child.join()


class SlowToPickle:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        until = time.monotonic() + self.seconds
        while time.monotonic() < until:
            pass
        return int, ()


def pickling(count, seconds):
    queue = FORK.Queue()
    for _ in range(count):
        queue.put(SlowToPickle(seconds))
        queue.get()


def quick_stream():
    queue, began = FORK.Queue(), time.monotonic()
    for number in range(200_000):
        queue.put(number)
        queue.get()
    print(time.monotonic() - began)


def own_channels():
    import tensorhop

    topic, latest = tensorhop.Topic(), tensorhop.Latest()
    with topic.subscribe() as messages:
        for number in range(3):
            topic.publish(number), messages.get(), latest.publish(number), latest.get()
    queue = tensorhop.Queue()
    threading.Timer(0.3, queue.put, [1]).start()
    asyncio.run(queue.get_async())


def named(name):
    import tensorhop

    with tensorhop.Queue(name=name) as queue:
        queue.put(1), queue.get()


def nap(data):
    time.sleep(0.05)
    return data


def use_pool(way):
    with FORK.Pool(2) as pool:  # the pool
        time.sleep(0.3)
        if way == "join":
            pool.map_async(nap, TASKS, 1)
            pool.close(), pool.join()
        else:
            pool.map_async(nap, TASKS, 1, len if way == "callback" else None).get()


def use_executor(way):
    with ProcessPoolExecutor(2, FORK) as executor:  # the executor
        futures = [executor.submit(nap, TASKS[0])]
        time.sleep(0.4)
        futures += [executor.submit(nap, task) for task in TASKS[1:]]
        if way == "callback":
            futures[-1].add_done_callback(id)
        if way != "shutdown":
            for future in as_completed(futures) if way == "as_completed" else futures:
                future.result()


def served():
    import tensorhop

    service = tensorhop.Service()
    (server := FORK.Process(target=service.serve, args=(nap,))).start()
    for _ in range(6):
        service.call(bytes(100_000))
    service.shutdown()
    server.join()


def send_and_end(queue, ending):
    produce(queue, 3, 1000, 0)
    if ending:
        os.kill(os.getpid(), getattr(signal, ending))


def worker_ends(ending):
    run_all(send_and_end, FORK.Queue(), ending)


def pool_worker_ends(name):
    with FORK.Pool(1) as pool, contextlib.suppress(RuntimeError):
        pool.apply(signal.raise_signal, (getattr(signal, name),))


class Settings(dict):
    __getattr__ = dict.__getitem__

    def __call__(self):
        print("ran")


def odd_children():
    run_all(Settings(a=1))
    with mock.patch("time.monotonic"):
        run_all(Settings(a=1))


def loses_its_way():
    """As after `setuid` or `chroot`, the journal can no longer be opened."""
    run_all(int)
    queue, limits = FORK.Queue(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    queue.put(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def parent_kills():
    (child := FORK.Process(target=time.sleep, args=(60,))).start()
    child.kill()
    child.join()


def job_ends(statement):
    queue = FORK.Queue()
    produce(queue, 3, 1000, 0)
    exec(statement)  # noqa: S102


def counts_signals(name):
    """Exits with how many came before a SIGRTMIN, which cannot overtake them."""
    seen, queue = [], FORK.Queue()
    signal.signal(getattr(signal, name), lambda *_: seen.append(print("got it")))
    signal.signal(signal.SIGRTMIN, lambda *_: sys.exit(len(seen)))
    print("ready")
    queue.get()


def waits():
    queue = FORK.Queue()
    produce(queue, 1, 1000, 0)
    queue.get()
    print(os.getpid())
    queue.get()


def keep_busy(threads):
    def work():
        data, until = bytes(8 << 20), time.monotonic() + 1.2
        while time.monotonic() < until:
            hashlib.sha256(data)

    team = [threading.Thread(target=work) for _ in range(threads)]
    for thread in team:
        thread.start()
    for thread in team:
        thread.join()


def teams(threads):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    run_all(keep_busy, threads, count=2)


def read_all(records, seconds):
    until = time.monotonic() + seconds
    assert sum(len(record) for record in records)
    time.sleep(max(0, until - time.monotonic()) + seconds)


def dataset(method, is_frozen):
    records = [bytes([number % 256]) * 2000 for number in range(50_000)]
    if is_frozen:
        import tensorhop

        # The list stays, but nobody touches it.
        original, records = records, tensorhop.freeze(records)  # noqa: F841
    run_all(read_all, records, 0.8 * (method == "fork"), count=2, context=mp.get_context(method))


def name_a_thread(name):
    ctypes.CDLL(None).prctl(15, name.encode())
    time.sleep(1)


def threads_named(name):
    """As the CUDA driver names its own. A test with a GPU has the real thing."""
    run_all(name_a_thread, name, count=2)


def restarts(rounds):
    for _ in range(rounds):
        run_all(int, count=2, context=SPAWN)
        if time.monotonic() > BEGAN + 1.2:
            break
    time.sleep(max(0, BEGAN + 1.2 - time.monotonic()))


def not_carried():
    from multiprocessing import queues, shared_memory

    queues.Queue(ctx=FORK)  # the standard queue
    block = shared_memory.SharedMemory(create=True, size=1)
    block.close(), block.unlink()
    without = os.environ | {"TENSORHOP": "0"}
    subprocess.run([sys.executable, "-c", "import time; time.sleep(1.2)"], env=without, check=True)


def changed_pool():
    from multiprocessing import pool

    pool.Pool.imap = lambda *_: None
    FORK.Pool(1).terminate()


if __name__ == "__main__":
    BEGAN = time.monotonic()
    globals()[sys.argv[1]](*map(ast.literal_eval, sys.argv[2:]))
