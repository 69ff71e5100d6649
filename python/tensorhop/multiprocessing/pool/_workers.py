"""A pool's workers: their loop, and starting and replacing them."""

import _signal  # type: ignore[import-not-found]
import os
import select
import signal
import threading
import time
from multiprocessing import pool
from typing import Any

from ... import _forks
from ..._native import ParentPipe
from ..._tracebacks import add_note
from ..._waiting import LONGEST_SLEEP, is_readable
from .._tasks.service import Tasks
from .._tasks.starting import start_all
from .._tasks.worker import Worker
from ..synchronize import Event
from ._engine import PoolEngine, describe_end

_standard: Any = pool
# Waiting tasks fail once every worker has failed to start this many times in a row.
_MAX_FAILED_STARTS = 3
_ENDING_SECONDS = 0.00005
_LEAVING_SECONDS = 0.1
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


def _signal_all(processes: list[Any]) -> None:
    for process in processes:
        if process.exitcode is None:
            process.terminate()


class _Place:
    """One worker after another has it."""

    def __init__(self) -> None:
        self.process: Any = None
        self.has_started = Event()
        # How many in a row have ended without setting that, or could not be started at all.
        self.failures = 0


class Workers:
    """It must not refer to the pool, whose threads keep it."""

    def __init__(self, engine: PoolEngine, owner: Any) -> None:
        self.engine, self.processes = engine, owner._pool
        self.ctx, self.new_process = owner._ctx, owner.Process
        self.arguments = owner._initializer, owner._initargs, owner._maxtasksperchild
        # The places that have a worker, by its sentinel, and those that have none.
        self.taken: dict[int, _Place] = {}
        self.vacant: list[_Place] = []
        self.lock, self.poller = threading.RLock(), select.poll()
        self.poller.register(engine.notifier.fd, select.POLLIN)

    def start(self, count: int) -> None:
        """Have that many."""
        with self.lock:
            self.vacant += [_Place() for _ in range(len(self.processes) + len(self.vacant), count)]
            self._fill()

    def _fill(self) -> None:
        start_all([(self._make(place), place) for place in self.vacant], self._note)

    def _make(self, place: _Place) -> Any:
        pipe = ParentPipe(may_share=True)
        ties = pipe, place.has_started, self.engine.keeps_to_budget
        args = self.engine.tasks, ties, *self.arguments
        process = self.new_process(self.ctx, target=_work, args=args)
        process.name = process.name.replace("Process", "PoolWorker")
        process.daemon = True
        pipe.hold_for(process)
        return process

    def _note(self, process: Any, place: _Place) -> None:
        self.processes.append(process)
        self.engine.endings.pop(process.pid, None)
        self.vacant.remove(place)
        place.process, self.taken[process.sentinel] = process, place
        self.poller.register(process.sentinel, select.POLLIN)

    def terminate(self, busy: list[int]) -> None:
        """As in the standard pool, idle ones first get to exit, and so to flush their output."""
        places = [it for it in self.taken.values() if it.has_started.is_set()]
        idle = [it.process for it in places if it.process.pid not in busy]
        try:
            _signal_all([process for process in self.processes if process not in idle])
            self.engine.stop()
            deadline = time.monotonic() + _LEAVING_SECONDS
            for process in idle:
                is_readable(process.sentinel, max(deadline - time.monotonic(), 0))
        finally:
            _signal_all(idle)

    def watch(self) -> None:
        """The loop of the thread that replaces them, until the pool has ended."""
        thread: Any = threading.current_thread()
        engine = self.engine
        while True:
            # A start may have failed, and what a worker has left running may keep its sentinel.
            ready = dict(self.poller.poll(1000 * LONGEST_SLEEP))
            _forks.stay_in(engine.pid)
            if ready.pop(engine.notifier.fd, None):
                os.eventfd_read(engine.notifier.fd)
            if thread._state == pool.CLOSE:
                engine.begin_closing()
            if thread._state == pool.TERMINATE:
                return
            if thread._state == pool.CLOSE and not engine.jobs:
                return engine.stop()
            with self.lock:
                ended = [it for it in self.taken.items() if it[1].process.exitcode is not None]
                for sentinel, place in ended:
                    self._vacate(sentinel, place)
                self._replace()
            if ready and not ended:
                # A process closes its sentinel before it ends, and may need this core to get there.
                time.sleep(_ENDING_SECONDS)

    def _vacate(self, sentinel: int, place: _Place) -> None:
        self.poller.unregister(sentinel)
        self.vacant.append(self.taken.pop(sentinel))
        process, place.process = place.process, None
        self.processes[:] = [other for other in self.processes if other is not process]
        self.engine.note_ending(process.pid, process.exitcode)
        place.failures = 0 if place.has_started.is_set() else place.failures + 1
        place.has_started.clear()
        if place.failures:
            self._give_up_if_hopeless(
                f"the last one (pid {process.pid}) {describe_end(process.exitcode)}. Look on "
                "standard error for a failure of the initializer, or of importing the main module."
            )

    def _replace(self) -> None:
        try:
            self._fill()
        # The standard pool's thread would end with the error, and the pool would hang.
        except Exception as error:  # noqa: BLE001 - the waiting tasks get it, if it lasts
            for place in self.vacant:
                place.failures += 1
            self._give_up_if_hopeless(f"starting the last one raised {error!r}")

    def _give_up_if_hopeless(self, reason: str) -> None:
        places = *self.taken.values(), *self.vacant
        if all(it.failures >= _MAX_FAILED_STARTS and not it.has_started.is_set() for it in places):
            self.engine.fail_waiting(f"no worker of the pool can start: {reason}")
