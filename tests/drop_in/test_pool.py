"""Pools and executors: whatever happens to a task or a worker, the caller hears of it."""

import ctypes
import errno
import faulthandler
import gc
import itertools
import multiprocessing.pool
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import MaybeEncodingError

import numpy as np
import psutil
import pytest
import tensorhop
import tensorhop.multiprocessing as mp
import torch
from support import DEADLINE, kill, wait_until
from support.heap_probes import MIB, descriptors, until_blocked, until_waiting, used
from support.processes import is_running
from support.routes import fork, run
from tensorhop import WorkerDiedError
from tensorhop._native import ParentPipe


def end_by(how):
    faulthandler.disable()
    if how == "fault":
        ctypes.string_at(0)
    elif how == "exit":
        sys.exit(3)
    elif how == "quiet exit":
        os._exit(0)
    os.kill(os.getpid(), how)


def square_unless_three(number):
    return end_by(signal.SIGKILL) if number == 3 else number * number


def throw(error):
    raise error


class Unreadable:
    """It pickles, but unpickling it raises."""

    def __init__(self, error_class):
        self.error_class = error_class

    def __reduce__(self):
        return throw, (self.error_class("cannot be read"),)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raise_needs_two():
    raise NeedsTwo(1, 2)


def call(pool, function, *args):
    return pool.apply_async(function, args).get(DEADLINE)


@pytest.mark.parametrize(
    ("how", "text"),
    [
        (signal.SIGKILL, "SIGKILL"),
        (signal.SIGTERM, "SIGTERM"),
        (signal.SIGRTMIN + 1, f"signal {signal.SIGRTMIN + 1}"),
        ("fault", "SIGSEGV"),
        ("exit", "exited with code 3"),
        ("quiet exit", "exited with code 0"),
    ],
)
def test_a_dead_worker_fails_its_task_and_is_replaced(how, text):
    with fork.Pool(1) as pool:
        with pytest.raises(WorkerDiedError, match=text):
            call(pool, end_by, how)
        assert call(pool, abs, -2) == 2


@pytest.mark.parametrize("method", ["spawn", "forkserver", "auto"])
def test_pools_of_other_start_methods(method):
    shared = tensorhop.share(np.zeros(2))
    with mp.get_context(method).Pool(1) as pool:
        with pytest.raises(WorkerDiedError, match="SIGKILL"):
            call(pool, signal.raise_signal, signal.SIGKILL)
        call(pool, np.copyto, shared, 5)
    assert shared.tolist() == [5, 5]


@pytest.mark.parametrize("name", ["imap", "imap_unordered"])
def test_imap_goes_on_past_a_dead_worker(name):
    seen = []
    with fork.Pool(2) as pool:
        results = getattr(pool, name)(square_unless_three, range(200))
        for _ in range(200):
            try:
                seen.append(results.next(DEADLINE))
            except WorkerDiedError:
                seen.append(-1)
    wanted = [-1 if number == 3 else number * number for number in range(200)]
    assert seen == wanted if name == "imap" else sorted(seen) == sorted(wanted)


def test_a_closed_pool_ends_although_a_worker_dies():
    errors = []
    with fork.Pool(2) as pool:
        result = pool.map_async(square_unless_three, range(20), error_callback=errors.append)
        pool.close()
        pool.join()
    assert not result.successful()
    assert [isinstance(error, WorkerDiedError) for error in errors] == [True]


def test_workers_killed_while_idle_fail_nothing():
    with fork.Pool(2) as pool:
        for _ in range(5):
            assert pool.map_async(abs, range(-9, 0)).get(DEADLINE) == list(range(9, 0, -1))
            wait_until(lambda: len(mp.active_children()) == 2)
            pids = [worker.pid for worker in mp.active_children()]
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda pids=pids: not any(map(psutil.pid_exists, pids)))


