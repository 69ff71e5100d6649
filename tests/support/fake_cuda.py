"""Device arrays and controls for programs that run on the fake driver of `crates/fake-cuda`."""

import contextlib
import ctypes
import multiprocessing
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
for _counter in (driver.fakeCallCount, driver.fakeViolations, driver.fakeBytesMapped):
    _counter.restype = c_uint64


def spawn(target, *args, **environment):
    os.environ.update(environment)
    child = multiprocessing.get_context("spawn").Process(target=target, args=args)
    child.start()
    return child


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, f"{name} failed"


def calls(*names):
    return sum(driver.fakeCallCount(name.encode()) for name in names)


def current_context():
    context = c_void_p()
    call("cuCtxGetCurrent", byref(context))
    return context.value


def devices_with_context():
    count, flags, active = c_int(), c_int(), c_int()
    call("cuDeviceGetCount", byref(count))
    found = []
    for device in range(count.value):
        call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
        found += [device] * active.value
    return found


@contextlib.contextmanager
def on(device):
    """Make a device's primary context current for a while."""
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    yield
    call("cuCtxPopCurrent_v2", byref(context))


def new_stream():
    stream = c_void_p()
    call("cuStreamCreate", byref(stream), 1)
    return stream


class DeviceArray:
    """Bytes from `cuMemAlloc` in the current context, like PyCUDA's arrays."""

    def __init__(self, size, value=0, stream=None):
        self.pointer, self.context = c_size_t(), c_void_p(current_context())
        call("cuMemAlloc_v2", byref(self.pointer), c_size_t(size))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.pointer.value, False),
            "stream": stream.value if stream else 1,
            "version": 3,
        }
        values(self)[:] = value

    def __del__(self):
        if driver.cuCtxPushCurrent_v2(self.context) == 0:
            driver.cuMemFree_v2(self.pointer)
            driver.cuCtxPopCurrent_v2(byref(c_void_p()))


class PagedArray:
    """Bytes in a row of `cuMemMap` pages, like a tensor in one of PyTorch's expandable segments."""

    PAGE = 2 << 20

    def __init__(self, pages, start, size):
        self.pages = pages
        data = (pages.start.value + start, False)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": data,
            "stream": 1,
        }


class Pages:
    """Such a row, on device 0."""

    def __init__(self, count, exportable=True):
        self.start, page = c_size_t(), c_size_t(PagedArray.PAGE)
        size, none, handle = c_size_t(count * page.value), c_size_t(0), c_size_t()
        with on(0):
            call("cuMemAddressReserve", byref(self.start), size, none, none, none)
            for at in range(self.start.value, self.start.value + size.value, page.value):
                call("cuMemCreate", byref(handle), page, (c_int * 8)(1, exportable, 1, 0), none)
                call("cuMemMap", c_size_t(at), page, none, handle, none)
                call("cuMemRelease", handle)
            call("cuMemSetAccess", self.start, size, (c_int * 3)(1, 0, 3), c_size_t(1))


def device_array(device, size, value=0):
    with on(device):
        return DeviceArray(size, value)


def address(array):
    return c_size_t(array.__cuda_array_interface__["data"][0])


def values(array):
    """The elements as NumPy sees them, since the fake's device memory is host memory."""
    interface = array.__cuda_array_interface__
    return np.asarray(SimpleNamespace(keep=array, __array_interface__=interface))


def device_of(array):
    return array.__dlpack_device__()[1]
