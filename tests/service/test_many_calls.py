"""Batches, futures, tasks and threads."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import DEADLINE, ROOT, finish, kill, wait_until
from support.command import report, tensorhop
from support.heap_probes import descriptors, started, until_waiting
from tensorhop import Queue, Service, ShutDown, WorkerDiedError
from tensorhop._channels.service import client
from tensorhop._channels.service.following import Follower

from .test_calls import Unreadable, serving

CLONE_VM = 0x100


def results(futures):
    return [future.exception(DEADLINE) or future.result() for future in futures]


def test_batches_are_as_full_as_allowed_and_in_order():
    service = Service()
    futures = [service.submit(number) for number in range(700)]
    serving(service, lambda batch: [(it, len(batch)) for it in batch], max_batch=300)
    assert results(futures) == [(number, 300 if number < 600 else 100) for number in range(700)]


def test_a_batch_waits_to_fill_until_max_wait_or_a_shutdown():
    service = Service()
    first, sizes = service.submit(None), lambda batch: np.full(len(batch), len(batch))
    until_waiting(serving(service, sizes, max_batch=2, max_wait=600).pid, "get")
    assert not concurrent.futures.wait([first], 0.1).done
    assert [service.call(None, DEADLINE), first.result(DEADLINE)] == [2, 2]
    last = service.submit(None)
    service.shutdown()
    assert last.result(DEADLINE) == 1
    serving(other := Service(), list, max_batch=2, max_wait=0.01)
    assert other.call(7, DEADLINE) == 7


def test_a_call_that_a_dead_server_had_not_started_needs_no_retry():
    service = Service()
    server = serving(service, list, max_batch=2, max_wait=600)
    future = service.submit(-1)
    until_waiting(server.pid, "get")
    kill(server)
    serving(service, abs)
    assert future.result(DEADLINE) == 1


def test_servers_do_not_split_a_batch_between_them():
    service = Service()
    for _ in range(2):
        serving(service, lambda batch: [len(batch)] * len(batch), max_batch=4, max_wait=600)
    for _ in range(20):
        assert results([service.submit(None) for _ in range(4)]) == [4] * 4


def test_a_full_service_does_not_wait_for_a_fuller_batch():
    service = Service(2)
    serving(service, list, max_batch=4, max_wait=600)
    assert results([service.submit(number) for number in range(2)]) == [0, 1]


def test_an_immediate_shutdown_reaches_calls_that_wait_for_a_fuller_batch():
    service = Service()
    server = serving(service, list, max_batch=4, max_wait=600)
    future = service.submit(None)
    until_waiting(server.pid, "get")
    service.shutdown(immediate=True)
    assert isinstance(future.exception(DEADLINE), ShutDown)


def test_a_callback_may_wait_for_another_call():
    service, got = Service(), Queue()
    service.submit(-1).add_done_callback(lambda _: got.put(service.submit(-2).result(DEADLINE)))
    serving(service, abs)
    assert got.get(timeout=DEADLINE) == 2


def test_a_call_whose_time_ran_out_while_its_loop_was_busy_is_not_started():
    async def call_and_block():
        late = asyncio.ensure_future(service.call_async("late", 0.01))
        await asyncio.sleep(0)
        time.sleep(0.02)  # noqa: ASYNC251 - the loop is to be busy
        serving(service, seen.put)
        service.call("in time", DEADLINE)
        with pytest.raises(TimeoutError):
            await late

    service, seen = Service(), Queue()
    asyncio.run(call_and_block())
    assert seen.get_many(9) == ["in time"]


def test_a_finished_loop_does_not_keep_the_name(tmp_path):
    service = Service(name=tmp_path / "service")
    with contextlib.suppress(TimeoutError):
        asyncio.run(service.call_async(None, 0.01))
    del service
    gc.collect()
    Service(name=tmp_path / "service").close()


def test_any_callable_may_return_a_coroutine_and_its_cancellation_fails_only_that_call():
    async def handle(number):
        if not number:
            raise asyncio.CancelledError
        return -number

    serving(service := Service(), lambda number: handle(number))
    with pytest.raises(RuntimeError, match="the handler was cancelled"):
        service.call(0, DEADLINE)
    assert service.call(1, DEADLINE) == -1


@pytest.mark.parametrize("retries", [0, 1])
def test_waiting_requests_leave_room_for_replies(programs, retries):
    programs.run("servers:flood", retries, env={"TENSORHOP_BUDGET": "64M"})


@pytest.mark.parametrize("case", ["large_behind_small", "batch_too_large_to_wait"])
def test_leaving_that_room_strands_no_call(programs, case):
    programs.run(f"servers:{case}", env={"TENSORHOP_BUDGET": "64M"})


def test_a_death_shows_before_the_servers_memory_is_gone():
    """A process that shares the server's address space stands for a slow kernel."""

    def linger(_):
        libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 16)
        top = ctypes.c_void_p((ctypes.addressof(stack) + len(stack)) & ~15)
        pids.put(libc.clone(libc.pause, top, CLONE_VM | signal.SIGCHLD, None))
        signal.raise_signal(signal.SIGKILL)

    service, pids = Service(), Queue()
    serving(service, linger)
    future = service.submit(None)
    lingering = pids.get(timeout=DEADLINE)
    assert lingering > 0
    try:
        assert isinstance(future.exception(DEADLINE), WorkerDiedError)
        assert service.servers == 0
    finally:
        os.kill(lingering, signal.SIGKILL)


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [([1], "1 replies for a batch of 2"), (None, "a NoneType for a batch"), ("ab", "a str")],
)
def test_a_wrong_number_of_replies_fails_that_batch(reply, phrase):
    service = Service()
    futures = [service.submit(number) for number in range(3)]
    serving(service, lambda batch: reply if len(batch) == 2 else batch, max_batch=2)
    first, second, third = results(futures)
    assert phrase in str(first) and phrase in str(second) and third == 2


