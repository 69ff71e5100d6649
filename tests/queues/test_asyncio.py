"""Waiting on queues and latest values from asyncio."""

import asyncio
import contextlib
import multiprocessing
import os
import queue
import random
import secrets
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorhop
from support import DEADLINE, finish, kill
from tensorhop._channels import aio

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _no_timer_covers_for_a_lost_wake_up(monkeypatch):
    monkeypatch.setattr(aio, "LONGEST_SLEEP", 10 * DEADLINE)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, DEADLINE))


def start(target, *args):
    process = FORK.Process(target=target, args=args)
    process.start()
    return process


async def waiting(coroutines):
    """Tasks that have run up to their first wait."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await asyncio.sleep(0)
    assert not any(task.done() for task in tasks)
    return tasks


def test_many_waiters_cost_no_thread_and_no_descriptor(programs):
    name = secrets.token_hex(8)
    messages = tensorhop.Queue(8, name=name)

    def counts():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    async def main():
        before, threads = counts(), threading.active_count()
        tasks = await waiting(messages.get_async() for _ in range(1000))
        assert threading.active_count() == threads
        assert all(now < then + 8 for now, then in zip(counts(), before, strict=True))
        programs.start("async_puts:put_a_thousand", name)
        assert await asyncio.gather(*tasks) == list(range(1000))

    run(main())


@pytest.mark.parametrize("steps", range(5))
def test_cancelling_at_any_step_loses_nothing_and_strands_nobody(steps):
    messages = tensorhop.Queue()

    async def main():
        first, second = await waiting(messages.get_async() for _ in range(2))
        messages.put("only")
        for _ in range(steps):
            await asyncio.sleep(0)
        assert await (second if first.cancel() else first) == "only"

    run(main())
    assert messages.empty()


def test_random_cancelling_in_several_processes_loses_and_repeats_nothing():
    messages, results = tensorhop.Queue(2), tensorhop.Queue()

    async def hurried(operation):
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(random.random() / 2000):
                    return await operation()

    async def send(numbers):
        for number in numbers:
            await hurried(lambda number=number: messages.put_async(number))

    async def receive():
        with contextlib.suppress(tensorhop.ShutDown):
            while True:
                results.put(await hurried(messages.get_async))

    async def receive_in_three_tasks():
        await asyncio.gather(receive(), receive(), receive())

    receivers = [start(lambda: run(receive_in_three_tasks())) for _ in range(2)]
    finish(*[start(lambda first: run(send(range(first, 600, 2))), first) for first in range(2)])
    messages.shutdown()
    finish(*receivers)
    assert sorted(results.get_many(1000)) == list(range(600))


def test_a_cancelled_put_sends_nothing():
    messages = tensorhop.Queue(1)
    messages.put("first")

    async def main():
        cancelled, kept = await waiting(map(messages.put_async, ("cancelled", "kept")))
        assert messages.get() == "first"
        cancelled.cancel()
        await kept

    run(main())
    assert messages.get_many(5) == ["kept"]


@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_timeouts(timeout):
    messages = tensorhop.Queue(1)
    with pytest.raises(queue.Empty):
        run(messages.get_async(timeout))
    run(messages.put_async(1, timeout))
    with pytest.raises(queue.Full):
        run(messages.put_async(2, timeout))
    assert run(messages.get_async(timeout)) == 1
    with pytest.raises(queue.Empty):
        run(tensorhop.Latest().get_async(timeout=timeout))


def test_a_timeout_must_be_a_number():
    with pytest.raises(ValueError, match="number of seconds"):
        run(tensorhop.Queue().get_async(float("nan")))


def test_another_process_s_shutdown_wakes_every_task():
    empty, full = tensorhop.Queue(), tensorhop.Queue(1)
    full.put(0)

    async def main():
        tasks = await waiting(c for _ in range(5) for c in (empty.get_async(), full.put_async(1)))
        finish(start(lambda: (empty.shutdown(), full.shutdown())))
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {tensorhop.ShutDown}

    run(main())


def test_each_task_gets_the_version_that_it_awaits():
    latest = tensorhop.Latest()

    async def main():
        early = await waiting(latest.get_async() for _ in range(50))
        [late] = await waiting([latest.get_async(newer_than=1)])
        finish(start(latest.publish, "one"))
        assert await asyncio.gather(*early) == [(1, "one")] * 50 and not late.done()
        finish(start(latest.publish, "two"))
        assert await late == (2, "two")

    run(main())


def test_a_killed_waiter_strands_no_other():
    messages, signals = tensorhop.Queue(), tensorhop.Queue()

    async def wait_for_ever():
        tasks = await waiting([messages.get_async()])
        signals.put("waiting")
        await tasks[0]

    victim = start(lambda: run(wait_for_ever()))

    async def main():
        [task] = await waiting([messages.get_async()])
        await signals.get_async()
        kill(victim)
        finish(start(messages.put, "message"))
        assert await task == "message"

    run(main())


def test_loops_of_several_threads_share_a_queue():
    messages = tensorhop.Queue(1)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: run(messages.get_async()), range(100))
        for number in range(100):
            messages.put(number, timeout=DEADLINE)
        assert sorted(results) == list(range(100))


def test_a_waiting_task_sleeps(monkeypatch):
    messages, attempts = tensorhop.Queue(), []
    get_nowait = messages.get_nowait
    monkeypatch.setattr(messages, "get_nowait", lambda: attempts.append(1) or get_nowait(), False)
    with pytest.raises(queue.Empty):
        run(messages.get_async(0.2))
    assert 1 <= len(attempts) <= 4


def test_awaiting_does_not_keep_a_queue_alive():
    messages = tensorhop.Queue()
    messages.put(1)
    run(messages.get_async())
    reference = weakref.ref(messages)
    del messages
    assert reference() is None


def test_put_async_on_a_full_heap_waits_for_memory_and_then_says_why(programs):
    programs.run("async_puts:put_on_a_full_heap", env={"TENSORHOP_BUDGET": "16MiB"})
