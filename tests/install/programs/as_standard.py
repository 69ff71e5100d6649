"""Programs that print the same with and without `tensorhop run`."""

import functools
import os
import pickle
import random
import sys
import threading
import time
import types

HISTORY, COUNT, TOOLS = [], 0, types.ModuleType("tools")
TOOLS.seen, TOOLS.count = [], 0


def _record(x, *_others):
    HISTORY.append(x)


def _record_twice(x):
    return _record(x), _record(x)


def _count(x):
    global COUNT
    COUNT += 1


def _remember(x, seen=[]):  # noqa: B006
    seen.append(x)


def _import_and_record(x):
    from install.programs import as_standard

    as_standard.HISTORY.append(x)


@functools.cache
def _record_once(x):
    _record(x)


@functools.singledispatch
def _record_by_type(x):
    pass


_record_by_type.register(int, _record)


class _Widget:
    made = 0

    def __init__(self, x):
        type(self).made += 1


class _Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.calls = 0

    def __get__(self, instance, owner):
        return functools.partial(self, instance)

    def __call__(self, *args):
        self.calls += 1


@_Counted
def _counted(*args):
    pass


def _classes_with_descriptors():
    for wrap in (functools.singledispatchmethod, functools.partialmethod, _Counted):
        yield type("Method", (), {"note": wrap(_record), "__init__": lambda self, x: self.note(x)})
        yield type("Constructor", (), {"__init__": wrap(_record)})


class _Log:
    @classmethod
    def note(cls, x):
        cls.last = x


def _count_in_tools(x):
    TOOLS.count += 1


def _tasks_that_call_named_code():
    for named in (_record, _record_twice, _count, _remember, _import_and_record, _record_once):
        yield lambda x, named=named: named(x)
    yield from (lambda x: _Widget(x), lambda x: _Log.note(x), lambda x: _count_in_tools(x))
    yield from (lambda x: TOOLS.seen.append(x), lambda x: random.random())
    yield from (functools.partial(_record, lambda: None), lambda x: _record_by_type(x))
    for named in (_counted, *_classes_with_descriptors()):
        yield lambda x, named=named: named(x) and None


def _tasks():
    seen, count = [], 0

    def counting(x):
        nonlocal count
        count += 1

    class Recorder:
        def __call__(self, x):
            self.last = x

        def record(self, x):
            self.last = x

    class Totals:
        count, items = 0, []

    def totalling(x):
        Totals.count += 1

    def self_counting(x):
        self_counting.calls += 1

    @functools.wraps(_fill)
    def wrapper(x):
        HISTORY.append(x)

    self_counting.calls = 0
    yield from (totalling, self_counting, wrapper, lambda x: Totals.items.append(x))
    append, recorder = seen.append, Recorder()
    yield lambda x: seen.append(x)
    yield lambda x: append(x)
    yield lambda x, into=seen: into.append(x)
    yield lambda x: HISTORY.append(x)
    yield from (counting, recorder, recorder.record)
    yield from _tasks_that_call_named_code()


def tasks_with_side_effects_raise():
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    with multiprocessing.Pool(1) as pool, ProcessPoolExecutor(1) as executor:
        for task in _tasks():
            for run in (pool.map, executor.map):
                try:
                    list(run(task, [1]))
                except (AttributeError, pickle.PicklingError) as error:
                    print(type(error), str(error).partition(" at 0x")[0])
                    if "tensorhop" in sys.modules:
                        assert "tensorhop.get_context()" in "".join(error.__notes__)


class _Buffer:
    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return _Buffer, (pickle.PickleBuffer(self.data) if protocol >= 5 else self.data,)


class _Frames(list):
    def __reduce__(self):
        import numpy as np

        def frames(scratch):
            for level in range(6):
                scratch[:] = level
                yield from (scratch[:], None, None)

        return list, (), None, frames(np.empty(1 << 15))


