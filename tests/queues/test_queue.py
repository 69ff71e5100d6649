"""`tensorhop.Queue` has the methods, timeouts and exceptions of `multiprocessing.Queue`."""

import collections
import copy
import dataclasses
import enum
import fractions
import inspect
import multiprocessing
import multiprocessing.queues
import pickle
import queue
import sysconfig
import threading
import time

import numpy as np
import pytest
import tensorhop
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEADLINE
from support.heap_probes import when_blocked


def hop(message):
    channel = tensorhop.Queue()
    channel.put(message)
    return channel.get_nowait()


@pytest.fixture(params=[tensorhop.Queue, multiprocessing.Queue], ids=["tensorhop", "standard"])
def make(request):
    """Either queue, so that what a test expects is known to be the standard behaviour."""
    is_broken = sysconfig.get_config_var("HAVE_BROKEN_SEM_GETVALUE")
    if is_broken and request.param is not tensorhop.Queue:
        pytest.skip("this Python was cross-compiled, so its own queues have no qsize()")
    return request.param


def test_it_has_every_method_of_the_standard_queue():
    def parameters(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()][1:]

    for name, method in vars(multiprocessing.queues.Queue).items():
        if not name.startswith("_"):
            assert parameters(getattr(tensorhop.Queue, name)) == parameters(method), name


def test_messages_are_counted_and_come_in_order(make):
    channel = make(maxsize=3)
    assert (channel.qsize(), channel.empty(), channel.full()) == (0, True, False)
    assert channel.put("a") is None
    channel.put_nowait("b")
    channel.put(obj="c", block=True, timeout=DEADLINE)
    assert (channel.qsize(), channel.full()) == (3, True)
    assert [channel.get(), channel.get(True, DEADLINE), channel.get(timeout=None)] == list("abc")
    assert (channel.qsize(), channel.empty(), channel.full()) == (0, True, False)


@pytest.mark.parametrize("maxsize", [0, -1, 1 << 70])
def test_these_sizes_mean_no_limit(maxsize):
    channel = tensorhop.Queue(maxsize)
    for number in range(40_000):
        channel.put_nowait(number)
    assert channel.qsize() == 40_000 and not channel.full()


@pytest.mark.parametrize("how", [(False,), (0,), (False, 1000), (True, 0), (True, -1)])
def test_calls_that_do_not_wait(make, how):
    channel = make(1)
    with pytest.raises(queue.Empty):
        channel.get(*how)
    channel.put("first", *how)
    with pytest.raises(queue.Full):
        channel.put("second", *how)
    assert channel.get() == "first" and channel.qsize() == 0


def test_a_timeout_lasts_at_least_as_long_as_asked():
    empty, full = tensorhop.Queue(), tensorhop.Queue(1)
    full.put(None)
    for wait, error in [(empty.get, queue.Empty), (lambda **t: full.put(1, **t), queue.Full)]:
        began = time.monotonic()
        with pytest.raises(error):
            wait(timeout=0.2)
        assert time.monotonic() - began >= 0.2


@pytest.mark.parametrize("timeout", [None, 1e18, 1e300, float("inf"), fractions.Fraction(1000)])
def test_a_wait_releases_the_gil_and_ends_when_it_can(timeout):
    channel = tensorhop.Queue(1)
    when_blocked(lambda: channel.put("wake"))
    assert channel.get(timeout=timeout) == "wake"
    channel.put("first")
    when_blocked(channel.get)
    channel.put("second", timeout=timeout)
    assert channel.get_nowait() == "second"


def test_bad_arguments_are_refused_and_nothing_is_lost():
    channel = tensorhop.Queue()
    channel.put("kept")
    for timeout, error in [("1", TypeError), (float("nan"), ValueError)]:
        with pytest.raises(error):
            channel.get(timeout=timeout)
        with pytest.raises(error):
            channel.put("refused", timeout=timeout)
    for maxsize in ("1", 1.5, None):
        with pytest.raises(TypeError):
            tensorhop.Queue(maxsize)
    assert channel.get_many(5) == ["kept"]


def test_a_closed_queue_refuses_put_and_get(make):
    channel = make()
    channel.cancel_join_thread()
    channel.close()
    channel.close()
    channel.join_thread()
    for call in (channel.get, channel.get_nowait, lambda: channel.put(1)):
        with pytest.raises(ValueError, match="is closed"):
            call()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, hop])
def test_a_queue_travels_only_to_a_new_process(duplicate):
    with pytest.raises(RuntimeError, match="through inheritance"):
        duplicate(tensorhop.Queue())


