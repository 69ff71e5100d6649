"""A `SimpleQueue` fills the heap while its reader pauses."""

import pytest
import tensorhop
import tensorhop.multiprocessing as mp
from support import wait_until


def flood():
    for _ in range(30):
        jobs.put(bytes(3 << 20))


jobs = mp.SimpleQueue()
writer = mp.get_context("fork").Process(target=flood)
writer.start()
wait_until(lambda: jobs.qsize() >= 9, "a full heap")
writer.join(7)  # Longer than any other sender waits on a full heap.
assert writer.is_alive()
assert [len(jobs.get()) for _ in range(30)] == [3 << 20] * 30
with pytest.raises(tensorhop.OutOfMemoryError):
    jobs.put(bytes(40 << 20))
