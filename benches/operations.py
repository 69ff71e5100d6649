"""Every operation of `multiprocessing` and `concurrent.futures`, with and without `tensorhop run`.

    python benches/operations.py [--rounds 2] [--seconds 0.1] [WORD ...]

Each is timed in a program that never mentions tensorhop, and checks its results. The two sides take
turns, and the round with the median ratio counts. Two rounds can be off by a third, so an operation
that is not clearly faster is timed afresh in many more. The worst ratio comes first. Words choose
among the names.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import multiprocessing.pool
import os
import queue
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import connection, shared_memory
from typing import Any

import numpy as np

WORKERS = max(len(os.sched_getaffinity(0)) // 2, 2)
BATCH = 16
CLEARLY_FASTER, CLOSE_ROUNDS = 1.1, 15
FORK: Any = multiprocessing.get_context("fork")
Timed = Iterator[Callable[[], object]]
# Each sets up, yields what is to be timed, and cleans up.
OPERATIONS: dict[str, Callable[[], Any]] = {}


@dataclasses.dataclass
class Record:
    name: str
    score: float


class Custom(Record):
    """It has code of its own for pickling."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


INPUTS: dict[str, Callable[[], Any]] = {
    "small": lambda: ("step", 3),
    "object": lambda: [Custom("a", 1.0), {1, 2}],
    "2,000 records": lambda: [Record(str(n), n) for n in range(2000)],
    "1 MiB of text": lambda: "x" * (1 << 20),
    "2 MiB array": lambda: np.ones(1 << 18),
}
SMALL_AND_LARGE = ("small", "2 MiB array")


def operation(name: str, inputs: Any = ()) -> Callable[[Any], None]:
    def register(steps: Any) -> None:
        prepare = contextlib.contextmanager(steps)
        for kind in inputs:
            OPERATIONS[f"{name}, {kind}"] = lambda kind=kind: prepare(INPUTS[kind]())  # type: ignore[misc]
        if not inputs:
            OPERATIONS[name] = prepare

    return register


def same(value: Any) -> Any:
    return value


def check(got: Any, sent: Any) -> None:
    assert len(got) == len(sent) and got[-1] == sent[-1]


def check_all(results: Any, sent: Any) -> None:
    assert [check(got, sent) for got in results] == [None] * BATCH  # type: ignore[func-returns-value]


@contextlib.contextmanager
def peer(step: Callable[[], object]) -> Iterator[None]:
    """A child that repeats a step."""

    def repeat() -> None:
        while True:
            step()

    (child := FORK.Process(target=repeat)).start()
    yield
    child.kill()
    child.join()


def run_child(method: str, sent: Any) -> Timed:
    def start_and_join() -> None:
        context: Any = multiprocessing.get_context(method)
        (child := context.Process(target=len, args=(sent,))).start()
        child.join()
        assert child.exitcode == 0

    yield start_and_join


def making(make: Callable[[], object]) -> Timed:
    yield make


for _method in ("fork", "spawn", "forkserver"):
    operation(f"Process by {_method}", SMALL_AND_LARGE[: 1 if _method == "fork" else 2])(
        functools.partial(run_child, _method)
    )
for _name, *_args in [
    *(["Pipe"], ["Queue"], ["SimpleQueue"], ["JoinableQueue"], ["Lock"], ["RLock"], ["Semaphore"]),
    *(["BoundedSemaphore"], ["Event"], ["Condition"], ["Barrier", 2], ["Value", "i"]),
    *(["RawValue", "i"], ["Array", "d", 8], ["RawArray", "d", 1 << 18]),
]:
    operation(f"make {_name}")(
        functools.partial(making, lambda name=_name, args=_args: getattr(FORK, name)(*args))  # type: ignore[misc]
    )


def round_trip(send: Any, receive: Any, far_receive: Any, far_send: Any, sent: Any) -> Timed:
    with peer(lambda: far_send(far_receive())):
        yield lambda: (send(sent), check(receive(), sent))  # type: ignore[func-returns-value]


