"""Where `tensorhop run` could differ from plain Python: hooks, tasks, backlogs and imports."""

import os
import subprocess
import sys

import pytest
from support.command import RUN


@pytest.mark.parametrize(
    "program",
    [
        "as_standard:tasks_with_side_effects_raise",
        "as_standard:own_reductions_arrive_as_written",
        "as_standard:torch_reducers_can_be_removed_or_outranked",
        "as_standard:messages_larger_than_the_budget",
        "as_standard:a_backlog_keeps_its_order_count_and_bound",
        "as_standard:a_pool_that_lasts_until_the_end",
        "as_standard:others_count_a_backlog",
        "as_standard:a_child_is_joined_before_it_is_read_beside_backlogs",
        "as_standard:small_messages_fill_a_pipe",
        "as_standard:imports_fail_before_the_first_use",
        "as_standard:imports_fail_after_the_first_use",
        "as_standard:forks_have_the_resource_tracker_in_common",
        "unedited:later_exit_handler_stops_a_child",
        "unedited:own_pickler",
        "unedited:own_connection",
        "unedited:patched_connection",
        "unedited:first_use_at_exit",
        "unedited:first_use_while_a_thread_imports_torch",
        "unedited:daemon_makes_a_pool",
        "unedited:sends_that_cannot_wait",
        "unedited:big_endian_arrays",
        "unedited:pickled_connection",
        "unedited:many_tasks_that_do_not_pickle",
        "unedited:pools_made_from_their_classes",
        "unedited:torch_imported_after_multiprocessing",
    ],
)
def test_a_program_prints_the_same(programs, program):
    expected = programs.run(program)
    assert expected and programs.run(program, launcher=RUN) == expected


@pytest.mark.parametrize("launcher", [(), RUN])
def test_a_program_keeps_its_modules_that_have_standard_names(programs, tmp_path, launcher):
    output = programs.run(
        "as_standard:own_modules_have_standard_names", tmp_path, launcher=launcher
    )
    assert output == "child\n[True, True, True]\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_gets_the_program_s_modules_too(programs, tmp_path, method):
    for name in ("resource", "numbers", "ctypes"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    source = f"""
        import multiprocessing, ctypes, resource, numbers
        def show():
            print(ctypes.MINE, resource.MINE, numbers.MINE)
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                pool.apply(show)
    """
    assert programs.run_source(source, launcher=RUN) == "True True True\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs root")
@pytest.mark.parametrize("is_first_use", [False, True])
def test_pools_work_after_chroot(programs, tmp_path, is_first_use):
    program = "as_standard:pools_work_after_chroot", tmp_path, is_first_use
    assert programs.run(*program, launcher=RUN) == programs.run(*program) == "[0, 1, 4]\n" * 2


@pytest.mark.parametrize(("size", "count"), [(1 << 20, 3), (4000, 300)])
def test_backlogs_that_together_pass_the_budget_arrive_in_any_order(programs, size, count):
    programs.run("as_standard:many_queues_have_a_backlog", size, count, launcher=RUN)


def test_a_program_that_only_forks_gets_no_module_that_adds_work_to_each_fork(programs):
    source = """
        import multiprocessing, sys
        (child := multiprocessing.get_context("fork").Process()).start()
        child.join()
        assert "tensorhop.multiprocessing" in sys.modules
        assert not {"multiprocessing.managers", "multiprocessing.resource_sharer"} & {*sys.modules}
        with multiprocessing.get_context("fork").Manager() as manager:
            assert manager.list([1])[0] == 1
        assert sys.modules["tensorhop._patch.registry"].MANAGERS.is_applied
    """
    programs.run_source(source, launcher=RUN)


@pytest.mark.parametrize(
    "path",
    [
        *("Pool", "worker", "Pool.__init__", "Pool.apply_async", "Pool._handle_results"),
        *("Pool._wait_for_updates", "ApplyResult", "ApplyResult.get", "IMapIterator.__next__"),
    ],
)
def test_a_part_of_the_standard_pool_that_the_program_replaces_is_used(programs, path):
    source = f"""
        import multiprocessing.pool, operator
        fork = multiprocessing.get_context("fork")
        old, was_used = operator.attrgetter("{path}")(multiprocessing.pool), fork.Event()
        if isinstance(old, type):
            class new(old):
                def __init__(self, *args, **kwargs):
                    was_used.set(), super().__init__(*args, **kwargs)
        else:
            new = lambda *args, **kwargs: was_used.set() or old(*args, **kwargs)
        multiprocessing.pool.{path} = staticmethod(new) if "updates" in "{path}" else new
        with fork.Pool(1) as pool:
            assert pool.apply(abs, [-1]) == next(pool.imap(abs, [-1])) == 1
        assert was_used.is_set()
    """
    programs.run_source(source, launcher=RUN)


def test_a_manager_works_after_its_module_has_been_imported_again(programs):
    source = """
        import sys, tensorhop.multiprocessing as mp
        from unittest import mock
        for number in range(2):
            with mock.patch.dict(sys.modules), mp.get_context("fork").Manager() as manager:
                assert manager.list([number])[0] == number
    """
    programs.run_source(source)


