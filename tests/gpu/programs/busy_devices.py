"""The programs of test_busy_devices.py that run on the fake driver."""

import contextlib
import faulthandler
import queue as standard
import threading

import numpy as np
import tensorhop
from support import DEADLINE, finish, wait_until
from support.fake_cuda import (
    call,
    calls,
    device_array,
    driver,
    new_stream,
    on,
    spawn,
    values,
)
from support.heap_probes import raises
from tensorhop import _native

MIB = 1 << 20
CLOSE, UNPIN = "cuIpcCloseMemHandle", "cuMemHostUnregister"

# A call that waits for a paused stream never ends, and may have the GIL.
faulthandler.dump_traceback_later(DEADLINE, exit=True)


def lend(orders, loans):
    for size, part in orders:
        whole = device_array(0, size, 7)
        whole.__cuda_array_interface__["shape"] = (part,)
        loans.put(tensorhop.share(whole))


@contextlib.contextmanager
def lender():
    """Gives a function that borrows the first `part` of a new allocation. Device 0 is current."""
    orders, loans = tensorhop.Queue(), tensorhop.Queue()
    process = spawn(lend, orders, loans)

    def borrow(size, part=None):
        orders.put((size, part or size))
        borrowed = loans.get(timeout=DEADLINE)
        assert values(borrowed)[-1] == 7
        return borrowed

    with on(0):
        yield borrow
    orders.shutdown()
    finish(process)


@contextlib.contextmanager
def kernel(stream):
    call("fakeStreamPause", stream)
    yield
    call("fakeStreamResume", stream)


def poll(queue, seconds=0):
    with raises(standard.Empty):
        queue.get(timeout=seconds)


def begin_release(queue):
    """Have what was dropped wait for the work that is queued now, and for no later work."""
    marks = ("cuCtxRecordEvent", "cuCtxSynchronize")
    before = calls(*marks)
    wait_until(lambda: poll(queue) or calls(*marks) > before)


def drop_before_a_kernel(borrow, size, queue):
    borrow(size)
    begin_release(queue)
    return kernel(new_stream())


def when_closing(action):
    thread = threading.Thread(target=lambda: (wait_until(lambda: calls(CLOSE)), action()))
    thread.start()
    return thread


def resume(stream):
    with on(0):
        call("fakeStreamResume", stream)


def small_loan(has_janitor):
    queue = tensorhop.Queue()
    with lender() as borrow:
        with drop_before_a_kernel(borrow, MIB, queue):
            _native.set_all_captures_announced(has_janitor)
            poll(queue), poll(queue, 2.5), tensorhop.stats()
            queue.put(np.arange(3))
            assert queue.get().tolist() == [0, 1, 2]
            assert calls(CLOSE) == 0 and driver.fakeBytesMapped(0) == MIB
        wait_until(lambda: (has_janitor or tensorhop.stats()) and not driver.fakeBytesMapped(0))


def large_loan_and_janitor():
    queue = tensorhop.Queue()
    with lender() as borrow:
        other = tensorhop.empty(MIB, np.uint8, 0)
        mapped = driver.fakeBytesMapped(0)
        with drop_before_a_kernel(borrow, 300 * MIB, queue):
            _native.set_all_captures_announced(True)
            wait_until(lambda: poll(queue) or calls(CLOSE))
            del other
            poll(queue), poll(queue, 0.1), tensorhop.stats()
            assert driver.fakeBytesMapped(0) == mapped + 300 * MIB
        wait_until(lambda: driver.fakeBytesMapped(0) <= mapped)


def large_loan_and_no_janitor():
    queue = tensorhop.Queue()
    with lender() as borrow:
        stream = new_stream()
        borrow(300 * MIB)
        begin_release(queue)
        call("fakeStreamPause", stream)
        poll(queue), tensorhop.stats()
        assert calls(CLOSE) == 0
        when_closing(lambda: resume(stream))
        wait_until(lambda: tensorhop.stats() and not driver.fakeBytesMapped(0))


def stream_of_loans():
    queue = tensorhop.Queue()
    with lender() as borrow:
        stream, held = new_stream(), [borrow(100 * MIB) for _ in range(3)]
        del held
        begin_release(queue)
        call("fakeStreamPause", stream)
        when_closing(lambda: resume(stream))
        _next = borrow(MIB)
        assert calls(CLOSE) == 3 and driver.fakeBytesMapped(0) == MIB


def pinned_chunk():
    queue = tensorhop.Queue()
    with on(0):
        tensorhop.empty(MIB, np.uint8, pin_memory=True)
        begin_release(queue)
        with kernel(new_stream()):
            poll(queue, 3), tensorhop.stats()
            assert calls(UNPIN) == 0
        wait_until(lambda: tensorhop.stats() and calls(UNPIN) == 1)


def capture_after_stats():
    """The fake counts a look at the whole context during a capture as a violation."""
    queue = tensorhop.Queue()
    with lender() as borrow:
        stream = new_stream()
        # A small part of its allocation, whose mapping would stay for a second in case more comes.
        borrow(4 * MIB, MIB)
        tensorhop.stats()
        call("fakeStreamSetCapturing", stream, 1)
        poll(queue, 1.5)
        call("fakeStreamSetCapturing", stream, 0)
