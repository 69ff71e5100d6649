"""The owner's end: sending tasks, and passing their outcomes on.

The standard library has a thread for each of the two, and so has this. But the caller's own thread
does the work wherever no program could tell:

- It sends a task if none is ahead of it, a pipe would have room, and pickling it runs none of the
  program's code, which might need a lock that the caller has.
- While it waits, it settles the tasks that end, in their order, unless a callback or another waiter
  counts on the thread, or a mode of PyTorch's would change what it unpickles.
"""

import collections
import itertools
import queue
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from ... import _forks, _native
from ..._channels.service.following import Follower, may_block
from ..._errors import OutOfMemoryError
from ..._on_drop import OnDrop
from ..._pickle.pickler import OwnCodeError, is_harmless
from ..._torch.modes import has_a_mode
from ..._tracebacks import without_frames
from .._parcels import Parcel
from .repeated import Repeated
from .service import RETRY_SECONDS, Opener, Tasks

# As the standard pool has them: a job, the task's place in that, a function, args and kwargs.
Task = tuple[int, int, Any, Any, Any]
# Whether it succeeded, and its result or its exception.
Outcome = tuple[bool, Any]

# A caller sends no more than this many of a map's tasks itself, since `map_async` must return.
_MOST_AT_ONCE = 256
_TRY_EVERY = 16
_GREENLET_SECONDS = 0.001


def _leave_to_thread(error: BaseException) -> bool:
    """False for what a signal has caused. Any other error comes again when a thread tries."""
    if _native.is_interruption(error):
        return False
    without_frames(error)
    return True


class Backlog(collections.deque[tuple[Iterable[Task], Callable[[int], None] | None]]):
    """What the feeder has yet to finish: series of tasks, each with what is to hear their number.

    Recipes such as `istarmap` put such pairs in a pool's `_taskqueue`, which this is.
    """

    def __init__(self) -> None:
        self.news: queue.SimpleQueue[None] = queue.SimpleQueue()

    def put(self, series: tuple[Iterable[Task], Callable[[int], None] | None]) -> None:
        self.append(series)
        self.news.put(None)

    def qsize(self) -> int:
        return len(self)

    def empty(self) -> bool:
        return not self


