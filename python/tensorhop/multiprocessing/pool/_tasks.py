"""A pool's tasks as calls to a service, in the shape of the standard pool's queues."""

import collections
import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing import pool
from typing import Any

from ... import _native
from ..._errors import OutOfMemoryError, ShutDown, TensorhopError, WorkerDiedError
from ..._native import SendPolicy
from ..._on_drop import OnDrop
from ..._patch.registry import CONTEXTS
from ..._pickle import by_value, spawning, tickets
from ..._tracebacks import add_note, with_frames_as_notes, without_frames
from ..._waiting import attempts, is_readable
from .._overflow import Parcel
from .._parent_death import parent_has_ended

# Other messages wait meanwhile, so a run of errors is waited out for only this long in all.
_LONGEST_WAIT = 4.0
_RETRY_SECONDS = 0.05
# How long the error of a dead worker's task waits to learn the worker's exit status.
_STATUS_SECONDS = 2.0


class LostResultError(WorkerDiedError, multiprocessing.TimeoutError):
    """The standard pool never answers such a task, so programs skip it by catching a timeout."""


class Notifier:
    """Wakes the pool's thread that watches the workers. A queue would need room on the heap."""

    def __init__(self) -> None:
        self._reader = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        OnDrop(self, os.close, self._reader)

    def put(self, _nothing: None) -> None:
        os.eventfd_write(self._reader, 1)

    def empty(self) -> bool:
        return not is_readable(self._reader, 0)

    def get(self) -> None:
        os.eventfd_read(self._reader)


class Tasks(_native.Service):
    """The service, whose servers are the pool's workers."""

    def __init__(self, ctx: Any) -> None:
        pins = getattr(ctx, "_pin_memory", False)
        self._create(pin_memory=pins)
        policy = SendPolicy.DROP_IN_PINNED if pins else SendPolicy.DROP_IN
        self._send_as(policy, by_value.for_tasks(ctx))
        self._set_origin("a pool's tasks")

    def qsize(self) -> int:
        return self._waiting()

    def empty(self) -> bool:
        return not self.qsize()

    def __reduce__(self) -> tuple[Any, ...]:
        return spawning.reduce_channel(self)


class _Opener:
    """Waits out a transient error, such as a lack of GPU memory, to save the message."""

    def __init__(self) -> None:
        # The tries that are left for the current run of errors.
        self.retries: Iterator[None] | None = None

    def open(self, attempt: Callable[[], Any]) -> Any:
        while True:
            try:
                opened = attempt()
            except Exception as error:
                if not tickets.is_transient(error):
                    raise
                self.retries = self.retries or attempts(_LONGEST_WAIT, _RETRY_SECONDS)
                if next(self.retries, True):
                    raise
            else:
                self.retries = None
                return opened


