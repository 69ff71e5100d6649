"""The standard pool, on a service, in which a dead worker fails its task instead of hanging."""

import gc
from multiprocessing import pool
from typing import Any

from .. import _standard
from ..context import _default_context
from ..queues import SimpleQueue  # noqa: F401 - PyTorch's module has this name too
from ._read_ahead import ReadAhead
from ._tasks import Caller, Notifier, Tasks
from ._workers import Workers

__all__ = ["Pool", "ThreadPool", "clean_worker"]
__getattr__ = _standard.fallback("multiprocessing.pool")

ThreadPool = pool.ThreadPool


def clean_worker(*args: Any, **kwargs: Any) -> None:
    """Run a pool's worker, then collect garbage: a child's exit would skip those destructors."""
    pool.worker(*args, **kwargs)  # type: ignore[attr-defined]
    gc.collect()


class Pool(pool.Pool):
    """`multiprocessing.pool.Pool`. The task of a worker that dies raises `WorkerDiedError`."""

    _cache: dict[int, Any]
    _ctx: Any
    _processes: int

    def __init__(
        self,
        processes: int | None = None,
        initializer: Any = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        # The destructor reads this, which the standard pool also sets before it can fail.
        self._state = pool.INIT
        if not (processes is None or hasattr(processes, "__index__")):
            raise TypeError(
                f"processes is {processes!r}: give a number of workers, or None for one a core"
            )
        context = context or _default_context.get_context()
        super().__init__(processes, initializer, initargs, maxtasksperchild, context)
        self._outqueue.jobs = self._cache

    @property
    def _change_notifier(self) -> Notifier:
        return self._notifier

    @_change_notifier.setter
    def _change_notifier(self, _standard_queue: object) -> None:
        """The standard pool's would need room on the heap, even to end the pool."""
        self._notifier = Notifier()

    def _setup_queues(self) -> None:
        self._inqueue = Tasks(self._ctx)
        self._outqueue = Caller(self._inqueue)
        self._quick_put, self._quick_get = ReadAhead(self._outqueue).put, self._outqueue.get
        self.Process = Workers(self._outqueue, self.Process).new  # type: ignore[method-assign]

    def _map_async(
        self,
        func: Any,
        iterable: Any,
        mapper: Any,
        chunksize: int | None = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        # The standard pool divides by its living workers, of which there may be none just now.
        if chunksize is None:
            self._check_running()  # type: ignore[attr-defined]
            iterable = iterable if hasattr(iterable, "__len__") else list(iterable)
            chunksize = -(-len(iterable) // (4 * self._processes))
        return super()._map_async(func, iterable, mapper, chunksize, *rest, **named)  # type: ignore[misc]

    def _get_sentinels(self) -> list[Any]:
        return [self._change_notifier._reader]

    @staticmethod
    def _help_stuff_finish(inqueue: Tasks, task_handler: Any, size: int) -> None:
        inqueue._shutdown(True)

    @classmethod
    def _terminate_pool(cls, taskqueue: Any, inqueue: Tasks, outqueue: Caller, *rest: Any) -> None:
        super()._terminate_pool(taskqueue, inqueue, outqueue, *rest)  # type: ignore[misc]
        outqueue.close()
