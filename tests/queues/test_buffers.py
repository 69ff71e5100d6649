"""Objects with pickle's out-of-band buffers."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import tensorhop
from support.buffers import Blob, lies_in_heap

pd, pa, sparse = map(pytest.importorskip, ("pandas", "pyarrow", "scipy.sparse"))

VALUES = np.arange(1.0, 100_001)
# How to make each, and how to get at its memory.
KINDS = {
    "arrow": (
        lambda: pa.table({"a": VALUES, "b": VALUES.astype(str)}),
        lambda table: table["a"].chunk(0).buffers()[1],
    ),
    "pandas": (
        lambda: pd.DataFrame({"a": VALUES, "b": "x", "c": pd.Timestamp(0)}),
        lambda frame: frame["a"].to_numpy(),
    ),
    "scipy": (lambda: sparse.csr_array(VALUES[None]), lambda matrix: matrix.data),
    "own": (lambda: Blob(VALUES.tobytes()), lambda blob: blob.data),
}


def values(memory):
    return np.frombuffer(memory, np.float64)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_copied_once(kind):
    make, memory = KINDS[kind]
    queue, latest = tensorhop.Queue(), tensorhop.Latest()
    queue.put(make())
    latest.publish(make())
    for arrived in (queue.get(), latest.get()[1]):
        assert type(arrived) is type(make()) and not tensorhop.is_shared(arrived)
        assert lies_in_heap(memory(arrived)) and (values(memory(arrived)) == VALUES).all()


@pytest.mark.parametrize("kind", KINDS)
def test_share_has_it_travel_by_reference(kind):
    make, memory = KINDS[kind]
    original, neighbour = make(), [{"plain": 1}]
    shared = tensorhop.share({"twice": [original, original], "neighbour": neighbour})
    first, second = shared["twice"]
    assert first is second and type(first) is type(original) and shared["neighbour"] is neighbour
    assert tensorhop.is_shared(first) and not tensorhop.is_shared(original)
    assert tensorhop.share(first) is first
    queue = tensorhop.Queue()
    queue.put(first)
    arrived = values(memory(queue.get()))
    assert arrived.ctypes.data == values(memory(first)).ctypes.data and (arrived == VALUES).all()


def test_a_shared_frame_keeps_every_column():
    frame = pd.DataFrame({"n": range(30_000), "o": [(n,) for n in range(30_000)], "s": "text"})
    pd.testing.assert_frame_equal(tensorhop.share(frame), frame)


class Node:
    def __init__(self, parent):
        self.parent, self.array = parent, np.ones(3)

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = Node(copy.deepcopy(self.parent, memo))
        twin.array = copy.deepcopy(self.array, memo)
        return twin


def test_an_object_that_copies_itself_keeps_its_references():
    tree = {}
    tree["node"] = Node(tree)
    shared = tensorhop.share(tree)
    assert shared["node"].parent is shared and tensorhop.is_shared(shared["node"].array)


def test_plain_data_is_left_as_it_is():
    rows = [{"id": number, "tags": ["a", (1.0, None)]} for number in range(100_000)]
    assert tensorhop.share(rows) is rows and not tensorhop.is_shared(rows)
    shared = tensorhop.share([*rows, {"array": np.ones(3)}])
    assert shared[5] is rows[5] and tensorhop.is_shared(shared)


def test_long_bytes_arrive_as_bytes_and_leave_nothing():
    queue, data = tensorhop.Queue(), bytes(range(256)) * 4000
    before = tensorhop.stats().used_bytes
    queue.put({"a": data, data: "b", "again": data})
    arrived = queue.get()
    assert arrived == {"a": data, data: "b", "again": data} and arrived["a"] is arrived["again"]
    assert tensorhop.stats().used_bytes < before + len(data)


class Frame:
    """It fills the one scratch array as it is pickled."""

    def __init__(self, scratch, level, as_buffer):
        self.scratch, self.level, self.as_buffer = scratch, level, as_buffer

    def __reduce_ex__(self, protocol):
        self.scratch[:] = self.level
        return tuple, ([pickle.PickleBuffer(self.scratch) if self.as_buffer else self.scratch[:]],)


def through_a_queue(obj):
    (queue := tensorhop.Queue()).put(obj)
    return queue.get()


def through_a_latest(obj):
    (latest := tensorhop.Latest()).publish(obj)
    return latest.get()[1]


def through_a_topic(obj):
    with (topic := tensorhop.Topic()).subscribe() as messages:
        topic.publish(obj)
        return messages.get()


SNAPSHOTS = [
    through_a_latest,
    through_a_topic,
    lambda obj: tensorhop.Store().setdefault(0, obj),
    lambda obj: tensorhop.freeze([obj])[0],
]


@pytest.mark.parametrize("kind", ["array", "buffer", "tensor", "shared"])
def test_objects_that_refill_one_buffer_arrive_with_their_own_values(kind):
    scratch = np.zeros(1 << 16, np.uint8)
    if kind == "tensor":
        scratch = pytest.importorskip("torch").from_numpy(scratch)
    elif kind == "shared":
        scratch = tensorhop.share(scratch)
    for route in SNAPSHOTS if kind == "shared" else (through_a_queue, *SNAPSHOTS):
        frames = route([Frame(scratch, level, kind == "buffer") for level in (1, 2, 3)])
        assert [int(pixels[-1]) for (pixels,) in frames] == [1, 2, 3]


def test_views_still_overlap_around_an_object_that_pickles_itself():
    array = np.full(1 << 16, np.nan)
    whole, _, part = through_a_queue([array, Frame(np.zeros(1), 1, False), array[1:]])
    assert np.shares_memory(whole, part)


def test_a_frames_blocks_are_not_copied_before_they_are_sent():
    frame = pd.DataFrame({"a": np.ones(1 << 18), "b": np.ones(1 << 18, int)})
    channel = tensorhop.Queue()
    channel.put(frame)
    tracemalloc.start()
    try:
        channel.put(frame)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20 and channel.get().equals(frame)