def test_one_bad_request_or_reply_spares_the_rest_of_its_batch():
    service = Service()
    futures = [service.submit(request) for request in (1, Unreadable(), 0, 2)]
    serving(service, lambda batch: [it or threading.Lock() for it in batch], max_batch=4)
    assert list(map(type, results(futures))) == [int, ValueError, TypeError, int]


def test_a_future_can_be_cancelled_until_it_starts():
    service, go, seen = Service(), Queue(), Queue()
    serving(service, lambda it: (seen.put(it), go.get()))
    running, cancelled, last = (service.submit(number) for number in range(3))
    assert seen.get(timeout=DEADLINE) == 0
    assert running.running() and not running.cancel()
    assert not cancelled.running() and cancelled.cancel() and cancelled.cancel()
    go.put(None), go.put(None)
    assert not concurrent.futures.wait([running, cancelled, last], DEADLINE).not_done
    assert seen.get_many(9) == [2] and cancelled.cancelled() and not last.cancel()


def test_a_cancelled_task_is_not_started():
    service, seen = Service(), Queue()

    async def main():
        tasks = [asyncio.create_task(service.call_async(number)) for number in range(100)]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.wait(tasks[::2])
        serving(service, seen.put)
        await asyncio.wait_for(asyncio.gather(*tasks[1::2]), DEADLINE)

    asyncio.run(main())
    assert seen.get_many(999) == list(range(1, 100, 2))


@pytest.mark.parametrize("maxsize", [0, 3])
def test_tasks_threads_and_servers_at_once(maxsize):
    service = Service(maxsize)

    async def double(number):
        await asyncio.sleep(0)
        return 2 * number

    async def many(first):
        numbers = range(first, first + 1000)
        replies = await asyncio.gather(*(service.call_async(it, DEADLINE) for it in numbers))
        assert replies == [2 * number for number in numbers]

    serving(service, double)
    serving(service, lambda batch: [2 * it for it in batch], max_batch=8)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        loops = [threads.submit(asyncio.run, many(first)) for first in (0, 1000)]
        assert list(threads.map(service.call, range(1000))) == list(range(0, 2000, 2))
    assert results(loops) == [None, None]


def test_loops_and_futures_leave_no_descriptor_and_no_thread():
    service = Service()
    serving(service, abs)
    asyncio.run(service.call_async(1))
    before = len(descriptors())
    for number in range(20):
        assert asyncio.run(service.call_async(number)) == service.submit(number).result(DEADLINE)
    wait_until(lambda: "tensorhop-futures" not in [it.name for it in threading.enumerate()])
    assert len(descriptors()) <= before + 3


