"""Contexts and processes."""

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context, process, resource_tracker
from multiprocessing import queues as standard_queues
from typing import Any, TypeVar

from .. import _imports, _journal, _native
from .._patch import own_pickling
from .._patch.standing_aside import heap_serves
from .._torch import forking
from .._torch.patches import PINNED
from . import _managers, _processes, _standard, connection, pool, queues, synchronize

__getattr__ = _standard.fallback("multiprocessing.context")

F = TypeVar("F", bound=Callable[..., Any])


def _sharedctypes() -> Any:
    """Some builds of Python have no ctypes."""
    return _imports.load("multiprocessing.sharedctypes")


def _share_tracker(ctx: Any) -> None:
    """Start the resource tracker where a standard semaphore would, so that forks have it in common.

    A worker that started its own would have its `SharedMemory` unlinked as it exits.
    """
    method = ctx.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method in ("spawn", "forkserver"):
        resource_tracker.ensure_running()


def _or_standard(pickles: bool = False, has_semaphore: bool = True) -> Callable[[F], F]:
    """Have a context's method give the standard library's object where ours would differ.

    That is so without a heap. And only the standard queues and pools call a pickler that the
    program has swapped in.
    """

    def decorate(ours: F) -> Any:
        standard = getattr(context.BaseContext, ours.__name__)

        @functools.wraps(ours)
        def make(self: Any, *args: Any, **kwargs: Any) -> Any:
            serves = heap_serves() and (not pickles or own_pickling.is_usual_in(standard_queues))
            if serves and has_semaphore:
                _share_tracker(self)
            return (ours if serves else standard)(self, *args, **kwargs)

        return make

    return decorate


class _Started(process.BaseProcess):
    __reduce_ex__ = _processes.reduce
    start = _processes.starting(lambda self: super().start(), {})
    join = _processes.joining(lambda self, timeout: super().join(timeout))


class Process(_Started, context.Process):
    """A process that starts by the program's default method."""


class ForkProcess(_Started, context.ForkProcess):
    pass


class SpawnProcess(_Started, context.SpawnProcess):
    pass


class ForkServerProcess(_Started, context.ForkServerProcess):
    pass


class AutoProcess(_Started):
    """Forks while that is safe, and otherwise spawns."""

    _start_method = None

    @staticmethod
    def _Popen(process_obj: process.BaseProcess) -> Any:
        if not (_native.cuda_is_initialised() or forking.has_started_a_device()):
            return context.ForkProcess._Popen(process_obj)
        return context.SpawnProcess._Popen(process_obj)


