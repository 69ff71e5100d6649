"""Messages far larger than `ulimit -f`, on every transport. And the same where no heap can be."""

import importlib
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

LARGE = 8 << 20


def limit():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))


def answer(data, queue, simple, end, value, is_limited):
    if not is_limited:
        limit()
    with value.get_lock():
        value.value = len(data)
    queue.put(data)
    simple.put(data)
    end.send(data)


def carry(module, method, when):
    if when == "first":
        limit()
    elif when == "without_locks":
        from support import seccomp

        seccomp.impose(seccomp.NO_OFD_LOCKS)
    context, data = importlib.import_module(module).get_context(method), bytes(LARGE)
    queue, simple, (here, there) = context.Queue(), context.SimpleQueue(), context.Pipe()
    value = context.Value("q")
    child = context.Process(
        target=answer, args=(data, queue, simple, there, value, when != "in-workers")
    )
    child.start()
    assert queue.get() == simple.get() == here.recv() == data and value.value == LARGE
    child.join()
    with context.Pool(1, limit) as pool:
        assert pool.apply(bytes, (data,)) == data
    with ProcessPoolExecutor(1, context, limit) as executor:
        assert executor.submit(bytes, data).result() == data
    with context.Manager() as manager:
        assert manager.list([data])[0] == data


def has_a_heap():
    import multiprocessing

    from tensorhop import _native

    multiprocessing.Queue()
    return _native.has_heap()


def follow_the_parent():
    """A child that could have a heap does without, as its parent must."""
    import multiprocessing

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    lift = resource.setrlimit, (resource.RLIMIT_FSIZE, before)
    with multiprocessing.get_context("spawn").Pool(1, *lift) as pool:
        assert not pool.apply(has_a_heap)


def share_tensors():
    import torch
    import torch.multiprocessing as mp

    limit()
    tensor = torch.zeros(4).share_memory_()
    with mp.Pool(1) as pool:
        pool.apply(torch.Tensor.fill_, (tensor, 1))
    loader = torch.utils.data.DataLoader(range(4), 4, num_workers=1)
    assert tensor.tolist() == [1] * 4 and next(iter(loader)).tolist() == [0, 1, 2, 3]


if __name__ == "__main__":
    carry(*sys.argv[1:]) if sys.argv[2:] else globals()[sys.argv[1]]()