class Refuses:
    def __reduce__(self):
        raise KeyError("this object refuses")


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        (threading.Lock(), TypeError, "cannot pickle '_thread.lock'"),
        (lambda: None, pickle.PicklingError, "lambda"),
        (Refuses(), KeyError, "this object refuses"),
        (np.array([threading.Lock()]), TypeError, "cannot pickle '_thread.lock'"),
    ],
)
def test_put_raises_for_what_does_not_pickle_and_the_queue_stays_usable(bad, error, text):
    channel = tensorhop.Queue(1)
    with pytest.raises(error, match=text):
        channel.put({"array": np.ones(100_000), "bad": [bad]})
    assert channel.empty()
    channel.put_nowait("next")
    assert channel.get_nowait() == "next"


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_message_that_does_not_unpickle_fails_alone():
    channel = tensorhop.Queue()
    for message in ("before", [np.ones(3), FailsToLoad()], "after"):
        channel.put(message)
    assert channel.get_many(3) == ["before"]
    with pytest.raises(ValueError, match="not a number"):
        channel.get_nowait()
    assert channel.get_many(3) == ["after"]


@pytest.mark.skipif(tensorhop.cuda.device_count() > 0, reason="there is a CUDA driver")
def test_a_missing_driver_is_explained_and_the_queue_stays_usable(programs):
    programs.run("missing_driver.py")


_ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([-(1 << 63) - 1, -(1 << 63), (1 << 63) - 1, 1 << 63, "\ud800", "\0"]),
    st.floats(),
    st.text(),
    st.binary(),
)
_VALUES = st.recursive(
    _ATOMS,
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(st.text() | st.none(), inner)
    ),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(_VALUES)
def test_plain_values_arrive_as_they_were(value):
    # The text tells 1 from True and from 1.0, and 0.0 from -0.0; and NaN equals itself in it.
    assert repr(hop(value)) == repr(value)


Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")


class Text(str):
    pass


@dataclasses.dataclass(slots=True)
class Sample:
    payload: object


@pytest.mark.parametrize(
    "value",
    [
        Point(1, 2),
        Colour.GREEN,
        Text("a"),
        Sample({1, 2}),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        bytearray(b"abc"),
        np.float64(1.5),
        np.dtype("f4"),
        np.ndarray,
        range(3),
        3 + 4j,
        len,
    ],
    ids=repr,
)
def test_other_objects_arrive_with_their_type(value):
    got = hop({"inside": [value]})["inside"][0]
    assert type(got) is type(value) and got == value


def test_pickle_buffers_in_a_message_are_not_taken_for_tensors():
    first, array, last = hop([pickle.PickleBuffer(b"ab"), np.ones(2), pickle.PickleBuffer(b"")])
    assert (first, array.tolist(), last) == (b"ab", [1, 1], b"")


def test_identities_and_cycles_are_kept():
    array, inner = np.arange(3), []
    first, second = hop([array, {"again": array}])
    assert first is second["again"]
    first, second = hop([inner, inner])
    assert first is second
    inner += [inner, array, array]
    got = hop(inner)
    assert got[0] is got and got[1] is got[2] and got[1].tolist() == [0, 1, 2]


def test_they_are_kept_when_nothing_else_refers_to_the_objects():
    for make in (list, lambda: np.arange(3)):
        first, second = hop([make()] * 2)
        assert first is second

    def cycle():
        root = ([],)
        root[0].append(root)
        return root

    got = hop(cycle())
    assert got[0][0] is got


def test_keys_stay_right_among_many_that_come_and_go():
    for start in (0, 0, 2500):
        sent = {"é" * (n % 100) + str(n): n for n in range(start, start + 5000)} | {"": 0, 1: 1}
        assert list(hop(sent).items()) == list(sent.items())


def test_a_connection_travels_as_it_does_through_the_standard_queue():
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer, hop({"reply to": writer})["reply to"] as received:
        received.send("hello")
        assert reader.recv() == "hello"


@pytest.mark.parametrize("text", ["ab" * 2, "é" * 2000, b"x" * 4000, "x" * 5000], ids=len)
def test_text_that_occurs_again_is_sent_once_and_arrives_as_one_object(text):
    channel, other = tensorhop.Queue(), text[:-1]
    records = [{"prompt": text, "id": str(index), other: (other, text)} for index in range(2000)]
    before = tensorhop.stats().used_bytes
    channel.put(records)
    assert tensorhop.stats().used_bytes - before < 100 * len(records) + 4 * len(text)
    arrived = channel.get()
    assert arrived == records
    assert len({id(record["prompt"]) for record in arrived}) == 1
