"""The programs of test_budget.py."""

import os
import queue
import resource

import numpy as np
import tensorhop
from support import finish, kill, wait_until
from support.heap_probes import (
    KIB,
    MIB,
    descriptors,
    heap_pages,
    idle,
    raises,
    started,
    status,
    until_waiting,
    used,
    when_blocked,
)


def produce(q):
    for index in range(150):
        q.put((np.full(256 * KIB, index, "u1"), tensorhop.share(np.full(3, index))))


def exchange(methods):
    """Many more tensors than descriptors, and many more bytes than /dev/shm has."""
    q = tensorhop.Queue()
    producers = [started(produce, q, method=method) for method in methods]
    kept = [q.get(timeout=60) for _ in range(150 * len(methods))]
    finish(*producers)
    assert all((copy == shared[0]).all() and tensorhop.is_shared(shared) for copy, shared in kept)
    assert sum(shared[0] for _, shared in kept) == len(methods) * sum(range(150))


def print_the_budget():
    _q = tensorhop.Queue()
    print(tensorhop.stats().heaps[0].budget_bytes)


def bad_budgets():
    for text in ["lots", "-1", "0", "1000", "1e400", "64MiB;"]:
        os.environ["TENSORHOP_BUDGET"] = text
        with raises(ValueError, "TENSORHOP_BUDGET", f'"{text}"', "at least 1MiB"):
            tensorhop.Queue()
    os.environ["TENSORHOP_BUDGET"] = "1MiB"
    q = tensorhop.Queue()
    q.put(np.arange(1000))
    assert q.get().sum() == 499_500


def default_budget():
    del os.environ["TENSORHOP_BUDGET"]
    _q = tensorhop.Queue()
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < tensorhop.stats().heaps[0].budget_bytes <= machine * 3 // 4
    assert heap_pages() < MIB


def what_can_never_fit():
    q = tensorhop.Queue()
    large = np.zeros(65 * MIB, "u1")
    for attempt in [
        lambda: q.put(large),
        lambda: q.put(large, timeout=0),  # A wait would end in queue.Full.
        lambda: q.put(np.split(large, 65), timeout=0),
        lambda: q.put(bytes(65 * MIB), timeout=0),
        lambda: tensorhop.empty(65 * MIB, "u1"),
        lambda: tensorhop.share(large),
    ]:
        with raises(tensorhop.OutOfMemoryError, "65.0 MiB", "64.0 MiB", "TENSORHOP_BUDGET"):
            attempt()
    with raises(MemoryError, "can never fit"):
        tensorhop.empty((1 << 25, 1 << 25), "u1")
    assert q.empty() and heap_pages() < 2 * MIB
    q.put(large[: 60 * MIB])
    assert len(q.get()) == 60 * MIB


def full_heap():
    q, ready = tensorhop.Queue(name=f"backlog-{os.getpid()}"), tensorhop.Queue()

    def hoard():
        _kept = tensorhop.empty(30 * MIB, "u1")
        ready.put(None)
        idle()

    hoarder = started(hoard)
    ready.get()
    for value in range(3):
        q.put(np.full(8 * MIB, value, "u1"))
    holders = f"process {hoarder.pid} (30.0 MiB)", f'backlog-{os.getpid()}" with 3 messages'
    more = np.ones(20 * MIB, "u1")
    with raises(queue.Full, *holders):
        q.put_nowait(more)
    with raises(queue.Full, *holders):
        q.put(more, timeout=0.05)
    with raises(tensorhop.OutOfMemoryError, "20.0 MiB", "TENSORHOP_BUDGET", *holders):
        q.put(more)
    assert [int(q.get().max()) for _ in range(3)] == [0, 1, 2]
    q.put(more)
    assert q.get().all()


def memory_comes_back():
    q = tensorhop.Queue()

    def produce(seed):
        for index in range(30):
            q.put(np.full((1 + (seed + 3 * index) % 7) * MIB, index, "u1"))

    producers = [started(produce, seed) for seed in range(3)]
    wait_until(lambda: used() > 9 * MIB)
    total = 0
    for _ in range(90):
        array = q.get()
        assert array.min() == array.max()
        total += int(array[0])
        del array
        assert heap_pages() <= 17 * MIB
    finish(*producers)
    assert total == 3 * sum(range(30))


def holder_is_killed():
    q = tensorhop.Queue()

    def hoard():
        _kept = tensorhop.empty(50 * MIB, "u1")
        q.put(None)
        idle()

    hoarder, array = started(hoard), np.ones(40 * MIB, "u1")
    q.get()
    when_blocked(hoarder.kill)
    q.put(array)
    assert q.get().all()


