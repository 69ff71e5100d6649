"""The programs of test_ordinary_memory.py."""

import ctypes
import fcntl
import os
import resource
import functools
import signal
import struct
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import tensorhop
from support import DEADLINE, finish, kill, seccomp, wait_until
from support.devices import FixedBuffer, cached_address
from support.heap_probes import (
    KIB,
    MIB,
    heap_pages,
    idle,
    raises,
    started,
    status,
    stop,
    used,
)

fork = tensorhop.get_context("fork")


def size_of(field):
    return int(status(field)) * KIB


def leave_room(limit, field, room):
    resource.setrlimit(limit, (size_of(field) + room, resource.RLIM_INFINITY))


def received(*arrays):
    queue = tensorhop.Queue()
    queue.put(arrays)
    return queue.get()


def in_a_child(work):
    """How a child ends that does this. It takes no descriptor and hardly any memory."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def small_things_map_little(is_limited):
    if is_limited:
        leave_room(resource.RLIMIT_AS, "VmSize", 3000 * MIB)
    before = size_of("VmPeak")
    lock, queue = fork.Lock(), fork.Queue()
    finish(started(queue.put, np.ones(10_000)))
    with lock:
        assert queue.get().all()
    assert size_of("VmPeak") - before < 32 * MIB


def backlog_beyond_the_address_space(size):
    queue, count = tensorhop.Queue(), 400 * MIB // size

    def produce():
        leave_room(resource.RLIMIT_AS, "VmSize", 160 * MIB)
        for number in range(count):
            queue.put(np.full(size, number % 251, "u1"))

    finish(started(produce))
    leave_room(resource.RLIMIT_AS, "VmSize", 160 * MIB)
    assert [queue.get()[-1] for _ in range(count)] == [number % 251 for number in range(count)]
    assert len(bytearray(40 * MIB)) and not tensorhop.stats().errors


def store_beyond_the_address_space(size):
    store, count = tensorhop.Store(), 300 * MIB // size
    finish(started(store.update, ((n, np.full(size, n % 251, "u1")) for n in range(count))))
    leave_room(resource.RLIMIT_AS, "VmSize", 160 * MIB)
    assert all(store[number][-1] == number % 251 for number in store) and len(store) == count
    assert len(bytearray(40 * MIB))


def tasks_beyond_the_address_space():
    limit = resource.RLIMIT_AS, "VmSize", 160 * MIB
    service = tensorhop.Service()
    calls = [service.submit(np.full(MIB, number % 251, "u1")) for number in range(300)]
    server = started(lambda: (leave_room(*limit), service.serve(lambda array: int(array[-1]))))
    assert [call.result(DEADLINE) for call in calls] == [number % 251 for number in range(300)]
    kill(server)


def message_waits_for_address_space(count):
    queue = tensorhop.Queue(maxbytes=100 * MIB)
    finish(started(lambda: [queue.put(np.full(8 * MIB, n, "u1")) for n in range(count)]))
    for room in range(1, 40):
        leave_room(resource.RLIMIT_AS, "VmSize", room * MIB // 2)
        try:
            first = queue.get(timeout=DEADLINE)
            break
        except MemoryError as error:
            assert "ulimit -v" in str(error)
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert room > 1 and first[-1] == 0 and queue.qsize() == count - 1


def address_space_comes_back():
    tensorhop.empty(20 * MIB, "u1")
    wait_until(lambda: status("Threads") == "1")
    before = size_of("VmSize")
    received(np.ones(200 * MIB, "u1"))
    assert size_of("VmSize") > before + 200 * MIB
    assert in_a_child(lambda: size_of("VmSize") < before + 32 * MIB or 1 / 0) == 0
    wait_until(lambda: size_of("VmSize") < before + 32 * MIB)


def kept_values_count_for_their_size():
    leave_room(resource.RLIMIT_DATA, "VmData", 1000 * MIB)
    latest, kept, before = tensorhop.Latest(), [], size_of("VmData")
    for number in range(50):
        latest.publish([np.full(100 * KIB, number, "u1")])
        kept += [*latest.get()[1], *received(np.full(100 * KIB, number, "u1"))]
        assert in_a_child(int) == 0
    assert size_of("VmData") - before < 1.5 * sum(array.nbytes for array in kept)
    assert [array[-1] for array in kept[::2]] == [array[-1] for array in kept[1::2]]


def held_once_after_a_fork(size, is_old_kernel):
    if is_old_kernel:
        seccomp.impose(seccomp.BEFORE_5_14)
    before = size_of("RssAnon")
    arrays = [received(np.ones(size, "u1"))[0] for _ in range(64 * MIB // size)]
    assert in_a_child(lambda: [array.fill(7) for array in arrays]) == 0
    for array in arrays:
        array += 1
    assert size_of("RssAnon") - before + heap_pages() < 96 * MIB and used() < MIB
    _reuse = tensorhop.share(np.zeros(64 * MIB, "u1"))
    assert all(array.min() == array.max() == 2 for array in arrays)


def kept_between_forks():
    kept, before = [], size_of("VmRSS")
    for _ in range(200):
        kept += received(np.ones(20 * KIB, "u1"))
        assert kept[-1].all() and in_a_child(int) == 0
    assert size_of("VmRSS") - before < 2 * sum(array.nbytes for array in kept) + 2 * MIB


def dumped_ranges(core):
    """The addresses whose bytes an ELF core file has."""
    with open(core, "rb") as file:
        table, _, _, _, size, count = struct.unpack_from("QQIHHH", file.read(64), 32)
        file.seek(table)
        segments = [struct.unpack_from("IIQQQQ", file.read(size)) for _ in range(count)]
    return [range(start, start + length) for kind, _, _, start, _, length in segments if kind == 1]


def core_dumps(folder):
    os.chdir(folder)
    reader, writer = os.pipe()

    def crash(forks):
        arrays = [*received(np.ones(MIB)), tensorhop.empty(MIB, "u1")]
        for size in (MIB, 20 * MIB):
            latest = tensorhop.Latest()
            latest.publish(np.ones(size, "u1"))
            arrays.append(latest.get()[1])
        assert not forks or in_a_child(int) == 0
        os.write(writer, np.array([it.ctypes.data + it.nbytes // 2 for it in arrays]).tobytes())
        resource.setrlimit(resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
        os.abort()

    for forks in (False, True):
        assert in_a_child(functools.partial(crash, forks)) == -signal.SIGABRT
        (core,) = Path().iterdir()
        ranges = dumped_ranges(core)
        core.unlink()
        for address in np.frombuffer(os.read(reader, 64), int).tolist():
            assert any(address in it for it in ranges)


def writer_beside_a_fork():
    def write(array, rounds, has_forked):
        while not has_forked.is_set():
            rounds.append(np.add(array, 1, out=array) is array)

    for _ in range(10):
        (array,), rounds, has_forked = received(np.zeros(MIB, "i8")), [], threading.Event()
        writer = threading.Thread(target=write, args=(array, rounds, has_forked))
        writer.start()
        wait_until(rounds.__len__)
        assert in_a_child(int) == 0
        has_forked.set()
        writer.join()
        assert array.min() == array.max() == len(rounds)


def assert_private(array, generations=2):
    """Neither side of a fork sees the other's later writes, in each generation."""
    value = array[0]
    written = fork.Event()

    def child():
        assert written.wait(DEADLINE) and array.min() == array.max() == value
        array.fill(value + 10)
        if generations > 1:
            assert_private(array, generations - 1)

    if not (pid := os.fork()):
        try:
            child()
            os._exit(0)
        finally:
            os._exit(1)
    array.fill(value + 1)
    written.set()
    assert os.waitpid(pid, 0)[1] == 0 and array.min() == array.max() == value + 1


