"""A pool's workers: their loop, and starting and replacing them."""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
from multiprocessing import connection, pool
from typing import Any

from ..._tracebacks import add_note
from .._parent_death import ParentPipe
from .._tasks.service import Tasks
from .._tasks.starting import start_all
from .._tasks.worker import Worker
from ..synchronize import Event
from ._engine import PoolEngine

_standard: Any = pool
# Waiting tasks fail once every worker has failed to start this many times in a row.
_MAX_FAILED_STARTS = 3
_PAUSE_SECONDS = 0.25
# Tells a worker that the pool's owner has ended. Programs count theirs up from SIGRTMIN.
_OWNER_ENDED = signal.SIGRTMAX - 1


def _work(
    tasks: Tasks,
    ties: tuple[ParentPipe, Event, bool],
    initializer: Any,
    initargs: Any,
    most: int | None,
) -> None:
    pipe, has_started, keeps_to_budget = ties
    # The standard pool's workers end when their pipe does. A service has no such end.
    # `signal`'s own wrappers convert to enums, which costs a forked worker twenty page faults.
    _signal.signal(_OWNER_ENDED, lambda *_: tasks._shutdown(True))
    signal.siginterrupt(_OWNER_ENDED, False)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_OWNER_ENDED])
    pipe.follow(_OWNER_ENDED)
    if initializer is not None:
        initializer(*initargs)
    has_started.set()
    Worker(tasks, keeps_to_budget).serve(_run_one, most)


def _run_one(worker: Worker) -> None:
    function = None
    try:
        try:
            function, args, kwargs = worker.request()
        except Exception as error:
            add_note(error, "A worker of the pool raised this while it unpickled the task.")
            raise
        outcome = True, function(*args, **kwargs)
    except Exception as error:  # noqa: BLE001 - whoever waits for the task gets it
        # That helper only brings back what the owner's iterable has raised.
        is_remote = function is not _standard._helper_reraises_exception
        wrap = _standard.ExceptionWithTraceback
        outcome = False, wrap(error, error.__traceback__) if is_remote else error
    try:
        worker.answer(outcome)
    except Exception as error:  # noqa: BLE001
        worker.answer((False, _standard.MaybeEncodingError(error, outcome[1])))
    # An exception's traceback has this frame, and so would keep the task until a collection.
    del outcome


def _describe_end(process: Any) -> str:
    if process.exitcode >= 0:
        return f"exited with code {process.exitcode}"
    number = -process.exitcode
    name = signal.Signals(number).name if number in set(signal.Signals) else "unnamed"
    hint = "; the kernel sends that when memory runs out" if number == signal.SIGKILL else ""
    return f"was killed by signal {number} ({name}){hint}"


class Workers:
    """It must not refer to the pool, whose threads keep it."""

    def __init__(self, engine: PoolEngine, owner: Any) -> None:
        self.engine, self.processes = engine, owner._pool
        self.ctx, self.new_process = owner._ctx, owner.Process
        self.arguments = owner._initializer, owner._initargs, owner._maxtasksperchild
        # Each worker, what it sets once it has started, and how many have failed to in its place.
        self.starts: list[tuple[Any, Event, int]] = []
        # For each worker that is yet to be replaced, how many have failed to start in its place.
        self.vacancies: list[int] = []
        self.lock = threading.RLock()

    def start(self, count: int) -> None:
        """Have that many."""

        def note(process: Any, has_started: Event) -> None:
            self.processes.append(process)
            failures = self.vacancies.pop() if self.vacancies else 0
            self.starts.append((process, has_started, failures))

        with self.lock:
            start_all([self._make() for _ in range(count - len(self.processes))], note)

    def _make(self) -> tuple[Any, Event]:
        has_started, pipe = Event(), ParentPipe.for_child()
        ties = pipe, has_started, self.engine.keeps_to_budget
        args = self.engine.tasks, ties, *self.arguments
        process = self.new_process(self.ctx, target=_work, args=args)
        process.name = process.name.replace("Process", "PoolWorker")
        process.daemon = True
        pipe.hold_for(process)
        return process, has_started

    def watch(self) -> None:
        """The loop of the thread that replaces them, until the pool has ended."""
        thread: Any = threading.current_thread()
        engine = self.engine
        while True:
            sentinels = [process.sentinel for process, _, _ in self.starts]
            pause = _PAUSE_SECONDS if self.vacancies else None
            connection.wait([*sentinels, engine.notifier.fd], pause)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(engine.notifier.fd)
            if thread._state == pool.CLOSE:
                engine.begin_closing()
            if thread._state == pool.TERMINATE:
                return
            if thread._state == pool.CLOSE and not engine.jobs:
                return engine.stop()
            with self.lock:
                self._replace_ended()

    def _replace_ended(self) -> None:
        for start in [start for start in self.starts if start[0].exitcode is not None]:
            process, has_started, failures = start
            self.starts.remove(start)
            self.processes[:] = [other for other in self.processes if other is not process]
            self.engine.note_ending(process.pid, how := _describe_end(process))
            self.vacancies.append(0 if has_started.is_set() else failures + 1)
            self._give_up_if_hopeless(
                f"the last one (pid {process.pid}) {how}. Look on standard error for a failure of "
                "the initializer, or of importing the main module."
            )
        try:
            self.start(len(self.processes) + len(self.vacancies))
        # The standard pool's thread would end with the error, and the pool would hang.
        except Exception as error:  # noqa: BLE001 - the waiting tasks get it, if it lasts
            self.vacancies = [failures + 1 for failures in self.vacancies]
            self._give_up_if_hopeless(f"starting the last one raised {error!r}")

    def _give_up_if_hopeless(self, reason: str) -> None:
        starting = [0 if started.is_set() else failures for _, started, failures in self.starts]
        if min(self.vacancies + starting) >= _MAX_FAILED_STARTS:
            self.engine.fail_waiting(f"no worker of the pool can start: {reason}")