def test_a_forked_child_leaves_its_parents_calls_alone():
    service = Service()
    future = service.submit(-1)

    def child():
        assert not future.cancel() and service.submit(-2).result(DEADLINE) == 2

    caller = started(child)
    wait_until(lambda: service._waiting() == 2)
    serving(service, abs)
    finish(caller)
    assert future.result(DEADLINE) == 1


@pytest.mark.parametrize(
    "action",
    [
        lambda _: Service(retries=-1),
        lambda it: it.serve(None),
        lambda it: it.serve(abs, max_batch=0),
        lambda it: it.serve(abs, max_wait=1),
        lambda it: it.serve(abs, max_batch=2, max_wait=float("nan")),
        lambda it: it.call(1, float("nan")),
        lambda it: it.submit(1, float("nan")),
    ],
)
def test_a_wrong_argument_is_named(action):
    with pytest.raises(
        (ValueError, TypeError), match=r"retries|handler|max_batch|max_wait|timeout"
    ):
        action(Service())


def test_top_shows_callers_servers_and_calls_in_flight(tmp_path):
    with Service(name=tmp_path / "shown") as service:
        server = serving(service, lambda _: Queue().get())
        futures = [service.submit(number) for number in range(3)]
        wait_until(futures[0].running)
        arguments = "top", "--once", "--interval", "0.01", str(os.getpid())
        listed = [each for heap in report(*arguments)["heaps"] for each in heap["channels"]]
        (found,) = [each for each in listed if (each["name"] or "").endswith("shown")]
        assert [found[key] for key in ("callers", "servers", "running", "depth")] == [1, 1, 1, 2]
        assert "1 calls running" in " ".join(tensorhop(*arguments).stdout.split())
        kill(server)
        service.shutdown(immediate=True)
        assert isinstance(results(futures)[0], WorkerDiedError)


def test_a_short_soak():
    command = [sys.executable, ROOT / "tests/soaks/soak_service.py", "--kills", "100"]
    assert "back at its baseline" in subprocess.check_output(command, text=True, timeout=DEADLINE)


def test_calls_that_end_between_two_looks_are_told_in_that_order():
    """A pool's callbacks and `imap_unordered` depend on it."""
    service, turns = Service(), [Queue() for _ in range(3)]
    ended = []

    class Noting(Follower):
        def _settle(self, tag, by_waiter):
            return not ended.append(tag)

        def __init__(self, service):
            super().__init__()

    tracker = Noting(service)
    calls = [service._begin(number, tracker, None) for number in range(3)]
    for number, call in enumerate(calls):
        tracker.add(call, number)
        started(service.serve, lambda number: turns[number].get())
    wait_until(lambda: all(call.is_running() for call in calls))
    for number in (2, 0, 1):
        turns[number].put(None)
        wait_until(lambda number=number: not calls[number].is_running())
    assert tracker.settle() and ended == [2, 0, 1]


@pytest.mark.parametrize("timeout", [None, DEADLINE])
def test_ctrl_c_anywhere_in_submit_leaves_no_thread_and_no_call(monkeypatch, timeout):
    monkeypatch.setattr(client, "_IDLE_SECONDS", 0)
    before, service = set(threading.enumerate()), Service()

    def interrupt(frame, event, _):
        nonlocal left
        # Where Python looks for signals, as far as that is in the client and not inside a callee.
        caller = frame if event == "c_return" else frame.f_back
        is_ours = caller.f_code.co_filename == client.__file__
        if event != "c_call" and is_ours and not (left := left - 1):
            raise KeyboardInterrupt

    for step in itertools.count(1):
        left = step
        try:
            sys.setprofile(interrupt)
            future = service.submit(1, timeout)
            break
        except KeyboardInterrupt:
            wait_until(lambda: set(threading.enumerate()) <= before, "the thread's end", 10)
        finally:
            sys.setprofile(None)
    handled = Queue()
    serving(service, handled.put)
    assert step > 10 and future.result(DEADLINE) is None and handled.qsize() == 1