def test_each_task_has_one_answer_under_kills():
    with fork.Pool(2) as pool:
        results = [pool.apply_async(np.full, (1000, number)) for number in range(2000)]
        for result in results[::100]:
            result.wait(DEADLINE)
            for worker in mp.active_children()[:1]:
                worker.kill()
        lost = 0
        for number, result in enumerate(results):
            try:
                assert (result.get(DEADLINE) == number).all()
            except WorkerDiedError:
                lost += 1
    assert lost <= 20


def test_results_outlive_workers_that_retire():
    with fork.Pool(2, maxtasksperchild=1) as pool:
        results = pool.map_async(tensorhop.share, [np.full(3, n) for n in range(8)], 1)
        assert [array.tolist() for array in results.get(DEADLINE)] == [[n] * 3 for n in range(8)]


@pytest.mark.parametrize("error_class", [ValueError, OSError, EOFError])
def test_what_cannot_be_unpickled_fails_only_its_task(error_class):
    with fork.Pool(1) as pool:
        pid = call(pool, os.getpid)
        for side, task in (
            ("task", (id, Unreadable(error_class))),
            ("result", (Unreadable, error_class)),
        ):
            with pytest.raises(error_class, match="cannot be read") as raised:
                call(pool, *task)
            assert raised.value.__notes__[0].endswith(f"{side}.")
        assert call(pool, os.getpid) == pid


def test_a_task_or_a_result_that_exits_as_it_is_unpickled_fails_alone():
    with fork.Pool(1) as pool:
        task = pool.apply_async(id, (Unreadable(SystemExit),))
        result = pool.apply_async(Unreadable, (SystemExit,))
        assert pool.apply_async(abs, (-5,)).get(DEADLINE) == 5
        with pytest.raises(WorkerDiedError, match="exited with code 1"):
            task.get(DEADLINE)
        with pytest.raises(tensorhop.TensorhopError, match="tried to end the program"):
            result.get(DEADLINE)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_answers_and_ends_on_a_full_heap(programs, method):
    programs.run("full_heap:answer_and_end", method, env={"TENSORHOP_BUDGET": "2MiB"})


def test_an_exception_that_cannot_be_unpickled_fails_its_task():
    with fork.Pool(1) as pool:
        with pytest.raises(TypeError, match="second"):
            call(pool, raise_needs_two)
        assert call(pool, abs, -1) == 1


def test_what_cannot_be_pickled_fails_only_its_task():
    with fork.Pool(1) as pool:
        with pytest.raises(TypeError, match="pickle"):
            call(pool, id, threading.Lock())
        with pytest.raises(MaybeEncodingError):
            call(pool, threading.Lock)
        with pytest.raises(WorkerDiedError):
            call(pool, square_unless_three, 3)
        assert call(pool, abs, -1) == 1


def test_a_tasks_exception_has_the_workers_traceback():
    with fork.Pool(1) as pool, pytest.raises(KeyError) as raised:
        call(pool, throw, KeyError("k"))
    assert "in throw" in str(raised.value.__cause__)


@pytest.mark.parametrize("failure", [(throw, (ValueError(),)), (end_by, ("fault",))])
def test_tasks_fail_when_no_worker_can_start(failure):
    with fork.Pool(2, *failure) as pool, pytest.raises(WorkerDiedError, match="initializer"):
        pool.map_async(abs, range(200), 1).get(DEADLINE)


def start_slowly_or_fail(starts):
    with starts.get_lock():
        starts.value += 1
        is_first = starts.value == 1
    if not is_first:
        os._exit(1)
    wait_until(lambda: starts.value > 8)


class PicklesOnce:
    def __reduce__(self):
        if vars(self).setdefault("times", []):
            raise OSError("no more")
        self.times.append(1)
        return int, ()


def test_tasks_fail_when_starting_a_replacement_raises():
    with mp.get_context("spawn").Pool(1, id, (PicklesOnce(),)) as pool:
        with pytest.raises(WorkerDiedError, match="exited with code 0"):
            pool.apply_async(os._exit, (0,)).get(DEADLINE)
        with pytest.raises(WorkerDiedError, match=r"starting the last one raised OSError.*no more"):
            pool.apply_async(abs, (1,)).get(DEADLINE)


