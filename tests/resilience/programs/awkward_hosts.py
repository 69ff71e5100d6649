"""The programs of test_awkward_hosts.py."""

import asyncio
import contextlib
import faulthandler
import gc
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorhop
from support import finish, kill, wait_until
from support.heap_probes import (
    KIB,
    MIB,
    descriptors,
    idle,
    interrupt,
    raises,
    started,
    status,
    stop,
    stopped_with_the_arena_of,
    stopped_with_the_lock_of,
    until_waiting,
    used,
    when_blocked,
)

faulthandler.enable()


def threads_share_a_queue():
    sys.setswitchinterval(1e-5)
    q = tensorhop.Queue(4)
    baseline = used()

    def produce(sender):
        for index in range(300):
            array = np.full([3, 3000, 100_000][index % 3], sender * 1000 + index)
            q.put(tensorhop.share(array) if index % 2 else array)

    def consume():
        arrays = (q.get() for _ in range(300))
        return [int(array[0]) for array in arrays if array.min() == array.max()]

    with ThreadPoolExecutor(8) as pool:
        consumers = [pool.submit(consume) for _ in range(4)]
        list(pool.map(produce, range(4)))
        got = sorted(value for consumer in consumers for value in consumer.result())
    assert got == [s * 1000 + i for s in range(4) for i in range(300)]
    assert used() == baseline


