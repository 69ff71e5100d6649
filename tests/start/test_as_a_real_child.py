"""A warm child inherits, draws afresh and ends as a real one does."""

import pytest

METHODS = ("spawn", "forkserver")
FACTS = """
import random, resource, signal, threading, warnings
SEEN_EARLY, IMPORTED_BY = {"numpy", "csv", "numpy.random"} & set(sys.modules), os.getpid()
import csv
import numpy as np
import numpy.random

def facts():
    status = open("/proc/self/status").read().splitlines()
    return {
        "modules": (SEEN_EARLY, IMPORTED_BY == os.getpid()),
        "environment": dict(os.environ),
        "places": (os.getcwd(), sys.path, sys.argv, sys.flags.optimize, os.getppid(), os.getpgrp()),
        "status": [it for it in status if it.startswith(("Umask", "SigBlk", "SigIgn", "Cpus"))],
        "limits": (resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)),
        "streams": [os.readlink(f"/proc/self/fd/{fd}") for fd in range(3)],
        "buffering": (sys.stdout.line_buffering, sys.stdout.isatty()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "filters": repr(warnings.filters),
        "thread": threading.main_thread().native_id == os.getpid(),
        "algebra": (np.ones((300, 300)) @ np.ones((300, 300))).sum(),
    }

def draws():
    return random.random(), np.random.rand(), np.random.default_rng().random()
"""


@pytest.mark.parametrize("method", METHODS)
def test_it_is_as_the_first_but_for_its_random_numbers(script, method):
    main = """
    (first_is_warm, real), (is_second_warm, warm) = ask(facts), ask(facts)
    assert (first_is_warm, is_second_warm) == (False, True)
    assert real == warm, {key: (real[key], warm[key]) for key in real if real[key] != warm[key]}
    assert warm["modules"] == (set(), True)
    assert len({number for _ in range(4) for number in ask(draws)[1]}) == 12
    assert len({ask(hash, "text")[1] for _ in range(2)}) == 1
    """
    script(main, FACTS, method)


def test_a_change_in_the_parent_reaches_the_next_child(script):
    main = """
    import pty
    changes = [
        lambda: os.putenv("UNSEEN_BY_PYTHON", "1"),
        lambda: os.chdir("/"),
        lambda: os.umask(0o077),
        lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2]),
        lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500)),
        lambda: os.nice(1),
        lambda: sys.path.append("/nowhere"),
        lambda: os.dup2(pty.openpty()[1], 1),
    ]
    warm_up()
    before = ask(facts)[1]
    for number, change in enumerate(changes):
        change()
        is_child_warm, after = ask(facts)
        assert not is_child_warm and after != before, number
        before = after
    assert ask(facts) == (True, before)
    """
    script(main, FACTS)


def test_it_gets_the_streams_of_the_moment(script, tmp_path):
    main = f"""
    for name in "abc":
        os.dup2(os.open("{tmp_path}/" + name, os.O_WRONLY | os.O_CREAT), 1)
        assert ask(print, name)[0] == (name != "a")
    """
    script(main, env={"PYTHONUNBUFFERED": ""})
    assert [(tmp_path / name).read_text() for name in "abc"] == ["a\n", "b\n", "c\n"]


def test_a_fork_servers_children_keep_its_environment(script):
    main = """
    warm_up()
    os.environ["LATER"] = "1"
    assert ask(os.getenv, "LATER")[1] is None
    assert ask(os.getppid) == (True, multiprocessing.forkserver._forkserver._forkserver_pid)
    """
    script(main, method="forkserver")


@pytest.mark.parametrize("has_thread", [False, True])
def test_its_exit_runs_handlers_and_finalizers_and_flushes_files(script, tmp_path, has_thread):
    top = f"""
    import numpy

    class Farewell:
        def __del__(self):
            self.file.write(" and finalized")

    def leave(name):
        import atexit, ctypes, gzip, threading
        # Only a library's module refers to these, and that is not taken apart.
        numpy.kept = kept = Farewell()
        kept.file = open(name, "w")
        atexit.register(kept.file.write, "handled")
        ctypes.CDLL(None).printf(b"from C\\n")
        if {has_thread}:
            threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
        else:
            # With a thread the exit is Python's own, which closes a file's layers in any order.
            kept.zipped = gzip.open(name + ".gz", "wt")
            kept.zipped.write("zipped")
        sys.exit(7 + is_warm())
    """
    main = f"""
    import gzip
    warm_up()
    child = multiprocessing.get_context("spawn").Process(target=leave, args=("{tmp_path}/out",))
    child.start()
    child.join()
    assert child.exitcode == 8
    assert open("{tmp_path}/out").read() == "handled and finalized"
    assert {has_thread} or gzip.open("{tmp_path}/out.gz").read() == b"zipped"
    """
    assert script(main, top, env={"PYTHONUNBUFFERED": ""}) == "from C\n"


def test_the_drop_in_and_auto_need_no_launcher(script):
    top = """
    import numpy
    import tensorhop.multiprocessing as multiprocessing
    """
    main = """
    from tensorhop._torch import forking
    forking.has_started_a_device = lambda: True
    warm_up()
    assert ask(os.getppid) == (True, os.getpid())
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    """
    script(main, top, "auto", launcher=())


def test_a_library_that_only_the_target_imports(script, tmp_path):
    (tmp_path / "work.py").write_text(
        "import gc, sys, numpy\ndef tell(): sys.exit(gc.get_freeze_count() > 1000)"
    )
    main = """
    import work
    def start():
        child = multiprocessing.get_context("spawn").Process(target=work.tell)
        child.start()
        child.join()
        return child.exitcode
    assert [start(), start()] == [0, 1]
    assert [ask(has_numpy) for _ in range(2)] == [(False, False)] * 2
    assert start() == 1
    """
    script(main, "def has_numpy(): return 'numpy' in sys.modules")


def test_the_first_child_leaves_as_its_warm_siblings_do(script, tmp_path):
    top = """
    import numpy

    def stay(pipe, name):
        pipe.recv()
        numpy.kept = open(name, "w")
        numpy.kept.write("flushed")
        print("printed")
        sys.exit(3)
    """
    main = f"""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    (first := context.Process(target=stay, args=(there, "{tmp_path}/out"))).start()
    assert ask(int)[0]
    here.send(None)
    first.join()
    assert (first.exitcode, open("{tmp_path}/out").read()) == (3, "flushed")
    """
    assert script(main, top, env={"PYTHONUNBUFFERED": ""}) == "printed\n"


def test_it_knows_which_cpu_it_is_on(script):
    top = """
    import ctypes, numpy

    def move_to(cpu):
        os.sched_setaffinity(0, [cpu])
        return ctypes.CDLL(None).sched_getcpu()
    """
    main = """
    warm_up()
    for cpu in sorted(os.sched_getaffinity(0))[:2]:
        assert ask(move_to, cpu) == (True, cpu)
    """
    script(main, top)


def test_no_audit_hook_runs_python_once_it_has_its_libraries(script):
    top = """
    import numpy

    def hooks_that_run():
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        sys.audit("an.event")
        sys.setprofile(None)
        return len(calls)
    """
    script("assert [ask(hooks_that_run) for _ in 'ab'] == [(0, 0), (1, 0)]", top)
