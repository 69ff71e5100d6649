"""The standard pool, on a service, in which a dead worker fails its task instead of hanging."""

import gc
import operator
import os
import threading
from collections.abc import Callable, Iterable
from multiprocessing import pool, util
from typing import Any, ClassVar

from ..._patch.registry import POOLS
from .. import _standard
from .._tasks.repeated import Repeated, is_worth_repeating
from .._tasks.service import Tasks
from ..queues import SimpleQueue  # noqa: F401 - PyTorch's module has this name too
from . import _pipes, _results  # noqa: F401 - the first patches the standard class
from ._engine import NoResults, PoolEngine
from ._workers import Workers

__all__ = ["Pool", "ThreadPool", "clean_worker"]
__getattr__ = _standard.fallback("multiprocessing.pool")

ThreadPool = pool.ThreadPool
_cpu_count = getattr(os, "process_cpu_count", os.cpu_count)
# The standard module's classes, each with the methods that ours do not call.
_BYPASSED = {
    "Pool": (
        *("__init__", "apply_async", "imap", "imap_unordered", "_map_async", "_setup_queues"),
        *("_repopulate_pool", "_repopulate_pool_static", "_maintain_pool", "_join_exited_workers"),
        *("_handle_workers", "_handle_tasks", "_handle_results", "_wait_for_updates"),
        *("_get_sentinels", "_get_worker_sentinels", "_help_stuff_finish", "_terminate_pool"),
    ),
    "ApplyResult": ("__init__", "ready", "wait", "get", "_set"),
    "MapResult": ("__init__", "_set"),
    "IMapIterator": ("__init__", "next", "__next__", "_set", "_set_length"),
    "IMapUnorderedIterator": ("_set",),
}


def _replaced_part() -> str | None:
    """One that the program has replaced in the standard module, and that ours would not use."""
    methods = (f"{cls}.{name}" for cls, names in _BYPASSED.items() for name in names)
    return next((it for it in ("worker", *_BYPASSED, *methods) if not POOLS.is_standard(it)), None)


def clean_worker(*args: Any, **kwargs: Any) -> None:
    """Run a pool's worker, then collect garbage: a child's exit would skip those destructors."""
    pool.worker(*args, **kwargs)  # type: ignore[attr-defined]
    gc.collect()


def _check(processes: Any, initializer: Any, maxtasksperchild: Any) -> None:
    if not hasattr(processes, "__index__"):
        raise TypeError(
            f"processes is {processes!r}: give a number of workers, or None for one a core"
        )
    if processes < 1:
        raise ValueError("Number of processes must be at least 1")
    if maxtasksperchild is not None and not (
        isinstance(maxtasksperchild, int) and maxtasksperchild > 0
    ):
        raise ValueError("maxtasksperchild must be a positive int or None")
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")


def _run_chunk(mapper: Any, function: Any, chunk: Any) -> Any:
    return mapper((function, chunk))


def _start_thread(loop: Callable[[], None]) -> Any:
    thread: Any = threading.Thread(target=loop, daemon=True)
    thread._state = pool.RUN
    thread.start()
    return thread


def _terminate(workers: Workers, threads: list[Any]) -> None:
    try:
        if workers.engine.jobs:
            workers.engine.catch_up()
    finally:
        _stop(workers, threads)


def _stop(workers: Workers, threads: list[Any]) -> None:
    engine = workers.engine
    # First, since the result thread forgets the tasks once it has been stopped.
    busy = engine.busy_pids()
    engine.is_stopped = True
    for thread in threads:
        thread._state = pool.TERMINATE
    engine.notifier.put()
    # First the one that would replace the workers.
    if threads and threads[0] is not threading.current_thread():
        threads[0].join()
    workers.terminate(busy)
    for waited_for in (*threads, *workers.processes):
        if waited_for is not threading.current_thread():
            waited_for.join()