def threads_race_for_the_first_call():
    barrier, made = threading.Barrier(8), []

    def make():
        barrier.wait()
        made.append(tensorhop.empty(100 * KIB, "u1"))

    threads = [threading.Thread(target=make) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(made) == 8 and len(tensorhop.stats().heaps) == 1


def fork_during_puts_and_gets():
    q, replies, done = tensorhop.Queue(2), tensorhop.Queue(), threading.Event()
    kept = tensorhop.share(np.arange(1000))
    baseline, torn = used(), []

    def produce():
        arrays = [np.full(size, size) for size in (1, 1000, 300_000)]
        while not done.is_set():
            for array in arrays:
                q.put([array, kept])
        q.put(None)

    def consume():
        while message := q.get():
            if not (message[0] == message[0].size).all():
                torn.append(message)

    threads = [threading.Thread(target=work, daemon=True) for work in (produce, consume)]
    for thread in threads:
        thread.start()
    for index in range(40):
        finish(started(lambda: replies.put(kept + index)))  # noqa: B023
        assert replies.get()[-1] == 999 + index
    done.set()
    for thread in threads:
        thread.join()
    assert not torn and used() == baseline


def fork_during_the_first_put():
    q, children = tensorhop.Queue(), []

    def hop():
        q.put(slice(np.ones(3)))
        assert q.get(timeout=20).stop.all()

    def in_a_child():
        faulthandler.dump_traceback_later(20, exit=True)
        hop()

    finish(started(int))  # So that the next fork is quick.
    sys.setswitchinterval(1e-4)
    thread = threading.Thread(target=hop)
    thread.start()
    while not children or (thread.is_alive() and len(children) < 30):
        children.append(started(in_a_child))
    finish(*children)


def child_keeps_what_it_inherited():
    q, go = tensorhop.Queue(), tensorhop.Queue()
    q.put(np.full(100_000, 7))
    held = [q.get(), tensorhop.share(np.full(100_000, 7))]

    def check():
        go.get()
        assert all((array == 7).all() for array in held)

    child = started(check)
    held.clear()
    _others = [tensorhop.share(np.zeros(100_000)) for _ in range(8)]
    go.put(None)
    finish(child)


def handler_inside_any_call():
    q, side = tensorhop.Queue(), tensorhop.Queue()
    baseline = used()
    held = [tensorhop.empty(50 * KIB, "u1") for _ in range(300)]

    def handler(*_):
        if held:
            side.put(held.pop()[:1].copy())
            signal.setitimer(signal.ITIMER_REAL, 0.0005)

    signal.signal(signal.SIGALRM, handler)
    handler()
    array = np.arange(100_000)
    while held:
        q.put({"plain": array})
        q.put(slice(array))
        assert q.get()["plain"][-1] == q.get().stop[-1] == 99_999
        with raises(queue.Empty):
            q.get(timeout=0.001)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert len(side.get_many(1000)) == 300
    assert used() == baseline


def handler_inside_the_first_put():
    q = tensorhop.Queue()
    signal.signal(signal.SIGALRM, lambda *_: q.put(slice(np.ones(2))))
    signal.setitimer(signal.ITIMER_REAL, 0.0003)
    q.put(slice(np.ones(2)))
    assert q.get().stop.all() and q.get().stop.all()


def handler_ends_the_wait():
    def during(call, action):
        signal.signal(signal.SIGUSR1, lambda *_: action())
        when_blocked(lambda: os.kill(os.getpid(), signal.SIGUSR1))
        return call()

    q = tensorhop.Queue(1)
    assert during(q.get, lambda: q.put("from the handler")) == "from the handler"
    q.put("first")
    during(lambda: q.put("second"), q.get)
    assert q.get() == "second"
    held, array = [tensorhop.empty(120 * MIB, "u1")], np.ones(20 * MIB, "u1")
    during(lambda: q.put(array), held.clear)
    assert q.get().all()
    with raises(tensorhop.ShutDown):
        during(q.get, lambda: (q.shutdown(), q.close()))


def signals_during_a_timeout():
    q, calls = tensorhop.Queue(), []
    signal.signal(signal.SIGALRM, lambda *_: calls.append(None))
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    began = time.monotonic()
    with raises(queue.Empty):
        q.get(timeout=0.2)
    assert time.monotonic() - began >= 0.2 and calls
    signal.setitimer(signal.ITIMER_REAL, 0)


def destructor_inside_any_call():
    q, side = tensorhop.Queue(), tensorhop.Queue()
    baseline = used()

    class Garbage:
        def __init__(self, index):
            self.cycle, self.tensor = self, tensorhop.share(np.full(5000, index))

        def __del__(self):
            side.put(slice(self.tensor))

    message = [[np.arange(3), {"a": (np.ones(2),)}] for _ in range(10)]
    for index in range(300):
        gc.set_threshold(1 + index % 40, 1, 1)
        Garbage(index)
        q.put(message if index % 2 else slice(message))
        Garbage(-index)
        got = q.get()
        assert (got if index % 2 else got.stop)[9][0][2] == 2
    del got
    gc.collect()
    values = sorted(int(sent.stop[-1]) for sent in side.get_many(1000))
    assert values == sorted([*range(300), *range(0, -300, -1)])
    gc.collect()
    assert used() == baseline


def tensor_changes_during_a_put():
    import torch

    changes = {
        "share": tensorhop.share,
        "data": lambda tensor: setattr(tensor, "data", tensor.data.clone()),
        "set_": lambda tensor: tensor.set_(tensor.clone()),
        "share_memory_": torch.Tensor.share_memory_,
        "resize_": lambda tensor: tensor.resize_(41 * MIB)[40 * MIB :].fill_(7),
    }

    def send_during(change):
        # So large that malloc unmaps it as soon as it is freed.
        q, tensor = tensorhop.Queue(1), torch.full((40 * MIB,), 7, dtype=torch.uint8)
        q.put(None)
        when_blocked(lambda: (change(tensor), q.get()))
        q.put(tensor)
        assert (q.get().numpy() == 7).all()

    torch.set_num_threads(1)
    ends = {}
    for name, change in changes.items():
        child = started(send_during, change)
        child.join()
        ends[name] = child.exitcode
    assert not any(ends.values()), ends


def ctrl_c_in_every_wait():
    q, full = tensorhop.Queue(), tensorhop.Queue(1)
    full.put("kept")
    baseline = used()
    hoard, array = tensorhop.empty(120 * MIB, "u1"), np.ones(20 * MIB, "u1")
    tensorhop.share(np.ones(1))
    interrupt(q.get)
    interrupt(lambda: q.get(timeout=1000))
    interrupt(lambda: q.get_many(5))
    interrupt(lambda: full.put(array[:10]))
    interrupt(lambda: q.put(array))
    interrupt(lambda: tensorhop.empty(20 * MIB, "u1"))
    interrupt(lambda: tensorhop.share(array))
    interrupt(lambda: tensorhop.Queue.open(f"absent-{os.getpid()}"))
    del hoard
    assert used() == baseline
    assert q.empty() and full.get() == "kept" and full.empty()


def ctrl_c_on_another_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    q = tensorhop.Queue()
    with raises(KeyboardInterrupt):
        when_blocked(lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT))
        q.get()


