"""`Store`, in one process."""

import collections
import copy
import gc
import pickle
import threading
import time
from collections.abc import MutableMapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorhop
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.heap_probes import KIB, MIB, status, used
from tensorhop import OutOfMemoryError, Store

pytest_plugins = ["support.rust_examples"]

KEYS = st.recursive(
    st.integers() | st.text(st.characters(), max_size=2) | st.binary(max_size=1),
    lambda inner: st.lists(inner, max_size=2).map(tuple),
    max_leaves=3,
)
CALLS = {"__setitem__": 2, "__getitem__": 1, "__delitem__": 1, "__contains__": 1}
CALLS |= {"get": 2, "pop": 1, "setdefault": 2, "clear": 0, "__len__": 0}


def outcome(mapping, name, arguments):
    try:
        return getattr(mapping, name)(*arguments[: CALLS[name]])
    except KeyError as error:
        return error.args


@settings(deadline=None)
@given(st.lists(KEYS, min_size=4, max_size=4), st.data())
def test_it_behaves_as_a_dict(keys, data):
    calls = st.tuples(st.sampled_from(list(CALLS)), st.sampled_from(keys), st.none() | KEYS)
    with Store() as store:
        model = {}
        for name, *arguments in data.draw(st.lists(calls)):
            assert outcome(store, name, arguments) == outcome(model, name, arguments)
            assert dict(store) == model == dict(store.items())


