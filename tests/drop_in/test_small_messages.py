"""A pipe's small messages with NumPy's values are ordinary pickles, which arrive as pickle's do."""

import copyreg
import pickle

import numpy as np
import pytest
import tensorhop
import tensorhop.multiprocessing as mp

TINY = np.arange(6, dtype=np.float32).reshape(2, 3)
MESSAGES = [
    ("step", np.int64(-3), np.uint8(255), np.float16(0.1), np.float64(-0.0), np.False_),
    (TINY, 1.0, False, {"cut": None, 300: [b"\n", "é", -1 << 63, ()]}),
    [np.zeros((), bool), np.ones(2, np.complex64), np.frombuffer(b"ab", np.uint8)],
    *(TINY.T, TINY[:, ::2], TINY[:0], np.uint64(1 << 63), np.float32("nan")),
    *([np.int8(1), 1 << 70], [np.int8(1), "\ud800"], [np.int8(1)] * 1000),
]


def facts(obj):
    if isinstance(obj, np.ndarray):
        return repr(obj), obj.dtype, obj.flags.writeable, obj.flags.c_contiguous
    if isinstance(obj, tuple | list):
        return type(obj), [*map(facts, obj)]
    return type(obj), ascii(obj)


@pytest.fixture
def pipe():
    here, there = mp.Pipe()
    # The first array of a process takes the whole pickler.
    here.send(TINY), there.recv()
    return here, there


@pytest.mark.parametrize("message", MESSAGES)
def test_any_reader_gets_what_pickle_gives(pipe, message):
    here, there = pipe
    here.send(message), here.send(message)
    wanted = facts(pickle.loads(pickle.dumps(message, 4)))
    assert facts(there.recv()) == facts(pickle.loads(there.recv_bytes())) == wanted


def test_they_are_shorter_than_numpys_own_and_own_their_memory(pipe):
    here, there = pipe
    here.send(MESSAGES[1]), here.send(TINY)
    assert len(data := there.recv_bytes()) < len(pickle.dumps(MESSAGES[1]))
    assert b"_reconstruct" not in data and there.recv().flags.owndata


def test_identities_sharing_and_reducers_still_count(pipe, monkeypatch):
    here, there = pipe
    here.send([TINY, TINY]), here.send([shared := tensorhop.share(np.zeros(2))])
    first, second = there.recv()
    there.recv()[0][0] = 1
    assert first is second and shared[0] == 1
    monkeypatch.setitem(copyreg.dispatch_table, np.int64, lambda _: (str, ()))
    here.send([np.int64(1)])
    assert there.recv() == [""]


class Record:
    def __init__(self, number):
        if number % 3:
            self.number, self.me = number, self


class WithSlots(Record):
    __slots__ = ("number",)


class WithState(Record):
    def __getstate__(self):
        return {"state": "own"}


@pytest.mark.parametrize("cls", [Record, WithSlots, WithState])
def test_many_instances_give_the_very_bytes_that_pickle_does(pipe, cls):
    here, there = pipe
    records = [cls(number) for number in range(40)]
    records[30].__reduce_ex__ = lambda _: (str, ())
    here.send(records)
    assert there.recv_bytes() == pickle.dumps(records, 5)
