"""The programs of test_bulk_on_fake.py."""

import math
import queue as standard
import signal
import time

import numpy as np
import pytest
import tensorhop
from support import DEADLINE, finish, kill, wait_until
from support.fake_cuda import call, calls, device_array, driver, new_stream, on, spawn, values
from support.heap_probes import MIB, started
from support.views import random_views
from tensorhop import _native

COPIES = ("cuMemcpyDtoDAsync_v2", "cuMemcpy2DAsync_v2")


def send_scattered(queue):
    """Returns the copies and the launches that one message took."""
    arrays = [device_array(1, 64 + 16 * number, number) for number in range(100)]
    before = calls(*COPIES), calls("cuLaunchKernel")
    queue.put(arrays)
    for sent, received in zip(arrays, queue.get(), strict=True):
        np.testing.assert_array_equal(values(received), values(sent))
    return calls(*COPIES) - before[0], calls("cuLaunchKernel") - before[1]


def scattered():
    queue = tensorhop.Queue()
    assert [send_scattered(queue) for _ in range(12)] == [(100, 0)] * 9 + [(0, 1)] * 3
    assert calls("cuModuleLoadData") == 1


def without_the_kernel():
    queue, jit_compiler_not_found = tensorhop.Queue(), 221
    call("fakeFailNext", b"cuModuleLoadData", jit_compiler_not_found)
    assert [send_scattered(queue) for _ in range(12)] == [(100, 0)] * 12
    assert calls("cuModuleLoadData") == 1 and "one by one" in str(tensorhop.stats().errors)


class OnDevice:
    def __init__(self, interface, owner=None):
        self.__cuda_array_interface__, self.owner = interface, owner


def views():
    def new_array(shape, dtype):
        array = values(device_array(1, math.prod(shape) * np.dtype(dtype).itemsize)).view(dtype)
        array[:] = np.arange(len(array)) % 251
        return array.reshape(shape)

    queue, sent = tensorhop.Queue(), list(random_views(new_array, 300))
    wait_until(lambda: send_scattered(queue)[1])
    before, launches = calls(*COPIES), calls("cuLaunchKernel")
    queue.put([OnDevice(view.__array_interface__) for view in sent])
    for view, received in zip(sent, queue.get(), strict=True):
        np.testing.assert_array_equal(values(received), view)
    assert calls(*COPIES) == before and 1 <= calls("cuLaunchKernel") - launches <= 6


def past_the_allocation():
    queue, arrays = tensorhop.Queue(), [device_array(1, 4096) for _ in range(9)]
    wait_until(lambda: send_scattered(queue)[1])
    last = max(arrays, key=lambda array: array.pointer.value)
    last.__cuda_array_interface__["shape"] = (256 << 10,)
    with pytest.raises(tensorhop.TensorhopError, match="cuMemcpyDtoDAsync"):
        queue.put(arrays)


def busy_device():
    queue, arrays = tensorhop.Queue(), [device_array(1, 80) for _ in range(100)]
    with on(1):
        other = new_stream()
        call("fakeStreamPause", other)
        for _ in range(30):
            queue.put(arrays)
        assert calls("cuModuleLoadData") == 0
        call("fakeStreamResume", other)
    queue.get_many(30)
    wait_until(lambda: send_scattered(queue)[1])


def growing_messages():
    queue = tensorhop.Queue()
    for size in range(16, 56, 2):
        queue.put(device_array(0, size * MIB))
        queue.get()
        assert tensorhop.stats().heaps[0].device_pool_bytes <= 4 * size * MIB


def nearly_full_of_pinned():
    tensorhop.empty(40 * MIB, np.uint8, pin_memory=True)
    kept = [tensorhop.empty(size * MIB, np.uint8, pin_memory=True) for size in [4] + [1] * 30]
    assert len({array.ctypes.data for array in kept}) == 31


def take_each_twice(queue, replies):
    for _ in iter(queue.get, None):
        _native.set_all_captures_announced(True)
        del _
        tensorhop.stats()
        replies.put(None)


