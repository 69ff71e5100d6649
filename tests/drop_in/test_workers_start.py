"""A pool's workers are forked in one go, and must be as if `Process.start` had started each."""

import atexit
import errno
import functools
import gc
import multiprocessing.pool
import os
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import connection, popen_fork

import pytest
import tensorhop
from support import DEADLINE, finish, wait_until
from support.heap_probes import descriptors
from support.routes import fork
from tensorhop.multiprocessing._tasks import starting

in_one_go = pytest.mark.skipif(
    "_fork_intent" in popen_fork.Popen._launch.__code__.co_names, reason="they start one by one"
)
warns_of_threads = pytest.mark.skipif(sys.version_info < (3, 12), reason="Python does not warn")


def about_self(_):
    BARRIER.wait(DEADLINE)
    own, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    return own.name, own.pid, parent.pid, parent.is_alive(), multiprocessing.active_children()


def test_they_are_ordinary_children_with_a_sentinel_each():
    global BARRIER
    BARRIER = fork.Barrier(3)
    with fork.Pool(3) as pool:
        workers = list(pool._pool)
        expected = [(it.name, it.pid, os.getpid(), True, []) for it in workers]
        assert sorted(pool.map(about_self, range(3), 1)) == sorted(expected)
        assert set(workers) <= set(multiprocessing.active_children())
        workers[0].kill()
        assert connection.wait([it.sentinel for it in workers], DEADLINE) == [workers[0].sentinel]
    assert workers[0].exitcode == -9


def test_they_leave_no_descriptor():
    def pipes():
        gc.collect()
        return sum(name.startswith("pipe:") for name in descriptors().values())

    before = pipes()
    with ProcessPoolExecutor(3, fork) as executor:
        assert executor.submit(abs, -1).result(DEADLINE) == 1
    del executor
    wait_until(lambda: pipes() <= before)


def test_their_exit_handlers_run_as_a_lone_childs_do(tmp_path):
    def register(name):
        atexit.register((tmp_path / name).touch)

    (child := fork.Process(target=register, args=["lone"])).start()
    finish(child)
    pool = fork.Pool(2, register, ["worker"])
    pool.close()
    pool.join()
    assert [it.exitcode for it in pool._pool] == [0, 0]
    assert (tmp_path / "worker").exists() == (tmp_path / "lone").exists()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (multiprocessing.process.BaseProcess, "start"),
        (multiprocessing.context.ForkProcess, "_Popen"),
        (popen_fork.Popen, "_launch"),
    ],
)
def test_what_the_program_has_wrapped_runs_before_each_fork(monkeypatch, owner, name):
    def wrapper(*args):
        os.environ["WRAPPED"] = "yes"
        try:
            return standard(*args)
        finally:
            del os.environ["WRAPPED"]

    standard = getattr(owner, name)
    monkeypatch.setattr(owner, name, staticmethod(wrapper) if name == "_Popen" else wrapper)
    with fork.Pool(2) as pool:
        assert pool.apply(os.getenv, ["WRAPPED"]) == "yes"


def test_so_does_a_wrapper_on_one_instance():
    class Context(type(fork)):
        def Process(self, **options):
            def start():
                worker.name = "wrapped"
                type(worker).start(worker)

            (worker := fork.Process(**options)).start = start
            return worker

    with Context().Pool(2) as pool:
        assert pool.apply(own_name) == "wrapped"


def own_name():
    return multiprocessing.current_process().name


@in_one_go
def test_all_are_forked_before_the_first_is_a_known_child(monkeypatch):
    known, real, before = [], os.fork, len(multiprocessing.active_children())
    monkeypatch.setattr(
        os, "fork", lambda: (known.append(len(multiprocessing.active_children())), real())[1]
    )
    fork.Pool(3).terminate()
    assert known == [before] * 3


@in_one_go
def test_an_interruption_afterwards_loses_only_one(monkeypatch):
    def interrupt(worker, child):
        pids.append(child[0])
        if len(pids) == 1:
            raise TimeoutError
        adopt(worker, child)

    pids, adopt = [], starting._adopt
    monkeypatch.setattr(starting, "_adopt", interrupt)
    with pytest.raises(TimeoutError):
        fork.Pool(4)
    os.waitpid(pids[0], 0)
    assert len(pids) == 4 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_what_is_printed_between_two_forks_appears_once(programs):
    source = """
        import os, tensorhop
        os.register_at_fork(after_in_parent=lambda: print("forked"))
        pool = tensorhop.get_context("fork").Pool(3)
        pool.close()
        pool.join()
    """
    assert programs.run_source(source, env={"PYTHONUNBUFFERED": ""}).split() == ["forked"] * 3


def test_a_daemon_is_refused_before_any_fork():
    def make_pool():
        os.fork = None
        with pytest.raises(AssertionError, match="daemonic"):
            fork.Pool(2)

    (child := fork.Process(target=make_pool, daemon=True)).start()
    finish(child)


def test_those_before_a_failed_fork_are_ended_and_joined(monkeypatch):
    def fork_twice():
        if len(pids) == 2:
            raise BlockingIOError(errno.EAGAIN, "no more processes")
        pids.append(real())
        return pids[-1]

    pids, real = [], os.fork
    monkeypatch.setattr(os, "fork", fork_twice)
    with pytest.raises(BlockingIOError):
        fork.Pool(3)
    assert len(pids) == 2 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)


@warns_of_threads
def test_the_warning_about_threads_comes_from_the_usual_module():
    (thread := threading.Thread(target=(end := threading.Event()).wait)).start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module="multiprocessing.popen_fork")
        fork.Pool(2).terminate()
    end.set()
    thread.join()
    assert len(caught) == 2


@warns_of_threads
def test_tensorhops_own_threads_cause_no_such_warning():
    def fork_beside_a_name():
        with tensorhop.Queue(name=f"forks-{os.getpid()}"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                (inner := fork.Process()).start()
            finish(inner)
        assert not caught

    (child := fork.Process(target=fork_beside_a_name)).start()
    finish(child)


def leave_a_process_behind(path, ends_by_kill=False):
    """That keeps the worker's sentinel open, until the file is there."""
    if not os.fork():
        wait_until(path.exists, "the test's end", 2 * DEADLINE)
        os._exit(0)
    if ends_by_kill:
        os.kill(os.getpid(), 9)
    return os.getpid()


@pytest.fixture
def at_the_end(tmp_path):
    yield tmp_path / "over"
    (tmp_path / "over").touch()


@pytest.mark.parametrize(
    "make", [fork.Pool, functools.partial(multiprocessing.pool.Pool, context=fork)]
)
def test_a_pool_replaces_one_whose_sentinel_stays_open(make, at_the_end):
    with make(1, maxtasksperchild=1) as workers:
        pids = workers.map_async(leave_a_process_behind, [at_the_end] * 3, 1).get(DEADLINE)
    assert len(set(pids)) == 3


def test_a_pool_replaces_a_killed_one_whose_sentinel_stays_open(at_the_end):
    with fork.Pool(1) as workers:
        with pytest.raises(tensorhop.WorkerDiedError, match="SIGKILL"):
            workers.apply_async(leave_a_process_behind, [at_the_end, True]).get(DEADLINE)
        assert workers.apply_async(abs, [-1]).get(DEADLINE) == 1


def test_an_executor_replaces_one_whose_sentinel_stays_open(at_the_end):
    with ProcessPoolExecutor(1, tensorhop.get_context("spawn"), max_tasks_per_child=1) as executor:
        pids = set(executor.map(leave_a_process_behind, [at_the_end] * 3, timeout=DEADLINE))
    assert len(pids) == 3
