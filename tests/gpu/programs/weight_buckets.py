"""A bucket that its receiver has dropped and acknowledged is free after `ipc_collect`."""

import multiprocessing

import tensorhop.multiprocessing as mp
import torch
from support import finish

SIZES = [1 << 30, 1 << 30, 4 << 20, 512] * 2


def engine(inbox, answers):
    for _ in SIZES:
        bucket = inbox.get(timeout=60)
        last = int(bucket[-1])
        del bucket
        # It is still busy when the sender asks.
        torch.cuda._sleep(100_000_000)
        answers.send(last)
    answers.recv()


if __name__ == "__main__":
    spawn, (answers, theirs) = mp.get_context("spawn"), multiprocessing.Pipe()
    inbox = spawn.Queue()
    child = spawn.Process(target=engine, args=(inbox, theirs))
    child.start()
    for number, size in enumerate(SIZES):
        inbox.put(torch.full((size,), number, dtype=torch.uint8, device="cuda"))
        assert answers.recv() == number
        torch.cuda.ipc_collect() if number % 2 else torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() == 0, f"bucket {number} is still lent"
    answers.send(None)
    finish(child)
