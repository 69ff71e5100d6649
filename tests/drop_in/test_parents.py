"""Which children end with their parent: those of executors, pools and `spawn`, and no others."""

import gc
import operator
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import tensorhop.multiprocessing as mp
from support import DEADLINE, wait_until
from support.heap_probes import descriptors
from support.processes import is_running
from support.routes import fork

METHODS = ["fork", "spawn", "forkserver"]

# It starts two children, one of them busy unless it is a pool's, and then a bystander, which
# inherits all its descriptors. `slow` holds the children back before they can begin to watch.


@pytest.mark.parametrize("moment", ["early", "late"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["executor", "pool", "spawn"])
def test_children_end_with_a_killed_parent(programs, tmp_path, kind, method, moment):
    program = programs.start("owner_of_children.py", kind, method, moment, tmp_path / "gate")
    pids, *others = sorted(program.stdout.readline() for _ in range(3))
    assert others == ["ready\n"] * 2
    children = [int(pid) for pid in pids.split()]
    assert len(children) == 2 and all(map(is_running, children))
    program.kill()
    program.wait(DEADLINE)
    (tmp_path / "gate").touch()
    wait_until(lambda: not any(map(is_running, children)), "the end of the children", DEADLINE / 3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["process", "spawn that opts out"])
def test_other_children_outlive_their_parent(programs, kind, method):
    program = programs.start("outliving_child.py", kind, method)
    assert program.stdout.readline() == "working\n"
    program.kill()
    assert program.stdout.readline() == "outlived\n"


def test_a_pools_worker_finishes_its_task_and_exits_cleanly(programs):
    program = programs.start("finishing_worker.py")
    assert program.stdout.readline() == "working\n"
    program.kill()
    assert program.communicate(timeout=DEADLINE)[0] == "finished\ncleaned up\n"


def wait_to_go(index, started, go):
    started.set()
    assert go.wait(DEADLINE)


@pytest.mark.parametrize("method", METHODS)
def test_a_group_outlives_the_thread_that_started_it(method):
    started, go, groups = mp.Event(), mp.Event(), []

    def start():
        groups.append(mp.start_processes(wait_to_go, (started, go), 1, False, False, method))
        started.wait(DEADLINE)

    thread = threading.Thread(target=start)
    thread.start()
    thread.join(DEADLINE)
    wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    go.set()
    assert groups[0].join(DEADLINE)


def test_a_blocked_main_thread_is_interrupted_beside_other_threads(programs):
    program = programs.start("blocked_main_thread.py")
    assert program.stdout.readline() == "working\n"
    program.kill()
    assert program.communicate(timeout=DEADLINE)[0] == "interrupted\n"


def test_a_siblings_end_does_not_interrupt_the_clean_up(programs):
    program = programs.start("slow_clean_up.py")
    assert [program.stdout.readline() for _ in range(2)] == ["working\n"] * 2
    program.kill()
    assert program.communicate(timeout=DEADLINE)[0] == "clean\n"


def count_threads(*_):
    """Python 3.12 and later warn when a process with several forks."""
    return psutil.Process().num_threads()


def test_watching_takes_no_thread():
    with fork.Pool(1) as pool:
        assert pool.apply(count_threads) == 1
    with ProcessPoolExecutor(1, mp_context=fork) as executor:
        assert executor.submit(count_threads).result(DEADLINE) == 1
    mp.start_processes(lambda _: os._exit(count_threads() - 1), start_method="fork")


@pytest.mark.real_kernel  # gVisor takes minutes to fork so often.
def test_ended_children_leave_no_descriptor(request):
    # Or each collection would go through all that other tests have imported.
    gc.collect()
    gc.freeze()
    request.addfinalizer(gc.unfreeze)

    def count_after_some_work():
        with fork.Pool(2, maxtasksperchild=1) as pool:
            pool.map(abs, range(6), 1)
        with ProcessPoolExecutor(2, mp_context=fork) as executor:
            executor.submit(abs, 1).result(DEADLINE)
        mp.start_processes(operator.neg, nprocs=2, start_method="fork")
        del pool, executor
        gc.collect()
        names = list(descriptors().values())
        eventfds = names.count("anon_inode:[eventfd]")
        return eventfds, len(names) - eventfds

    # A pool may be the first to use one of the heap's doorbells, which then stays open. There are
    # more rounds than doorbells, so an eventfd that each round leaked would still show.
    doorbells = 32
    eventfds, others = zip(*(count_after_some_work() for _ in range(doorbells + 2)), strict=True)
    assert max(others) == others[0]
    assert eventfds[-1] - eventfds[0] <= doorbells


def test_a_child_keeps_following_after_it_executes_another_program(programs):
    program = programs.start("child_that_executes.py")
    child = int(program.stdout.readline())
    program.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_running(child), "the end of the child")
