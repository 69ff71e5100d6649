"""The engine of pools and executors: what a caller's own thread does must never show."""

import concurrent.futures
import functools
import itertools
import multiprocessing.pool
import operator
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tensorhop.multiprocessing as mp
from support import DEADLINE, ROOT, wait_until
from support.heap_probes import descriptors
from support.routes import fork
from tensorhop import WorkerDiedError


class AsPool(ProcessPoolExecutor):
    """So that one test serves for both."""

    def __init__(self, workers, *start):
        super().__init__(workers, fork, *start)

    def apply_async(self, function, args=(), callback=None):
        future = self.submit(function, *args)
        future.get, future.ready = future.result, future.done
        if callback:
            future.add_done_callback(lambda _: callback(future.result()))
        return future

    def map_all(self, function, items):
        return list(self.map(function, items))


class Pool(mp.pool.Pool):
    def __init__(self, workers, *start):
        super().__init__(workers, *start, context=fork)

    def map_all(self, function, items):
        return self.map(function, items, 1)


both = pytest.mark.parametrize("make", [Pool, AsPool])


def after_gate(value):
    assert GATE.wait(DEADLINE)
    return value


@pytest.fixture
def gate():
    global GATE
    GATE = fork.Event()
    yield GATE
    GATE.set()


class NotesItsReader:
    def __reduce__(self):
        return threading.get_ident, ()


@both
def test_a_caller_that_waits_opens_its_own_result(make):
    with make(1) as pool:
        readers = [pool.apply_async(NotesItsReader).get(DEADLINE) for _ in range(200)]
    assert readers.count(threading.get_ident()) > 100


@both
def test_callbacks_run_on_one_other_thread_and_before_later_results_are_seen(make, gate):
    seen = []

    def note(number):
        time.sleep(0.001)
        seen.append((number, threading.get_ident()))

    with make(1) as pool:
        assert pool.apply_async(abs, [-1]).get(DEADLINE) == 1
        for number in range(20):
            pool.apply_async(after_gate, [number], callback=note)
        last = pool.apply_async(abs, [-1])
        gate.set()
        assert last.get(DEADLINE) == 1
        numbers, threads = zip(*seen, strict=True)
    assert numbers == tuple(range(20)) and len({*threads, threading.get_ident()}) == 2


@both
def test_earlier_results_are_ready_once_a_later_one_is(make):
    with make(1) as pool:
        for _ in range(50):
            results = [pool.apply_async(abs, [number]) for number in range(5)]
            results[-1].get(DEADLINE)
            assert all(result.ready() for result in results)


class Guarded:
    lock = threading.Lock()

    def __getstate__(self):
        with self.lock:
            return {"was_pickled": True}


@both
def test_a_task_may_be_submitted_under_the_lock_that_its_pickling_takes(make):
    with make(1) as pool:
        with Guarded.lock:
            result = pool.apply_async(vars, [Guarded()])
        assert result.get(DEADLINE) == {"was_pickled": True}


@both
def test_many_threads_call_at_once(make):
    def call_often(first):
        numbers = range(first, first + 200)
        return [pool.apply_async(operator.neg, [it]).get(DEADLINE) for it in numbers]

    with make(2) as pool:
        pool.apply_async(int).get(DEADLINE)
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            got = list(itertools.chain(*threads.map(call_often, range(0, 800, 200))))
    assert got == [-number for number in range(800)]


def interrupted_everywhere(attempt):
    """Yields after `attempt` was interrupted at each place where Python looks for signals."""

    def interrupt(frame, event, function):
        nonlocal left
        # From 3.14 on a profiler sees this call, but no handler runs between it and its block.
        if getattr(function, "__name__", None) == "__enter__":
            return
        is_ours = frame.f_code.co_filename.startswith(str(ROOT / "python"))
        if event in ("call", "c_return") and is_ours and not (left := left - 1):
            raise KeyboardInterrupt

    for step in itertools.count(1):
        left, work = step, attempt()
        try:
            sys.setprofile(interrupt)
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield
        if left > 0:
            assert step > 5
            return