def waits_sleep():
    q, full = tensorhop.Queue(), tensorhop.Queue(1)
    full.put(None)
    _hoard, array = tensorhop.empty(120 * MIB, "u1"), np.ones(20 * MIB, "u1")
    waits = [q.get, full.put, q.put, tensorhop.Queue.open]
    for wait, args in zip(waits, [(), (1,), (array,), (f"absent-{os.getpid()}",)], strict=False):
        began = time.thread_time()
        with raises((queue.Empty, queue.Full, TimeoutError)):
            wait(*args, timeout=0.3)
        # Processor time: one that spun would use all of the wait.
        assert time.thread_time() - began < 0.1, wait


def stopped_holder():
    q = tensorhop.Queue()

    def hold():
        kept = tensorhop.share(np.full(100 * MIB, 7, "u1"))
        q.put(None)
        os.kill(os.getpid(), signal.SIGSTOP)
        assert kept.min() == 7

    holder = started(hold)
    q.get()
    wait_until(lambda: status("State", holder.pid) == "T")
    with raises(queue.Full, f"process {holder.pid}"):
        q.put(np.zeros(50 * MIB, "u1"), timeout=0.1)
    assert used() > 100 * MIB
    os.kill(holder.pid, signal.SIGCONT)
    finish(holder)


def stopped_waiter():
    q, replies = tensorhop.Queue(), tensorhop.Queue()
    first = started(q.get)
    until_waiting(first.pid, "get")
    second = started(lambda: replies.put(q.get()))
    until_waiting(second.pid, "get")
    stop(first)
    q.put("hello")
    assert replies.get(timeout=60) == "hello"
    kill(first)


def stopped_lock_owner(ending):
    q, held = tensorhop.Queue(), [tensorhop.empty(MIB, "u1"), tensorhop.Queue()]
    q.put("kept")
    owner = stopped_with_the_lock_of(q)
    try:
        if ending == "SIGCONT":
            with raises(queue.Full, "stopped", "resume or end it"):
                q.put(1, timeout=0.01)
            with raises(queue.Empty):
                q.get(timeout=0.01)
            assert q.qsize() == 1
        else:
            for call in (q.get, q.shutdown, lambda: q.put(1)):
                interrupt(call)
        held.clear()  # A destructor never waits.
        when_blocked(lambda: os.kill(owner.pid, signal.Signals[ending]))
        assert q.get() == "kept" and q.empty()
    finally:
        kill(owner)
    assert used() < MIB


def stopped_arena_owner():
    q, shared = tensorhop.Queue(), tensorhop.empty(MIB, "u1")
    dropped = [tensorhop.empty(MIB, "u1"), tensorhop.Queue()]
    latest = tensorhop.Latest()
    latest.publish("old")
    owner = stopped_with_the_arena_of(shared)
    try:
        with raises(queue.Empty):
            latest.get(timeout=0.01)
        publisher = threading.Timer(0.1, latest.publish, ("new",))
        publisher.start()
        assert latest.get(timeout=60) == (2, "new")
        publisher.join()
        with raises(queue.Full, "stopped", "resume or end it"):
            q.put(shared, timeout=0.01)
        interrupt(lambda: q.put(shared))
        dropped.clear()  # A destructor never waits.
        # New things are made in another arena.
        tensorhop.Queue().put(tensorhop.empty(1, "u1"), timeout=60)
        q.put(np.arange(9), timeout=60)
        assert q.get(timeout=60)[-1] == 8
    finally:
        kill(owner)
    wait_until(lambda: used() < 2 * MIB, "the release of what was dropped")


def stopped_neighbour():
    mine, theirs = tensorhop.Queue(), tensorhop.Queue(8)
    messages = [np.ones(500), [np.ones(20_000)] * 2 + [np.zeros(9_000)], np.ones(MIB)]

    def produce():
        while True:
            for message in messages:
                theirs.put(message)

    def consume():
        while True:
            theirs.get()

    neighbours = [started(produce), started(consume)]
    wait_until(lambda: max(channel.puts for channel in tensorhop.stats().heaps[0].channels) > 100)
    for turn in range(400):
        stop(neighbour := neighbours[turn % 2])
        for message in messages:
            # These raise if they meet a lock that stays taken.
            mine.put_nowait(message)
            mine.get_nowait()
        os.kill(neighbour.pid, signal.SIGCONT)
    for neighbour in neighbours:
        kill(neighbour)


def fork_under_a_stopped_lock_owner():
    q = tensorhop.Queue()
    owner = stopped_with_the_arena_of(tensorhop.empty(1, "u1"))
    waker = subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -CONT {owner.pid}"])
    finish(started(q.put, "from the child"))
    assert q.get() == "from the child" and waker.wait() == 0
    kill(owner)


