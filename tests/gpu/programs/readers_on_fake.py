"""The programs of test_values.py that run on the fake driver."""

import queue
import threading
from ctypes import c_size_t

import tensorhop
import tensorhop.multiprocessing as mp
import tensorhop.multiprocessing.connection
from support import DEADLINE, finish, wait_until
from support.fake_cuda import address, call, calls, device_array, driver, on, spawn, values
from support.heap_probes import MIB, raises


def can_write(array):
    with on(0):
        return driver.cuMemcpyHtoD_v2(address(array), b"\0", c_size_t(1)) == 0


def try_to_write(store, latest):
    for array in store["value"], latest.get()[1]:
        assert not can_write(array) and values(array)[0] == 7
    assert calls("cuMemCreate", "cuMemcpyDtoDAsync_v2") == 0, "a reader made a copy"


def many_readers():
    store, latest, messages = tensorhop.Store(), tensorhop.Latest(), tensorhop.Queue()
    store["value"] = array = device_array(0, MIB, 7)
    latest.publish(array)
    finish(spawn(try_to_write, store, latest))
    # Nor can their maker, whose other tensors in the same chunk stay writable.
    for stored in store["value"], latest.get()[1], store.get_or_create("made", lambda: array):
        assert not can_write(stored)
        messages.put(stored)
        assert can_write(messages.get()) and can_write(tensorhop.share(stored))
        assert values(stored)[0] == 7


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def resume_once(condition):
    def resume():
        wait_until(condition)
        with on(0):
            call("fakeStreamResume", None)

    threading.Thread(target=resume).start()


def unknown_stream(protocol):
    messages, array = tensorhop.Queue(), device_array(0, MIB, 1)
    if protocol == "dlpack":
        messages.put(array)
        array = messages.get()
    else:
        del array.__cuda_array_interface__["stream"]
    with on(0):
        call("fakeStreamPause", None)
    before = calls("cuStreamSynchronize", "cuStreamWriteValue64_v2")
    resume_once(lambda: calls("cuStreamSynchronize", "cuStreamWriteValue64_v2") > before)
    messages.put(OnlyDlpack(array) if protocol == "dlpack" else array)
    # As on a stream of the owner's own, which the paused one does not hold up.
    values(array)[:] = 2
    assert values(messages.get(timeout=DEADLINE))[-1] == 1


def drop_in_agrees():
    array, own, standard = device_array(0, MIB, 1), tensorhop.Queue(), mp.Queue()
    with on(0):
        call("fakeStreamPause", None)
    own.put(array)
    standard.put(array)
    with raises(queue.Empty):
        own.get_nowait()
    assert not standard.empty() and mp.connection.wait([standard._reader], 0)
    asked = threading.Event()
    threading.Timer(0.2, asked.set).start()
    resume_once(asked.is_set)
    assert values(standard.get_nowait())[-1] == 1
    with raises(queue.Empty):
        standard.get_nowait()