@pytest.mark.parametrize("how", ["apply", "map", "imap", "imap_unordered", "submit"])
def test_ctrl_c_anywhere_in_a_wait_loses_and_repeats_nothing(how):
    def attempt():
        nonlocal finish
        if how.startswith("imap"):
            result = getattr(pool, how)(abs, [-1, -2, -3])
            finish = functools.partial(list, result)
            return lambda: result._waiters.wait_for(pool._inqueue, result._has_news, DEADLINE)
        if how == "map":
            result = pool.map_async(abs, [-1, -2, -3], 1)
        else:
            result = pool.apply_async(list, [(1, 2, 3)])
        finish = functools.partial(result.get, DEADLINE)
        return finish

    finish = None
    with (AsPool if how == "submit" else Pool)(1) as pool:
        for _ in interrupted_everywhere(attempt):
            assert finish() == [1, 2, 3]
        assert not pool._inqueue.watched if how != "submit" else not pool._call_queue.watched


@both
def test_ctrl_c_anywhere_in_a_submission_leaves_nothing_to_wait_for(make):
    with make(1) as pool:
        pool.apply_async(int).get(DEADLINE)
        for _ in interrupted_everywhere(lambda: lambda: pool.apply_async(abs, [-1])):
            assert pool.apply_async(abs, [-2]).get(DEADLINE) == 2
        jobs = pool._cache if make is Pool else pool._pending_work_items
        wait_until(lambda: not jobs)


class Signals:
    """Opened by the main thread, it raises a signal there."""

    def __reduce__(self):
        return signal_if_main, ()


def signal_if_main():
    if threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.SIGUSR1)
    return 0


def signalling(number):
    return Signals() if number == 0 else number


@pytest.mark.parametrize("how", ["map", "imap_unordered", "submit"])
def test_a_signal_handler_may_wait_for_the_pool_whose_result_it_has_interrupted(how, request):
    def finish(*_):
        handled.append(True)
        pool.shutdown() if how == "submit" else (pool.close(), pool.join())

    before, handled = signal.signal(signal.SIGUSR1, finish), []
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    with (AsPool if how == "submit" else Pool)(1) as pool:
        while not handled:
            run = pool.imap_unordered if how == "imap_unordered" else pool.map_all
            assert list(run(signalling, range(3))) == [0, 1, 2]


class Table:
    times_pickled = 0

    def __init__(self, size):
        self.rows, self.array, self.calls = list(range(size)), np.zeros(size), 0

    def __getstate__(self):
        Table.times_pickled += 1
        return vars(self)

    def count(self, _item):
        self.calls += 1
        self.array += 1
        return self.calls, self.array[-1]


@both
@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize("item", [0, (1, "a"), [2]])
def test_a_maps_function_is_pickled_once_and_each_chunk_gets_a_fresh_copy(make, size, item):
    Table.times_pickled = 0
    with make(1) as pool:
        assert pool.map_all(Table(size).count, [item] * 5) == [(1, 1)] * 5
    assert Table.times_pickled == 1


class Key:
    pass


@both
def test_what_a_function_and_an_item_share_is_still_one_object(make):
    table = {Key(): number for number in range(500)}
    with make(1) as pool:
        assert pool.map_all(table.get, [Key(), *itertools.islice(table, 3)]) == [None, 0, 1, 2]


@both
def test_a_function_may_bring_a_descriptor(make):
    here, there = multiprocessing.Pipe()
    with make(1) as pool:
        pool.map_all(there.send, [1, 2, 3])
    assert [here.recv() for _ in range(3)] == [1, 2, 3]


@both
@pytest.mark.parametrize("place", ["function", "item", "both"])
def test_a_map_keeps_no_copy_of_a_descriptor(make, place):
    with make(1) as pool:
        pool.map_all(abs, [1])
        reader, writer = multiprocessing.Pipe(False)
        function = functools.partial(operator.is_, None if place == "item" else writer)
        item = list(range(999)) if place == "function" else writer
        assert pool.map_all(function, [item]) == [place == "both"]
        writer.close()
        assert reader.poll(DEADLINE)
        with pytest.raises(EOFError):
            reader.recv()


def read_from(_table, passed):
    with open(passed[0].detach()) as file:
        return file.read()


@both
def test_a_descriptor_that_the_program_has_wrapped_arrives(make):
    with make(1) as pool, open(os.devnull) as file:
        item = [multiprocessing.reduction.DupFd(file.fileno()), *range(999)]
        assert pool.map_all(functools.partial(read_from, []), [item]) == [""]


class Refusal(Exception):
    pass


class Refusing(dict):
    def items(self):
        raise Refusal