def own_reductions_arrive_as_written():
    import multiprocessing

    queue = multiprocessing.Queue()
    queue.put([_Buffer(bytes(1 << 20)), _Buffer(bytearray(1 << 20))])
    print([type(each.data) for each in queue.get()])
    queue.put(_Frames())
    print([frame[-1] for frame in queue.get()[::3]])


def _fill(tensor):
    tensor.fill_(1)


def torch_reducers_can_be_removed_or_outranked():
    from multiprocessing.reduction import ForkingPickler

    import torch
    import torch.multiprocessing as mp

    tensor = torch.zeros(2)
    tensor.unloadable = _Unloadable()
    with mp.Pool(1) as pool:
        pool.apply(_fill, (tensor,))
        print(tensor)
        ForkingPickler.reducer_override = lambda *_: NotImplemented
        pool.apply(torch.Tensor.add_, (tensor, 1))
        print(tensor)
        del ForkingPickler.reducer_override
        for cls in torch._storage_classes:
            ForkingPickler._extra_reducers.pop(cls, None)
        pool.apply(_fill, (private := torch.zeros(2),))
        print(private, private.is_shared())


class _Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def _echo(queue, simple):
    simple.put(queue.get())


def messages_larger_than_the_budget():
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    os.environ["TENSORHOP_BUDGET"], data = "4MiB", bytes(8 << 20)
    queue, simple = multiprocessing.Queue(), multiprocessing.SimpleQueue()
    queue.put(data)
    queue.put("next")
    multiprocessing.Process(target=_echo, args=(queue, simple)).start()
    print(simple.get() == data, queue.get())
    (writer := multiprocessing.Process(target=queue.put, args=(data,))).start()
    writer.join(0.5)
    print(queue.get() == data)
    with ProcessPoolExecutor(1) as executor:
        print(executor.submit(bytes, data).result() == data)
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        print(pool.map(bytes, [data, data]) == [data, data])


def _put_all(queue, data):
    for number in range(20):
        queue.put((number, data))


def a_backlog_keeps_its_order_count_and_bound():
    import multiprocessing
    from queue import Full

    os.environ["TENSORHOP_BUDGET"], data = "8MiB", bytes(1 << 20)
    queue = multiprocessing.JoinableQueue(20)
    _put_all(queue, data)
    print(queue.qsize(), queue.full(), queue._unfinished_tasks._semlock._is_zero())
    try:
        queue.put(None, timeout=0.01)
    except Full:
        print("full")
    (joiner := threading.Thread(target=queue.join)).start()
    for _ in range(20):
        print(queue.get()[0], joiner.is_alive())
        queue.task_done()
    joiner.join()
    (writer := multiprocessing.Process(target=_put_all, args=(queue, data))).start()
    time.sleep(0.3)
    print([queue.get()[0] for _ in range(20)])
    writer.join()


def _put_and_tell(queue, data, has_put):
    _put_all(queue, data)
    has_put.set()


def others_count_a_backlog():
    import multiprocessing
    from queue import Full

    os.environ["TENSORHOP_BUDGET"], data = "8MiB", bytes(1 << 20)
    queue, has_put = multiprocessing.Queue(20), multiprocessing.Event()
    multiprocessing.Process(target=_put_and_tell, args=(queue, data, has_put)).start()
    has_put.wait()
    print(queue.qsize(), queue.full())
    try:
        queue.put_nowait(None)
    except Full:
        print("full")
    while size := queue.qsize():
        print(size, queue.get()[0])


def small_messages_fill_a_pipe():
    import multiprocessing

    queue = multiprocessing.SimpleQueue()
    for _ in range(6000):
        queue.put(None)
    print(sum(queue.get() is None for _ in range(6000)))


def _lose_the_library():
    sys.meta_path[:] = [finder for finder in sys.meta_path if "Path" not in repr(finder)]