class BaseContext(context.BaseContext):
    """The standard context, with queues, locks, values, pipes and pools that know the heap."""

    # After `install`, the methods that make those are also called on the standard contexts.
    Process: Any
    _name: str

    def __init__(self, pin_memory: bool = False) -> None:
        self._pin_memory = pin_memory
        if pin_memory:
            self.Process = self._pinning_process

    def _pinning_process(self, *args: Any, **kwargs: Any) -> Any:
        child = type(self).Process(*args, **kwargs)
        child._config[PINNED] = True
        return child

    @_or_standard(pickles=True)
    def Queue(self, maxsize: int = 0) -> queues.Queue:
        """Return a queue."""
        return queues.Queue(maxsize, ctx=self)

    @_or_standard(pickles=True)
    def JoinableQueue(self, maxsize: int = 0) -> queues.JoinableQueue:
        """Return a queue with `task_done` and `join`."""
        return queues.JoinableQueue(maxsize, ctx=self)

    @_or_standard(pickles=True)
    def SimpleQueue(self) -> queues.SimpleQueue:
        """Return a queue with no limit."""
        return queues.SimpleQueue(ctx=self)

    @_or_standard()
    def Event(self) -> synchronize.Event:
        """Return an event."""
        return synchronize.Event(ctx=self)

    # As in the standard library, `get_context` also settles the default start method.
    @_or_standard()
    def Lock(self) -> synchronize.Lock:
        """Return a lock, which passes on if its holder is killed."""
        return synchronize.Lock(ctx=self.get_context())

    @_or_standard()
    def RLock(self) -> synchronize.RLock:
        """Return a recursive lock, which passes on if its holder is killed."""
        return synchronize.RLock(ctx=self.get_context())

    @_or_standard()
    def Semaphore(self, value: int = 1) -> synchronize.Semaphore:
        """Return a semaphore."""
        return synchronize.Semaphore(value, ctx=self.get_context())

    @_or_standard()
    def BoundedSemaphore(self, value: int = 1) -> synchronize.BoundedSemaphore:
        """Return a semaphore that cannot rise above `value`."""
        return synchronize.BoundedSemaphore(value, ctx=self.get_context())

    @_or_standard()
    def Condition(self, lock: Any = None) -> synchronize.Condition:
        """Return a condition variable."""
        return synchronize.Condition(lock, ctx=self.get_context())

    @_or_standard()
    def Barrier(
        self,
        parties: int,
        action: Callable[..., object] | None = None,
        timeout: float | None = None,
    ) -> synchronize.Barrier:
        """Return a barrier, which breaks if a party dies while it waits."""
        return synchronize.Barrier(parties, action, timeout, ctx=self.get_context())

    @_or_standard(has_semaphore=False)
    def RawValue(self, typecode_or_type: Any, *args: Any) -> Any:
        """Return a ctypes object in shared memory."""
        return _sharedctypes().RawValue(typecode_or_type, *args)

    @_or_standard(has_semaphore=False)
    def RawArray(self, typecode_or_type: Any, size_or_initializer: Any) -> Any:
        """Return a ctypes array in shared memory."""
        return _sharedctypes().RawArray(typecode_or_type, size_or_initializer)

    @_or_standard()
    def Value(self, typecode_or_type: Any, *args: Any, lock: Any = True) -> Any:
        """Return a shared value with a lock."""
        return _sharedctypes().Value(typecode_or_type, *args, lock=lock, ctx=self.get_context())

    @_or_standard()
    def Array(self, typecode_or_type: Any, size_or_initializer: Any, *, lock: Any = True) -> Any:
        """Return a shared array with a lock."""
        ctx = self.get_context()
        return _sharedctypes().Array(typecode_or_type, size_or_initializer, lock=lock, ctx=ctx)

    @_or_standard(has_semaphore=False)
    def Pipe(self, duplex: bool = True) -> tuple[connection.Connection, connection.Connection]:
        """Return the two ends of a pipe."""
        return connection.pipe_for(self, duplex)

    @_or_standard(has_semaphore=False)
    def Manager(self) -> Any:
        """Return a manager that has been started."""
        return _managers.start(self.get_context())

    @_or_standard(pickles=True)
    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> Any:
        """Return a pool, in which a dead worker fails its task."""
        arguments = processes, initializer, initargs, maxtasksperchild
        if part := pool._replaced_part():
            if _journal.is_on:
                why = f"the program has replaced multiprocessing.pool.{part}"
                _imports.load("_report.asides").note_here("a standard pool", why)
            return context.BaseContext.Pool(self, *arguments)
        return pool.Pool(*arguments, self.get_context())

    def get_context(  # type: ignore[override]
        self, method: str | None = None, *, pin_memory: bool = False
    ) -> "BaseContext":
        """Return the context of a start method; see `tensorhop.get_context`."""
        if method is None and not pin_memory:
            return self
        method = self._name if method is None else method
        if not isinstance(method, str) or (method, False) not in _CONTEXTS:
            raise ValueError(
                f"cannot find context for {method!r}: give 'fork', 'spawn', 'forkserver' or 'auto'"
            )
        return _CONTEXTS[method, bool(pin_memory)]


class ForkContext(BaseContext, context.ForkContext):
    _name = "fork"
    Process = ForkProcess  # type: ignore[misc]


class SpawnContext(BaseContext, context.SpawnContext):
    _name = "spawn"
    Process = SpawnProcess  # type: ignore[misc]


class ForkServerContext(BaseContext, context.ForkServerContext):
    _name = "forkserver"
    Process = ForkServerProcess  # type: ignore[misc]


class AutoContext(BaseContext):
    # Any name but "fork" makes a standard lock with this context fit for both ways of starting.
    _name = "auto"
    Process = AutoProcess


class DefaultContext(BaseContext, context.DefaultContext):
    """Follows the standard library's start method, as `torch.multiprocessing` does."""

    Process = Process  # type: ignore[misc]

    def get_context(  # type: ignore[override]
        self, method: str | None = None, *, pin_memory: bool = False
    ) -> "BaseContext":
        method = multiprocessing.get_start_method() if method is None else method
        return super().get_context(method, pin_memory=pin_memory)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return multiprocessing.get_start_method(allow_none)

    def set_start_method(self, method: str | None, force: bool = False) -> None:
        multiprocessing.set_start_method(method, force)

    def get_all_start_methods(self) -> list[str]:
        return multiprocessing.get_all_start_methods()


_CONTEXTS = {
    (cls._name, pin_memory): cls(pin_memory)
    for cls in (ForkContext, SpawnContext, ForkServerContext, AutoContext)
    for pin_memory in (False, True)
}
_default_context = pool.Pool._default_context = DefaultContext()