def test_a_pool_goes_on_once_there_are_descriptors_for_a_replacement(monkeypatch):
    def no_pipe():
        monkeypatch.undo()
        raise OSError(errno.EMFILE, "Too many open files")

    with fork.Pool(1) as pool:
        monkeypatch.setattr(os, "pipe", no_pipe)
        with pytest.raises(WorkerDiedError):
            pool.apply_async(os._exit, (0,)).get(DEADLINE)
        assert pool.apply_async(abs, (-1,)).get(DEADLINE) == 1 and os.pipe is not no_pipe


def test_tasks_wait_for_a_worker_that_may_still_start():
    with fork.Pool(2, start_slowly_or_fail, (fork.Value("i"),)) as pool:
        assert call(pool, abs, -1) == 1


def test_a_subclass_chooses_how_workers_are_made():
    class Named(mp.pool.Pool):
        @staticmethod
        def Process(ctx, *args, **kwargs):
            return ctx.Process(*args, name="chosen", **kwargs)

    with Named(1) as pool:
        assert call(pool, abs, -1) == 1
        assert [worker.name for worker in mp.active_children()] == ["chosen"]


def test_tasks_wait_for_the_memory_of_those_before_them(programs):
    programs.run("pools:tasks_wait_for_memory", env={"TENSORHOP_BUDGET": "32MiB"})


def test_a_task_larger_than_the_budget_fails(programs):
    programs.run("pools:task_larger_than_the_budget", env={"TENSORHOP_BUDGET": "32MiB"})


def test_terminate_with_a_full_backlog():
    pool = fork.Pool(1, signal.pause)
    pool.imap(id, (Unreadable(ValueError) for _ in range(10**9)))
    wait_until(lambda: pool._inqueue.qsize() > 100)
    until_blocked(pool._task_handler)
    pool.terminate()
    pool.join()
    assert mp.active_children() == []


@pytest.mark.parametrize("make", [multiprocessing.get_context("fork").Pool, fork.Pool])
def test_imap_reads_as_many_small_tasks_ahead_as_a_pipe_holds(make):
    all_are_read = fork.Event()

    def tasks():
        yield from range(1000)
        all_are_read.set()

    with make(1, all_are_read.wait) as pool:
        results = pool.imap(abs, tasks())
        assert [results.next(DEADLINE / 3) for _ in range(1000)] == list(range(1000))


def test_a_tensor_counts_as_a_small_task_since_only_its_handle_takes_room_in_a_pipe():
    all_are_read = fork.Event()

    def tasks():
        yield from (torch.ones(1 << 18) for _ in range(40))
        all_are_read.set()

    with fork.Pool(1, all_are_read.wait) as pool:
        assert pool.imap(len, tasks()).next(DEADLINE / 3) == 1 << 18


@pytest.mark.parametrize("make", [multiprocessing.get_context("fork").Pool, fork.Pool])
def test_imap_reads_one_large_task_ahead(make):
    read, may_start = [], fork.Event()
    with make(1, may_start.wait) as pool:
        results = pool.imap(len, (read.append(n) or bytes(1 << 20) for n in range(3)))
        wait_until(lambda: read)
        until_blocked(pool._task_handler)
        assert read == [0]
        may_start.set()
        assert list(results) == [1 << 20] * 3


def test_small_tasks_are_pickled_at_once_behind_a_busy_worker():
    pickled = []

    class Witness:
        def __reduce__(self):
            pickled.append(None)
            return int, ()

    with fork.Pool(1, signal.pause) as pool:
        pool.map_async(abs, [Witness() for _ in range(300)], 1)
        wait_until(lambda: pickled)
        until_blocked(pool._task_handler)
        assert len(pickled) == 300


def count_and_make(size):
    MADE.value += 1
    return bytes(size)


