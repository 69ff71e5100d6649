"""The names, contexts and synchronisation that programs expect of `multiprocessing`."""

import importlib
import inspect
import multiprocessing
import pickle
import pkgutil
import queue
import signal
import threading

import psutil
import pytest
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, kill, wait_until
from support.routes import fork, run


def test_every_name_of_both_originals_is_there():
    import torch.multiprocessing as original

    names = {}
    exec("from tensorhop.multiprocessing import *", names)  # noqa: S102
    spawning = {"spawn", "start_processes", "ProcessContext", "ProcessRaisedException"}
    assert {*multiprocessing.__all__, *original.__all__, *spawning} <= names.keys()


def own_names(module):
    """Without what it has merely imported from outside its package."""
    package = module.__name__.partition("multiprocessing")[0] + "multiprocessing"
    for name, value in vars(module).items():
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", package)
        is_native = inspect.isbuiltin(value) and name.startswith("_prctl")
        if not name.startswith("__") and (is_native or (home or "").startswith(package)):
            yield name


@pytest.mark.parametrize("package", ["torch.multiprocessing", "multiprocessing"])
def test_every_submodule_of_both_originals_has_its_names(package):
    original = importlib.import_module(package)
    submodules = [f".{found.name}" for found in pkgutil.iter_modules(original.__path__)]
    missing = []
    for suffix in ["", *(name for name in submodules if "win32" not in name)]:
        theirs, ours = (importlib.import_module(name + suffix) for name in (package, mp.__name__))
        missing += [f"{suffix}.{name}" for name in own_names(theirs) if not hasattr(ours, name)]
    assert missing == []


def test_thread_names_are_those_that_pytorch_sees():
    import torch.multiprocessing as original

    def rename():
        mp._set_thread_name("a name of more than 15 bytes")
        seen.append(original._get_thread_name())
        original._set_thread_name("short")
        seen.append(mp._get_thread_name())

    seen, thread = [], threading.Thread(target=rename)
    thread.start()
    thread.join(DEADLINE)
    assert seen == ["a name of more ", "short"]


def test_pytorchs_small_helpers(programs):
    output = programs.run("small_helpers.py")
    assert output == "forked\n"


@pytest.mark.parametrize("first", ["torch", "tensorhop"])
def test_the_strategy_and_the_exceptions_are_pytorchs_in_either_order(programs, first):
    programs.run("either_import_order.py", first)


@pytest.mark.parametrize(
    "path",
    [
        "connection.Client",
        "connection.wait",
        "context.SpawnContext",
        "context.TimeoutError",
        "dummy.Pool",
        "managers.BaseManager",
        "pool.AsyncResult",
        "pool.ThreadPool",
        "process.BaseProcess",
        "queue.Queue",
        "queues.Empty",
        "reduction.ForkingPickler",
        "reductions.StorageWeakRef",
        "shared_memory.SharedMemory",
        "sharedctypes.RawArray",
        "spawn.ProcessException",
        "synchronize.Lock",
        "util.Finalize",
    ],
)
def test_submodules(path):
    module, name = path.split(".")
    found = getattr(importlib.import_module(f"{mp.__name__}.{module}"), name)
    assert found.__name__ == name.replace("Async", "Apply")


def test_sharing_strategies_are_accepted():
    for strategy in sorted(mp.get_all_sharing_strategies(), reverse=True):
        mp.set_sharing_strategy(strategy)
        assert mp.get_sharing_strategy() == strategy
    with pytest.raises(AssertionError, match="file_descriptor"):
        mp.set_sharing_strategy("pigeon")


@pytest.mark.parametrize("method", ["pigeon", "", ["fork"]], ids=repr)
def test_an_unknown_start_method_is_explained(method):
    with pytest.raises(ValueError, match="'spawn'"):
        mp.get_context(method)


