"""The programs of test_huge_pages.py."""

import ctypes
import fcntl
import mmap
import os
import re
import resource
from pathlib import Path

import numpy as np
import tensorhop
from support import DEADLINE, finish, wait_until
from support.heap_probes import MIB, heap_pages, started, status

# Not a whole number of pages of either size.
ITEMS = 8 * MIB + 999
MADV_COLLAPSE, PR_SET_THP_DISABLE = 25, 41
libc = ctypes.CDLL(None)


def huge_bytes():
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return sum(int(size) << 10 for size in re.findall(r"ShmemPmdMapped: +(\d+)", rollup))


def kernel_collapses():
    file = libc.memfd_create(b"probe", 0)
    os.ftruncate(file, 2 * MIB)
    with mmap.mmap(-1, 4 * MIB) as room:
        start = np.frombuffer(room, np.uint8).ctypes.data
        start, size = ctypes.c_void_p(start + -start % (2 * MIB)), ctypes.c_size_t(2 * MIB)
        fixed_and_shared = 0x10 | mmap.MAP_SHARED
        libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, fixed_and_shared, file, 0)
        ctypes.memset(start, 1, 1)
        return libc.madvise(start, size, MADV_COLLAPSE) == 0


def receive(queue, least_huge):
    values = queue.get(timeout=DEADLINE)
    assert np.array_equal(values, np.arange(ITEMS))
    assert huge_bytes() >= least_huge


def send(least_huge):
    queue = tensorhop.Queue()
    receiver = started(receive, queue, least_huge)
    queue.put(np.arange(ITEMS))
    assert huge_bytes() >= least_huge
    finish(receiver)


def both_ends():
    if not kernel_collapses():
        return print("refused")
    send(least_huge=32 * MIB)
    # What is kept lies in a huge page, which trimming must split.
    kept = tensorhop.empty(5 * MIB + 1, np.uint8)
    kept[:] = 7
    wait_until(lambda: tensorhop.stats() and heap_pages() < 12 * MIB)
    assert heap_pages() <= tensorhop.stats().committed_bytes + MIB and (kept == 7).all()


def pinned_in_part():
    tensorhop.empty(100 * MIB, np.uint8)
    kept = [tensorhop.empty(4 * MIB + 50 * 4096, np.uint8) for _ in range(20)][::2]
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, MIB)
    # Until it is closed, the pipe pins these pages as a device would.
    for address in [array.ctypes.data + at for array in kept for at in (0, array.size - 1)]:
        assert libc.vmsplice(writer, (ctypes.c_size_t * 2)(address, 1), 1, 0) == 1
    wait_until(lambda: tensorhop.stats().committed_bytes < 48 * MIB)
    os.close(reader), os.close(writer), kept.clear()
    wait_until(lambda: tensorhop.stats() and heap_pages() < 10 * MIB, seconds=20)


def limited_data():
    _far_into_the_heap, latest = tensorhop.empty(300 * MIB, np.uint8), tensorhop.Latest()
    latest.publish(np.ones(8 * MIB, np.uint8))
    limit = (int(status("VmData")) << 10) + 200 * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    _, value = latest.get()
    assert value.all() and np.ones(16 * MIB, np.uint8).all()


def refused():
    assert libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
    send(least_huge=0)
    assert huge_bytes() == 0 and heap_pages() >= 8 * ITEMS


def overwrite(values):
    values[::1000] = -1
    assert values[1] == 1


def forked():
    queue = tensorhop.Queue()
    queue.put(np.arange(ITEMS))
    values = queue.get()
    assert values.sum() > 0
    finish(started(overwrite, values))
    assert np.array_equal(values, np.arange(ITEMS))