def test_a_lasting_name_leaves_the_programs_finalizers_in_their_order(programs):
    source = """
        import atexit, os, weakref, tensorhop
        queue = tensorhop.Queue.open(f"order-{os.getpid()}", create=True)
        atexit.register(print, "handler")
        weakref.finalize(queue, print, "finalizer")
    """
    assert programs.run_source(source).split() == ["finalizer", "handler"]


def test_a_reducer_holds_in_a_finalizer_at_exit(programs):
    source = """
        import gc, multiprocessing, numpy
        from multiprocessing.reduction import ForkingPickler
        ForkingPickler.register(numpy.ndarray, lambda array: (str, ("reduced",)))
        queue = multiprocessing.SimpleQueue()
        class Garbage:
            def __del__(self):
                queue.put(numpy.ones(1))
                print(queue.get())
        gc.collect()
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
    """
    assert programs.run_source(source, launcher=RUN) == programs.run_source(source) == "reduced\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("launcher", [(), ("-m", "cProfile", "-o", "/dev/null")])
def test_a_lambda_has_the_worker_s_globals(programs, method, launcher):
    assert programs.run("lambda_globals.py", method, launcher=launcher) == "done\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_lambda_raises_rather_than_read_an_outdated_global(programs, method):
    assert programs.run("changed_globals.py", method, launcher=RUN) == "done\n"


def test_a_python_that_starts_imports_next_to_nothing():
    def modules(*launcher):
        command = [sys.executable, *launcher, "-c", "import sys; print(*sys.modules)"]
        return set(subprocess.check_output(command, text=True).split())

    assert modules(*RUN) - modules() <= {
        "_tensorhop_startup",
        "tensorhop._imports",
        "sitecustomize",
    }


@pytest.mark.skipif(sys.version_info < (3, 12), reason="older Pythons do not warn")
def test_a_fork_warns_only_of_the_program_s_threads(programs):
    programs.run_source("""
        import os, threading, warnings, tensorhop
        (queue := tensorhop.Queue()).put(bytes(64 << 20))
        queue.get()
        assert len(os.listdir("/proc/self/task")) > 1
        for count in range(2):
            with warnings.catch_warnings(record=True, action="always") as seen:
                os.fork() or os._exit(0)
            assert len(seen) == count
            threading.Thread(target=threading.Event().wait, daemon=True).start()
    """)


def test_a_killed_sender_s_backlog_stops_counting(programs):
    source = """
        import threading, tensorhop.multiprocessing as mp
        context = mp.get_context("fork")
        queue, has_put = context.Queue(5), context.Event()
        def put():
            for _ in range(5):
                queue.put(bytes(1 << 20))
            has_put.set()
        (sender := context.Process(target=put)).start()
        has_put.wait()
        assert queue.full()
        sender.kill()
        sender.join()
        assert queue.qsize() == 1 and queue.get() and queue.empty()
        for number in range(5):
            queue.put_nowait(number)
    """
    programs.run_source(source, env={"TENSORHOP_BUDGET": "8MiB"})


def test_a_backlog_arrives_from_a_thread_that_outlasts_its_target(programs):
    source = """
        import threading, time, tensorhop.multiprocessing as mp
        context = mp.get_context("fork")
        queue, has_put = context.Queue(), context.Event()
        def put():
            threading.main_thread().join()
            for number in range(5):
                queue.put((number, bytes(1 << 20)))
            has_put.set()
        (sender := context.Process(target=lambda: threading.Thread(target=put).start())).start()
        has_put.wait()
        sender.join(0.3)
        assert [queue.get(timeout=10)[0] for _ in range(5)] == list(range(5))
    """
    programs.run_source(source, env={"TENSORHOP_BUDGET": "8MiB"})


@pytest.mark.parametrize("modules", ["logging, tensorhop", "tensorhop, logging"])
def test_a_fork_that_waits_for_an_import_leaves_logging_free(programs, modules):
    programs.run_source(f"""
        import os, threading, {modules}
        from tensorhop import _imports
        _imports._importers["another thread's"] = 0
        threading.Timer(0.1, _imports._importers.clear).start()
        os.fork() or os._exit(0)
        assert not logging._lock._is_owned()
    """)


def test_a_backlog_that_nobody_can_read_does_not_hang_the_exit(programs):
    source = """
        import tensorhop.multiprocessing as mp
        queue = mp.get_context("fork").Queue()
        for _ in range(20):
            queue.put(bytes(1 << 20))
    """
    programs.run_source(source, env={"TENSORHOP_BUDGET": "8MiB"})


def test_a_lambda_that_only_computes_is_a_task(programs):
    source = """
        import math, multiprocessing, numpy as np
        def total(x):
            return np.sum(np.ones(x, np.float32)) + np.zeros(3).mean() + math.floor(np.pi)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.map(lambda x: total(x), [2]))
    """
    assert programs.run_source(source, launcher=RUN) == "5.0\n"
