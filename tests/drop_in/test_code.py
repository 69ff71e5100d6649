"""Functions and classes that pickle cannot name reach workers."""

import multiprocessing.pool
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from textwrap import dedent, indent

import pytest
import tensorhop
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish

METHODS = ["fork", "spawn", "forkserver"]
TYPED_IN = Path(__file__).parent / "programs/typed_in.py"


def at_a_prompt(source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("method", METHODS)
def test_what_was_typed_at_a_prompt_works_as_in_a_script(method):
    assert at_a_prompt(TYPED_IN.read_text(), method) == "done\n"


def test_globals_keep_what_they_have_in_common_and_never_go_stale():
    source = TYPED_IN.with_name("typed_in_with_state.py").read_text()
    assert at_a_prompt(source) == "name 'settings' is not defined\nreported\n"


def with_a_spawned_pool(definitions, use):
    """What `use` prints. The pool has one worker, whose initializer is `init`."""
    start = "with mp.get_context('spawn').Pool(1, globals().get('init')) as pool:"
    lines = "import tensorhop.multiprocessing as mp", dedent(definitions), start
    return at_a_prompt("\n".join((*lines, indent(dedent(use), "    "))))


def test_a_worker_keeps_its_own_value_when_the_sender_s_stops_pickling():
    definitions = """
        import threading
        lock = None
        def init():
            global lock
            lock = threading.Lock()
        def task():
            return lock.locked()
    """
    use = "print(pool.apply(task)); init(); print(pool.apply(task))"
    assert with_a_spawned_pool(definitions, use) == "False\nFalse\n"


def test_a_class_that_is_sent_later_finds_the_global_that_it_holds():
    definitions = """
        cache = []
        class Model:
            store = cache
        def init():
            cache.append("loaded")
        def get():
            return cache
        def stored():
            return Model.store
        def has_model():
            return Model.store is cache and type(cache[0]) is Model
    """
    use = """
        print(pool.apply(get), pool.apply(stored), pool.apply(get))
        cache.append(Model())
        print(pool.apply(has_model))
    """
    assert with_a_spawned_pool(definitions, use) == "['loaded'] ['loaded'] ['loaded']\nTrue\n"


def test_a_task_neither_pickles_nor_fails_on_an_unrelated_global():
    definitions = """
        import threading
        class Noisy:
            def __reduce__(self):
                print("pickled")
                return dict, ([(i, {"made": []}) for i in range(100)],)
        data = Noisy()
        def first():
            return len(data)
        def other():
            return 2
    """
    use = """
        print(pool.apply(first))
        first.lock = threading.Lock()
        print({pool.apply(other) for _ in range(10)})
    """
    assert with_a_spawned_pool(definitions, use).endswith("pickled\n100\n{2}\n")


def test_an_object_that_has_left_a_global_does_not_bring_it_along():
    definitions = """
        row = []
        rows = [row]
        def first():
            return len(rows)
        def other():
            return row, "rows" in globals()
    """
    use = """
        pool.apply(first)
        rows.clear()
        with mp.get_context("spawn").Pool(1) as fresh:
            print(fresh.apply(other))
    """
    assert with_a_spawned_pool(definitions, use) == "([], False)\n"


def test_what_was_sent_is_not_kept_alive():
    definitions = """
        import weakref
        deleted, emptied = {1}, [{2}]
        references = weakref.ref(deleted), weakref.ref(emptied[0])
        def task():
            return deleted, emptied
    """
    use = "pool.apply(task); del deleted, emptied[0]; print([each() for each in references])"
    assert with_a_spawned_pool(definitions, use) == "[None, None]\n"


def test_an_instance_with_its_own_hash_stays_common():
    definitions = """
        class Node:
            def __hash__(self):
                return 1
        root = Node()
        nodes = [root]
        def task():
            return nodes[0] is root
    """
    assert with_a_spawned_pool(definitions, "print(pool.apply(task))") == "True\n"


def test_forked_workers_are_not_sent_what_they_have():
    source = """
import tensorhop.multiprocessing as mp
class Huge:
    def __reduce__(self):
        print("pickled")
data = Huge()
def task():
    return id(data)
with mp.get_context("fork").Pool(1) as pool:
    print(pool.apply(task) == id(data))
"""
    assert at_a_prompt(source) == "True\n"


@pytest.mark.parametrize("method", METHODS)
def test_closures_and_local_classes_go_there_and_back(method):
    log, offset, context = [], 10, mp.get_context(method)

    class Local:
        def note(self):
            log.append(self)

    def count_down(n):
        return count_down(n - 1) if n else Local()

    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        assert pool.map(lambda x: x + offset, [1, 2]) == [11, 12]
        assert list(executor.map(lambda x: x + offset, [1, 2])) == [11, 12]
        for returned in (pool.apply(count_down, (3,)), executor.submit(Local).result(DEADLINE)):
            returned.note()
            assert type(returned) is Local and log[-1] is returned
    with multiprocessing.pool.Pool(1, context=context) as pool:
        assert pool.map(lambda x: x + offset, [1]) == [11]


def test_a_target_s_closure_keeps_what_is_shared():
    queue, total = mp.Queue(), tensorhop.empty(1, "i8")
    child = mp.get_context("spawn").Process(target=lambda: queue.put(total.fill(4)))
    child.start()
    assert queue.get(timeout=DEADLINE) is None and total[0] == 4
    finish(child)


def test_what_cannot_be_sent_still_raises():
    lock = threading.Lock()
    with mp.get_context("fork").Pool(1) as pool:
        with pytest.raises(TypeError, match="lock"):
            pool.apply(lambda: lock.locked())
        with pytest.raises(multiprocessing.pool.MaybeEncodingError):
            pool.apply(lambda: lambda: 1)
    for send in (mp.Queue().put, mp.Pipe()[0].send):
        with pytest.raises((pickle.PicklingError, AttributeError)):
            send(lambda: 1)


@pytest.mark.parametrize(
    ("since", "definitions"),
    [
        ((3, 12), "type J[T] = dict[str, J[T]] | T\ndef f(x: J[int]): return J.__value__ and x"),
        ((3, 14), "def f(x: Missing) -> Later: return x"),
        (
            (3, 14),
            "import dataclasses\n@dataclasses.dataclass\nclass P:\n x: int\n n: Node = None\n"
            + "def f(x): return P.__annotations__ and P(x).x",
        ),
        ((3, 15), "lazy from fractions import Fraction\ndef f(x): return int(Fraction(x))"),
    ],
)
def test_what_newer_pythons_evaluate_late(since, definitions):
    if sys.version_info < since:
        pytest.skip("this Python has no such syntax")
    assert with_a_spawned_pool(definitions, "print(pool.apply(f, (3,)))") == "3\n"