class Engine(Follower):
    """A subclass says what becomes of outcomes. Each call's tag is the call, its job and its place.

    A task that could not be sent has its outcome in the place of the call.
    """

    def __init__(self, tasks: Tasks, jobs: dict[int, Any], keeps_to_budget: bool) -> None:
        super().__init__()
        self.tasks, self.jobs, self.keeps_to_budget = tasks, jobs, keeps_to_budget
        self.backlog, self.opener = Backlog(), Opener()
        # Whether the thread sleeps with no timeout, since no task is under way.
        self.is_idle = False
        self.is_stopped = False
        # Whether the window had room after the last task.
        self.has_room = True
        # How many tasks in a row have had code of their own, or have been taken to.
        self.own_code_streak = 0

    def qsize(self) -> int:
        return self.tasks._waiting()

    def empty(self) -> bool:
        return not self.qsize()

    def close(self) -> None:
        """Programs tidy up the standard queues that this stands for. It ends with its owner."""

    cancel_join_thread = close

    def may_help(self) -> bool:
        return may_block() and not has_a_mode()

    def submit(self, task: Task) -> None:
        if self.backlog or not self._send_at_once(task):
            self.backlog.put(([task], None))

    def submit_all(self, tasks: Iterable[Task]) -> None:
        """For tasks whose iterator runs none of the program's code."""
        tasks = iter(tasks)
        for count, task in enumerate(tasks):
            if self.backlog or count == _MOST_AT_ONCE or not self._send_at_once(task):
                return self.backlog.put((itertools.chain([task], tasks), None))

    def _send_at_once(self, task: Task) -> bool:
        if type(task[2]) is Repeated:
            return False
        # A try that fails costs as much as pickling the task, so a streak has only a few.
        if self.own_code_streak > 1 and self.own_code_streak % _TRY_EVERY:
            self.own_code_streak += 1
            return False
        try:
            if call := self.tasks._prepare_task(task[2:], self, True):
                self._send(call, task[0], task[1], True)
                self.own_code_streak = 0
            return call is not None
        except OwnCodeError:
            self.own_code_streak += 1
            return False
        except BaseException as error:
            # None of the program's code has run, so an error of its own is from another thread.
            if not (is_harmless(type(error)) and _leave_to_thread(error)):
                raise
            return False

    def _send(self, call: _native.Pending, job: int, place: int, at_once: bool) -> None:
        self.has_room = self.tasks._send_task(call, self, (call, job, place), at_once)
        if self.is_idle:
            self.is_idle = False
            self.wake()

    def feed(self) -> None:
        """The feeder thread's loop."""
        while not self.is_stopped:
            if self.backlog:
                self._feed_series(*self.backlog[0])
                self.backlog.popleft()
            else:
                self.backlog.news.get()
                _forks.stay_in(self.pid)
        self.backlog.clear()

    def _feed_series(self, tasks: Iterable[Task], set_length: Callable[[int], None] | None) -> None:
        count = 0
        self._await_window()
        for task in tasks:
            if self.is_stopped:
                return
            count = task[1] + 1
            try:
                if task[0] in self.jobs:
                    self._send(self._prepare(task[2:], task[0]), task[0], task[1], False)
            except BaseException as error:  # noqa: BLE001 - whoever waits for the task gets it
                self.add_ended(((False, self._unsent(error)), task[0], task[1]))
            del task
            if not self.has_room:
                self._await_window()
        if set_length:
            set_length(count)
            self.announce()
            self.wake()

    def _await_window(self) -> None:
        while not self.tasks._await_window(None if may_block() else 0):
            time.sleep(_GREENLET_SECONDS)
            _forks.stay_in(self.pid)

    def _prepare(self, request: Any, job: int) -> Any:
        """Tasks that wait for a busy worker can fill the heap, but will make room."""
        function, args, _ = whole = request
        while True:
            _forks.stay_in(self.pid)
            others_wait = self.tasks._waiting()
            try:
                # Only once, since a pickle may hold copies of descriptors.
                if type(function) is Repeated and request is whole:
                    request = function.request(args, self.tasks._policy)
                return self.tasks._prepare_task(request, self, False)
            except OutOfMemoryError:
                if not others_wait:
                    if self.keeps_to_budget:
                        raise
                    whole = function.together(args) if type(function) is Repeated else whole
                    parcel = Parcel(whole)
                    # No worker comes for it if it is cancelled, or they are terminated.
                    OnDrop(self.jobs.get(job, self), parcel.discard)
                    return self.tasks._prepare_task(parcel, self, False)
                # One that can never fit is refused at once.
                time.sleep(RETRY_SECONDS)

    def follow_tasks(self) -> list[int]:
        """One round of the thread that takes the results. See `follow`."""
        self.is_idle = True
        self.is_idle = not (self.count() or self.watched) and self.is_idle
        return self.follow(None if self.is_idle else _native.WATCH_PERIOD)

    def _settle(self, tag: Any, by_waiter: bool) -> bool:
        call, job, place = tag
        if self.is_stopped or (receiver := self.jobs.get(job)) is None:
            return True
        if not by_waiter:
            try:
                self._deliver(receiver, place, call)
            except BaseException:  # noqa: BLE001 - a callback's error must not strand the others
                sys.excepthook(*sys.exc_info())
            return True
        try:
            if type(call) is tuple or not call.can_be_reopened():
                return False
            outcome = call.result()
        except BaseException as error:
            if not _leave_to_thread(error):
                raise
            return False
        return self._deliver_quietly(receiver, place, outcome)

    def stop(self) -> None:
        """End the threads' loops, and then the workers'. Whatever is left is never answered."""
        self.is_stopped = True
        self.backlog.news.put(None)
        self.wake()
        self.tasks._shutdown(True)

    def _unsent(self, error: BaseException) -> BaseException:
        """What a task fails with that raised `error` as it was sent. It must not keep the task."""
        raise NotImplementedError

    def _deliver(self, receiver: Any, place: int, call: _native.Pending | Outcome) -> None:
        """On the thread."""
        raise NotImplementedError

    def _deliver_quietly(self, receiver: Any, place: int, outcome: Outcome) -> bool:
        """On a waiter's thread, so it may be interrupted and then repeated. See `_settle`."""
        raise NotImplementedError