@operation("Pipe send and recv", INPUTS)
def _(sent: Any) -> Timed:
    here, there = FORK.Pipe()
    return round_trip(here.send, here.recv, there.recv, there.send, sent)


@operation("Pipe send_bytes and recv_bytes", SMALL_AND_LARGE)
def _(sent: Any) -> Timed:
    (here, there), data = FORK.Pipe(), np.array(sent).tobytes()
    return round_trip(here.send_bytes, here.recv_bytes, there.recv_bytes, there.send_bytes, data)


@operation("Pipe recv_bytes_into")
def _() -> Timed:
    (here, there), room = FORK.Pipe(), bytearray(64)
    yield lambda: (there.send_bytes(b"x" * 64), here.recv_bytes_into(room))


@operation("Pipe poll")
def _() -> Timed:
    ends = FORK.Pipe()
    yield ends[0].poll


@operation("Pipe poll with a timeout")
def _() -> Timed:
    here, there = FORK.Pipe()
    there.send(None)
    yield lambda: here.poll(1)


@operation("connection.wait")
def _() -> Timed:
    ends = [end for _ in range(4) for end in FORK.Pipe()]
    ends[0].send(None)
    yield lambda: connection.wait(ends)


@operation("Listener and Client", SMALL_AND_LARGE)
def _(sent: Any) -> Timed:
    def serve() -> None:
        with listener.accept() as end:
            end.send(end.recv())

    def ask() -> None:
        with connection.Client(listener.address, authkey=b"key") as end:
            end.send(sent)
            check(end.recv(), sent)

    with connection.Listener(authkey=b"key") as listener, peer(serve):
        yield ask


def queue_round_trip(name: str, sent: Any) -> Timed:
    there, back = getattr(FORK, name)(), getattr(FORK, name)()
    return round_trip(there.put, back.get, there.get, back.put, sent)


operation("Queue put and get", INPUTS)(functools.partial(queue_round_trip, "Queue"))
operation("SimpleQueue put and get", INPUTS)(functools.partial(queue_round_trip, "SimpleQueue"))


@operation("JoinableQueue put and join", SMALL_AND_LARGE)
def _(sent: Any) -> Timed:
    work = FORK.JoinableQueue(4)
    with peer(lambda: (check(work.get(), sent), work.task_done())):  # type: ignore[func-returns-value]
        yield lambda: ([work.put(sent) for _ in range(BATCH)], work.join())


@operation("Queue get_nowait, empty, full and qsize")
def _() -> Timed:
    def look() -> None:
        with contextlib.suppress(queue.Empty):
            idle.get_nowait()
        assert idle.empty() and not idle.full() and not idle.qsize()

    idle = FORK.Queue()
    yield look


def holding(name: str, has_rival: bool) -> Timed:
    def hold() -> None:
        with lock:
            pass

    lock = getattr(FORK, name)()
    with peer(hold) if has_rival else contextlib.nullcontext():
        yield hold


for _name in ("Lock", "RLock", "Semaphore", "Condition"):
    operation(f"{_name} acquire and release")(functools.partial(holding, _name, False))
operation("Lock with a rival")(functools.partial(holding, "Lock", True))


@operation("Semaphore there and back")
def _() -> Timed:
    there, back = FORK.Semaphore(0), FORK.Semaphore(0)
    with peer(lambda: (there.acquire(), back.release())):
        yield lambda: (there.release(), back.acquire())


@operation("Event there and back")
def _() -> Timed:
    there, back = FORK.Event(), FORK.Event()
    with peer(lambda: (there.wait(), there.clear(), back.set())):
        yield lambda: (there.set(), back.wait(), back.clear())


@operation("Event is_set")
def _() -> Timed:
    yield FORK.Event().is_set