class Caller:
    """The owner's end. Each call's tag is the call, and the job and place that name its task."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks, self.tracker, self.opener = tasks, tasks._tracker(), _Opener()
        # What `get` is to return next, or what gives that. None is the standard pool's sentinel.
        self.ready: collections.deque[Callable[[], Any] | None] = collections.deque()
        # The tasks whose workers have died, each with the pid, and when to stop waiting.
        self.orphans: list[tuple[Any, int, float]] = []
        # How the latest workers have ended, by pid.
        self.endings: dict[int, str] = {}
        # The pool's unfinished results and iterators, by job.
        self.jobs: dict[int, Any] = {}

    def send(self, task: Any) -> None:
        """Only the pool's task thread calls this. It sends None once no task is left."""
        with contextlib.suppress(ShutDown):
            if task is None:
                return self.tasks._shutdown(False)
            pending = self._begin_when_it_fits(task[2:])
            self.tracker.add(pending, (pending, task[:2]))

    def _begin_when_it_fits(self, task: Any) -> _native.Pending:
        """Tasks that wait for a busy worker can fill the heap, but will make room."""
        while True:
            others_wait = self.tasks.qsize()
            try:
                return self.tasks._begin(task, self.tracker, None)
            except OutOfMemoryError:
                if not others_wait:
                    if not CONTEXTS.is_applied:
                        raise
                    return self.tasks._begin(Parcel(task), self.tracker, None)
                # One that can never fit is refused at once.
                time.sleep(_RETRY_SECONDS)

    def empty(self) -> bool:
        return not self.ready

    def close(self) -> None:
        """Let go of the tasks and results that are left, since a pool's name may outlive it."""
        self.tracker.clear()
        self.orphans.clear()
        self.ready.clear()
        self.put(None)

    def put(self, _sentinel: None) -> None:
        self.ready.append(None)
        self.tracker.wake()

    def get(self) -> Any:
        """The next answer. Only the pool's result thread calls this."""
        while True:
            while not self.ready:
                self._wait()
            if (give := self.ready.popleft()) is None:
                return None
            if answer := give():
                return answer

    def _wait(self) -> None:
        # An idle pool need not look as often: a new task's worker is still seen dead in time.
        is_readable(self.tracker, _native.WATCH_PERIOD * (1 if self.tracker or self.orphans else 6))
        self.ready.extend(functools.partial(self._answer, *tag) for tag in self.tracker.ended())
        for orphan in self.orphans.copy():
            key, pid, deadline = orphan
            if pid in self.endings or time.monotonic() > deadline:
                self.orphans.remove(orphan)
                self._fail(
                    key,
                    f"the worker that had this task (pid {pid}) "
                    f"{self.endings.get(pid, 'has stopped working')}. "
                    "The pool replaces it, so the task can be submitted again.",
                )

    def _answer(self, pending: _native.Pending, key: Any) -> Any:
        try:
            delivery = pending.reply()
        except (OutOfMemoryError, ShutDown) as error:
            return *key, (False, without_frames(error))
        if delivery is None:
            return self.orphans.append(
                (key, pending.server_pid, time.monotonic() + _STATUS_SECONDS)
            )
        return *key, self._open(delivery)

    def _open(self, answer: _native.Delivery) -> Any:
        try:
            return self.opener.open(answer.open)
        except Exception as raised:  # noqa: BLE001 - whoever waits for the task gets it
            error = raised
        # No signal handler runs on this thread, so the message did that itself.
        except BaseException as raised:  # noqa: BLE001
            error = TensorhopError(f"unpickling tried to end the program, with {raised!r}")
            error.__cause__ = raised
        add_note(error, "The pool raised this while it unpickled the task's result.")
        return False, with_frames_as_notes(error)

    def _fail(self, key: Any, text: str) -> None:
        # An iterator would move on to its next item, which it never does after a timeout.
        is_result = isinstance(self.jobs.get(key[0]), pool.ApplyResult)
        error = LostResultError if is_result else WorkerDiedError
        self.ready.append(lambda: (*key, (False, error(text))))

    def note_ending(self, pid: int, how: str) -> None:
        """Only the thread that watches the workers calls this, and the next."""
        self.endings[pid] = how
        if len(self.endings) > 4096:
            del self.endings[next(iter(self.endings))]
        self.tracker.wake()

    def fail_waiting(self, text: str) -> None:
        for _, key in self.tracker.withdraw_all():
            self._fail(key, text)
        self.tracker.wake()


def _raise(error: Exception) -> None:
    try:
        raise error
    finally:
        # Its traceback has this frame, and so would keep the task's data until a collection.
        del error


class WorkerEnd:
    """A worker's end, as both of its queues. It sets `has_started` at its first `get`."""

    def __init__(self, tasks: Tasks, has_started: Any) -> None:
        self.tasks, self.has_started, self.opener = tasks, has_started, _Opener()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerEnd, (self.tasks, self.has_started)

    @functools.cached_property
    def server(self) -> _native.Server:
        self.has_started.set()
        return self.tasks._server(SendPolicy.DROP_IN)

    def get(self) -> Any:
        if not self.server.take():
            return None
        try:
            return None, None, *self.opener.open(self.server.open)
        except Exception as error:  # noqa: BLE001 - whoever waits for the task gets it
            add_note(error, "A worker of the pool raised this while it unpickled the task.")
            return None, None, _raise, (error,), {}

    def put(self, answer: tuple[Any, Any, Any]) -> None:
        parcel = None
        try:
            self.server.answer(0, answer[2])
        except OutOfMemoryError as error:
            # A program that was not written for tensorhop knows of no budget.
            unsent = Parcel(answer[2]) if CONTEXTS.is_applied else None
            # The standard worker would send the result's `repr`, which is no smaller.
            with contextlib.suppress(OutOfMemoryError):
                self.server.answer(0, unsent or (False, error))
                parcel = unsent
        self.server.deliver_and_wait()
        while parcel and not (parcel.is_fetched.wait(_RETRY_SECONDS) or parent_has_ended()):
            pass
