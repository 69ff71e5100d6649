"""The programs of test_deaths_and_leftovers.py."""

import gc
import os
import signal
import threading

import numpy as np
import tensorhop
from support import finish, kill, wait_until
from support.heap_probes import MIB, descriptors, idle, mappings, raises, started, status, used


def sender_killed_after_put():
    q = tensorhop.Queue()
    baseline = used()

    def send():
        q.put([np.arange(3), np.arange(MIB), tensorhop.share(np.arange(MIB))])
        os.kill(os.getpid(), signal.SIGKILL)

    started(send).join()
    assert used() >= baseline + 16 * MIB
    # This would take the message's memory, if reaping the sender had freed it.
    tensorhop.share(np.zeros(MIB))
    message = q.get_nowait()
    assert all(np.array_equal(array, np.arange(len(array))) for array in message)
    del message
    assert used() == baseline


def receiver_killed():
    q = tensorhop.Queue()
    baseline = used()
    for number in range(5):
        q.put(np.full(MIB, number, "u1"))

    def take_two():
        _kept = q.get(), q.get()
        idle()

    receiver = started(take_two)
    wait_until(lambda: q.qsize() == 3)
    kill(receiver)
    assert [array[-1] for array in q.get_many(5)] == [2, 3, 4]
    assert used() == baseline


def zombie():
    _q = tensorhop.Queue()
    baseline = used()
    if not (pid := os.fork()):
        _kept = tensorhop.empty(MIB, "u1")
        os.kill(os.getpid(), signal.SIGKILL)
    wait_until(lambda: status("State", pid) == "Z")
    assert used() == baseline


def views_keep_memory():
    import torch

    q = tensorhop.Queue()
    baseline = used()
    views = {
        np: [lambda a: a[1:], memoryview, torch.from_numpy, torch.from_dlpack],
        torch: [lambda t: t[1:], torch.Tensor.numpy, np.from_dlpack, torch.Tensor.detach],
    }
    for xp, cuts in views.items():
        for size in (1_000, 100_000):
            for prepare in (lambda tensor: tensor, tensorhop.share):
                for cut in cuts:
                    q.put(prepare(xp.ones(size)))
                    view = cut(q.get())
                    assert used() > baseline
                    q.put(prepare(xp.zeros(size)))
                    q.get()
                    assert np.asarray(view).all()
                    del view
                    assert used() == baseline, (xp, size, cut)


def last_user_of_a_queue():
    _anchor = tensorhop.Queue()
    baseline = used()
    q = tensorhop.Queue()
    for _ in range(3000):
        q.put([np.ones(10), tensorhop.empty(10, "u1")])
    last_user = started(idle)
    q.close()
    assert used() > baseline + 3000 * 128
    kill(last_user)
    assert used() == baseline


def child_that_never_starts():
    q = tensorhop.Queue()
    baseline = used()
    for method in ("spawn", "forkserver"):
        with raises(TypeError, "pickle"):
            started(print, tensorhop.empty(MIB, "u1"), q, threading.Lock(), method=method)
    gc.collect()
    assert used() == baseline


def many_tensors_and_queues():
    def footprint():
        return len(descriptors()), sum(line.split()[1][3] == "s" for line in mappings())

    def produce(q):
        for index in range(5000):
            q.put([np.full(1000, index), tensorhop.empty(100, "u1")])
        q.put(footprint())

    q = tensorhop.Queue()
    producer = started(produce, q)
    before, all_mappings = footprint(), len(mappings())
    _kept = [q.get() for _ in range(5000)] + [tensorhop.Queue() for _ in range(1000)]
    # 40 MB of copies take a window of 16, one of 32 and one of 64 MiB. The producer's arena is
    # mapped as it is used: two tables, and pieces of 2 MiB, which Linux joins only if they touch.
    arena = 2 + 20
    assert footprint() <= (before[0], before[1] + 3 + arena)
    assert q.get() <= (before[0] + 1, before[1] + arena)
    assert len(mappings()) < all_mappings + 50
    finish(producer)


def many_finished_children():
    def ours():
        return [name for name in descriptors().values() if not name.startswith("pipe")]

    def a_child_comes_and_goes(method):
        child = started(q.put, shared, method=method)
        finish(child)
        child.close()
        assert tensorhop.is_shared(q.get_nowait())

    q, shared = tensorhop.Queue(), tensorhop.empty(3, "u1")
    before = ours()
    for method in ["fork"] * 10 + ["spawn"] * 2:
        a_child_comes_and_goes(method)
    assert ours() == before
    assert len(tensorhop.stats().heaps[0].processes) == 1
