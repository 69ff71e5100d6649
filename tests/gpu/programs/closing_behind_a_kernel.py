"""Makes calls while an unrelated kernel runs, with a loan to close and a chunk to unpin."""

import queue as standard
import time

import pytest
import torch
import tensorhop
from support import DEADLINE, wait_until
from support.gpu import LONG, warm_up
from support.heap_probes import MIB, started


def launch():
    """Starts a kernel of about five seconds, and returns the event of its end."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10 * LONG)
        return torch.cuda.current_stream().record_event()


def lend():
    for size in orders:
        loans.put(tensorhop.share(torch.ones(size, dtype=torch.uint8, device="cuda")))
        wait_until(lambda: tensorhop.stats() and not torch.cuda.memory_allocated())
        loans.put("returned")


def work_beside():
    warm_up()
    questions.get()
    kernel = launch()
    for _ in questions:
        answers.put(kernel.query())


def has_ended_beside():
    questions.put(None)
    return answers.get(timeout=DEADLINE)


def poll(seconds=0):
    with pytest.raises(standard.Empty):
        queue.get(timeout=seconds)


def borrow_and_drop(size):
    orders.put(size)
    assert loans.get(timeout=DEADLINE)[-1].item() == 1
    poll()
    # An older driver's thread has to pass the release's mark before the next kernel starts.
    time.sleep(0.02)


queue, orders, loans, questions, answers = (tensorhop.Queue() for _ in range(5))
started(lend), started(work_beside)
warm_up()
values = torch.ones(1024, device="cuda")
queue.put(values), queue.get(timeout=DEADLINE)

tensorhop.empty(MIB, torch.uint8, pin_memory=True)
borrow_and_drop(16 * MIB)
kernel = launch()
poll(), poll(3), tensorhop.stats()
queue.put(values)
assert queue.get(timeout=DEADLINE).min().item() == 1
assert not kernel.query(), "a call waited for the device"
kernel.synchronize()
assert loans.get(timeout=DEADLINE) == "returned"

# This one is too large to put off. While the janitor closes it, calls that queue no work go on.
other = tensorhop.empty(MIB, torch.uint8, "cuda")
borrow_and_drop(512 * MIB)
kernel = launch()
poll(3)
del other
poll(), poll(0.01), tensorhop.stats(), queue.put(torch.ones(3)), queue.get()
assert not kernel.query(), "a call waited for the device"
assert loans.get(timeout=DEADLINE) == "returned"

questions.put("launch")
assert not has_ended_beside()
borrow_and_drop(16 * MIB)
assert loans.get(timeout=DEADLINE) == "returned"
assert not has_ended_beside(), "another process's kernel kept a loan open"
