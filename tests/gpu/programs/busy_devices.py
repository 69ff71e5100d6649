"""The programs of test_busy_devices.py that run on the fake driver."""

import contextlib
import faulthandler
import queue as standard
import threading
import time

import numpy as np
import tensorhop
from support import DEADLINE, finish, wait_until
from support.fake_cuda import (
    address,
    call,
    calls,
    device_array,
    driver,
    new_stream,
    on,
    spawn,
    values,
)
from support.heap_probes import MIB, raises, status
from tensorhop import _native

from gpu.programs.bulk_on_fake import OnDevice, send_forty, take_all_that_are_ready

CLOSE, UNPIN = "cuIpcCloseMemHandle", "cuMemHostUnregister"

# A call that waits for a paused stream never ends, and may have the GIL.
faulthandler.dump_traceback_later(DEADLINE, exit=True)


def lend(orders, loans):
    """A size of None takes the part from the last allocation again."""
    for size, part in orders:
        if size:
            whole = device_array(0, size, 7)
        interface = {**whole.__cuda_array_interface__, "shape": (part,)}
        loans.put(tensorhop.share(OnDevice(interface, whole)))


@contextlib.contextmanager
def lender():
    """Gives a function that borrows the first `part` of an allocation. Device 0 is current."""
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
    # This keeps a further call from ending the release too.
    with kernel(new_stream()):
        wait_until(lambda: poll(queue) or calls(*marks) > before)


def drop_before_a_kernel(borrow, size, queue):
    borrow(size)
    begin_release(queue)
    return kernel(new_stream())


def resume_once_called(function, stream):
    def resume():
        wait_until(lambda: calls(function))
        with on(0):
            call("fakeStreamResume", stream)

    threading.Thread(target=resume).start()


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
        poll(queue)
        time.sleep(1.3)  # It is overdue after a second.
        poll(queue)
        assert calls(CLOSE) == 0
        resume_once_called(CLOSE, stream)
        wait_until(lambda: tensorhop.stats() and not driver.fakeBytesMapped(0))


def stream_of_loans():
    queue = tensorhop.Queue()
    with lender() as borrow:
        stream, held = new_stream(), [borrow(100 * MIB) for _ in range(3)]
        del held
        begin_release(queue)
        call("fakeStreamPause", stream)
        resume_once_called(CLOSE, stream)
        _next = borrow(MIB)
        assert calls(CLOSE) == 3 and driver.fakeBytesMapped(0) == MIB


def parts_of_one_allocation():
    queue = tensorhop.Queue()
    with lender() as borrow:
        borrow(200 * MIB, MIB)
        begin_release(queue)
        with kernel(new_stream()):
            tensorhop.stats()
            _next = borrow(None, 2 * MIB)
        assert calls("cuIpcOpenMemHandle_v2") == 1 and calls(CLOSE) == 0


def release_behind_a_look():
    queue = tensorhop.Queue()
    with lender() as borrow:
        other = tensorhop.empty(MIB, np.uint8, 0)
        with drop_before_a_kernel(borrow, MIB, queue):
            wait_until(lambda: tensorhop.stats() and calls("cuCtxSynchronize") == 2)
            del other
            # A call that asked the waiting thread for more would sleep until it gave up.
            sleeps = int(status("voluntary_ctxt_switches", threading.get_native_id()))
            for _ in range(100):
                poll(queue)
            assert int(status("voluntary_ctxt_switches", threading.get_native_id())) < sleeps + 50


def release_between_looks():
    queue, kept = tensorhop.Queue(), []
    with lender() as borrow:
        stream, dropped = new_stream(), tensorhop.empty(MIB, np.uint8, 0)
        borrow(MIB)
        begin_release(queue)
        call("fakeStreamPause", stream)
        tensorhop.stats()
        place = address(dropped).value
        del dropped

        def is_used_again_after_a_step():
            call("fakeStreamResume", stream), call("fakeStreamPause", stream)
            time.sleep(0.6)  # So every call is due to look at the device.
            kept.append(tensorhop.empty(MIB, np.uint8, 0))
            return address(kept[-1]).value == place

        wait_until(is_used_again_after_a_step, seconds=20)
        call("fakeStreamResume", stream)


def limit_behind_another_wait(loan_mib, function, count):
    """The other wait has begun when the driver's function has been called so often."""
    queue, empty = tensorhop.Queue(maxbytes=8 * MIB), tensorhop.Queue()
    sender = spawn(send_forty, queue)
    wait_until(queue.full)
    with lender() as borrow:
        with drop_before_a_kernel(borrow, loan_mib * MIB, empty):
            _native.set_all_captures_announced(loan_mib > 256)
            wait_until(lambda: tensorhop.stats() and calls(function) == count)
            taken = take_all_that_are_ready(queue)
            assert 0 < taken < 6
        for _ in range(40 - taken):
            queue.get(timeout=DEADLINE)
    finish(sender)


def pinned_chunk_on_a_short_heap():
    queue = tensorhop.Queue()
    with on(0):
        stream = new_stream()
        tensorhop.empty(40 * MIB, np.uint8, pin_memory=True)
        begin_release(queue)
        call("fakeStreamPause", stream)
        resume_once_called(UNPIN, stream)
        wait_until(lambda: poll(queue, 0.5) or calls(UNPIN))
        queue.put(np.ones(40 * MIB, np.uint8))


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
