"""A topic's CUDA tensors are snapshots in the order of their stream, for every subscriber."""

import multiprocessing

import tensorhop
import torch
from support import DEADLINE, finish, kill, wait_until
from support.gpu import LONG

MIB, COUNT = 1 << 20, 60


def read(topic, bound):
    kept = []
    for number, message in enumerate(topic.subscribe(**bound)):
        assert message["whole"].is_cuda and not message["host"].is_cuda
        assert all(tensor.eq(number).all() for tensor in message.values()), number
        if number % 20 == 0:
            kept.append(message["whole"])
    assert number == COUNT - 1 and [int(each.max()) for each in kept] == [0, 20, 40]


def take_one_and_idle(topic, told):
    with topic.subscribe(2) as messages:
        kept = messages.get()
        told.put(float(kept["whole"].sum()))
        multiprocessing.Event().wait()


if __name__ == "__main__":
    spawn, topic, told = multiprocessing.get_context("spawn"), tensorhop.Topic(), tensorhop.Queue()
    bounds = ({}, {"maxsize": 2}, {"maxbytes": 16 * MIB})
    readers = [spawn.Process(target=read, args=(topic, bound)) for bound in bounds]
    victim = spawn.Process(target=take_one_and_idle, args=(topic, told))
    for process in (*readers, victim):
        process.start()
    topic.wait_for_subscribers(4, DEADLINE)
    source = torch.zeros(MIB, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(COUNT):
            if number % 20 == 1:
                torch.cuda._sleep(LONG // 10)
            source.fill_(number)
            message = {"whole": source, "strided": source[::3], "host": torch.full((3,), number)}
            reached = topic.publish(message, DEADLINE)
            source.fill_(-1)
            if number == 2:
                assert reached == 4 and told.get(timeout=DEADLINE) == 0
                kill(victim)
    assert reached == 3
    topic.shutdown()
    finish(*readers)
    wait_until(lambda: not tensorhop.stats().heaps[0].device_pool_bytes, "an empty pool")
    assert tensorhop.stats().errors == ()