@operation("Condition wait and notify")
def _() -> Timed:
    def take_turn(mine: int) -> None:
        with condition:
            condition.wait_for(lambda: turn.value == mine)
            turn.value = 1 - mine
            condition.notify()

    condition, turn = FORK.Condition(), FORK.RawValue("i")
    with peer(lambda: take_turn(1)):
        yield lambda: take_turn(0)


@operation("Barrier wait")
def _() -> Timed:
    barrier = FORK.Barrier(2)
    with peer(barrier.wait):
        yield barrier.wait


@operation("Value and Array access")
def _() -> Timed:
    def change() -> None:
        with value.get_lock():
            value.value += 1
        array[0] = array[1]

    value, array = FORK.Value("q"), FORK.Array("d", 8)
    yield change


@operation("make SharedMemory")
def _() -> Timed:
    yield lambda: shared_memory.SharedMemory(create=True, size=4096).unlink()


@operation("make Manager")
def _() -> Timed:
    yield lambda: FORK.Manager().shutdown()


@operation("Manager dict", INPUTS)
def _(sent: Any) -> Timed:
    with FORK.Manager() as manager:
        shared = manager.dict()
        yield lambda: (shared.__setitem__(0, sent), check(shared[0], sent))  # type: ignore[func-returns-value]


def with_pool(name: str, inputs: Any, call: Any, make: Any = None) -> None:
    @operation(name, inputs)
    def _(sent: Any) -> Timed:
        with (make or FORK.Pool)(WORKERS) as pool:
            yield lambda: call(pool, sent)


def with_executor(name: str, inputs: Any, call: Any) -> None:
    with_pool(f"executor {name}", inputs, call, lambda workers: ProcessPoolExecutor(workers, FORK))


def in_batches(name: str, results: Any, define: Any = with_pool, **more: Any) -> None:
    """`results` takes the pool and a list of items."""
    define(
        name, SMALL_AND_LARGE, lambda pool, it: check_all(results(pool, [it] * BATCH), it), **more
    )


def by_callbacks(submit: Any, items: list[Any]) -> list[Any]:
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for item in items:
        submit(item, results.put)
    return [results.get() for _ in items]


def from_threads(call: Any, items: list[Any]) -> list[Any]:
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(call, items))


def submit_all(executor: Any, items: list[Any]) -> list[Any]:
    return [executor.submit(same, item) for item in items]


async def from_a_loop(executor: Any, items: list[Any]) -> Any:
    run = asyncio.get_running_loop().run_in_executor
    return await asyncio.gather(*(run(executor, same, item) for item in items))


def cancel_most(executor: Any, sent: Any) -> None:
    futures = submit_all(executor, [sent] * 20 * BATCH)
    for future in [future for future in reversed(futures) if not future.cancel()]:
        check(future.result(), sent)


with_pool("Pool apply", INPUTS, lambda pool, it: check(pool.apply(same, [it]), it))
in_batches("Pool map", lambda pool, items: pool.map(same, items))
in_batches("Pool map of a partial", lambda pool, items: pool.map(functools.partial(same), items))
in_batches("Pool starmap", lambda pool, items: pool.starmap(same, zip(items)))
in_batches("Pool imap", lambda pool, items: pool.imap(same, items))
in_batches("Pool imap_unordered", lambda pool, items: pool.imap_unordered(same, iter(items)))
in_batches(
    "Pool apply_async",
    lambda pool, items: [it.get() for it in [pool.apply_async(same, [it]) for it in items]],
)
in_batches(
    "Pool callbacks",
    lambda pool, items: by_callbacks(lambda it, to: pool.apply_async(same, [it], {}, to), items),
)
in_batches(
    "Pool from four threads",
    lambda pool, items: from_threads(lambda it: pool.apply(same, [it]), items),
)
for _name, _make in {
    "with maxtasksperchild": lambda workers: FORK.Pool(workers, maxtasksperchild=2),
    "from its class": lambda workers: multiprocessing.pool.Pool(workers, context=FORK),
    "of threads": multiprocessing.pool.ThreadPool,
}.items():
    in_batches(f"Pool {_name}", lambda pool, items: pool.map(same, items, 1), make=_make)