def exit_under_a_stopped_lock_owner():
    q = tensorhop.Queue(name=f"exit-{os.getpid()}")
    q.put(np.ones(MIB))
    source = "import sys, tensorhop as t; q = t.Queue.open(sys.argv[1]); a = q.get(); input()"
    leaver = subprocess.Popen(
        [sys.executable, "-c", source, f"exit-{os.getpid()}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )
    wait_until(q.empty)
    owner = stopped_with_the_arena_of(tensorhop.empty(1, "u1"))
    try:
        leaver.communicate(b"\n", timeout=60)
    finally:
        kill(owner)
    assert leaver.returncode == 0


def child_closes_its_descriptors():
    q, go = tensorhop.Queue(), tensorhop.Queue()
    baseline = used()

    def daemon():
        kept = tensorhop.share(np.full(MIB, 7))
        os.closerange(3, 1024)
        files = [tempfile.TemporaryFile() for _ in range(12)]  # noqa: SIM115
        q.put("closed")
        go.get()
        q.put(np.full(30 * MIB, kept.min(), "u1"))
        assert [os.fstat(file.fileno()).st_size for file in files] == [0] * 12
        os._exit(0)

    if not (pid := os.fork()):
        daemon()
    assert q.get(timeout=60) == "closed"
    assert used() > baseline + 7 * MIB
    tensorhop.share(np.zeros(MIB))
    go.put(None)
    assert os.waitpid(pid, 0)[1] == 0
    assert (q.get() == 7).all()
    assert used() == baseline


def child_reuses_numbers_for_eventfds():
    q = tensorhop.get_context("fork").Queue()
    q._reader.fileno()

    async def wait():
        with raises(queue.Empty):
            await other.get_async(timeout=0.01)

    other = tensorhop.Queue()
    asyncio.run(wait())
    ours = [fd for fd, name in descriptors().items() if "eventfd" in name]
    assert len(ours) >= 2
    if not (child := os.fork()):
        os.closerange(3, 1024)
        theirs = [os.eventfd(0, os.EFD_NONBLOCK) for _ in range(max(ours))]
        for channel in (q, other):
            with contextlib.suppress(tensorhop.TensorhopError):
                channel.put(1)
        del q, other, channel
        gc.collect()
        for fd in theirs:
            with raises(BlockingIOError):
                os.eventfd_read(fd)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def grandchild_without_descriptors():
    q, kept = tensorhop.Queue(), tensorhop.share(np.full(100_000, 7))
    if not (child := os.fork()):
        os.closerange(3, 1024)
        if not (grandchild := os.fork()):
            q.put(kept)
            with tensorhop.get_context("fork").Lock():
                tensorhop.Queue().put(kept[0])
            os._exit(int(kept.min() != 7))
        q.put(os.waitpid(grandchild, 0)[1])
        os._exit(0)
    assert tensorhop.is_shared(q.get(timeout=60))
    assert q.get(timeout=60) == 0 and os.waitpid(child, 0)[1] == 0


def closed_standard_streams():
    saved = [os.dup(fd) for fd in range(3)]
    os.closerange(0, 3)
    q = tensorhop.Queue()
    taken = {fd: name for fd, name in descriptors().items() if fd < 3}
    for fd, copy in enumerate(saved):
        os.dup2(copy, fd)
    assert not taken, taken
    finish(started(q.put, 1))
    assert q.get_nowait() == 1


def child_executes():
    q = tensorhop.Queue()
    baseline = used()

    def become_sleep():
        _kept = tensorhop.empty(8 * MIB, "u1")
        q.put(np.arange(3))
        os.execvp("sleep", ["sleep", "1000"])

    child = started(become_sleep)
    assert q.get().tolist() == [0, 1, 2]
    wait_until(lambda: status("Name", child.pid) == "sleep" and used() == baseline)
    names = descriptors(child.pid).values()
    assert not [name for name in names if "tensorhop" in name or "socket" in name]
    kill(child)


def grandchild_outlives_its_parent():
    q = tensorhop.Queue()
    baseline = used()

    def parent():
        if not os.fork():
            os.closerange(1, 3)
            idle()
        _kept = tensorhop.empty(8 * MIB, "u1")
        q.put(None)
        idle()

    child = started(parent)
    q.get()
    assert used() >= baseline + 8 * MIB
    child.kill()
    wait_until(lambda: used() == baseline)
