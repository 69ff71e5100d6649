"""Locks and semaphores behave as the standard ones do, until a holder is killed."""

import inspect
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import synchronize as standard

import pytest
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, kill, wait_until
from support.heap_probes import idle, interrupt, started, until_waiting

METHODS = ["fork", "spawn", "forkserver"]
KINDS = ["Lock", "RLock", "Semaphore", "BoundedSemaphore"]
passes_on = pytest.mark.filterwarnings("ignore:the process that held this lock was killed")


@pytest.fixture(autouse=True)
def _a_warning_fails_unless_expected(request):
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.simplefilter("error", RuntimeWarning)


def hold(lock, is_held, then=idle):
    lock.acquire()
    is_held.set()
    then()


def holder_of(lock, then=idle, method="fork"):
    is_held = mp.Event()
    holder = started(hold, lock, is_held, then, method=method)
    assert is_held.wait(DEADLINE)
    return holder


def use(lock):
    with lock:
        pass


def outcome(call):
    try:
        return call()
    except Exception as error:  # noqa: BLE001
        return type(error), str(error)


def story(lock):
    """What a program can see of a lock, along a series of right and wrong calls."""
    core, seen = lock._semlock, []
    with ThreadPoolExecutor(1) as other:
        for call in [
            lock.release,
            lock.acquire,
            lambda: lock.acquire(False),
            lambda: lock.acquire(block=0, timeout=5),
            lambda: lock.acquire(True, 0.01),
            lambda: lock.acquire(timeout=-1),
            lambda: lock.acquire(1, 2, 3),
            lambda: other.submit(lock.acquire, False).result(),
            lambda: other.submit(repr, lock).result(),
            lambda: other.submit(lock.release).result(),
            *[lock.release] * 6,
            lambda: lock.acquire(timeout="soon"),
            lambda: lock.acquire(True, block=True),
            lambda: outcome(lambda: lock.acquire(blocking=True))[0],
            lock.__enter__,
            lambda: lock.__exit__(None, None, None),
            lambda: pickle.dumps(lock),
        ]:
            seen.append((outcome(call), repr(lock), core._count(), core._is_mine()))
            seen.append((core._get_value(), core._is_zero()))
    return [*seen, core.kind, core.maxvalue, core.name, str(inspect.signature(lock.acquire))]


@pytest.mark.parametrize("kind", KINDS)
def test_it_looks_like_the_standard_one(kind):
    lock = getattr(mp, kind)()
    assert isinstance(lock, getattr(standard, kind))
    assert isinstance(lock, getattr(mp.synchronize, kind))
    assert story(lock) == story(getattr(multiprocessing.get_context("fork"), kind)())


@pytest.mark.parametrize("value", [-1, 0, 2**31 - 1, 2**31, 1.5, None, True])
@pytest.mark.parametrize("kind", ["Semaphore", "BoundedSemaphore"])
def test_a_semaphore_takes_the_standard_values(kind, value):
    def made(module):
        return outcome(lambda: repr(getattr(module, kind)(value=value)))

    assert made(mp) == made(multiprocessing)


class Labelled(mp.synchronize.Lock):
    def __init__(self, label):
        super().__init__(ctx=mp.get_context())
        self.label = label

    def __getstate__(self):
        return super().__getstate__(), self.label

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.label = state[1]


def release_labelled(lock):
    assert (repr(lock), lock.label) == ("<Labelled(owner=SomeOtherProcess)>", "mine")
    lock.release()


def test_a_subclass_reaches_a_spawned_child():
    lock = Labelled("mine")
    lock.acquire()
    finish(started(release_labelled, lock, method="spawn"))
    assert lock.acquire(False)


def keep(*things):
    global kept
    kept = things


def use_what_was_kept(_task=None):
    *locks, condition, barrier, total = kept
    for lock in locks:
        use(lock)
    with condition:
        total.value += 1
        condition.notify()
    barrier.wait(DEADLINE)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pool", ["Pool", "executor"])