class Pool(pool.Pool):
    """`multiprocessing.pool.Pool`. The task of a worker that dies raises `WorkerDiedError`."""

    # `context.py` sets it, since that makes pools.
    _default_context: ClassVar[Any]
    _outqueue = NoResults()
    _check_running: Callable[[], None]
    _get_tasks: Callable[..., Any]
    _guarded_task_generation: Callable[..., Any]

    def __init__(
        self,
        processes: int | None = None,
        initializer: Any = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        # The destructor reads these.
        self._pool: list[Any] = []
        self._state = pool.INIT
        self._ctx = context or self._default_context.get_context()
        self._processes = (_cpu_count() or 1) if processes is None else processes
        _check(self._processes, initializer, maxtasksperchild)
        self._initializer, self._initargs = initializer, initargs
        self._maxtasksperchild = maxtasksperchild
        self._inqueue = engine = PoolEngine(Tasks(self._ctx, "a pool's tasks"))
        self._cache, self._taskqueue = engine.jobs, engine.backlog
        self._change_notifier, self._workers = engine.notifier, Workers(engine, self)
        threads: list[Any] = []
        try:
            self._repopulate_pool()
            threads += map(_start_thread, (self._workers.watch, engine.feed, engine.take_results))
        except Exception:
            _terminate(self._workers, threads)
            raise
        self._worker_handler, self._task_handler, self._result_handler = threads
        self._terminate = util.Finalize(self, _terminate, (self._workers, threads), exitpriority=15)
        self._state = pool.RUN

    def _repopulate_pool(self) -> None:
        self._workers.start(self._processes)
        self._change_notifier.put()

    def apply_async(
        self,
        func: Any,
        args: Any = (),
        kwds: Any = {},  # noqa: B006 - as the standard one has it
        callback: Any = None,
        error_callback: Any = None,
    ) -> Any:
        """Return the result of `func(*args, **kwds)`, to be waited for."""
        self._check_running()
        result = _results.ApplyResult(self, callback, error_callback)
        result._start(self._inqueue.submit, (result._job, 0, func, args, kwds))
        return result

    def _chunks(self, job: int, func: Any, iterable: Any, mapper: Any, chunksize: int) -> Any:
        batches = self._get_tasks(func, iterable, chunksize)
        if not is_worth_repeating(func, self._inqueue.tasks._policy, iterable):
            return self._guarded_task_generation(job, mapper, batches)
        chunks = map(operator.itemgetter(1), batches)
        return self._guarded_task_generation(job, Repeated(func, _run_chunk, mapper), chunks)

    def _map_async(
        self,
        func: Any,
        iterable: Any,
        mapper: Any,
        chunksize: int | None = None,
        callback: Any = None,
        error_callback: Any = None,
    ) -> Any:
        self._check_running()
        iterable = iterable if hasattr(iterable, "__len__") else list(iterable)
        # The standard pool divides by its living workers, of which there may be none just now.
        if chunksize is None:
            chunksize = -(-len(iterable) // (4 * self._processes))
        result = _results.MapResult(self, chunksize, len(iterable), callback, error_callback)
        if not result._number_left:
            return result
        tasks = self._chunks(result._job, func, iterable, mapper, chunksize)
        if type(iterable) in (list, tuple, range):
            result._start(self._inqueue.submit_all, tasks)
        else:
            result._start(self._taskqueue.put, (tasks, None))
        return result

    def _imap(self, cls: Any, func: Any, iterable: Iterable[Any], chunksize: int) -> Any:
        self._check_running()
        if chunksize < 1:
            raise ValueError(f"Chunksize must be 1+, not {chunksize!r}")
        result = cls(self)
        if chunksize != 1:
            tasks = self._chunks(result._job, func, iterable, pool.mapstar, chunksize)  # type: ignore[attr-defined]
        else:
            if is_worth_repeating(func, self._inqueue.tasks._policy, iterable):
                func = Repeated(func, operator.call)
            tasks = self._guarded_task_generation(result._job, func, iterable)
        result._start(self._taskqueue.put, (tasks, result._set_length))
        return result if chunksize == 1 else (item for chunk in result for item in chunk)

    def imap(self, func: Any, iterable: Iterable[Any], chunksize: Any = 1) -> Any:
        """Return an iterator over the results, in the order of the items."""
        return self._imap(_results.IMapIterator, func, iterable, chunksize)

    def imap_unordered(self, func: Any, iterable: Iterable[Any], chunksize: Any = 1) -> Any:
        """The same, in the order in which they come."""
        return self._imap(_results.IMapUnorderedIterator, func, iterable, chunksize)
