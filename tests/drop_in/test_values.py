"""Shared values and arrays, and what they and the locks need of the host."""

import ctypes
import multiprocessing
import pickle
from multiprocessing import sharedctypes as standard

import numpy as np
import pytest
import tensorhop.multiprocessing as mp
from support import finish, kill, wait_until
from support.heap_probes import MIB, idle, started, used, with_a_tiny


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_double))


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.Value("d", 1.5),
        lambda m: m.Value(Point, 1, lock=None),
        lambda m: m.Value("i", lock=False),
        lambda m: m.Value("i", lock="a lock"),
        lambda m: m.Value("?"),
        lambda m: m.Value("i", "seven"),
        lambda m: m.Array("c", b"text"),
        lambda m: m.Array("h", range(3), lock=m.Lock()),
        lambda m: m.Array("i", 0),
        lambda m: m.Array("i", -1),
        lambda m: m.RawValue(ctypes.c_longdouble),
        lambda m: m.RawArray(Point, [(1, 2), (3, 4)]),
        lambda m: pickle.dumps(m.Value("i")),
    ],
)
def test_the_same_call_gives_the_same_type_and_bytes_or_error(make):
    def outcome(module):
        try:
            made = make(module)
        except Exception as error:  # noqa: BLE001
            return type(error), str(error)
        is_wrapped = isinstance(made, standard.SynchronizedBase)
        return type(made), bytes(made.get_obj() if is_wrapped else made)

    assert outcome(mp) == outcome(multiprocessing)


def fill(number, text, point, raw):
    number.value, text.value, point.y, raw[1] = 7, b"new", 2.5, 9


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_childs_writes_are_seen(method):
    point = mp.sharedctypes.synchronized(mp.sharedctypes.copy(Point(1, 2)))
    number, text, raw = mp.Value("i"), mp.Array("c", 8), mp.RawArray("q", 2)
    finish(started(fill, number, text, point, raw, method=method))
    assert (number.value, text.value, point.x, point.y, raw[:]) == (7, b"new", 1, 2.5, [0, 9])


def test_it_lies_on_the_heap_and_starts_as_zeros_in_used_memory():
    for _ in range(3):
        array = np.frombuffer(mp.RawArray("B", 8 * MIB), "u1")
        assert not array.any()
        array[:] = 255
        during = used()
        del array
        assert used() <= during - 8 * MIB


def test_a_numpy_view_of_it_still_goes_by_value():
    view, channel = np.frombuffer(mp.RawArray("B", MIB), "u1"), mp.Queue()
    channel.put(view)
    view[:] = 1
    assert not channel.get().any()


def test_a_value_outlives_the_holder_of_its_lock():
    value = mp.Value("i", 3)
    holder = started(lambda: (value.acquire(), idle()))
    wait_until(value.get_lock()._semlock._is_zero)
    kill(holder)
    with pytest.warns(RuntimeWarning, match="was killed") as caught:
        assert value.value == 3
    assert caught[0].filename == __file__


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("program", ["on_a_full_heap", "past_the_budget"])
def test_the_budget_is_no_limit(programs, program, method):
    programs.run(f"locks:{program}", method, env={"TENSORHOP_BUDGET": "8MiB"})


def test_nothing_needs_dev_shm(programs):
    programs.run("locks:without_dev_shm", prefix=with_a_tiny("/dev/shm"))


def test_dropped_ones_leave_nothing(programs):
    programs.run("locks:nothing_piles_up")


def test_values_past_the_budget_need_nothing_that_condas_python_lacks(programs):
    source = """
        import os
        vars(os).pop("memfd_create", None)
        import tensorhop.multiprocessing as mp
        arrays = [mp.RawArray("B", size << 20) for size in (6, 6, 20)]
        assert not any(array[-1] for array in arrays)
    """
    programs.run_source(source, env={"TENSORHOP_BUDGET": "8MiB"})