def test_what_one_context_made_works_in_the_pools_of_another(method, pool):
    maker, context = mp.get_context("spawn" if method == "fork" else "fork"), mp.get_context(method)
    total = maker.Value("i")
    things = (*(getattr(maker, kind)() for kind in KINDS), maker.Condition(), maker.Barrier(2))
    if pool == "Pool":
        workers = context.Pool(2, keep, (*things, total))
    else:
        workers = ProcessPoolExecutor(2, context, keep, (*things, total))
    with workers:
        list(workers.map(use_what_was_kept, range(2), chunksize=1))
    assert total.value == 2


@pytest.mark.parametrize("end", ["kill", "terminate"])
@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_killed_holders_lock_passes_on_with_one_warning(kind, end):
    lock = getattr(mp, kind)()
    holder = holder_of(lock)
    assert not lock.acquire(timeout=0.05)
    getattr(holder, end)()
    with pytest.warns(RuntimeWarning, match="was killed") as caught, lock:
        assert lock._semlock._count() == 1
    assert [warning.filename for warning in caught] == [__file__]
    use(lock)


@passes_on
def test_a_loop_that_never_blocks_sees_the_death():
    lock = mp.Lock()
    kill(holder_of(lock))
    wait_until(lambda: lock.acquire(False))


@passes_on
def test_sleeping_waiters_see_the_death():
    lock = mp.Lock()
    holder = holder_of(lock)
    waiters = [started(use, lock) for _ in range(3)]
    for waiter in waiters:
        until_waiting(waiter.pid, "lock")
    kill(holder)
    finish(*waiters)


def test_a_warning_that_is_raised_leaves_the_lock_free():
    lock = mp.RLock()
    kill(holder_of(lock))
    with pytest.raises(RuntimeWarning):
        use(lock)
    finish(started(use, lock))


def fail():
    raise ValueError("an accident that the interpreter survives")


def nothing():
    pass


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("end", [nothing, sys.exit, fail])
def test_a_lock_that_was_left_taken_stays_so(method, end):
    lock = mp.Lock()
    holder_of(lock, end, method).join(DEADLINE)
    assert not lock.acquire(timeout=0.05)
    assert repr(lock) == "<Lock(owner=SomeOtherProcess)>"
    lock.release()
    use(lock)


def test_so_does_one_of_a_bare_fork_that_exits(programs):
    programs.run("locks:bare_fork_exits")


def hold_on_a_thread_that_outlasts_the_target(lock, is_held, then):
    def work():
        threading.main_thread().join()
        hold(lock, is_held, then)

    threading.Thread(target=work).start()


@passes_on
@pytest.mark.parametrize("then", [idle, nothing])
def test_an_exit_is_clean_only_once_the_threads_have_ended(then):
    lock, is_held = mp.Lock(), mp.Event()
    holder = started(hold_on_a_thread_that_outlasts_the_target, lock, is_held, then)
    assert is_held.wait(DEADLINE)
    (kill if then is idle else finish)(holder)
    assert lock.acquire(False) == (then is idle)


def test_a_child_forked_during_an_exit_is_not_exiting(programs):
    programs.run("locks:fork_during_an_exit")


def test_the_lock_of_a_process_that_is_never_reaped_passes_on(programs):
    programs.run("locks:holder_that_is_never_reaped")


def test_that_of_a_user_of_cuda_waits_until_its_kernels_have_stopped(programs, fake_driver):
    programs.run("locks:holder_that_used_cuda", env=fake_driver)


def test_a_takers_death_means_nothing_once_another_has_released():
    lock = mp.Lock()
    taker = holder_of(lock)
    lock.release()
    holder_of(lock)
    kill(taker)
    assert not lock.acquire(timeout=0.3)


def test_a_program_may_release_for_the_killed():
    lock = mp.Lock()
    kill(holder_of(lock))
    lock.release()
    use(lock)


@passes_on
def test_such_a_release_takes_nothing_from_the_heir():
    lock = mp.Lock()
    kill(holder_of(lock))
    holder_of(lock)
    lock.release()
    assert not lock.acquire(False)
    lock.release()
    assert lock.acquire(False)


@passes_on
def test_nor_from_an_heir_that_is_another_thread():
    lock = mp.Lock()
    kill(holder_of(lock))
    with ThreadPoolExecutor(1) as heir:
        assert heir.submit(lock.acquire).result(DEADLINE)
        lock.release()
        assert not lock.acquire(False) and heir.submit(lock._semlock._is_mine).result()
        heir.submit(lock.release).result()
    use(lock)


