"""`freeze`, in one process."""

import collections
import copy
import dataclasses
import datetime
import enum
import gc
import io
import pickle
import threading
import weakref
from collections.abc import Mapping, MutableSequence, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import tensorhop
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.heap_probes import KIB, MIB, used
from tensorhop import FrozenDict, FrozenList, freeze

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Sample:
    name: str
    boxes: object


LIKE = np.True_, np.float32(0.5), Decimal(3), Fraction(1, 2), ("a", np.True_), np.str_("\udcff")
LIKE += 3 + 0j, np.complex64(0.5), np.complex128(3 + 2j)
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
ITEMS = st.recursive(
    ATOMS | st.sampled_from(["cat", "dog"]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)
KEYS = st.recursive(ATOMS.filter(lambda it: it == it), lambda inner: st.tuples(inner, inner))  # noqa: PLR0124


@settings(deadline=None)
@given(st.lists(ITEMS), st.slices(30))
def test_a_list_reads_as_the_original(items, part):
    items *= 10
    frozen = freeze(iter(items))
    assert repr((list(frozen), frozen[part])) == repr((items, items[part]))
    assert repr(list(reversed(frozen))) == repr(items[::-1])


@settings(deadline=None)
@given(st.dictionaries(KEYS, ITEMS), KEYS)
def test_a_dict_reads_as_the_original(original, other):
    frozen = freeze(original)
    assert repr(list(frozen.items())) == repr(list(original.items()))
    assert repr([frozen[key] for key in original]) == repr(list(original.values()))
    assert repr(frozen.get(other, "none")) == repr(original.get(other, "none"))


def test_the_protocols():
    items, table = freeze(range(3)), freeze({"b": 1, "a": 2})
    assert type(items) is FrozenList and isinstance(items, Sequence)
    assert type(table) is FrozenDict and isinstance(table, Mapping)
    assert not isinstance(items, MutableSequence) and not freeze([]) and not freeze({})
    assert items == [0, 1, 2] == freeze(items[:]) and items != [0, 1] and items != (0, 1, 2)
    assert table == {"a": 2, "b": 1} and list(reversed(table)) == ["a", "b"]
    assert (items[-1], items[np.int64(1)], items.index(2), 1 in items) == (2, 1, 2, True)
    assert freeze(items) is items is copy.copy(items) and weakref.ref(items)() is items
    assert "3 items" in repr(items) and FrozenList[int] and FrozenDict[str, int]


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (IndexError, lambda items, _: items[3]),
        (IndexError, lambda items, _: items[-4]),
        (IndexError, lambda items, _: items[1 << 80]),
        (TypeError, lambda items, _: items["0"]),
        (AttributeError, lambda items, _: items.__setitem__(0, 1)),
        (KeyError, lambda _, table: table[0, 1]),
        (KeyError, lambda _, table: table[Path("a")]),
        (TypeError, lambda _, table: table[["a"]]),
        (TypeError, lambda *_: FrozenList([1])),
        (TypeError, lambda *_: freeze(7)),
    ],
)
def test_misuse_raises_what_a_tuple_or_a_dict_would(error, action):
    with pytest.raises(error):
        action(freeze(range(3)), freeze({"a": 1}))


def test_keys_of_any_type_are_found_as_in_a_dict():
    keys = [True, 2.0, np.int64(3), 1 << 70, Pair("a", 1), "\udcff", Path("a"), Colour.RED]
    keys += [frozenset({1}), (datetime.date(2020, 1, 1), 1), None, 0.5, float("inf")]
    original = {key: number for number, key in enumerate(keys)}
    frozen = freeze(original)
    assert [(type(key), key) for key in frozen] == [(type(key), key) for key in keys]
    for key in [*keys, 1, 2, 3.0, float(1 << 70), ("a", True), Path("b"), "a", 4, *LIKE]:
        assert frozen.get(key) == original.get(key)


@pytest.mark.parametrize("key", [object(), float("nan"), torch.ones(2)])
def test_a_key_that_nobody_could_find_is_refused(key):
    with pytest.raises(ValueError, match="does not equal a copy"):
        freeze({key: 1})


