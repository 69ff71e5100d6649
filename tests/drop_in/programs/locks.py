"""Locks and values in processes whose exit, heap or host is unusual."""

import atexit
import contextlib
import multiprocessing
import os
import queue
import resource
import signal
import sys
import time
import warnings
from multiprocessing import resource_tracker, util

import tensorhop
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, wait_until
from support.heap_probes import MIB, descriptors, heap_pages, raises, started

warnings.simplefilter("ignore", RuntimeWarning)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def bare_fork_exits():
    lock = mp.Lock()
    if not (child := os.fork()):
        atexit.register(lock.acquire)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert not lock.acquire(timeout=0.05)


def fork_during_an_exit():
    lock = mp.Lock()

    def fork_a_holder():
        if not (child := os.fork()):
            lock.acquire()
            die()
        os.waitpid(child, 0)

    finish(started(lambda: util.Finalize(None, fork_a_holder, exitpriority=-2 * sys.maxsize)))
    assert lock._semlock._count() == 0
    assert lock.acquire(timeout=DEADLINE)


def holder_that_is_never_reaped():
    """A process that forks with no room for its child's holds keeps its own for good."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
    tensorhop.Queue()  # Under that limit, the drop-in would make no heap itself.
    lock = mp.Lock()

    def hold_and_fork():
        lock.acquire()
        _kept = [mp.Lock() for _ in range(6000)]
        ended, alive = os.pipe()
        while not tensorhop.stats().errors:
            if not os.fork():
                os.close(alive)
                os.read(ended, 1)
                os._exit(0)
        die()

    holder = started(hold_and_fork)
    holder.join(DEADLINE)
    assert holder.exitcode == -signal.SIGKILL
    assert lock.acquire(timeout=DEADLINE)


def answer(lock, semaphore, condition, barrier, value, array):
    barrier.wait(DEADLINE)
    with lock, semaphore, condition:
        value.value = array[-1] = 1
        condition.notify()


def use_everything(method, length=100):
    condition, barrier = mp.Condition(), mp.Barrier(2)
    value, array = mp.Value("i"), mp.Array("B", length)
    assert bytes(array.get_obj()) == bytes(length)
    things = (mp.Lock(), mp.BoundedSemaphore(), condition, barrier, value, array)
    child = started(answer, *things, method=method)
    with condition:
        barrier.wait(DEADLINE)
        assert condition.wait(DEADLINE)
    finish(child)
    assert (value.value, array[-1]) == (1, 1)


def on_a_full_heap(method):
    channel = tensorhop.Queue()
    for size in (MIB, 1 << 14, 1 << 8, 0):
        with contextlib.suppress(queue.Full):
            while True:
                channel.put_nowait(bytes(size))
    resource_tracker.ensure_running()  # The locks are standard ones now, which may need it.
    before = len(descriptors())
    values = [mp.Value("i", number) for number in range(3000)]
    assert [value.value for value in values] == list(range(3000))
    assert len(descriptors()) <= before + 2

    # Parent and child must not hand out the same bytes.
    finish(started(mp.Value, "i", 5))
    use_everything(method)
    del values
    assert not [name for name in descriptors().values() if "tensorhop-values" in name]


def past_the_budget(method):
    use_everything(method, 32 * MIB)
    arrays, channel = [mp.RawArray("B", MIB) for _ in range(40)], mp.Queue()
    channel.put(bytes(3 * MIB), timeout=DEADLINE)
    assert len(channel.get()) == 3 * len(arrays[0])


def without_dev_shm():
    with raises(OSError), open("/dev/shm/filler", "wb") as filler:
        filler.write(bytes(MIB))
    with raises(OSError):
        multiprocessing.Lock()
    use_everything("fork")
    mp.get_context("spawn").Barrier(2)
    use_everything("spawn")
    assert os.listdir("/dev/shm") == ["filler"]


def nothing_piles_up():
    def churn():
        for _ in range(2000):
            with (condition := mp.Condition()):
                condition.wait(0)
            mp.Barrier(1).wait()
            mp.Value("i")
        # This also frees what waits for the janitor.
        tensorhop.stats()

    churn()
    before = heap_pages()
    for _ in range(10):
        churn()
    assert heap_pages() < before + MIB


def holder_that_used_cuda():
    lock = mp.Lock()
    holder = started(lambda: (tensorhop.empty(1, "u1", "cuda:0"), lock.acquire(), die()))
    holder.join(DEADLINE)
    began = time.monotonic()
    wait_until(lambda: lock.acquire(False))
    assert time.monotonic() - began > 1
