"""Simple objects travel without pickle, and must arrive just as they would with it."""

import collections
import copyreg
import dataclasses
import gc
import math
import pickle
import sys
import types
import weakref
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest
from tensorhop import Queue, _hooks, freeze


@dataclasses.dataclass
class Sample:
    name: str
    value: object


@dataclasses.dataclass(frozen=True)
class Frozen(Generic[TypeVar("T")]):
    value: int

    @dataclasses.dataclass
    class Inner:
        pass


class Point(NamedTuple):
    x: int
    y: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


class Doubling(Sample):
    def __setstate__(self, state):
        vars(self).update(state, value=2 * state["value"])


class Wider(Point):
    def __new__(cls, x, y):
        return super().__new__(cls, x + 1, y)


def state_dict():
    weights = collections.OrderedDict(b=1, a=2, c=3)
    weights.move_to_end("b")
    weights._metadata = collections.OrderedDict({"": {"version": 1}})
    return weights


SIMPLE = [
    [Sample("a", Sample("a", [1])), Frozen(1), Frozen.Inner(), Point(1, Point(2, None))],
    [state_dict(), collections.OrderedDict()],
    [abs, math.sin, state_dict, Sample, Frozen.Inner, int, Sample, "int"],
    [np.int8(-3), np.uint64(7), np.int64(-1 << 63), np.float16(0.1), np.float32(-0.0), np.True_],
    [np.float64(np.inf), np.float32(1e-45)],
]
OTHERS = [
    Slotted(1),
    Doubling("a", 2),
    Wider(1, 2),
    np.uint64(1 << 63),
    np.str_("a"),
]


@pytest.fixture
def pickled(monkeypatch):
    seen, dumps = [], _hooks.dumps
    monkeypatch.setattr(_hooks, "dumps", lambda obj, policy: seen.append(1) or dumps(obj, policy))
    return seen


def sent(obj):
    (queue := Queue()).put(obj)
    return queue.get_nowait()


@pytest.mark.parametrize("obj", SIMPLE + OTHERS)
def test_each_arrives_as_by_pickle(obj, pickled):
    wanted = pickle.loads(pickle.dumps(obj))
    for got in (sent(obj), *freeze([obj] * 3)):
        assert repr(got) == repr(wanted) and type(got) is type(wanted)
    assert bool(pickled) != any(obj is simple for simple in SIMPLE)


def test_attributes_and_arrays_come_along(pickled):
    weights, sample = sent([state_dict(), Sample("a", np.arange(3))])
    assert weights._metadata == state_dict()._metadata and sample.value.tolist() == [0, 1, 2]
    assert all(name is sys.intern(name) for name in vars(sample)) and not pickled


def test_a_nan_keeps_its_bits():
    signalling = np.uint32(0x7FA00001).view(np.float32)
    assert sent(signalling).tobytes() == signalling.tobytes()


def test_what_occurs_twice_is_still_one_object():
    sample, first, second = Sample("a", None), Sample("b", None), Sample("c", None)
    sample.value, second.__dict__ = sample, vars(first)
    one, other = sent([first, first])
    assert one is other and (looped := sent(sample)).value is looped
    assert [it.name for it in sent([first, second])] == ["b", "b"]


def test_a_class_that_changes_is_looked_at_again(monkeypatch):
    assert sent(Sample("a", 1)).value == 1
    monkeypatch.setitem(copyreg.dispatch_table, Sample, lambda _: (int, ()))
    assert sent(Sample("a", 1)) == 0
    monkeypatch.undo()
    monkeypatch.setattr(Sample, "__getstate__", lambda _: {"value": 2}, raising=False)
    assert sent(Sample("a", 1)).value == 2


def test_the_receivers_version_of_a_class_counts(monkeypatch):
    (queue := Queue()).put(Sample("a", 1))
    monkeypatch.setattr(Sample, "__setstate__", Doubling.__setstate__, raising=False)
    assert queue.get_nowait().value == 2


def test_a_name_that_is_missing_raises_pickles_errors(monkeypatch):
    module = types.ModuleType("fleeting")
    module.function = types.FunctionType(state_dict.__code__.replace(co_qualname="function"), {})
    module.function.__module__ = "fleeting"
    function, queue = module.function, Queue()
    monkeypatch.setitem(sys.modules, "fleeting", module)
    queue.put(function), queue.put(function)
    del module.function
    with pytest.raises(AttributeError, match="attribute 'function'"):
        queue.get_nowait()
    with pytest.raises(pickle.PicklingError):
        queue.put(function)
    monkeypatch.undo()
    with pytest.raises(ModuleNotFoundError, match="fleeting"):
        queue.get_nowait()


def test_a_class_is_not_kept_for_having_been_sent(monkeypatch):
    monkeypatch.setitem(globals(), "Brief", type("Brief", (), {"__module__": __name__}))
    cls = weakref.ref(type(sent(globals()["Brief"]())))
    monkeypatch.undo()
    gc.collect()
    assert cls() is None


class Filtered:
    __dict__ = property(lambda _: {})


def test_a_property_for_the_dict_says_what_travels():
    (obj := Filtered()).secret = 1
    assert not hasattr(pickle.loads(pickle.dumps(obj)), "secret")
    assert not hasattr(sent(obj), "secret")
