"""Conditions and barriers, whose waiters may be killed or interrupted."""

import multiprocessing
import random
import time
from multiprocessing import synchronize as standard
from threading import BrokenBarrierError

import pytest
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, kill, wait_until
from support.heap_probes import idle, interrupt, started, stop, until_waiting

pytestmark = pytest.mark.filterwarnings("ignore:the process that held this lock was killed")


def sleepers(condition):
    return condition._sleeping_count.get_value() - condition._woken_count.get_value()


def be_notified(condition):
    with condition:
        assert condition.wait(DEADLINE)


def waiter_on(condition, method="fork"):
    before = sleepers(condition)
    waiter = started(be_notified, condition, method=method)
    wait_until(lambda: sleepers(condition) == before + 1, "a wait")
    return waiter


def notify(condition, count=1):
    with condition:
        condition.notify(n=count)


def test_a_condition_looks_like_the_standard_one():
    condition = mp.Condition()
    assert isinstance(condition, standard.Condition)
    with pytest.raises(AssertionError, match=r"must acquire\(\) condition"):
        condition.wait()
    with pytest.raises(AssertionError, match="lock is not owned"):
        condition.notify_all()
    with condition, condition:
        condition.notify()
        assert condition.wait(0.01) is False
        assert condition.wait_for(list, timeout=0.01) == []
        assert repr(condition) == "<Condition(<RLock(MainProcess, 2)>, 0)>"
    waiter = waiter_on(condition, "spawn")
    with condition:
        assert repr(condition) == "<Condition(<RLock(MainProcess, 1)>, 1)>"
        condition.notify_all()
        assert (sleepers(condition), condition._wait_semaphore.get_value()) == (0, 0)
    finish(waiter)


@pytest.mark.parametrize("lock", [mp.Lock, multiprocessing.Lock, multiprocessing.RLock])
def test_it_takes_any_lock_and_wakes_in_order(lock):
    condition = mp.Condition(lock())
    first, second, third = (waiter_on(condition) for _ in range(3))
    notify(condition, 2)
    finish(first, second)
    assert sleepers(condition) == 1
    notify(condition)
    finish(third)


@pytest.mark.parametrize("count", [1, 5])
def test_a_killed_waiter_takes_no_notification(count):
    condition = mp.Condition()
    dead, living = waiter_on(condition), waiter_on(condition)
    with condition:
        kill(dead)
        assert sleepers(condition) == 1
        condition.notify(count)
    finish(living)


def test_one_killed_after_its_notification_passes_that_on():
    condition = mp.Condition()
    dead, living = waiter_on(condition), waiter_on(condition)
    with condition:
        condition.notify()
        kill(dead)
    finish(living)


def test_but_not_to_one_who_came_later():
    condition = mp.Condition()
    dead = waiter_on(condition)
    with condition:
        stop(dead)
        condition.notify()
        kill(dead)
        assert not condition.wait(0.4)


def test_ctrl_c_ends_a_wait_with_the_lock_held():
    condition = mp.Condition()
    with condition, condition:
        interrupt(condition.wait)
        assert (condition._lock._semlock._count(), sleepers(condition)) == (2, 0)
    waiter = waiter_on(condition)
    notify(condition)
    finish(waiter)


def consume(condition, items):
    while True:
        with condition:
            condition.wait_for(lambda: items.value)
            items.value = 0


def test_random_kills_of_waiters_lose_no_notification():
    condition, items = mp.Condition(), mp.RawValue("i")
    workers = [started(consume, condition, items) for _ in range(4)]
    wait_until(lambda: sleepers(condition) == 4, "all asleep")
    for _ in range(100):
        victim = workers.pop(random.randrange(4))
        # Under the lock, since a victim that got it back would rightly use the notification up.
        with condition:
            items.value = 1
            for step in random.sample([condition.notify, victim.kill], 2):
                step()
        kill(victim)
        wait_until(lambda: not items.value, "a consumer's turn")
        workers.append(started(consume, condition, items))
        wait_until(lambda: sleepers(condition) == 4, "all asleep")


