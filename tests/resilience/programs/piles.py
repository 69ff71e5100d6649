"""The programs of test_nothing_piles_up.py."""

import asyncio
import mmap
import multiprocessing
import os
import resource
import secrets
import select

import numpy as np
import tensorhop
import tensorhop.multiprocessing as mp
from support import DEADLINE, finish, kill, wait_until
from support.heap_probes import MIB, idle, started
from tensorhop._channels import aio


def open_files():
    return len(os.listdir("/proc/self/fd"))


def fork_again_and_again():
    kept, queue = [tensorhop.empty(4, "f4") for _ in range(10_000)], tensorhop.Queue()
    before = tensorhop.stats().table_bytes
    assert before > 64 * len(kept)
    for number in range(100):
        finish(started(queue.put, number))
    assert queue.get_many(100) == list(range(100))
    # The tables never shrink, so this is their peak. A hundred children's holds would be 32 MB.
    assert tensorhop.stats().table_bytes < before + 2 * MIB


def keep_only_the_labels():
    pairs = [(tensorhop.empty(20 << 10, "u1"), tensorhop.share(np.array([n]))) for n in range(4000)]
    labels = [label for _, label in pairs]
    assert tensorhop.stats().committed_bytes > 75 * MIB
    del pairs
    wait_until(lambda: tensorhop.stats().committed_bytes < 20 * MIB, "the return of the gaps")
    assert [label[0] for label in labels] == list(range(4000))


def await_many_queues():
    def answer(queues):
        for number, queue in enumerate(queues):
            queue.put(number)

    async def main():
        queues = [tensorhop.Queue() for _ in range(2000)]
        before = open_files()
        tasks = [asyncio.create_task(queue.get_async(DEADLINE)) for queue in queues]
        await asyncio.sleep(0)
        assert open_files() <= before + 2
        sender = started(answer, queues)
        assert await asyncio.gather(*tasks) == list(range(2000))
        finish(sender)

    # So that only a wake-up can end a wait.
    aio.LONGEST_SLEEP = 10 * DEADLINE
    asyncio.run(main())


def select_on_many_queues():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for _ in range(2):
        queues, poll = [mp.Queue() for _ in range(700)], select.poll()

        def put_in_some(queues, go):
            go.get(timeout=DEADLINE)
            for queue in queues[::7]:
                queue.put(None)

        # Started first, so that it has to fetch each descriptor.
        go = tensorhop.Queue()
        sender = started(put_in_some, queues, go)
        for queue in queues:
            poll.register(queue._reader.fileno(), select.POLLIN)
        go.put(None)
        finish(sender)
        assert {fd for fd, _ in poll.poll(0)} == {it._reader.fileno() for it in queues[::7]}


def send_from_a_heap_of_its_own(name, number):
    tensor = tensorhop.share(np.array([number]))
    tensorhop.Queue.open(name, DEADLINE).put(tensor)


def receive_from_many_families():
    name, fork = secrets.token_hex(8), multiprocessing.get_context("fork")
    # Before this process has a heap to hand down.
    senders = [fork.Process(target=send_from_a_heap_of_its_own, args=(name, n)) for n in range(30)]
    for sender in senders:
        sender.start()
    queue = tensorhop.Queue(name=name)
    finish(*senders)
    before = open_files()
    assert sorted(queue.get_nowait()[0] for _ in senders) == list(range(30))
    assert open_files() <= before + 3 * 9


def free_address_space():
    with open("/proc/self/statm") as statm:
        mapped = int(statm.read().split()[0]) * resource.getpagesize()
    return resource.getrlimit(resource.RLIMIT_AS)[0] - mapped


def limit_address_space(room):
    resource.setrlimit(resource.RLIMIT_AS, (1 << 46, 1 << 46))
    resource.setrlimit(resource.RLIMIT_AS, ((1 << 46) - free_address_space() + room,) * 2)


def fork_under_ulimit():
    limit_address_space(3000 * MIB)
    kept, go = [tensorhop.empty(4, "f4") for _ in range(20_000)], tensorhop.Queue()
    workers = [started(go.get, True, DEADLINE) for _ in range(40)]
    for _ in workers:
        go.put(kept[-1])
    finish(*workers)
    assert not tensorhop.stats().errors


def stream_beside_a_full_arena():
    limit_address_space(3000 * MIB)
    _kept, queue = [tensorhop.empty(MIB, "u1") for _ in range(60)], tensorhop.Queue()
    for _ in range(300):
        queue.put(np.ones(MIB, "u1"))
        queue.get()
    assert tensorhop.stats().committed_bytes < 70 * MIB


def keep_values_under_ulimit():
    limit_address_space(3000 * MIB)
    latest, queue, kept = tensorhop.Latest(), tensorhop.Queue(), []
    before = free_address_space()
    for number in range(200):
        latest.publish(np.full(100_000, number, "u1"))
        kept.append(latest.get()[1])
    assert free_address_space() > before - 200 * MIB
    assert [array[-1] for array in kept] == list(range(200))
    queue.put(np.ones(100 * MIB, "u1"))
    received = queue.get()
    # Too little is left to map its window a second time.
    _filler = mmap.mmap(-1, free_address_space() - 60 * MIB, mmap.MAP_PRIVATE, prot=0)
    finish(started(received[:10].fill, 7))
    assert received.max() == 1 and not tensorhop.stats().errors


def leave_receivers_idle():
    def take_some():
        for _ in range(8):
            queue.get(timeout=DEADLINE)
        os.write(done, b"y")
        idle()

    queue, (await_one, done), receivers = tensorhop.Queue(), os.pipe(), []
    for _ in range(12):
        for _ in range(8):
            queue.put(np.ones(15_000, "u1"))
        receivers.append(started(take_some))
        os.read(await_one, 1)
    for receiver in receivers:
        kill(receiver)