def private_despite(obstacle):
    (array,) = received(np.ones(8 * MIB, "u1"))
    fork.Event()
    if obstacle == "closed descriptors":
        os.closerange(3, 1024)
    elif obstacle == "ulimit -d":
        leave_room(resource.RLIMIT_DATA, "VmData", 4 * MIB)
    elif obstacle == "ulimit -d and -v":
        leave_room(resource.RLIMIT_DATA, "VmData", 4 * MIB)
        leave_room(resource.RLIMIT_AS, "VmSize", 1000 * MIB)
    else:
        leave_room(resource.RLIMIT_AS, "VmSize", 4 * MIB)
    assert_private(array)
    assert_private(array)
    assert len(bytearray(MIB)) and not tensorhop.stats().errors


def pinned_by_the_kernel():
    (array,) = received(np.ones(32 * MIB, "u1"))
    device = FixedBuffer(array[MIB : 2 * MIB])
    for value in (2, 3):
        assert_private(array)
        assert device.read() == bytes([value]) * MIB
    # Children get a copy, but only one between them.
    children = [started(idle) for _ in range(4)]
    for child in children:
        rollup = Path(f"/proc/{child.pid}/smaps_rollup").read_text().split()
        assert int(rollup[rollup.index("Private_Dirty:") + 1]) * KIB < 16 * MIB
        kill(child)
    with_copy = size_of("RssAnon")
    wait_until(lambda: size_of("RssAnon") < with_copy - 30 * MIB, "the end of the children's copy")


def pinned_with_no_descriptor_to_ask():
    (array,) = received(np.ones(MIB, "u1"))
    device, limits = FixedBuffer(array), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    assert in_a_child(lambda: array.fill(7)) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    array += 1
    assert device.read() == b"\2" * MIB