def test_the_protocols():
    store = Store(MIB)
    store.update({1: "a", (2, "b"): None})
    assert isinstance(store, MutableMapping) and store.maxbytes == MIB and "2 values" in repr(store)
    assert store[np.int64(1)] == store[True] == "a" and None in store.values()
    assert (2, "b") in store and collections.namedtuple("Pair", "a b")(2, "b") in store
    assert store.pop("missing", None) is None and store.popitem() == (1, "a")
    kept = store.get_or_create("array", lambda: np.ones(MIB // 16))
    with pytest.raises(RuntimeError, match="inheritance"):
        pickle.dumps(store)
    assert copy.deepcopy([store])[0] is store
    store.close()
    assert kept.all() and "closed" in repr(store)
    with pytest.raises(ValueError, match="closed"):
        store[1]


def test_iteration_survives_changes():
    store = Store()
    store.update(dict.fromkeys(range(4), 0))
    seen = []
    for key, value in store.items():
        seen.append(key + value)
        store.pop(key + 1, None)
        store[key + 10] = 0
    assert seen == [0, 2]


def test_threads_that_share_an_iterator_get_each_key_once():
    def let_others_run(*_):
        time.sleep(0)

    store = Store()
    store.update({(number, (number,)): None for number in range(3000)})
    keys, thresholds = iter(store), gc.get_threshold()
    # Up to Python 3.11, making a tuple can start a collection in the middle of `next`.
    gc.set_threshold(20, 1 << 30)
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as threads:
            shares = list(threads.map(list, [keys] * 4))
    finally:
        gc.callbacks.remove(let_others_run)
        gc.set_threshold(*thresholds)
    assert sorted(key for share in shares for key in share) == sorted(store)


def test_a_long_iteration_gives_each_key_once_whatever_is_stored_meanwhile():
    store, seen = Store(), []
    store.update(dict.fromkeys(range(500), 0))
    for key in store:
        seen.append(key)
        store[key] = store[499 - key] = store[key + 500] = 1
    assert sorted(seen) == list(range(500))


def test_the_first_key_costs_no_copy_of_the_others():
    store = Store()
    store.update((f"{number:>1000}", 0) for number in range(20_000))
    before = int(status("RssAnon"))
    iterators = [iter(store) for _ in range(4)]
    assert [int(next(keys)) for keys in iterators] == [0] * 4
    assert (int(status("RssAnon")) - before) * KIB < 4 * MIB


@pytest.mark.parametrize("size", [24, 40 * KIB, 5 * MIB, 20 * MIB])
@pytest.mark.parametrize("wrap", [list, collections.deque])
def test_a_value_is_a_snapshot_and_each_read_is_private(size, wrap):
    store, shared = Store(), tensorhop.share(torch.ones(size, dtype=torch.uint8))
    store["a"] = wrap([shared, np.frombuffer(b"\1" * size, np.uint8)])
    shared.zero_()
    kept = []
    for keeps in [False] * 3 + [True] * 6:
        for found in store["a"]:
            assert np.asarray(found).all() and not tensorhop.is_shared(found)
            found[::2] = 0
            kept += [found] * keeps
    store["a"] = np.zeros(2 * size, np.uint8)
    store["b"] = np.zeros(2 * size, np.uint8)
    assert all(np.asarray(found).sum() == size // 2 for found in kept)


def test_a_new_value_in_a_place_that_a_reader_wrote_to_is_whole():
    store = Store()
    for number in range(300):
        store[number % 3] = np.full(33 * KIB + number % 7 * 1000, number % 251, np.uint8)
        found = store[number % 3]
        assert (found == number % 251).all()
        found[:] = 255


def test_writes_to_values_leave_no_private_memory_behind():
    store = Store()
    store.update((key, np.ones(256 * KIB, np.uint8)) for key in range(256))
    before = int(status("RssAnon"))
    for key in store:
        store[key].fill(2)
    assert (int(status("RssAnon")) - before) * KIB < 8 * MIB


@pytest.mark.parametrize("key", [1.5, None, ["a"], ("a", (None,)), np.arange(2), torch.tensor(1)])
def test_a_wrong_key_is_named(key):
    store = Store()
    for call in (store.get, store.__contains__, store.pop, store.setdefault):
        with pytest.raises(TypeError, match="str, int, bytes, or tuples"):
            call(key)


def test_a_refused_value_or_key_loses_nothing():
    store, deep = Store(MIB), ()
    store["a"] = np.ones(600 * KIB, np.uint8)
    for _ in range(100):
        deep = (deep,)
    for key, value, error, phrase in [
        ("a", threading.Lock(), TypeError, "cannot pickle"),
        ("a", np.zeros(MIB), OutOfMemoryError, "can never fit"),
        ("b", np.zeros(600 * KIB, np.uint8), OutOfMemoryError, "overflow='evict'"),
        ("b" * 70_000, 1, ValueError, "use a hash"),
        (deep, 1, ValueError, "nests deeper"),
    ]:
        with pytest.raises(error, match=phrase):
            store[key] = value
        assert list(store) == ["a"] and store["a"].all()
    store["a"] = np.zeros(MIB, np.uint8)


@pytest.mark.parametrize("case", ["store", "evicting", "frozen_value", "pinned_by_the_dead"])
def test_a_heap_that_fills_before_the_store_does(programs, case):
    programs.run(f"budgets:{case}", env={"TENSORHOP_BUDGET": "16MiB"})


@pytest.mark.parametrize(
    "options", [{"maxbytes": -1}, {"overflow": "block"}, {"overflow": "evict"}, {"maxbytes": 0.5}]
)
def test_wrong_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=r"maxbytes|overflow"):
        Store(**options)


def test_eviction_bounds_the_memory_and_spares_what_is_read():
    store = Store(MIB, overflow="evict")
    before = used()
    for key in range(100):
        store[key] = np.full(100 * KIB, key, np.uint8)
        assert store[0][0] == 0
    assert sorted(store) == [0, *range(91, 100)] and used() - before < MIB + 64 * KIB
    listed = [each for heap in tensorhop.stats().heaps for each in heap.channels]
    (found,) = [each for each in listed if each.id == store._figures().id]
    assert (found.kind, found.depth, found.puts, found.dropped) == ("store", 10, 100, 90)
    assert 1000 * KIB < found.host_bytes < MIB
    store.clear()
    assert used() <= before


def test_rust_shares_it(echo, tmp_path):
    with Store.open(tmp_path / "store", create=True) as store:
        store.update({("a", 1): np.float32([1]), b"b": 2, -3: "c"})
        assert echo.ask(f"store:{tmp_path}/store") == [["a", 1], b"b", -3]
        assert dict(store) == {("a", 1): [2], b"b": 3, -3: "C"}