@pytest.mark.filterwarnings("error")
def test_a_number_of_workers_that_is_text_is_explained():
    with pytest.raises(TypeError, match="processes is '2'"):
        mp.Pool("2")


def test_without_torch_and_numpy(programs):
    programs.run("without_frameworks.py")


class Counted(mp.queues.Queue):
    """How programs extend the standard queue."""

    def __init__(self, label):
        super().__init__(ctx=mp.get_context())
        self.label = label

    def __getstate__(self):
        return (*super().__getstate__(), self.label.upper())

    def __setstate__(self, state):
        super().__setstate__(state[:-1])
        self.label = state[-1]

    def report(self):
        self.put(self.label)


def test_a_subclass_of_queue_keeps_its_state():
    counted = Counted("jobs")
    finish(run(counted.report, context=mp.get_context("spawn")))
    assert counted.get_nowait() == "JOBS"


@pytest.mark.parametrize("make", [mp.Queue, mp.SimpleQueue, mp.JoinableQueue, mp.Event])
def test_queues_and_events_go_only_to_new_processes(make):
    with pytest.raises(RuntimeError, match="inheritance"):
        pickle.dumps(make())


def test_a_refused_item_takes_no_place_and_is_no_task():
    jobs = mp.JoinableQueue(1)
    with pytest.raises(TypeError, match="pickle"):
        jobs.put(threading.Lock())
    jobs.join()
    jobs.put_nowait(1)
    with pytest.raises(queue.Full):
        jobs.put_nowait(2)
    jobs.task_done()
    with pytest.raises(ValueError, match="too many"):
        jobs.task_done()


def test_a_queue_can_be_waited_for_beside_a_pipe():
    jobs, (here, _there) = mp.Queue(), mp.Pipe()
    assert mp.connection.wait([jobs._reader, here], 0) == []
    child = run(jobs.put, 1)
    (ready,) = mp.connection.wait([jobs._reader, here], DEADLINE)
    assert ready.recv() == 1
    finish(child)
    assert mp.connection.wait([jobs._reader, here], 0) == []


def asleep_in(wait):
    started = fork.Event()
    child = run(lambda: (started.set(), wait()))
    assert started.wait(DEADLINE)
    wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
    return child


def test_a_killed_waiter_wedges_no_event():
    event = mp.Event()
    kill(asleep_in(event.wait))
    survivor = asleep_in(event.wait)
    event.set()
    finish(survivor)
    event.clear()
    assert event.wait(0.001) is False


@pytest.mark.parametrize("make", [mp.Queue, mp.SimpleQueue, mp.JoinableQueue])
def test_a_killed_reader_or_writer_wedges_no_queue(make):
    jobs = make()
    kill(asleep_in(jobs.get))

    def flood():
        for _ in range(64):
            jobs.put(b"x" * (1 << 20))
        signal.pause()

    writer = run(flood)
    assert jobs.get() == b"x" * (1 << 20)
    kill(writer)
    # Like a pipe, a `SimpleQueue` holds this one back until what is left has been read.
    last = run(jobs.put, None)
    assert all(item == b"x" * (1 << 20) for item in iter(jobs.get, None))
    finish(last)


def test_a_child_can_use_a_queue_that_its_parent_closed_before_starting_it():
    jobs = mp.Queue()
    jobs.close()
    finish(run(lambda: (jobs.put(1), jobs.get(timeout=DEADLINE))))
    with pytest.raises(ValueError, match="closed"):
        jobs.put(1)


def test_a_subclass_s_put_and_get_may_call_the_forms_that_do_not_wait():
    class Impatient(mp.queues.Queue):
        def put(self, obj, block=True, timeout=None):
            self.put_nowait([obj])

        def get(self, block=True, timeout=None):
            return (self.get_nowait(),)

    jobs = Impatient()
    jobs.put(1), jobs.put_nowait(2)
    assert [jobs.get(), jobs.get_nowait()] == [([1],), ([2],)]
