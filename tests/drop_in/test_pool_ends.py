"""What must not be lost as a task ends, or as a pool is terminated."""

import os
import queue
import time
from concurrent.futures import Future, ProcessPoolExecutor

import pytest
from support import DEADLINE, finish, wait_until
from support.routes import fork
from tensorhop._channels.service import following
from tensorhop._waiting import attempts
from tensorhop.multiprocessing.pool import _workers


@pytest.fixture
def patient(monkeypatch):
    """These limits would make the tests timed ones."""
    monkeypatch.setattr(following, "_CATCH_UP_SECONDS", DEADLINE)
    monkeypatch.setattr(_workers, "_LEAVING_SECONDS", 2 * DEADLINE)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_what_idle_workers_have_printed_is_not_lost(programs, method):
    source = f"""
        import tensorhop
        from tensorhop.multiprocessing.pool import _workers
        _workers._LEAVING_SECONDS = {DEADLINE}
        if __name__ == "__main__":
            with tensorhop.get_context("{method}").Pool(2) as pool:
                pool.map(print, range(8), 1)
    """
    printed = programs.run_source(source, env={"PYTHONUNBUFFERED": ""})
    assert sorted(map(int, printed.split())) == [*range(8)]


def stay_busy():
    PID.value = os.getpid()
    time.sleep(2 * DEADLINE)


def test_a_busy_worker_is_not_waited_for(patient):
    global PID
    PID = fork.RawValue("i")
    with fork.Pool(2) as pool:
        pool.apply_async(stay_busy)
        wait_until(lambda: PID.value)
        assert pool.apply(os.getpid) != PID.value
        workers = list(pool._pool)
    assert {it.pid == PID.value: it.exitcode for it in workers} == {True: -15, False: 0}


def await_answer(engine):
    """Without asking the task's result, which would have the thread look."""
    assert RAN.wait(DEADLINE)
    assert any(not engine.busy_pids() for _ in attempts(DEADLINE, 0.0005))


def run():
    RAN.set()
    return 7


@pytest.mark.parametrize("is_terminated", [False, True])
def test_a_result_that_came_just_after_a_blocking_call_is_ready(patient, is_terminated):
    global RAN
    RAN = fork.Event()
    with fork.Pool(1) as pool:
        pool.apply(abs, [-1])
        result = pool.apply_async(run)
        await_answer(pool._inqueue)
        if is_terminated:
            pool.terminate()
        assert result.ready() and result.get(0) == 7


def test_so_is_an_executors(patient):
    global RAN
    RAN = fork.Event()
    with ProcessPoolExecutor(1, fork) as executor:
        executor.submit(abs, -1).result(DEADLINE)
        future = executor.submit(run)
        await_answer(executor._call_queue)
        assert future.done()


def test_ctrl_c_while_terminate_waits_for_results_still_ends_the_workers(monkeypatch):
    def interrupt(_engine):
        raise KeyboardInterrupt

    pool = fork.Pool(1)
    pool.apply_async(time.sleep, [2 * DEADLINE])
    monkeypatch.setattr(following.Follower, "catch_up", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.terminate()
    assert pool._pool[0].exitcode is not None


def await_go():
    return GO.wait(DEADLINE)


def test_a_callback_that_is_added_through_the_base_class_runs():
    global GO
    GO, called = fork.Event(), queue.SimpleQueue()
    with ProcessPoolExecutor(1, fork) as executor:
        first, second = executor.submit(await_go), executor.submit(abs, -1)
        Future.add_done_callback(first, called.put)
        GO.set()
        assert second.result(DEADLINE) == 1 and called.get(timeout=DEADLINE) is first


def test_an_executor_works_in_a_child_that_is_forked_after_an_empty_map():
    def use():
        with executor:
            assert executor.submit(abs, -1).result(DEADLINE) == 1

    with ProcessPoolExecutor(1, fork) as executor:
        assert list(executor.map(abs, [])) == []
        (child := fork.Process(target=use)).start()
        finish(child)