with_executor("submit", INPUTS, lambda pool, it: check(pool.submit(same, it).result(), it))
with_executor("cancel", ["small"], cancel_most)
for _name, _results in {
    "map": lambda pool, items: pool.map(same, items),
    "as_completed": lambda pool, items: (
        it.result() for it in concurrent.futures.as_completed(submit_all(pool, items))
    ),
    "wait": lambda pool, items: (
        it.result() for it in concurrent.futures.wait(submit_all(pool, items)).done
    ),
    "callbacks": lambda pool, items: (
        future.result()
        for future in by_callbacks(
            lambda it, to: pool.submit(same, it).add_done_callback(to), items
        )
    ),
    "from a loop": lambda pool, items: asyncio.run(from_a_loop(pool, items)),
    "from four threads": lambda pool, items: from_threads(
        lambda it: pool.submit(same, it).result(), items
    ),
}.items():
    in_batches(_name, _results, with_executor)


def short_lived(make: Any, closes: bool = False) -> Timed:
    def use() -> None:
        with make(WORKERS) as pool:
            assert list(pool.map(abs, range(8))) == [*range(8)]
            if closes:
                pool.close()
                pool.join()

    yield use


operation("make Pool and terminate")(lambda: short_lived(lambda workers: FORK.Pool(workers)))
operation("make Pool, close and join")(lambda: short_lived(lambda it: FORK.Pool(it), True))
operation("make ThreadPool")(lambda: short_lived(multiprocessing.pool.ThreadPool))
operation("make executor")(lambda: short_lived(lambda it: ProcessPoolExecutor(it, FORK)))


def repeat_for(call: Callable[[], object], seconds: float) -> float:
    """The seconds that each call has taken."""
    began, count = time.perf_counter(), 0
    while (taken := time.perf_counter() - began) < seconds or count < 2:
        # The clock costs as much as the quickest of them.
        for _ in range(more := 1 + count // 8):
            call()
        count += more
    return taken / count


def seconds_each(name: str, seconds: float) -> float:
    """Once every worker has run and has touched its memory. Starting is an operation of its own."""
    with OPERATIONS[name]() as call:
        repeat_for(call, seconds)
        return repeat_for(call, seconds)


def compare(names: list[str], rounds: int, seconds: float) -> None:
    """Both programs live throughout, and are asked in turn."""
    command = [__file__, "--serve", f"--seconds={seconds}"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        sides: list[Any] = [
            stack.enter_context(subprocess.Popen([sys.executable, *launcher, *command], **pipes))
            for launcher in ([], ["-m", "tensorhop", "run"])
        ]

        def ask(side: Any, name: str) -> float:
            print(name, file=side.stdin, flush=True)
            return float(side.stdout.readline())

        def measure(name: str, rounds: int) -> tuple[float, str, float, float]:
            times = [[ask(side, name) for side in sides] for _ in range(rounds)]
            return statistics.median_low((plain / ours, name, plain, ours) for plain, ours in times)

        rows = [measure(name, rounds) for name in names]
        rows = [row if row[0] > CLEARLY_FASTER else measure(row[1], CLOSE_ROUNDS) for row in rows]
    print("| Operation | plain, µs | `run`, µs | ratio |\n|---|--:|--:|--:|")
    for ratio, name, plain, ours in sorted(rows):
        print(f"| {name} | {1e6 * plain:,.1f} | {1e6 * ours:,.1f} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument(
        "words", nargs="*", help="time the operations whose names have one of these"
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each side and round")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        for line in iter(sys.stdin.readline, ""):
            print(seconds_each(line.strip(), options.seconds), flush=True)
    elif names := [it for it in OPERATIONS if any(word in it for word in options.words or [""])]:
        compare(names, options.rounds, options.seconds)
    else:
        parser.error(f"no operation has such a name: choose among {', '.join(OPERATIONS)}")


if __name__ == "__main__":
    main()
