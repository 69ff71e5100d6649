"""Starting a pool's workers, and saying how they have ended."""

import functools
import os
import signal
import time
from typing import Any, NamedTuple

from ..._on_drop import OnDrop
from .._parent_death import ParentPipe
from ..synchronize import Event
from ._tasks import Caller, WorkerEnd

# Waiting tasks fail once every worker has failed to start this many times in a row.
_MAX_FAILED_STARTS = 3
_PAUSE_SECONDS = 0.25
# Tells a worker that the pool's owner has ended. Programs count theirs up from SIGRTMIN.
_OWNER_ENDED = signal.SIGRTMAX - 1


def _work_for_owner(pipe: ParentPipe, work: Any, end: WorkerEnd, *args: Any) -> None:
    """The standard pool's workers end when their pipe does. A service has no such end."""
    signal.signal(_OWNER_ENDED, lambda *_: end.tasks._shutdown(True))
    signal.siginterrupt(_OWNER_ENDED, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_OWNER_ENDED])
    pipe.follow(_OWNER_ENDED)
    work(end, end, *args)


class _Worker(NamedTuple):
    process: Any
    has_started: Event | None
    # Of those that it replaces, in a row.
    failed_starts: int

    def is_starting(self) -> bool:
        return not (self.has_started and self.has_started.is_set())


def _describe_end(process: Any) -> str:
    if process.exitcode >= 0:
        return f"exited with code {process.exitcode}"
    number = -process.exitcode
    name = signal.Signals(number).name if number in set(signal.Signals) else "unnamed"
    hint = "; the kernel sends that when memory runs out" if number == signal.SIGKILL else ""
    return f"was killed by signal {number} ({name}){hint}"


class _NeverStarted:
    """Stands in for the `Popen` of a process whose `start` raised."""

    pid = None

    def __init__(self, error: Exception) -> None:
        self.reason = repr(error)

    def poll(self, *_: object) -> int:
        return 1

    wait = poll


def _tolerate_failed_start(process: Any, ready: int, failure: Exception | None) -> None:
    """Have a replacement that cannot start, as on a full heap, look as if it had ended at once.

    The standard pool's thread would end with the error, and the pool would hang. `ready` is a
    descriptor that is always readable, as an ended process's sentinel is. `failure` is
    what has gone wrong already, if anything has.
    """

    def start() -> None:
        del process.start
        try:
            if failure is not None:
                raise failure
            process.start()
        except Exception as error:  # noqa: BLE001 - the waiting tasks get it, if it lasts
            time.sleep(_PAUSE_SECONDS)
            process._popen, process._sentinel = _NeverStarted(error), ready

    process.start = start


def _explain_start(process: Any) -> str:
    if isinstance(process._popen, _NeverStarted):
        return f"starting the last one raised {process._popen.reason}"
    return (
        f"the last one (pid {process.pid}) {_describe_end(process)}. Look on standard error for a "
        "failure of the initializer, or of importing the main module."
    )


class Workers:
    """It must not refer to the pool, whose threads keep it."""

    def __init__(self, caller: Caller, new_process: Any) -> None:
        self.caller, self.new_process = caller, new_process
        self.workers: list[_Worker] = []
        # The failed starts of each dead worker that has not been replaced yet.
        self.vacancies: list[int] = []
        self.always_readable = os.eventfd(1)
        OnDrop(self, os.close, self.always_readable)

    def new(self, ctx: Any, *, target: Any, args: tuple[Any, ...]) -> Any:
        """The pool asks for one whenever a worker has ended, so now is when to look for those."""
        for worker in [worker for worker in self.workers if worker.process.exitcode is not None]:
            self.workers.remove(worker)
            self._note_end(worker)
        has_started = failure = None
        try:
            has_started, pipe = Event(), ParentPipe.for_child()
        except Exception as error:
            if not self.vacancies:
                raise
            process, failure = self.new_process(ctx, target=target, args=args), error
        else:
            end = WorkerEnd(self.caller.tasks, has_started)
            target = functools.partial(_work_for_owner, pipe, target)
            process = self.new_process(ctx, target=target, args=(end, *args[2:]))
            pipe.hold_for(process)
        if self.vacancies:
            _tolerate_failed_start(process, self.always_readable, failure)
        self.workers.append(
            _Worker(process, has_started, self.vacancies.pop() if self.vacancies else 0)
        )
        return process

    def _note_end(self, dead: _Worker) -> None:
        self.caller.note_ending(dead.process.pid, _describe_end(dead.process))
        self.vacancies.append(dead.failed_starts + 1 if dead.is_starting() else 0)
        failed_starts = [it.failed_starts if it.is_starting() else 0 for it in self.workers]
        if min(self.vacancies + failed_starts) >= _MAX_FAILED_STARTS:
            self.caller.fail_waiting(
                f"no worker of the pool can start: {_explain_start(dead.process)}"
            )
