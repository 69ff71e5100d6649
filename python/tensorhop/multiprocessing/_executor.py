"""`ProcessPoolExecutor` on the engine. Importing this patches the standard class.

An executor is taken over at its first `submit`, if its context has made it one of tensorhop's
queues and the program has not changed how it starts workers. Its `_call_queue` is the engine from
then on. Making it and shutting it down remain the standard library's work.
"""

import contextlib
import functools
import itertools
import os
import select
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import _base, process
from typing import Any

from .. import _native
from .._channels.service import futures
from .._errors import OutOfMemoryError
from .._native import ParentPipe
from .._patch.registry import EXECUTORS
from .._tracebacks import without_frames
from . import _standard_executor, queues
from ._tasks.engine import Engine, Outcome
from ._tasks.repeated import Repeated, is_worth_repeating
from ._tasks.service import Tasks, keeps_to_budget
from ._tasks.starting import start_all
from ._tasks.worker import Worker
from .synchronize import Event

_standard: Any = process
_STARTING = (
    *("_spawn_process", "_adjust_process_count", "_launch_processes"),
    "_start_executor_manager_thread",
)
_TERMINATED = (
    "A process in the process pool was terminated abruptly while the future was running or pending."
)


def _as_text(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _work(
    tasks: Tasks, ties: tuple[ParentPipe, Any], initializer: Any, initargs: Any, most: int | None
) -> None:
    pipe, has_retired = ties
    # Left alone, it would wait for ever once its parent is killed, and keep its tensors. Its loop
    # swallows every exception, and a forked one has its parent's handlers.
    pipe.follow(signal.SIGKILL)
    if initializer is not None:
        try:
            initializer(*initargs)
        except BaseException:  # noqa: BLE001 - the executor breaks when this worker ends
            _base.LOGGER.critical("Exception in initializer:", exc_info=True)
            return
    if Worker(tasks, keeps_to_budget(is_executor=True)).serve(_run_one, most):
        has_retired.set()


def _run_one(worker: Worker) -> None:
    function, args, kwargs = worker.request()
    try:
        worker.answer(_call(function, args, kwargs))
    except BaseException as error:
        if _native.is_interruption(error):
            raise
        worker.answer((False, _standard._ExceptionWithTraceback(error, error.__traceback__)))


def _call(function: Any, args: Any, kwargs: Any) -> Outcome:
    try:
        return True, function(*args, **kwargs)
    except BaseException as error:  # noqa: BLE001 - whoever waits for the task gets it
        return False, _standard._ExceptionWithTraceback(error, error.__traceback__)


class Future(futures.Future):
    """It is in its executor's `_pending_work_items` until it is done."""

    def __init__(self, engine: "Manager", work_id: int) -> None:
        super().__init__(engine)
        self._work_id = work_id

    def running(self) -> bool:
        if isinstance(engine := self._follower, Manager):
            engine.mark_running()
        return super().running()

    def _let_go(self) -> None:
        if isinstance(engine := self._follower, Manager):
            engine.jobs.pop(self._work_id, None)
        super()._let_go()


class _WorkIds:
    """For programs that count the tasks which the standard executor would not have queued yet."""

    def __init__(self, engine: "Manager") -> None:
        self.engine = weakref.ref(engine)

    def qsize(self) -> int:
        engine = self.engine()
        return engine.unstarted() - engine.qsize() if engine else 0

    def empty(self) -> bool:
        return not self.qsize()


class Manager(Engine):
    """Its jobs are the executor's `_pending_work_items`. It refers to the executor only weakly."""

    def __init__(self, tasks: Tasks, executor: Any) -> None:
        super().__init__(tasks, executor._pending_work_items, keeps_to_budget(is_executor=True))
        self._maxsize: int = executor._call_queue._maxsize
        tasks._limit_tasks_with_tensors(self._maxsize)
        self.processes, self.shutdown_lock = executor._processes, executor._shutdown_lock
        self.wakeup = executor._executor_manager_thread_wakeup
        self.executor = weakref.ref(executor, lambda _: self.wake())
        self.feeder = threading.Thread(target=self.feed, name="QueueFeederThread", daemon=True)
        # By its sentinel: each worker, and what it sets when it has done its share.
        self.workers: dict[int, tuple[Any, Event | None]] = {}
        self.recycles = bool(executor._max_tasks_per_child)
        # Once the executor is to break: why, as a traceback's text or as nothing.
        self.breakage: str | None = None
        # The standard executor takes a worker to be busy for each task that it could not send.
        self.unsent = 0
        self.poller.register(self.wakeup._reader.fileno(), select.POLLIN)

    def unstarted(self) -> int:
        return self.tasks._waiting() + len(self.backlog)

    def qsize(self) -> int:
        return min(self.unstarted(), self._maxsize)

    def full(self) -> bool:
        return self.qsize() == self._maxsize

    def join_thread(self) -> None:
        if self.feeder.is_alive():
            self.feeder.join()

    def start_workers(self, executor: Any, count: int = 1) -> None:
        def note(worker: Any, has_retired: Event | None) -> None:
            self.processes[worker.pid] = worker
            self.workers[sentinel := worker.sentinel] = worker, has_retired
            self.poller.register(sentinel, select.POLLIN)

        start_all([self._make_worker(executor) for _ in range(count)], note)
        self.wake()

    def _make_worker(self, executor: Any) -> tuple[Any, Event | None]:
        most, pipe = executor._max_tasks_per_child, ParentPipe(may_share=True)
        ties = pipe, (has_retired := Event() if most else None)
        args = self.tasks, ties, executor._initializer, executor._initargs, most
        worker = executor._mp_context.Process(target=_work, args=args)
        pipe.hold_for(worker)
        return worker, has_retired

    def mark_running(self) -> None:
        """The standard executor calls the next few tasks running too, since it has queued them."""
        room = self._maxsize
        for item in list(itertools.islice(self.jobs.values(), 2 * room)):
            with (future := item.future)._lock:
                room -= not future._call or future._call.is_waiting()
                if room >= 0 and future._state is _base.PENDING:
                    future._state = _base.RUNNING

    def _send(self, call: _native.Pending, job: int, place: int, at_once: bool) -> None:
        if item := self.jobs.get(job):
            # It may have been cancelled while it was pickled.
            with (future := item.future)._lock:
                if not future._is_done():
                    super()._send(call, job, place, at_once)
                    future._call = call

    def _unsent(self, error: BaseException) -> BaseException:
        self.unsent += 1
        with contextlib.suppress(Exception):
            error.__cause__ = _standard._RemoteTraceback(f'\n"""\n{_as_text(error)}"""')
        return without_frames(error)

    def _deliver(self, receiver: Any, place: int, call: _native.Pending | Outcome) -> None:
        future = receiver.future
        # Its `cancel` may be between the call's end and the future's.
        with future._lock:
            if future.cancelled() or self.breakage is not None:
                return
        if not isinstance(call, tuple):
            if call.dead_pid is not None:
                self.breakage = ""
                return
            try:
                call = self.opener.open(call.result)
            except OutOfMemoryError as error:
                call = False, without_frames(error)
            except BaseException as error:  # noqa: BLE001 - every future gets it
                self.breakage = _as_text(error)
                return
        self.jobs.pop(future._work_id, None)
        future._set(*call)

    def _deliver_quietly(self, receiver: Any, place: int, outcome: Outcome) -> bool:
        return receiver.future._set_quietly(*outcome)  # type: ignore[no-any-return]

    def manage(self) -> None:
        """The manager thread's loop."""
        while self.breakage is None and (not self._is_shutting_down() or self.jobs):
            ready = self.follow_tasks()
            if not ready:
                self.mark_running()
            for fd in ready:
                if fd in self.workers:
                    self._bury(fd)
                elif fd != self.fileno():
                    self.wakeup.clear()
            if self.recycles:
                self._bury_retired()
        self._end()

    def _is_shutting_down(self) -> bool:
        """If it is, this also cancels what `shutdown` has asked to be cancelled."""
        executor = self.executor()
        if not (executor is None or executor._shutdown_thread or _standard._global_shutdown):
            return False
        self.watch("shutting down")
        if executor is not None:
            executor._shutdown_thread = True
            if executor._cancel_pending_futures:
                executor._cancel_pending_futures = False
                self.mark_running()
                for item in list(self.jobs.values()):
                    item.future.cancel()
        return True

    def _bury_retired(self) -> None:
        """What a worker has left running may keep its sentinel open."""
        for sentinel, (worker, has_retired) in list(self.workers.items()):
            if has_retired and has_retired.is_set() and worker.exitcode is not None:
                self._bury(sentinel)

    def _bury(self, sentinel: int) -> None:
        """Replace a worker that has done its share. Any other end breaks the executor."""
        worker, has_retired = self.workers.pop(sentinel)
        self.poller.unregister(sentinel)
        # Its last answer has come before its end.
        while not self.settle():
            time.sleep(0.001)
        if not (has_retired and has_retired.is_set()):
            self.breakage = self.breakage or ""
            return
        worker.join()
        is_wanted = not self._is_shutting_down() or self.jobs
        cause = ""
        with self.shutdown_lock:
            del self.processes[worker.pid]
            executor = self.executor()
            if is_wanted and executor and not getattr(executor, "_force_shutting_down", False):
                try:
                    return self.start_workers(executor)
                except Exception as error:  # noqa: BLE001 - it matters if no worker is left
                    cause = _as_text(error)
        if is_wanted and not self.processes:
            self.breakage = cause

    def _end(self) -> None:
        if self.breakage is not None:
            self._fail_all(self.breakage or _exit_codes(list(self.processes.values())))
            for worker in self.processes.values():
                worker.terminate()
        self.stop()
        self.join_thread()
        self.clear()
        with self.shutdown_lock:
            # Python's exit handler writes to it without the lock.
            if not _standard._global_shutdown:
                self.wakeup.close()
        for worker in self.processes.values():
            worker.join()
        # Its callback leads back here.
        del self.executor

    def _fail_all(self, cause: str) -> None:
        with self.shutdown_lock:
            if executor := self.executor():
                executor._broken = (
                    "A child process terminated abruptly, the process pool is not usable anymore"
                )
                executor._shutdown_thread = True
            del executor
        self.is_stopped = True
        for item in list(self.jobs.values()):
            error = _standard.BrokenProcessPool(_TERMINATED)
            if cause:
                error.__cause__ = _standard._RemoteTraceback(f"\n'''\n{cause}'''")
            item.future._set(False, error)
        self.announce()


def _exit_codes(workers: list[Any]) -> str:
    """What Python gives as the cause from 3.15 on."""
    if sys.version_info < (3, 15):
        return ""
    return "\n".join(
        f"Process {it.pid} terminated abruptly with exit code {it.exitcode}"
        for it in workers
        if it.exitcode
    )


def _may_take_over(executor: Any) -> bool:
    cls = _standard.ProcessPoolExecutor
    return (
        executor._executor_manager_thread is None
        and not executor._processes
        and all(getattr(type(executor), name) is getattr(cls, name) for name in _STARTING)
        and all(EXECUTORS.is_standard(f"{cls.__name__}.{name}") for name in _STARTING)
        and EXECUTORS.is_standard("_process_worker")
    )


def _engine_of(executor: Any) -> Manager | None:
    """None for one that stays as it is, or is closed. The caller has the executor's lock."""
    if executor._shutdown_thread or _standard._global_shutdown:
        return None
    if type(engine := executor._call_queue) is Manager:
        return engine
    if (type(engine), type(executor._result_queue)) != (_standard._SafeQueue, queues.SimpleQueue):
        return None
    if not _may_take_over(executor):
        _standard_executor.send_by_value(executor)
        return None
    # That queue was made with the executor, so under `--report` it knows the program's line.
    origin = executor._result_queue._figures().origin
    engine = Manager(Tasks(executor._mp_context, origin), executor)
    executor._call_queue, executor._work_ids = engine, _WorkIds(engine)
    return engine


def _start_workers(executor: Any, engine: Manager) -> None:
    """Start what one more task needs. Forks come before the first thread."""
    if executor._safe_to_dynamically_spawn_children:
        busy = len(engine.jobs) + engine.unsent
        if len(engine.processes) <= min(busy, executor._max_workers - 1):
            engine.start_workers(executor)
    elif executor._executor_manager_thread is None:
        engine.start_workers(executor, executor._max_workers - len(engine.processes))
    if executor._executor_manager_thread is not None:
        return
    # The program may have forked since an empty `map` made the engine.
    engine.pid = os.getpid()
    executor._executor_manager_thread = thread = threading.Thread(target=engine.manage)
    thread.start()
    _standard._threads_wakeups[thread] = engine.wakeup
    try:
        engine.feeder.start()
    except RuntimeError as error:
        engine.breakage = _as_text(error)
        engine.is_stopped = True
        engine.wake()


def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    future = None
    try:
        with self._shutdown_lock:
            if engine := _engine_of(self):
                _start_workers(self, engine)
                future = Future(engine, self._queue_count)
                self._queue_count += 1
                # It keeps the arguments until the task is done, which programs count on.
                engine.jobs[future._work_id] = _standard._WorkItem(future, fn, args, kwargs)
        if not (engine and future):
            # That also raises the errors of one that is closed.
            return EXECUTORS.original("ProcessPoolExecutor.submit")(self, fn, *args, **kwargs)
        if type(fn) is functools.partial and fn.func is _standard._process_chunk:
            (mapped,) = fn.args
            is_repeated = type(mapped) is _Mapped
            fn, args = (mapped.repeated, args) if is_repeated else (fn.func, (mapped, *args))
        engine.submit((future._work_id, 0, fn, args, kwargs))
        return future
    except BaseException:
        # As after Ctrl-C. The executor must not wait for a task that was never sent.
        if future:
            future._let_go()
        raise


class _Mapped:
    """Stands for a map's function on its way through the standard `map`, to `submit`."""

    def __init__(self, function: Any) -> None:
        self.repeated = Repeated(function, _standard._process_chunk)


def map_all(self: Any, fn: Any, *iterables: Any, **options: Any) -> Any:
    # Only our `submit` knows the stand-in. With a buffer, the program runs between two tasks.
    if getattr(self.submit, "__func__", None) is submit and options.get("buffersize") is None:
        with self._shutdown_lock:
            engine = _engine_of(self)
        if engine and is_worth_repeating(fn, engine.tasks._policy, *iterables):
            fn = _Mapped(fn)
    return EXECUTORS.original("ProcessPoolExecutor.map")(self, fn, *iterables, **options)


def spawn_process(self: Any) -> None:
    if type(self._call_queue) is Manager:
        self._call_queue.start_workers(self)
    else:
        EXECUTORS.original("ProcessPoolExecutor._spawn_process")(self)


def _patch(**ours: Any) -> None:
    paths = {f"ProcessPoolExecutor.{name}": function for name, function in ours.items()}
    if EXECUTORS.fits() and all(map(EXECUTORS.is_standard, paths)):
        EXECUTORS.apply({at: functools.wraps(EXECUTORS.original(at))(paths[at]) for at in paths})


_patch(submit=submit, map=map_all, _spawn_process=spawn_process)
