"""The programs of test_older_kernels.py."""

import ctypes
import os

import numpy as np
import tensorhop
from support import finish, seccomp, wait_until
from support.heap_probes import MIB, heap_pages, raises, started, used

from . import budget

MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT = 1, 2, 4


def hop(queue, size, value=7):
    queue.put(np.full(size, value, "u1"))
    received = queue.get(timeout=60)
    assert (received.size, received.min(), received.max()) == (size, value, value)


def allocate_under_a_timer():
    seccomp.impose(seccomp.BEFORE_5_14 + seccomp.FAST_TIMER)
    made = tensorhop.empty(40 * MIB, "u1")
    assert heap_pages() >= made.size
    hop(tensorhop.Queue(), 40 * MIB)


def run_out_of_descriptors():
    seccomp.impose(seccomp.BEFORE_6_4)
    budget.out_of_descriptors_or_address_space()


def allocate_without_descriptors():
    seccomp.impose(seccomp.BEFORE_5_14)
    queue = tensorhop.Queue()

    def daemon():
        os.closerange(3, 1024)
        queue.put(np.full(30 * MIB, 7, "u1"))
        os._exit(0)

    if not (child := os.fork()):
        daemon()
    assert (queue.get(timeout=60) == 7).all()
    assert os.waitpid(child, 0)[1] == 0


def grow_without_giving_back():
    seccomp.impose(seccomp.GVISOR)
    queue = tensorhop.Queue()
    baseline = used()
    for size in range(2, 100, 3):
        hop(queue, size * MIB, size)
    finish(started(hop, queue, 100 * MIB))
    assert used() == baseline
    assert heap_pages() < 2 * 128 * MIB


def reuse_dirty_pages():
    seccomp.impose(seccomp.GVISOR)
    context = tensorhop.get_context("fork")
    for size in (100 * MIB, 110 * MIB):
        tensorhop.empty(size, "u1")[:] = 255
    for _ in range(200):
        queue, store, latest = tensorhop.Queue(), tensorhop.Store(), tensorhop.Latest()
        assert (queue.qsize(), len(store), latest._version()) == (0, 0, 0)
        assert not context.Event().is_set()
    assert not np.frombuffer(context.RawArray("B", 30 * MIB), "u1").any()
    hop(queue, MIB)


def ask_the_doctor():
    from tensorhop._cli import probes

    assert probes.giving_back()[0] == "ok"
    seccomp.impose(seccomp.GVISOR)
    status, detail = probes.giving_back()
    assert status == "warning" and "gVisor" in detail
    assert probes.memfd()[0] == probes.recovery()[0] == "ok"


def do_without_locks():
    seccomp.impose(seccomp.NO_OFD_LOCKS)
    with raises(OSError, "no OFD locks", "upgrade"):
        tensorhop.Queue()


def lock(flags):
    assert ctypes.CDLL(None).mlockall(flags) == 0


def use_and_give_back(queue):
    assert heap_pages() < 16 * MIB
    hop(queue, 64 * MIB)
    wait_until(lambda: heap_pages() < 16 * MIB)


def lock_first():
    lock(MCL_CURRENT | MCL_FUTURE)
    use_and_give_back(tensorhop.Queue())


def lock_later():
    queue = tensorhop.Queue()
    hop(queue, 100_000)
    lock(MCL_CURRENT | MCL_FUTURE)
    use_and_give_back(queue)


def lock_later_on_fault():
    queue = tensorhop.Queue()
    lock(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT)
    use_and_give_back(queue)