def short_lived_loans():
    queue, replies = tensorhop.Queue(), tensorhop.Queue()
    borrower = spawn(take_each_twice, queue, replies)
    for _ in range(40):
        tensor = tensorhop.share(device_array(0, MIB))
        for _ in range(2):
            queue.put(tensor), replies.get(timeout=DEADLINE)
        del tensor
        tensorhop.stats()
        assert calls("cuMemAlloc_v2") - calls("cuMemFree_v2") <= 3
    queue.put(None)
    finish(borrower)


def lend(orders, queue):
    weights = [tensorhop.share(device_array(0, MIB, number)) for number in range(5)]
    for _ in iter(orders.get, "drop"):
        queue.put(weights)
    del weights
    wait_until(lambda: tensorhop.stats() and calls("cuMemFree_v2") == 5)
    queue.put("freed")
    signal.pause()


def regular_loans(ending):
    orders, queue = tensorhop.Queue(), tensorhop.Queue()
    lender = spawn(lend, orders, queue)

    def one_round():
        orders.put("send")
        weights = queue.get(timeout=DEADLINE)
        assert [values(weight)[0] for weight in weights] == [0, 1, 2, 3, 4]
        _native.set_all_captures_announced(True)
        del weights
        tensorhop.stats()

    one_round()
    wait_until(lambda: not driver.fakeBytesMapped(0))
    for _ in range(4):
        with pytest.raises(standard.Empty):
            queue.get(timeout=0.4)
        one_round()
    assert calls("cuIpcOpenMemHandle_v2") == 10 and driver.fakeBytesMapped(0) == 5 * MIB
    orders.put(ending) if ending == "drop" else kill(lender)
    # With no further call of this process.
    wait_until(lambda: not driver.fakeBytesMapped(0))
    if ending == "drop":
        assert queue.get(timeout=DEADLINE) == "freed"
        kill(lender)


def send_forty(queue):
    source = device_array(0, MIB, 3)
    for _ in range(40):
        queue.put(source)


def take_all_that_are_ready(queue):
    taken = 0
    with pytest.raises(standard.Empty):
        while True:
            queue.get_nowait()
            taken += 1
    return taken


def slow_stream():
    queue = tensorhop.Queue(maxbytes=8 * MIB)
    sender = spawn(send_forty, queue)
    wait_until(queue.full)
    with on(0):
        call("fakeStreamPause", None)
        # What was dropped from elsewhere holds nothing up.
        tensorhop.empty(64 * MIB, np.uint8, "cuda")
        taken = take_all_that_are_ready(queue)
        assert taken == 3 and queue.qsize() >= 5
        # The stream might be waiting for this very process, so that does not last.
        queue.get(timeout=DEADLINE)
        call("fakeStreamResume", None)
    for _ in range(39 - taken):
        assert values(queue.get(timeout=DEADLINE))[0] == 3
    finish(sender)


def collate(queue, value):
    queue.put((np.full(5 * MIB, value, np.uint8), np.arange(300)))


def epochs():
    tensorhop.cuda.set_device(0)
    queue, labels = tensorhop.Queue(pin_memory=True), []
    for epoch in range(4):
        for _ in range(3):
            finish(started(collate, queue, epoch))
        for batch, more_labels in queue.get_many(3):
            assert set(batch[::4096]) == {epoch}
            labels.append(more_labels)
        del batch
        with pytest.raises(standard.Empty):
            queue.get(timeout=0.05)
        if epoch == 1:
            # A pause of any length, in which the program makes no call, and then its first wait.
            time.sleep(2.5)
            with pytest.raises(standard.Empty):
                queue.get(timeout=0.05)
    # Three for the batches, and one for the labels.
    assert (calls("cuMemHostRegister_v2"), calls("cuMemHostUnregister")) == (4, 0)
    del labels, more_labels
    wait_until(lambda: tensorhop.stats().used_bytes < MIB)
