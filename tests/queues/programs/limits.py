"""The programs of test_limits.py."""

import os
import resource
import signal

import tensorhop
from support.heap_probes import MIB, raises, used


def most_tensors():
    import numpy as np

    q, rows = tensorhop.Queue(), list(np.arange((1 << 20) + 1).reshape(-1, 1))
    baseline = used()
    with raises(ValueError, "1048577 tensors", "limit is 1048576", "stack them"):
        q.put(rows)
    assert q.empty() and used() == baseline
    rows.pop()
    q.put(rows)
    assert np.array_equal(np.concatenate(q.get()), np.arange(1 << 20))
    assert used() == baseline


def most_processes():
    q = tensorhop.Queue()

    def in_a_child(work):
        if not (pid := os.fork()):
            work()
            os._exit(0)
        return pid

    def be_refused():
        with raises(tensorhop.TensorhopError, "limit of 4096 processes"):
            q.put("refused")

    children = [in_a_child(signal.pause) for _ in range(4094)]
    children.append(in_a_child(lambda: (q.put("the last"), signal.pause())))
    assert q.get(timeout=60) == "the last"
    assert os.waitpid(in_a_child(be_refused), 0)[1] == 0
    os.kill(children[0], signal.SIGKILL)
    os.waitpid(children.pop(0), 0)
    assert os.waitpid(in_a_child(lambda: q.put("in its place")), 0)[1] == 0
    assert q.get_many(2) == ["in its place"]
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)
    assert len(tensorhop.stats().heaps[0].processes) == 1


def full_tables():
    import numpy as np

    # The tables take an eighth of the 7 MiB that the header leaves, at 128 bytes for a block.
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, 8 * MIB))
    q, kept = tensorhop.Queue(), []
    q.put(np.arange(3))
    q.put(np.arange(100_000))
    with raises(tensorhop.OutOfMemoryError, "ulimit"):
        while True:
            kept.append(tensorhop.empty(1, "u1"))
    assert len(kept) > 7000
    with raises(tensorhop.OutOfMemoryError, "ulimit"):
        q.put(kept)
    assert q.get_nowait()[-1] == 2 and q.get_nowait()[-1] == 99_999
    kept.clear()
    q.put(np.arange(5))
    assert q.get()[-1] == 4 and used() < 4096
