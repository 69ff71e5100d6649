"""Makes calls while an unrelated kernel runs, with a loan to close and a chunk to unpin."""

import queue as standard
import time

import pytest
import torch
import tensorhop
from support import DEADLINE, finish, wait_until
from support.gpu import LONG, warm_up

MIB = 1 << 20


def lend(orders, loans):
    for size in orders:
        loans.put(tensorhop.share(torch.ones(size, dtype=torch.uint8, device="cuda")))
        wait_until(lambda: tensorhop.stats() and not torch.cuda.memory_allocated())
        loans.put("returned")


def poll(seconds=0):
    with pytest.raises(standard.Empty):
        queue.get(timeout=seconds)


def drop_and_launch(size):
    orders.put(size)
    borrowed = loans.get(timeout=DEADLINE)
    assert borrowed[-1].item() == 1
    del borrowed
    poll()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10 * LONG)


if __name__ == "__main__":
    queue, orders, loans = (tensorhop.Queue() for _ in range(3))
    lender = tensorhop.get_context("fork").Process(target=lend, args=(orders, loans), daemon=True)
    lender.start()
    warm_up()
    side, values = torch.cuda.Stream(), torch.ones(1024, device="cuda")
    queue.put(values), queue.get(timeout=DEADLINE)

    tensorhop.empty(MIB, torch.uint8, pin_memory=True)
    drop_and_launch(16 * MIB)
    poll(), poll(3), tensorhop.stats()
    queue.put(values)
    assert queue.get(timeout=DEADLINE).min().item() == 1
    assert not side.query(), "a call waited for the device"
    side.synchronize()
    assert loans.get(timeout=DEADLINE) == "returned"

    # This one is too large to put off. While the janitor closes it, calls that queue no work go on.
    other = tensorhop.empty(MIB, torch.uint8, "cuda")
    drop_and_launch(512 * MIB)
    poll(3)
    del other
    began = time.monotonic()
    poll(), poll(0.01), tensorhop.stats(), queue.put(torch.ones(3))
    print(f"The calls took {time.monotonic() - began:.3f} s.")
    assert not side.query(), "a call waited for the device"
    assert loans.get(timeout=DEADLINE) == "returned"
    orders.shutdown()
    finish(lender)