@both
def test_an_error_of_a_containers_own_method_goes_to_the_result(make):
    with make(1) as pool:
        result = pool.apply_async(len, (Refusing(),))
        with pytest.raises(Refusal):
            result.get(DEADLINE)


class ProgressBar:
    def __init__(self, items, total=3):
        self.items, self.total = items, total

    def __len__(self):
        return self.total

    def __iter__(self):
        return iter(self.items)


class Unhashing(type):
    def __eq__(cls, other):
        return cls is other


class Unhashable(metaclass=Unhashing):
    pass


def test_a_task_may_name_a_class_that_has_no_hash():
    with Pool(1) as pool:
        assert pool.apply(operator.getitem, ([Unhashable, set()], 0)) is Unhashable


def test_a_map_may_have_more_items_than_their_length_says():
    with Pool(2) as pool:
        assert pool.map(time.sleep, ProgressBar([0.1, 0, 0, 0], 2), 1) == [None, None]


def test_an_exception_from_another_thread_is_not_lost_in_a_submission(monkeypatch):
    """`PyThreadState_SetAsyncExc`, which libraries for timeouts use, raises at any step."""

    class OverdueError(Exception):
        pass

    def prepare(*_):
        raise OverdueError

    with Pool(1) as pool:
        monkeypatch.setattr(pool._inqueue.tasks, "_prepare_task", prepare)
        with pytest.raises(OverdueError):
            pool.apply_async(abs, (1,))
        assert not pool._cache


@pytest.mark.parametrize("wrap", [iter, ProgressBar])
def test_a_generator_may_change_the_function_between_two_items(wrap):
    def items():
        for number in range(3):
            table[0] = number
            yield 0

    table = {}
    with Pool(1) as pool:
        assert list(pool.imap(table.get, wrap(items()))) == [0, 1, 2]


def test_a_loop_that_retries_a_crashed_task_does_not_spin():
    with Pool(1) as pool:
        (result := pool.apply_async(os._exit, [3])).wait(DEADLINE)
        began = time.monotonic()
        with pytest.raises(multiprocessing.TimeoutError):
            result.get(10 * DEADLINE)
        warns = pytest.warns(RuntimeWarning, match="will never come.*code 3")
        with warns, pytest.raises(multiprocessing.TimeoutError):
            result.get(0.1)
        assert time.monotonic() - began >= 0.1
        with pytest.raises(WorkerDiedError):
            result.get()


def test_a_callback_that_raises_strands_no_other_task(capsys):
    with Pool(1) as pool:
        first = pool.apply_async(int, callback=lambda zero: 1 / zero)
        assert (pool.apply_async(abs, [-1]).get(DEADLINE), first.get(DEADLINE)) == (1, 0)
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_the_usual_recipe_for_istarmap_works():
    with Pool(2) as pool:
        assert pool.apply(int) == 0
        result = multiprocessing.pool.IMapIterator(pool)
        batches = pool._get_tasks(pow, [(2, number) for number in range(4)], 2)
        tasks = pool._guarded_task_generation(result._job, mp.pool.starmapstar, batches)
        pool._taskqueue.put((tasks, result._set_length))
        assert list(result) == [[1, 2], [4, 8]]


def test_a_pools_private_counts_follow_its_work(gate):
    with Pool(2) as pool:
        result = pool.map_async(after_gate, range(6), 1)
        assert (result._number_left, len(pool._cache), len(pool._pool)) == (6, 1, 2)
        wait_until(lambda: pool._inqueue.qsize() == 4)
        pool._processes = 3
        pool._repopulate_pool()
        wait_until(lambda: pool._inqueue.qsize() == 3)
        gate.set()
        wait_until(lambda: not pool._cache and not result._number_left)
        assert result._event.is_set() and pool._state == "RUN"


def test_an_executors_queued_tasks_count_as_the_standard_ones_do(gate):
    with AsPool(1) as executor:
        futures = [executor.submit(after_gate, number) for number in range(6)]
        wait_until(lambda: executor._work_ids.qsize() == 3)
        assert executor._call_queue.qsize() == 2 and executor._call_queue.full()
        assert [future.running() for future in futures] == [True] * 3 + [False] * 3
        assert [it.args for it in executor._pending_work_items.values()] == [(n,) for n in range(6)]
        assert [future.cancel() for future in futures[2:4]] == [False, True]
        executor.shutdown(wait=False, cancel_futures=True)
        wait_until(futures[-1].cancelled)
        gate.set()
        assert [future.result(DEADLINE) for future in futures[:3]] == [0, 1, 2]