@pytest.mark.parametrize("size", [0, 24, 40 * KIB, 5 * MIB])
def test_each_read_is_private_and_writable(size):
    array = np.arange(size // 4, dtype=np.int32)
    array.flags.writeable = False
    shared = tensorhop.share(torch.arange(size // 4))
    frozen = freeze([{"array": array, "tensor": shared, "list": [1]}, Sample("a", array)] * 2)
    shared.zero_()
    kept = []
    for _ in range(6):
        plain, pickled = frozen[2], frozen[1]
        for found in (plain["array"], plain["tensor"], pickled.boxes):
            assert np.array_equal(found, array) and (not size or not tensorhop.is_shared(found))
            found[:] = -1
        assert plain["list"].pop() == 1
        kept.append(plain["array"])
    del frozen
    freeze([np.ones(size, np.uint8)] * 8)
    assert all((found == -1).all() for found in kept)


def test_identities_views_and_odd_arrays_inside_an_item_survive():
    base, cycle, text = torch.arange(10.0), [], np.array(["ab", "c"])
    cycle.append(cycle)
    long = bytes(range(256)) * KIB
    aliases, looped, rest = freeze([(base, base[2:5]), cycle, (text, long, base[::3])])
    aliases[0][2] = -1
    assert aliases[1][0] == -1 and looped[0] is looped
    assert rest[0].tolist() == ["ab", "c"] and rest[1] == long and rest[2].tolist() == [0, 3, 6, 9]


def test_a_generator_is_not_kept():
    alive = weakref.WeakSet()

    def samples():
        for number in range(100):
            assert len(alive) <= 2
            alive.add(tensor := torch.full((100,), number))
            yield tensor

    assert [int(tensor[0]) for tensor in freeze(samples())] == list(range(100))


def test_a_dataset_that_never_raises_index_error_ends_at_its_length():
    class Cyclic:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return index % 3

    assert freeze(Cyclic()) == [0, 1, 2]


def test_a_container_inside_another_is_not_copied():
    inner = freeze([np.full(MIB, 7, np.uint8)])
    before = used()
    outer = freeze({"train": inner, "sample": Sample("a", inner), "both": [inner, inner]})
    del inner
    assert used() - before < 64 * KIB
    first, second = outer["both"]
    assert first is second and type(first) is FrozenList
    assert outer["train"][0][-1] == outer["sample"].boxes[0][-1] == 7


@pytest.mark.parametrize("original", [[{"a": 1}, (2,)], {"b": [1], 2: None}], ids=["list", "dict"])
def test_pickle_and_deepcopy_give_values(original):
    frozen, file = freeze(original), io.BytesIO()
    torch.save(frozen, file)
    file.seek(0)
    data = pickle.dumps(frozen)
    assert b"tensorhop" not in data
    for found in (pickle.loads(data), copy.deepcopy(frozen), torch.load(file, weights_only=False)):
        assert type(found) is type(original) and found == original


def test_a_failure_names_the_item_and_leaves_nothing():
    tensorhop.Queue().close()
    gc.collect()
    before = used()
    with pytest.raises(TypeError, match="cannot pickle") as caught:
        freeze([np.zeros(MIB), threading.Lock()])
    assert "item 1" in caught.value.__notes__[0] and used() <= before


def test_an_item_past_the_budget_and_a_nearly_full_heap(programs):
    programs.run("budgets:frozen", env={"TENSORHOP_BUDGET": "16MiB"})


def test_stats_list_it_and_it_is_packed():
    records = [{"identifier": number, "category": "cat"} for number in range(100_000)]
    frozen = freeze(records)
    listed = [each for heap in tensorhop.stats().heaps for each in heap.channels]
    (found,) = [each for each in listed if each.kind == "frozen" and each.depth == len(frozen)]
    assert 0 < found.host_bytes < sum(len(pickle.dumps(record)) for record in records) / 2


class Repeating(collections.UserDict):
    def __iter__(self):
        return iter("aa")


class WithLists(dict):
    def getlist(self, key):
        return [self[key]] * self[key]


def test_what_iteration_would_keep_only_part_of_is_refused():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"file": ["a", "b"], "label": [7, 8]})
    for source, remedy in [
        (frame, "to_dict\\('records'\\)"),
        (frame["label"][::-1], "series.to_dict"),
        (frame.set_index("file")["label"], "series.to_dict"),
        ("text", "keep it whole"),
        (b"bytes", "keep it whole"),
        (Repeating(a=1), "several values"),
        (WithLists(a=2), "several values"),
    ]:
        with pytest.raises(TypeError, match=remedy):
            freeze(source)
    assert freeze(frame.to_dict("records"))[1] == {"file": "b", "label": 8}
    assert freeze(frame["label"]) == [7, 8] and freeze(pd.Series([0, 1])) == [0, 1]
    assert freeze(WithLists(a=1)) == {"a": 1} and freeze({3}) == [3]
    assert freeze(np.eye(2))[1].tolist() == [0, 1]


def test_a_mapping_that_does_not_say_so_keeps_its_values():
    class Keyed(list):
        def keys(self):
            return ["left", "right"]

    class Database:
        def keys(self):
            return ["a"]

        def __len__(self):
            return 1

        def __getitem__(self, key):
            return {"a": 7}[key]

    assert freeze(Database()) == {"a": 7}
    frozen = freeze(torch.nn.ParameterDict({"bias": torch.ones(2)}))
    assert isinstance(frozen, FrozenDict) and frozen["bias"].tolist() == [1, 1]
    assert freeze(Keyed([1, 2])) == [1, 2]


@pytest.mark.parametrize("base", [list, tuple, dict, collections.OrderedDict])
def test_a_subclass_gives_the_items_that_indexing_it_does(base):
    class Doubling(base):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

    frozen = freeze(Doubling({0: 0, 1: 1}))
    assert (len(frozen), frozen[0], frozen[1]) == (2, 0, 2)