def be_refused(barrier):
    with pytest.raises(BrokenBarrierError):
        barrier.wait()


def party_at(barrier, target=mp.synchronize.Barrier.wait, method="fork"):
    party = started(target, barrier, method=method)
    until_waiting(party.pid, "barrier")
    return party


def meet_often(barrier, rounds, indices):
    for number in range(200):
        index = barrier.wait(DEADLINE)
        indices[3 * number + index] = rounds.value


def test_each_round_runs_the_action_once_and_gives_each_index_once():
    rounds, indices = mp.RawValue("i"), mp.RawArray("i", 600)
    barrier = mp.Barrier(3, lambda: setattr(rounds, "value", rounds.value + 1))
    finish(*[started(meet_often, barrier, rounds, indices) for _ in range(3)])
    assert list(indices) == [1 + at // 3 for at in range(600)]


def test_a_barrier_looks_like_the_standard_one():
    barrier = mp.Barrier(parties=2, action=None, timeout=DEADLINE)
    assert isinstance(barrier, standard.Barrier)
    party = party_at(barrier, be_refused, "spawn")
    assert repr(barrier).endswith(": waiters=1/2>")
    barrier.reset()
    finish(party)
    assert (barrier.broken, barrier.n_waiting) == (False, 0)
    with pytest.raises(BrokenBarrierError):
        barrier.wait(0.01)
    assert repr(barrier).endswith(": broken>")


@pytest.mark.parametrize("module", [mp, multiprocessing])
def test_an_action_breaks_it_only_by_raising(module):
    barrier = module.Barrier(1, lambda: barrier.abort())
    assert (barrier.wait(), barrier.broken) == (0, False)
    barrier = module.Barrier(1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        barrier.wait()
    assert barrier.broken


@pytest.mark.parametrize("is_completed", [False, True])
def test_a_party_killed_in_its_wait_breaks_it_until_a_reset(is_completed):
    barrier = mp.Barrier(3)
    dead, living = party_at(barrier), party_at(barrier, be_refused)
    kill(dead)
    assert barrier.broken
    if is_completed:
        be_refused(barrier)
    finish(living)
    barrier.reset()
    finish(*[started(barrier.wait) for _ in range(3)])


def test_so_does_one_killed_in_the_action():
    is_acting = mp.Event()
    barrier = mp.Barrier(2, lambda: (is_acting.set(), idle()))
    living, dead = party_at(barrier, be_refused), started(barrier.wait)
    assert is_acting.wait(DEADLINE)
    kill(dead)
    finish(living)


def test_one_killed_after_its_round_passed_does_not():
    barrier = mp.Barrier(2)
    dead = party_at(barrier)
    stop(dead)
    assert barrier.wait(DEADLINE) == 1
    kill(dead)
    finish(*[started(barrier.wait) for _ in range(2)])


def test_ctrl_c_withdraws_a_party():
    barrier = mp.Barrier(2)
    interrupt(barrier.wait)
    assert (barrier.broken, barrier.n_waiting) == (False, 0)
    finish(*[started(barrier.wait) for _ in range(2)])


def meet_for_ever(barrier):
    while True:
        try:
            barrier.wait()
        except BrokenBarrierError:
            time.sleep(0.001)


def test_random_kills_of_parties_never_wedge_it():
    rounds = mp.RawValue("q")
    barrier = mp.Barrier(3, lambda: setattr(rounds, "value", rounds.value + 1))
    parties = [started(meet_for_ever, barrier) for _ in range(3)]
    for _ in range(150):
        goal = rounds.value + 5
        wait_until(lambda goal=goal: rounds.value > goal or barrier.broken, "an outcome")
        if barrier.broken:
            barrier.reset()
        wait_until(lambda goal=goal: rounds.value > goal, "progress")
        kill(parties.pop(random.randrange(3)))
        parties.append(started(meet_for_ever, barrier))
        if barrier.broken:
            barrier.reset()
