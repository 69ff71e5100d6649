"""The programs of test_several_gpus.py that run on the fake driver."""

from ctypes import c_size_t

import tensorhop
from support.fake_cuda import address, call, device_array, on, values
from support.heap_probes import MIB, raises


def copy_on_device_1(source):
    """As a kernel or a plain copy does, which needs access from that device."""
    target = device_array(1, MIB)
    with on(1):
        call("cuMemcpyDtoDAsync_v2", address(target), address(source), c_size_t(MIB), None)
    return values(target)[-1]


def peers_have_access():
    queue, store = tensorhop.Queue(), tensorhop.Store()
    store["value"] = array = device_array(0, MIB, 5)
    queue.put(array)
    assert copy_on_device_1(queue.get()) == copy_on_device_1(store["value"]) == 5


def access_is_refused():
    queue, array = tensorhop.Queue(), device_array(0, MIB, 5)
    call("fakeRefusePeers", 1)
    queue.put(array)
    first = queue.get()
    assert values(first)[-1] == 5 and "lacks access" in str(tensorhop.stats().errors)
    with on(1), raises(tensorhop.TensorhopError, "device 1 cannot be given access"):
        queue.put(array)
    call("fakeRefusePeers", 0)
    queue.put(array)
    assert copy_on_device_1(queue.get()) == copy_on_device_1(first) == 5


def count(expected):
    assert tensorhop.cuda.device_count() == expected
    assert not tensorhop._native.cuda_is_initialised()
