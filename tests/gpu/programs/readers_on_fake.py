"""The programs of test_values.py that run on the fake driver."""

import contextlib
import multiprocessing
import os
import queue
import resource
import threading
import time
from ctypes import c_size_t

import tensorhop
import tensorhop.multiprocessing as mp
import tensorhop.multiprocessing.connection
from support import DEADLINE, finish, wait_until
from support.fake_cuda import address, call, calls, device_array, driver, on, spawn, values
from support.heap_probes import KIB, MIB, raises, started, status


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


def send_behind_a_pause(outbox, link):
    array = device_array(0, MIB, 7)
    with on(0):
        call("fakeStreamPause", None)
        outbox.put(array)
        link.recv()
        call("fakeStreamResume", None)


def poll_in_little_address_space(inbox, room, has_failed):
    limit = int(status("VmSize")) * KIB + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    with raises(queue.Empty):
        with contextlib.suppress(MemoryError):
            inbox.get_nowait()
        os.write(has_failed, b"!")
        while True:
            with contextlib.suppress(MemoryError):
                inbox.get_nowait()


def lacks_room(inbox, room):
    """If so, its limit is lifted at some point of a `get`, perhaps after the first look."""
    awaited, has_failed = os.pipe()
    reader = started(poll_in_little_address_space, inbox, room, has_failed)
    os.close(has_failed)
    if lacked := os.read(awaited, 1):
        time.sleep(0.002)
        resource.prlimit(reader.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    os.close(awaited)
    finish(reader)
    return lacked


def fence_that_cannot_be_mapped():
    inbox, (link, theirs) = tensorhop.Queue(), multiprocessing.Pipe()
    sender = spawn(send_behind_a_pause, inbox, theirs)
    wait_until(inbox.qsize)
    # With a little less than enough, only the last piece that a look needs is missing.
    enough = next(room for room in range(MIB, 99 * MIB, 2 * MIB) if not lacks_room(inbox, room))
    assert enough > MIB
    for _ in range(30):
        lacks_room(inbox, enough - 2 * MIB)
    link.send(None)
    assert values(inbox.get(timeout=DEADLINE))[-1] == 7
    finish(sender)