def drain_a_full_heap():
    q, sent = tensorhop.Queue(), 0
    with raises(queue.Full, "the heap is full"):
        while True:
            q.put_nowait((sent, np.full(3, sent)))
            sent += 1
    assert sent > 1000

    def drain():
        for index in range(sent):
            number, array = q.get_nowait()
            assert number == array[2] == index

    finish(started(drain))
    q.put_nowait(np.ones(MIB // 2, "u1"))


def free_pieces():
    q = tensorhop.Queue()
    pieces = [tensorhop.empty(256 * KIB, "u1") for _ in range(240)]
    kept = pieces[::8]
    for index, piece in enumerate(kept):
        piece[:] = index
    del pieces
    q.put(np.full(48 * MIB, 255, "u1"))
    assert q.get().min() == 255 and heap_pages() <= 65 * MIB
    assert all((piece == index).all() for index, piece in enumerate(kept))


def growing_messages():
    q, kept = tensorhop.Queue(), []
    for size in range(4 * MIB, 60 * MIB, 5 * MIB):
        q.put({"large": np.zeros(size, "u1"), "small": np.full(4, size)}, timeout=0)
        kept.append(q.get()["small"])
    assert [small[0] for small in kept] == list(range(4 * MIB, 60 * MIB, 5 * MIB))


def small_tensor_of_a_large_message(rest):
    rests = {
        "np.ones(16 * MIB, 'u1')": lambda: np.ones(16 * MIB, "u1"),
        "[np.ones(KIB, 'u1') for _ in range(8000)]": lambda: [
            np.ones(KIB, "u1") for _ in range(8000)
        ],
        "bytes(16 * MIB)": lambda: bytes(16 * MIB),
        "tensorhop.empty(16 * MIB, 'u1')": lambda: tensorhop.empty(16 * MIB, "u1"),
    }
    q = tensorhop.Queue()
    baseline = used()
    q.put((np.arange(4), rests[rest]()))
    assert used() > baseline + 7 * MIB
    small = q.get()[0]
    assert used() <= baseline + 128 * KIB
    assert small.tolist() == [0, 1, 2, 3]


def idle_memory(case):
    q = tensorhop.Queue()
    match case:
        case "own":
            tensor = tensorhop.empty(48 * MIB, "u1")
        case "received_during_a_wait":
            parent = os.getpid()
            sender = started(lambda: (until_waiting(parent, "get"), q.put(np.ones(48 * MIB, "u1"))))
            tensor = q.get()
            finish(sender)
        case "left_in_a_dropped_queue":
            finish(started(lambda: q.put(np.ones(48 * MIB, "u1"))))
            tensor, q = q, None
    assert heap_pages() >= 48 * MIB
    del tensor
    wait_until(lambda: heap_pages() <= 17 * MIB, "the return of idle memory", 20)
    wait_until(lambda: status("Threads") == "1", "the end of the thread that returned it", 20)


def killed_hoarder():
    q = tensorhop.Queue()
    waiter = started(q.get)
    until_waiting(waiter.pid, "get")

    def hoard():
        _kept = tensorhop.empty(48 * MIB, "u1")
        idle()

    hoarder = started(hoard)
    wait_until(lambda: heap_pages() >= 48 * MIB)
    kill(hoarder)
    wait_until(lambda: heap_pages() <= 17 * MIB, "the return of its memory", 20)


def without_privilege():
    del os.environ["TENSORHOP_BUDGET"]
    assert int(status("CapEff"), 16) == 0
    assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize == 64 * KIB
    exchange(["fork", "spawn", "forkserver"])
    with raises(MemoryError, "ulimit -v"):
        tensorhop.empty(2000 * MIB, "u1")
    assert os.listdir("/dev/shm") == []


def as_an_ordinary_user():
    del os.environ["TENSORHOP_BUDGET"]
    # These import all that is needed, which the other user may not be allowed to read.
    tensorhop.share(np.ones(1))
    exchange(["fork"])
    if os.getuid() == 0:
        os.setgid(65534)
        os.setuid(65534)
    exchange(["fork", "fork"])


def out_of_descriptors_or_address_space():
    def under(limit, value, kind, remedy):
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (value, before[1]))
        with raises(kind, remedy):
            tensorhop.Queue()
        resource.setrlimit(limit, before)

    opened = descriptors()
    for spare in range(4):
        under(resource.RLIMIT_NOFILE, len(opened) + spare, OSError, "ulimit -n")
    under(resource.RLIMIT_AS, int(status("VmSize")) * KIB + 300 * KIB, MemoryError, "ulimit -v")
    under(resource.RLIMIT_FSIZE, 64 * KIB, MemoryError, "ulimit -f")
    assert descriptors() == opened
    q = tensorhop.Queue()
    q.put(1)
    assert q.get() == 1
