"""A job in which each process waits for something else. It is started with `tensorhop run`."""

import asyncio
import contextlib
import multiprocessing as mp
import queue
import time

import tensorhop


def poll_for_ever(jobs):
    while True:
        with contextlib.suppress(queue.Empty):
            jobs.get(timeout=0.05)


def wait_for_notice(condition):
    with condition:
        condition.wait()


if __name__ == "__main__":
    lock, unfinished, pipes = mp.Lock(), mp.JoinableQueue(), [mp.Pipe() for _ in range(4)]
    lock.acquire()
    unfinished.put(1)
    fork, spawn = mp.get_context("fork"), mp.get_context("spawn")
    (ended := fork.Process(name="quits")).start()
    ended.join()
    is_running = mp.Event()
    ended = fork.Process(target=lambda: is_running.set() or time.sleep(100), name="[bold]dies\x1b")
    ended.start()
    is_running.wait()
    ended.kill()
    ended.join()
    tensorhop.stats()
    waits = {
        "lock": lock.acquire,
        "semaphore": mp.Semaphore(0).acquire,
        "event": mp.Event().wait,
        "barrier": mp.Barrier(2).wait,
        "condition": lambda: wait_for_notice(mp.Condition()),
        "join": unfinished.join,
        "recv": pipes[0][0].recv,
        "send": lambda: pipes[1][0].send(bytes(8 << 20)),
        "send bytes": lambda: pipes[3][0].send_bytes(bytes(8 << 20)),
        "select": lambda: mp.connection.wait(pipes[2]),
        "get_async": lambda: asyncio.run(tensorhop.Queue().get_async()),
    }
    children = [fork.Process(target=target, name=name) for name, target in waits.items()]
    children.append(spawn.Process(target=poll_for_ever, args=(mp.Queue(),), name="get"))
    for child in children:
        child.start()
    pool = fork.Pool(1)
    print(flush=True)
    children[0].join()
