"""Uses everything that belongs to a context, resets the device, and uses it all again.

It calls only the driver, real or fake, since no framework survives a reset.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import tensorhop
from support import DEADLINE, finish, wait_until

driver, SIZE = ctypes.CDLL("libcuda.so.1"), 4096


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, f"{name} failed"


class Array:
    """Never freed, since a reset does that."""

    def __init__(self, value, step=1):
        tensorhop.cuda.set_device(0)
        at, size = c_size_t(), c_size_t(SIZE * step)
        call("cuMemAlloc_v2", byref(at), size)
        call("cuMemsetD8Async", at, value, size, None)
        self.__cuda_array_interface__ = {
            "shape": (SIZE,),
            "strides": (step,),
            "typestr": "|u1",
            "data": (at.value, False),
            "stream": 1,
        }


def read(array):
    last, start = ctypes.c_uint8(), array.__cuda_array_interface__["data"][0]
    call("cuMemcpyDtoH_v2", byref(last), c_size_t(start + SIZE - 1), c_size_t(1))
    return last.value


def is_pinned(array):
    return (
        driver.cuMemHostGetDevicePointer_v2(byref(c_void_p()), c_void_p(array.ctypes.data), 0) == 0
    )


def has_context():
    active = c_int()
    call("cuDevicePrimaryCtxGetState", 0, byref(c_int()), byref(active))
    return bool(active.value)


def lend(requests, loans):
    shared = tensorhop.share(Array(9))
    while requests.get(timeout=DEADLINE):
        loans.put(shared)


def use_everything(value):
    """Returns what it made, which then lives through the reset."""
    copies, sent = tensorhop.Queue(), Array(value)
    copies.put(sent)
    lent = tensorhop.share(Array(value))
    # Enough of them that the kernel is loaded.
    for _ in range(2):
        call("cuCtxSynchronize")
        copies.put([Array(value, step=2) for _ in range(300)])
    requests.put(True)
    borrowed, copy = loans.get(timeout=DEADLINE), copies.get(timeout=DEADLINE)
    assert (read(copy), read(lent), read(borrowed)) == (value, value, 9)
    assert all(read(array) == value for _ in range(2) for array in copies.get(timeout=DEADLINE))
    pinned = tensorhop.empty(SIZE, np.uint8, pin_memory=True)
    assert is_pinned(pinned) and not tensorhop.is_shared(sent)
    # This leaves an event behind, recorded or spare.
    copies.put(None)
    return copy, lent, borrowed, pinned


if __name__ == "__main__":
    requests, loans, kept = tensorhop.Queue(), tensorhop.Queue(), []
    lender = tensorhop.get_context("spawn").Process(target=lend, args=(requests, loans))
    lender.start()
    for value in 1, 2, 3:
        kept.append(use_everything(value))
        call("cuDevicePrimaryCtxReset_v2", 0)
    tensorhop.cuda.set_device(0)
    assert [read(made[0]) for made in kept] == [1, 2, 3], "the pool did not survive"
    call("cuDevicePrimaryCtxReset_v2", 0)
    kept.clear()
    wait_until(lambda: not tensorhop.stats().heaps[0].device_pool_bytes, "an empty pool")
    assert not has_context() and tensorhop.stats().errors == ()
    requests.put(False)
    finish(lender)