@passes_on
def test_nothing_is_owed_after_a_program_has_recovered_by_trying_and_releasing():
    lock = mp.Lock()
    kill(holder_of(lock))
    lock.acquire(timeout=DEADLINE)
    lock.release()
    lock.acquire()
    finish(started(lock.release))
    assert lock.acquire(False)


@passes_on
def test_one_thread_may_take_with_a_timeout_what_another_releases():
    lock = mp.Lock()
    kill(holder_of(lock))
    with ThreadPoolExecutor(1) as heir:
        assert heir.submit(lock.acquire, True, DEADLINE).result()
    lock.release()
    assert lock.acquire(False)


@passes_on
def test_a_past_heir_s_release_for_the_killed_takes_nothing_from_a_third():
    lock = mp.Lock()
    kill(holder_of(lock))
    with lock:
        pass
    holder_of(lock)
    lock.release()
    assert not lock.acquire(False)


def outlast_the_other_threads():
    def join_the_others():
        threading.main_thread().join()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            assert thread.daemon or thread.join() is None

    threading.Thread(target=join_the_others).start()


def test_noting_a_clean_exit_adds_no_thread_that_a_child_could_wait_for():
    finish(started(outlast_the_other_threads))


def find_it_taken(lock, has_looked):
    assert (lock._semlock._is_mine(), lock._semlock._count()) == (False, 0)
    assert not lock.acquire(False)
    has_looked.set()
    idle()


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_child_forked_under_a_lock_does_not_have_it(kind):
    lock, has_looked = getattr(mp, kind)(), mp.Event()
    with lock, ThreadPoolExecutor(1) as other:
        child = started(find_it_taken, lock, has_looked)
        assert has_looked.wait(DEADLINE)
        kill(child)
        assert not other.submit(lock.acquire, True, 0.05).result()


@pytest.mark.parametrize("kind", ["Semaphore", "BoundedSemaphore"])
def test_a_death_leaves_a_semaphore_alone(kind):
    semaphore = getattr(mp, kind)(1)
    kill(holder_of(semaphore))
    assert not semaphore.acquire(timeout=0.3)


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_ends_a_wait_and_takes_nothing(kind):
    lock, may_go = getattr(mp, kind)(), mp.Event()
    holder = holder_of(lock, lambda: (may_go.wait(), lock.release()))
    interrupt(lock.acquire)
    assert lock._semlock._count() == 0
    may_go.set()
    finish(holder)
    assert lock.acquire(False)


def take_again_and_again(lock):
    while True:
        with lock:
            time.sleep(0)
            sum(range(200))


@pytest.mark.parametrize("kind", ["Lock", "Semaphore"])
def test_a_greedy_loop_does_not_shut_others_out(kind):
    lock = getattr(mp, kind)()
    started(take_again_and_again, lock)
    for _ in range(10):
        wait_until(lock._semlock._is_zero)
        assert lock.acquire(timeout=DEADLINE)
        lock.release()


def count_alone(lock, inside, entries, clashes):
    warnings.simplefilter("ignore")
    while True:
        with lock:
            inside.value = os.getpid()
            entries.value += 1
            os.sched_yield()
            if inside.value != os.getpid():
                clashes.value += 1


@passes_on
@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_random_kills_neither_wedge_a_lock_nor_let_two_in(kind):
    lock, (inside, entries, clashes) = getattr(mp, kind)(), (mp.RawValue("q") for _ in range(3))
    workers = [started(count_alone, lock, inside, entries, clashes) for _ in range(3)]
    for _ in range(150):
        wait_until(lambda goal=entries.value + 20: entries.value > goal, "progress")
        victim = workers.pop(random.randrange(3))
        os.kill(victim.pid, random.choice([signal.SIGKILL, signal.SIGTERM]))
        victim.join(DEADLINE)
        assert victim.exitcode < 0
        workers.append(started(count_alone, lock, inside, entries, clashes))
    with lock:
        assert clashes.value == 0