def count_call(_data):
    assert GATE.wait(DEADLINE)
    CALLS.value += 1


def test_no_task_runs_whose_future_was_cancelled(gate):
    global CALLS
    CALLS, before = fork.RawValue("i"), sys.getswitchinterval()
    with AsPool(1) as executor:
        futures = [executor.submit(count_call, [Guarded(), bytes(2000)]) for _ in range(3000)]
        gate.set()
        sys.setswitchinterval(1e-5)
        try:
            cancelled = sum(future.cancel() for future in futures)
        finally:
            sys.setswitchinterval(before)
    assert cancelled and CALLS.value == 3000 - cancelled


def test_as_completed_hears_of_each_future_after_a_direct_wait():
    with AsPool(2) as executor:
        for _ in range(20):
            assert executor.submit(abs, -1).result(DEADLINE) == 1
            futures = [executor.submit(abs, -number) for number in range(5)]
            done = concurrent.futures.as_completed(futures, DEADLINE)
            assert sorted(future.result() for future in done) == list(range(5))
        assert not executor._call_queue.watched


def test_an_executor_that_starts_workers_its_own_way_stays_the_standard_one():
    class Counting(AsPool):
        spawned = 0

        def _spawn_process(self):
            self.spawned += 1
            super()._spawn_process()

    with Counting(2) as executor:
        assert executor.map_all(functools.partial(pow, 2), range(3)) == [1, 2, 4]
        assert executor.spawned == 2 and isinstance(executor._call_queue, mp.queues.standard.Queue)
        assert executor.submit(lambda: 7).result(DEADLINE) == 7
        assert isinstance(executor.submit(id, threading.Lock()).exception(DEADLINE), TypeError)


def start_workers_early(pids):
    executor = AsPool(1)
    executor._start_executor_manager_thread()
    pids.send(executor.submit(lambda: os.getpid()).result(DEADLINE))
    signal.pause()


def test_workers_that_were_started_before_the_first_task_end_with_their_parent():
    reader, writer = multiprocessing.Pipe(False)
    (owner := fork.Process(target=start_workers_early, args=(writer,))).start()
    writer.close()
    worker = reader.recv()
    owner.kill()
    if not (has_ended := reader.poll(DEADLINE)):
        os.kill(worker, signal.SIGKILL)
    owner.join()
    assert has_ended


def test_the_private_queues_can_be_closed():
    with Pool(1) as pool, AsPool(1) as executor:
        assert pool.apply(abs, (-1,)) == executor.submit(abs, -1).result(DEADLINE) == 1
        assert pool._outqueue.empty()
        (calls := executor._call_queue).cancel_join_thread()
    for queue in pool._inqueue, pool._outqueue, calls:
        queue.close()


def test_a_broken_executor_fails_every_future_and_ends_its_workers(gate):
    with AsPool(2) as executor:
        futures = [executor.submit(after_gate, bytes(50_000)) for _ in range(20)]
        workers = list(executor._processes.values())
        os.kill(workers[0].pid, signal.SIGKILL)
        errors = {type(future.exception(DEADLINE)) for future in futures}
    assert errors == {concurrent.futures.process.BrokenProcessPool}
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL, -signal.SIGTERM]


def test_futures_that_are_kept_keep_no_descriptor():
    def run():
        with AsPool(1) as executor:
            return executor, executor.submit(abs, -1)

    def count():
        return sum(name != "anon_inode:[eventfd]" for name in descriptors().values())

    kept, before = [run()], count()
    kept += (run() for _ in range(5))
    assert count() <= before


def exit_as_an_executor_ends(gate):
    (executor := AsPool(1)).submit(after_gate, 0)
    manager, writer = executor._executor_manager_thread, executor._call_queue.wakeup._writer
    executor.shutdown(wait=False)
    write = writer.send_bytes
    writer.send_bytes = lambda data: (gate.set(), manager.join(), write(data))
    concurrent.futures.process._python_exit()


def test_an_executor_may_end_just_as_the_exit_handler_wakes_it(gate):
    (owner := fork.Process(target=exit_as_an_executor_ends, args=(gate,))).start()
    owner.join(DEADLINE)
    assert owner.exitcode == 0
