"""`Store` between processes and threads, and when they are killed."""

import contextlib
import itertools
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorhop
from support import DEADLINE, ROOT, finish, kill, wait_until
from support.heap_probes import KIB, MIB, idle, interrupt, started, stop, until_waiting, used
from tensorhop import Store


def add(store, key):
    store[key] = store["a"] + 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_shares_it_and_its_values_outlive_the_child(method):
    store = Store()
    store["a"] = np.ones(MIB)
    finish(started(add, store, "b", method=method))
    assert (store["b"] == 2).all()


def test_no_reader_sees_a_mix_of_two_values():
    store = Store()
    store[0] = [np.zeros(1)]

    def write():
        for number in itertools.count():
            store[number % 2] = [np.full(size, number) for size in (3, 5 * KIB, 20 * KIB)]

    started(write), started(write)
    seen, kept = set(), store[0]
    while len(seen) < 500:
        for value in (store[0], kept):
            (number,) = np.unique(np.concatenate(value))
            seen.add(number)
        kept = store[0]


def test_a_value_is_private_and_kept_across_a_fork():
    store, go = Store(), tensorhop.Queue()
    store["a"] = np.ones(100 * KIB, np.uint8)
    kept = [store["a"]]

    def child():
        go.get()
        assert kept[0].all()
        kept[0][:] = 0

    process = started(child)
    kept.pop()[:] = 0
    del store["a"]
    store.update((key, np.zeros(100 * KIB, np.uint8)) for key in range(4))
    go.put(None)
    finish(process)


def test_what_a_killed_reader_kept_is_freed():
    store, ready = Store(), tensorhop.Queue()
    before = used()
    # Too large to be copied out, however this process has used values so far.
    store["a"] = np.ones(8 * MIB, np.uint8)
    reader = started(lambda: (store["a"], ready.put(None), idle()))
    ready.get(timeout=DEADLINE)
    del store["a"]
    assert used() > before + MIB
    kill(reader)
    wait_until(lambda: used() <= before)


def test_each_value_is_made_once_and_popped_once():
    store, made, popped = Store(), tensorhop.Queue(), tensorhop.Queue()
    barrier = multiprocessing.get_context("fork").Barrier(3)

    def get(key):
        assert store.get_or_create(key, lambda: made.put(key) or [key]) == [key]

    def work():
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(get, sorted([*range(300)] * 2)))
        barrier.wait(DEADLINE)
        with contextlib.suppress(KeyError):
            while True:
                popped.put(store.popitem()[0])

    finish(*[started(work) for _ in range(3)])
    assert sorted(made.get_many(9999)) == sorted(popped.get_many(9999)) == list(range(300))


def slow_maker(store, then):
    """A process that is inside `make`, and a queue that lets it go on to `then`."""
    inside, go = tensorhop.Queue(), tensorhop.Queue()

    def work():
        with contextlib.suppress(ZeroDivisionError):
            store.get_or_create("a", lambda: (inside.put(None), go.get(), then())[-1])
        idle()

    maker = started(work)
    inside.get(timeout=DEADLINE)
    return maker, go


@pytest.mark.parametrize(("end", "expected"), [("returns", 1), ("raises", 2), ("killed", 2)])
def test_a_waiter_gets_the_value_or_takes_over(end, expected):
    store, answers = Store(), tensorhop.Queue()
    maker, go = slow_maker(store, lambda: 1 // (end == "returns"))
    waiter = started(lambda: answers.put(store.get_or_create("a", lambda: 2)))
    until_waiting(waiter.pid, "get")
    assert "a" not in store and not store and store.get_or_create("b", list) == []
    kill(maker) if end == "killed" else go.put(None)
    assert answers.get(timeout=DEADLINE) == store["a"] == expected


def test_a_wait_for_a_stopped_maker_ends_by_timeout_or_ctrl_c():
    store = Store()
    stop(slow_maker(store, int)[0])
    with pytest.raises(TimeoutError, match="still making"):
        store.get_or_create("a", int, timeout=0.05)
    interrupt(lambda: store.get_or_create("a", int))


def test_a_value_that_is_set_meanwhile_is_the_one_for_all():
    store = Store()
    assert store.get_or_create("a", lambda: store.update(a=1) or 2) == store["a"] == 1


def test_a_maker_may_ask_for_other_keys_but_not_its_own():
    store = Store()
    assert store.get_or_create("a", lambda: store.get_or_create("b", lambda: 1) + 1) == 2
    with pytest.raises(RuntimeError, match="wait for itself"):
        store.get_or_create("c", lambda: store.get_or_create("c", int))
    with pytest.raises(TypeError, match="setdefault"):
        store.get_or_create("c", 3)
    assert store.get_or_create("c", int, timeout=0) == 0


def test_a_short_soak():
    command = [sys.executable, ROOT / "tests/soaks/soak_store.py", "--kills", "100"]
    assert "back at its baseline" in subprocess.check_output(command, text=True, timeout=DEADLINE)
