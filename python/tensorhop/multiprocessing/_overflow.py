"""What the drop-in's queues do with a message that the heap should not take now.

A standard `Queue` has no bound, but its backlog is references where ours is copies. So past a share
of the budget a writer waits for the reader, and if none comes, a feeder thread keeps references.
A message for which the heap has no room at all goes as a parcel.
"""

import collections
import contextlib
import os
import threading
import time
from multiprocessing import util
from queue import Full
from typing import Any

from .. import _forks, _native
from .._channels.queue import native_maxsize
from .._channels.service.following import may_block
from .._errors import OutOfMemoryError
from .._stats import stats
from .._waiting import LONGEST_SLEEP, attempts
from ._parcels import Parcel

# What a pipe holds, with room for the ways in which a message can be longer than its pickle.
PIPE_BYTES = 96 << 10
# How long a writer waits for the reader before it keeps references instead.
_READER_SECONDS = 0.1
# How long an exiting process waits for a reader, if that could only be one of its own threads.
_LAST_READER_SECONDS = 1.0
# How long `empty` waits for a feeder's next message. Its process may be stopped.
_FEEDER_SECONDS = 2.0
_POLL_SECONDS = 0.005


def backlog_bytes() -> int:
    """How much a `Queue` keeps as copies."""
    return max(min(_native.budget() // 16, 256 << 20), PIPE_BYTES)


class Feeder:
    """The messages of one queue that this process has yet to send. It lasts while there are any."""

    def __init__(self, queue: Any) -> None:
        self.queue, self.waiting = queue, collections.deque[Any]()
        self.is_abandoned, self.sent, self.pid = False, 0, os.getpid()
        self.thread = threading.Thread(target=self._run, name="QueueFeederThread", daemon=True)
        self.thread.start()
        # As in the standard library, this comes after the children have been joined.
        self.at_exit = util.Finalize(None, self._finish, exitpriority=-5)
        if util.is_exiting():
            # A child runs those before it waits for its threads, one of which is still putting.
            threading.Thread(target=self._finish, name="QueueFeederThread", daemon=False).start()
        if queue._counts_tasks:
            queue._add_task()
        queue._set_feeding(True)

    def _run(self) -> None:
        while True:
            _forks.stay_in(self.pid)
            with _lock:
                if not self.waiting or not self._is_wanted():
                    self.queue._withdraw(len(self.waiting))
                    self.queue._set_feeding(False)
                    del _feeders[id(self.queue)]
                    break
            try:
                self._send(self.waiting[0])
            except Exception as error:  # noqa: BLE001 - the queue reports it, as the standard one does
                self.queue._withdraw(1)
                self.queue._on_queue_feeder_error(error, self.waiting[0])
            self.waiting.popleft()
            self.sent += 1
        if self.queue._counts_tasks:
            _native.Queue._task_done(self.queue)
        # Last, or the process could exit with that task still counted.
        self.at_exit.cancel()

    def _is_wanted(self) -> bool:
        """An executor that breaks closes its reader to stop the feeder."""
        _forks.stay_in(self.pid)
        is_broken = self.queue._ignore_epipe and "_reader_is_closed" in vars(self.queue)
        return not (self.is_abandoned or is_broken)

    def _send(self, obj: object) -> None:
        parcel, patience = None, LONGEST_SLEEP if may_block() else 0
        while self._is_wanted():
            if not self.queue._await_reader(patience):
                time.sleep(0 if patience else _POLL_SECONDS)
                continue
            try:
                self.queue._feed(parcel or obj, True, patience, is_promised=True)
                break
            except (Full, OutOfMemoryError):
                if not is_at_maxsize(self.queue):
                    parcel = parcel or Parcel(obj)
                time.sleep(_POLL_SECONDS)
        else:
            self.queue._withdraw(1)
        while parcel and self._is_wanted() and not parcel.wait(LONGEST_SLEEP):
            pass

    def _finish(self) -> None:
        if self.queue._joincancelled:
            return
        progress = None
        # The standard library would wait for ever for a reader that cannot come any more.
        while self.thread.is_alive() and (progress != self.sent or not _is_alone()):
            progress = self.sent
            self.thread.join(_LAST_READER_SECONDS)
        self.is_abandoned = True


def _is_alone() -> bool:
    return all(len(heap.processes) == 1 for heap in stats().heaps)


# By the id of the queue.
_feeders: dict[int, Feeder] = {}
_lock = threading.RLock()


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    while _feeders:
        _feeders.popitem()[1].queue._set_feeding(False)


_watch_forks = _forks.in_children(_forget)


def await_next(queue: _native.Queue) -> bool:
    """Whether there is a message. This waits for one that a feeder is about to send."""
    if _native.Queue.qsize(queue):
        return True
    if queue._size_with_promises():
        for _ in attempts(_FEEDER_SECONDS, _POLL_SECONDS):
            if _native.Queue.qsize(queue) or not queue._size_with_promises():
                break
    return _native.Queue.qsize(queue) > 0


def is_at_maxsize(queue: _native.Queue) -> bool:
    return 0 < native_maxsize(queue) <= _native.Queue.qsize(queue)


def join(queue: object) -> None:
    if feeder := _feeders.get(id(queue)):
        feeder.thread.join()


def put(queue: Any, obj: object, block: bool, timeout: float | None, may_fit: bool) -> None:
    """Send `obj` if the reader catches up soon, and otherwise leave it to a feeder."""
    _watch_forks()
    for _ in attempts(timeout if block else 0, _POLL_SECONDS):
        is_full = 0 < native_maxsize(queue) <= queue._size_with_promises()
        if may_fit and block and not is_full and id(queue) not in _feeders:
            patience = _READER_SECONDS if timeout is None else min(max(timeout, 0), _READER_SECONDS)
            if queue._await_reader(patience):
                with contextlib.suppress(Full, OutOfMemoryError):
                    return queue._feed(obj, True, patience)  # type: ignore[no-any-return]
        with _lock:
            if not is_full and queue._promise():
                try:
                    if id(queue) not in _feeders:
                        _feeders[id(queue)] = Feeder(queue)
                    return _feeders[id(queue)].waiting.append(obj)
                except BaseException:
                    queue._withdraw(1)
                    raise
    raise Full