def open_for_direct_io():
    (array,) = received(np.ones(MIB, "u1"))
    direct = os.pipe2(os.O_DIRECT)
    assert_private(array)
    assert used() >= MIB
    os.closerange(direct[0], direct[1] + 1)
    assert_private(array)
    assert used() < MIB


def registered_with_cuda():
    from support.fake_cuda import call

    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    before, registered, after = received(*[np.ones(size * MIB, "u1") for size in (24, 8, 24)])
    middle = ctypes.c_void_p((registered.ctypes.data + 4 * MIB) & -(64 * KIB))
    call("cuMemHostRegister_v2", middle, ctypes.c_size_t(64 * KIB), 0)
    for array in (before, registered, after):
        assert_private(array)
    # The parent still has the heap's pages of that one, and of no other.
    assert used() >= 8 * MIB and heap_pages() < 24 * MIB
    call("cuMemHostUnregister", middle)
    assert_private(registered)
    assert used() < MIB


def registration_cache(size, route):
    cached, queue, store = cached_address(), tensorhop.Queue(), tensorhop.Store()

    def obtain():
        if route == "store":
            store["key"] = np.ones(size, "u1")
            return store.pop("key")
        queue.put(tensorhop.empty(size, "u1") if route == "shared" else np.ones(size, "u1"))
        return queue.get()

    array = obtain()
    cached.value = array.ctypes.data
    del array
    if size < MIB:
        # Another process punches pages out, and no hook here sees that.
        assert in_a_child(lambda: tensorhop.empty(120 * MIB, "u1")) == 0
        assert in_a_child(lambda: tensorhop.empty(128 * MIB - 64 * KIB, "u1")) == 0
        obtain()
    assert cached.value == 0


def lock_files():
    with tempfile.TemporaryFile() as file:
        while True:
            for operation in (fcntl.LOCK_EX, fcntl.LOCK_UN):
                fcntl.lockf(file, operation)
                os.sched_yield()


def daemon_spares_the_living():
    lock, kept = fork.Lock(), tensorhop.share(np.ones(MIB, "u1"))

    def daemon():
        os.closerange(3, 1024)
        for _ in range(3000):
            assert os.getppid() in [it.pid for it in tensorhop.stats().heaps[0].processes]
        assert not lock.acquire(timeout=0.3)

    lockers = [started(lock_files) for _ in range(2)]
    with lock:
        assert in_a_child(daemon) == 0
    for locker in lockers:
        kill(locker)
    assert used() >= kept.nbytes


def daemon_s_workers():
    lock, condition, barrier, queue = fork.Lock(), fork.Condition(), fork.Barrier(2), fork.Queue()
    baseline = used()

    def work():
        barrier.wait(DEADLINE)
        with condition:
            assert not condition.wait(0.01)
        queue.put(np.full(8 * MIB, 7, "u1"))

    def die_with_the_lock():
        _kept = lock.acquire(), queue.get()
        os.kill(os.getpid(), signal.SIGKILL)

    def daemon():
        os.closerange(3, 1024)
        finish(started(work), started(work))
        assert (queue.get(timeout=DEADLINE) == 7).all()
        # It is not waited for, so it stays a zombie.
        victim = started(die_with_the_lock)
        wait_until(lambda: status("State", victim.pid) == "Z")
        assert lock.acquire(timeout=DEADLINE)

    assert in_a_child(daemon) == 0
    assert used() == baseline


def daemon_s_fork_fails():
    kept = [tensorhop.empty(8 * MIB, "u1")]
    tensorhop.stats()
    os.closerange(3, 1024)
    seccomp.impose(seccomp.NO_MORE_PROCESSES)
    with raises(BlockingIOError):
        os.fork()
    kept.clear()
    assert used() < MIB and len(tensorhop.stats().heaps[0].processes) == 1


def until_it_has_slept(process):
    def naps():
        return int(status("voluntary_ctxt_switches", process.pid))

    enough = naps() + 20
    wait_until(lambda: naps() > enough or status("State", process.pid) == "Z")


def stopped_while_waiting_for_memory():
    queue, hoard = tensorhop.Queue(), []
    sender = started(lambda: queue.put(np.full(queue.get(), 7, "u1")))
    hoard.append(tensorhop.empty(120 * MIB, "u1"))
    queue.put(20 * MIB)
    wait_until(queue.empty)
    until_it_has_slept(sender)
    stop(sender)
    time.sleep(4.2)  # Longer than an allocation waits.
    os.kill(sender.pid, signal.SIGCONT)
    until_it_has_slept(sender)
    hoard.clear()
    finish(sender)
    assert (queue.get() == 7).all()
