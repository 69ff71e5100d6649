"""What a pool does with the outcomes of its tasks."""

import os
import signal
from multiprocessing import pool
from typing import Any

from ... import _native
from ..._errors import OutOfMemoryError, TensorhopError, WorkerDiedError
from ..._on_drop import OnDrop
from ..._tracebacks import add_note, with_frames_as_notes, without_frames
from ..._waiting import attempts
from .._parcels import SenderEndedError
from .._tasks.engine import Engine, Outcome
from .._tasks.service import Tasks, keeps_to_budget
from ._results import Job, LostResultError

# How long the error of a dead worker's task waits to learn the worker's exit status.
_STATUS_SECONDS = 2.0
_POLL_SECONDS = 0.001
_MOST_ENDINGS = 4096
_REMEDY = "The pool replaces it, so the task can be submitted again."


class Notifier:
    """Wakes the thread that watches the workers. A queue would need room on the heap."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        OnDrop(self, os.close, self.fd)

    def put(self, _nothing: None = None) -> None:
        os.eventfd_write(self.fd, 1)


class NoResults:
    """A pool's `_outqueue`, for programs that look at it or tidy it up. No result waits there."""

    def empty(self) -> bool:
        return True

    def close(self) -> None:
        pass


class PoolEngine(Engine):
    """It must not refer to the pool, whose threads keep it. Its jobs are the pool's `_cache`."""

    def __init__(self, tasks: Tasks) -> None:
        super().__init__(tasks, {}, keeps_to_budget(is_executor=False))
        self.notifier, self.is_closing = Notifier(), False
        # The exit codes of the latest workers, by pid.
        self.endings: dict[int, int] = {}

    def take_results(self) -> None:
        """The result thread's loop."""
        while not self.is_stopped:
            self.follow_tasks()
            if self.is_closing and not self.jobs:
                self.notifier.put()
        self.clear()

    def begin_closing(self) -> None:
        """Have the notifier say when the last job is done."""
        self.is_closing = True
        self.watch("closing")

    def note_ending(self, pid: int, exitcode: int) -> None:
        self.endings[pid] = exitcode
        if len(self.endings) > _MOST_ENDINGS:
            del self.endings[next(iter(self.endings))]

    def fail_waiting(self, text: str) -> None:
        for _, job, place in self.withdraw_all():
            self.add_ended((_lost(self.jobs.get(job), text), job, place))

    def _unsent(self, error: BaseException) -> BaseException:
        return with_frames_as_notes(error)

    def _deliver(self, receiver: Any, place: int, call: _native.Pending | Outcome) -> None:
        receiver._set(place, call if isinstance(call, tuple) else self._open(receiver, call))

    def _deliver_quietly(self, receiver: Any, place: int, outcome: Outcome) -> bool:
        # A recipe may have made one of the standard classes, which take locks.
        if is_ours := isinstance(receiver, Job):
            receiver._set(place, outcome)  # type: ignore[attr-defined]
        return is_ours

    def _open(self, receiver: Any, call: _native.Pending) -> Outcome:
        if (pid := call.dead_pid) is not None:
            any(pid in self.endings for _ in attempts(_STATUS_SECONDS, _POLL_SECONDS))
            how = describe_end(self.endings.get(pid))
            return _lost(receiver, f"the worker that had this task (pid {pid}) {how}. {_REMEDY}")
        try:
            return self.opener.open(call.result)  # type: ignore[no-any-return]
        except SenderEndedError:
            return _lost(receiver, f"a worker ended while it handed this result over. {_REMEDY}")
        except OutOfMemoryError as raised:
            return False, without_frames(raised)
        except Exception as raised:  # noqa: BLE001 - whoever waits for the task gets it
            error = raised
        # No signal handler runs on this thread, so the message did that itself.
        except BaseException as raised:  # noqa: BLE001
            error = TensorhopError(f"unpickling tried to end the program, with {raised!r}")
            error.__cause__ = raised
        add_note(error, "The pool raised this while it unpickled the task's result.")
        return False, with_frames_as_notes(error)


def describe_end(exitcode: int | None) -> str:
    if exitcode is None:
        return "has stopped working"
    if exitcode >= 0:
        return f"exited with code {exitcode}"
    number = -exitcode
    name = signal.Signals(number).name if number in set(signal.Signals) else "unnamed"
    hint = "; the kernel sends that when memory runs out" if number == signal.SIGKILL else ""
    return f"was killed by signal {number} ({name}){hint}"


def _lost(receiver: Any, text: str) -> Outcome:
    # An iterator would move on to its next item, which it never does after a timeout.
    is_result = isinstance(receiver, pool.ApplyResult)
    return False, (LostResultError if is_result else WorkerDiedError)(text)