def imports_fail_before_the_first_use():
    import multiprocessing.popen_fork
    import multiprocessing.queues
    import multiprocessing.synchronize

    _lose_the_library()
    (queue := multiprocessing.get_context("fork").Queue()).put(1)
    print(queue.get())


def imports_fail_after_the_first_use():
    import multiprocessing.pool
    import multiprocessing.popen_fork
    import multiprocessing.queues
    import multiprocessing.sharedctypes

    import numpy as np

    context = multiprocessing.get_context("fork")
    context.Lock()
    np.random.default_rng()
    _lose_the_library()
    with context.Pool(1) as pool:
        print(pool.apply(np.sum, (np.ones(1 << 18),)), context.RawValue("i", 1).value)


def own_modules_have_standard_names(folder):
    for name in ("random", "typing", "queue"):
        sys.modules.pop(name, None)
        with open(f"{folder}/{name}.py", "w") as file:
            file.write("MINE = True")
    sys.path.insert(0, folder)
    import multiprocessing

    child = multiprocessing.get_context("fork").Process(target=print, args=("child",))
    child.start()
    child.join()
    print([__import__(name).MINE for name in ("random", "typing", "queue")])
    assert "tensorhop" not in sys.modules or "tensorhop.multiprocessing.pool" in sys.modules


def _has_a_tracker(names):
    from multiprocessing import resource_tracker

    names.put(resource_tracker._resource_tracker._fd is not None)


def forks_have_the_resource_tracker_in_common():
    import multiprocessing

    names = multiprocessing.get_context("forkserver").Queue()
    multiprocessing.get_context("fork").Process(target=_has_a_tracker, args=(names,)).start()
    print(names.get())


def a_pool_that_lasts_until_the_end():
    import multiprocessing

    with multiprocessing.Pool(1) as sys.pool:
        print(sys.pool.apply(abs, (-1,)))


def many_queues_have_a_backlog(size, count):
    import multiprocessing

    os.environ["TENSORHOP_BUDGET"], data = "16MiB", bytes(size)
    queues = [multiprocessing.Queue() for _ in range(20)]
    for queue in queues:
        for number in range(count):
            queue.put((number, data))
    for queue in reversed(queues):
        assert [queue.get() for _ in range(count)] == [(number, data) for number in range(count)]


def a_child_is_joined_before_it_is_read_beside_backlogs():
    import multiprocessing

    os.environ["TENSORHOP_BUDGET"], data = "32MiB", bytes(1 << 16)
    context = multiprocessing.get_context("fork")
    queues = [context.Queue() for _ in range(20)]
    for queue in queues:
        queue.cancel_join_thread()
        for _ in range(40):
            queue.put_nowait(data)
    for items in ([bytes(60000)], [*range(500)]):
        queue = context.Queue()
        (child := context.Process(target=_put_each, args=(queue, items), daemon=True)).start()
        child.join(10)
        print(child.exitcode, [queue.get() for _ in items] == items)


def _put_each(queue, items):
    for item in items:
        queue.put(item)


def _square(x):
    return x * x


def _square_in_pools(context, pool):
    print(pool.map(_square, range(3), 1))
    with context.Pool(2) as later:
        print(later.map(_square, range(3)))


def pools_work_after_chroot(folder, is_first_use):
    import encodings.ascii  # noqa: F401
    import multiprocessing.pool
    import multiprocessing.popen_fork
    import multiprocessing.queues
    import multiprocessing.synchronize

    context = multiprocessing.get_context("fork")
    os.makedirs(f"{folder}/dev/shm", exist_ok=True)
    if is_first_use:
        if "tensorhop" in sys.modules:
            import tensorhop.multiprocessing  # noqa: F401
        os.chroot(folder)
    with context.Pool(2, maxtasksperchild=1) as pool:
        if not is_first_use:
            pool.map(_square, range(2), 1)
            os.chroot(folder)
        _square_in_pools(context, pool)
