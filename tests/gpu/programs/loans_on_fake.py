"""The programs of test_loans.py that run on the fake driver."""

import multiprocessing
import importlib
import os
import resource
import signal
import sys
import weakref
from pathlib import Path

import tensorhop
from support import DEADLINE, finish, kill, wait_until
from support.fake_cuda import PagedArray, Pages, address, calls, device_array, driver, spawn, values
from support.heap_probes import MIB, idle, raises
from tensorhop import _native

PAGE = PagedArray.PAGE


def add_one(inbox, count):
    for _ in range(count):
        values(inbox.get(timeout=DEADLINE))[:] += 1
    tensorhop.stats()
    assert calls("cuMemCreate") == 0 and driver.fakeBytesMapped(0) == 0


def pages():
    row, inbox = Pages(12), tensorhop.Queue()
    # The first two start in one page, and the third takes several replies.
    extents = [(100, 50), (200, PAGE), (PAGE + 300, 10 * PAGE)]
    arrays = [PagedArray(row, *extent) for extent in extents]
    # What arrived by copy lies in a chunk, whose descriptor the driver may not export again.
    finish(spawn(send_copy, inbox))
    arrays.append(inbox.get(timeout=DEADLINE))
    for array in arrays:
        shared = tensorhop.share(array)
        assert address(shared).value == address(array).value
        inbox.put(shared)
    finish(spawn(add_one, inbox, len(arrays)))
    assert all((values(array) == 1).all() for array in arrays)
    assert values(PagedArray(row, 0, 12 * PAGE)).sum() == sum(size for _, size in extents)

    private = PagedArray(Pages(1, exportable=False), 0, 8)
    assert address(tensorhop.share(private)).value != address(private).value


def send_copy(outbox):
    outbox.put(device_array(0, MIB))


def lend_pages(outbox, then):
    row = Pages(3)
    for number in range(3):
        array = PagedArray(row, number * PAGE, PAGE)
        values(array)[:] = number
        outbox.put(tensorhop.share(array))
    if then == "idle":
        idle()


def lender_of_pages():
    inbox = tensorhop.Queue()
    finish(spawn(lend_pages, inbox, "exit"))
    assert [values(inbox.get(timeout=DEADLINE))[-1] for _ in range(3)] == [0, 1, 2]

    lender = spawn(lend_pages, inbox, "idle")
    wait_until(lambda: inbox.qsize() == 3)
    kept = [inbox.get(timeout=DEADLINE)]
    os.kill(lender.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, lender.pid, os.WSTOPPED)
    with raises(tensorhop.TensorhopError, "stopped"):
        inbox.get_nowait()
    os.kill(lender.pid, signal.SIGCONT)
    kept.append(inbox.get(timeout=DEADLINE))
    kill(lender)
    with raises(tensorhop.TensorhopError, "was killed"):
        inbox.get(timeout=DEADLINE)
    assert [values(array)[-1] for array in kept] == [0, 1]


def drop_and_acknowledge(inbox, link, rounds):
    _native.set_all_captures_announced(True)
    kept = []
    for _ in range(rounds):
        bucket, *neighbours = inbox.get(timeout=DEADLINE)
        kept += neighbours
        del bucket
        link.send(None)
    link.recv()


def called_in(kind):
    """The acknowledgement goes through a pipe that tensorhop knows nothing of."""
    inbox, (link, theirs), rounds = tensorhop.Queue(), multiprocessing.Pipe(), 5
    borrower, row = spawn(drop_and_acknowledge, inbox, theirs, rounds), Pages(1)
    for number in range(rounds):
        bucket = device_array(0, MIB) if kind == "whole" else PagedArray(row, 2000 * number, 1000)
        # One that lies in the same page, and which the borrower keeps.
        neighbours = [PagedArray(row, 2000 * number + 1000, 1000)] if kind == "beside" else []
        inbox.put(tensorhop.share([bucket, *neighbours]))
        is_lent = weakref.ref(bucket)
        del bucket
        _native.call_in_loans()
        link.recv()
        _native.call_in_loans()
        assert is_lent() is None, f"bucket {number} is still lent"
    link.send(None)
    finish(borrower)


def drop_and_stay(inbox, link):
    inbox.get(timeout=DEADLINE)
    link.send(None)
    link.recv()


def called_in_without_descriptors():
    inbox, (link, theirs) = tensorhop.Queue(), multiprocessing.Pipe()
    borrower = spawn(drop_and_stay, inbox, theirs)
    inbox.put(tensorhop.share(device_array(0, MIB)))
    link.recv()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    _native.call_in_loans()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "comes back only later" in str(tensorhop.stats().errors)
    link.send(None)
    finish(borrower)


def beside_other_libraries(folder):
    import torch  # noqa: F401
    from tensorhop._patch import captures

    array = device_array(0, MIB)
    sys.path.insert(0, folder)
    for name, keeps_addresses in ("jax", False), ("tensorflow", False), ("warp", True):
        Path(folder, f"{name}.py").touch()
        importlib.invalidate_caches()
        importlib.import_module(name)
        assert captures.may_have_used(address(array).value) == keeps_addresses