@pytest.mark.parametrize(("size", "least", "most"), [(1 << 20, 2, 2), (1000, 60, 140)])
def test_a_worker_waits_as_on_a_pipe_while_a_callback_pauses(size, least, most):
    global MADE
    MADE, may_go_on, saved = fork.RawValue("i"), threading.Event(), []
    with fork.Pool(1) as pool:
        for _ in range(200):
            pool.apply_async(
                count_and_make, [size], callback=lambda it: saved.append(may_go_on.wait() * len(it))
            )
        pool.close()
        try:
            wait_until(lambda: MADE.value >= least)
            until_waiting(pool._pool[0].pid, "put")
            assert MADE.value <= most
        finally:
            may_go_on.set()
        pool.join()
    assert saved == [size] * 200


def test_a_crashed_task_can_be_skipped_by_catching_a_timeout():
    with fork.Pool(1) as pool:
        with pytest.raises(multiprocessing.TimeoutError, match="exited with code 3"):
            pool.apply_async(os._exit, [3]).get(DEADLINE)
        with pytest.raises(WorkerDiedError) as caught:
            pool.imap(os._exit, [3]).next(DEADLINE)
    assert not isinstance(caught.value, multiprocessing.TimeoutError)


@pytest.mark.skipif(not ParentPipe(True).is_shared, reason="each worker needs a pipe of its own")
def test_a_worker_takes_no_more_descriptors_than_a_standard_one():
    def with_workers(count):
        with fork.Pool(count):
            names = list(descriptors().values())
        doorbells = names.count("anon_inode:[eventfd]")
        return len(names) - doorbells, doorbells

    with_workers(1)
    gc.collect()
    few, doorbells = with_workers(1)
    gc.collect()
    many, later_doorbells = with_workers(11)
    assert many - few == 2 * 10
    # All queues share a fixed set, and a new pool may be the first to use one of them.
    assert later_doorbells <= doorbells + 1


def test_the_standard_pool_works_on_a_context_of_the_drop_in():
    """This is the usual recipe for workers that may have children."""

    class NoDaemon(fork.Process):
        daemon = property(lambda _: False, lambda *_: None)

    class Context(type(fork)):
        Process = NoDaemon

    read = []
    with multiprocessing.pool.Pool(2, maxtasksperchild=1, context=Context()) as pool:
        arrays = pool.map_async(tensorhop.share, [np.full(2, n) for n in range(4)], 1)
        assert [array.tolist() for array in arrays.get(DEADLINE)] == [[n, n] for n in range(4)]
        pool.imap(time.sleep, (read.append(n) or 600 for n in itertools.count()))
        wait_until(lambda: len(read) > 100, "the first tasks")
        until_blocked(pool._task_handler)
        assert len(read) < 5000
    assert mp.active_children() == []


def keep_a_pool(pids):
    mp.current_process().daemon = False
    with fork.Pool(3):
        pids.put([worker.pid for worker in mp.active_children()])
        signal.pause()


def test_workers_end_when_the_owner_is_killed():
    pids = mp.Queue()
    owner = run(keep_a_pool, pids)
    workers = pids.get(timeout=DEADLINE)
    try:
        kill(owner)
        wait_until(lambda: not any(map(is_running, workers)), "the end of the workers")
    finally:
        for pid in filter(is_running, workers):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("task", [(square_unless_three, 3), (Unreadable, ValueError)])
def test_an_executor_breaks_rather_than_hangs(task):
    with ProcessPoolExecutor(2, mp_context=fork) as executor:
        assert executor.submit(abs, -1).result(DEADLINE) == 1
        with pytest.raises(BrokenProcessPool):
            executor.submit(*task).result(DEADLINE)


def test_an_executors_results_outlive_workers_that_retire():
    context = mp.get_context("forkserver")
    with ProcessPoolExecutor(1, mp_context=context, max_tasks_per_child=1) as executor:
        results = [executor.submit(tensorhop.share, np.full(2, n)) for n in range(2)]
        assert [result.result(DEADLINE).tolist() for result in results] == [[0, 0], [1, 1]]


def test_a_terminated_pool_lets_go_of_its_tasks():
    before = used()
    with mp.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [600])
        for _ in range(4):
            pool.apply_async(len, [np.ones(4 * MIB)])
        wait_until(lambda: used() - before >= 32 * MIB)
    wait_until(lambda: used() - before < 8 * MIB)
