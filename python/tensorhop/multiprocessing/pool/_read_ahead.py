"""How many tasks a pool sends ahead of its workers, and so how far `imap` reads its iterable.

The standard pool sends until a pipe is full: one large array, or hundreds of small tasks or shared
tensors. A service counts messages, not bytes. So only a few wait, in case they are large. That
would hang a program whose workers cannot go on until the iterable has. So when no answer comes for
a while, more are sent for as long as the waiting ones would fit in a pipe.
"""

import collections
import itertools
import threading
from multiprocessing.pool import RUN
from typing import Any

from ..._tracebacks import with_frames_as_notes
from ._tasks import Caller

# More than a pipe holds of the smallest tasks.
_MAX_TASKS = 2048
# Twice what a pipe holds, since the sizes are estimates.
_MAX_BYTES = 128 << 10
_STALL_SECONDS = 0.5


class ReadAhead:
    """Stands between a pool's threads and its calls."""

    def __init__(self, caller: Caller, usual: int) -> None:
        self.caller, self.tasks = caller, caller.tasks
        self.usual = self.limit = usual
        # What the latest tasks would take in a pipe, the newest first.
        self.sizes: collections.deque[int] = collections.deque(maxlen=_MAX_TASKS)
        # Released at each answer, after which a worker takes the next task.
        self.answered = threading.Lock()

    def put(self, task: Any) -> None:
        """Only the pool's task thread calls this."""
        if task is not None and self.tasks.qsize() >= self.limit:
            self._wait_for_room()
        try:
            self.caller.send(task)
        except Exception as error:
            # The pool keeps the error, whose traceback must not keep the task.
            del task
            with_frames_as_notes(error)
            raise
        self.sizes.appendleft(self.tasks._last_pipe_bytes)

    def get(self) -> Any:
        """Only the pool's result thread calls this."""
        answer = self.caller.get()
        self.limit = self.usual
        if self.answered.locked():
            self.answered.release()
        return answer

    def _wait_for_room(self) -> None:
        thread: Any = threading.current_thread()
        is_stalled, weighed = self.limit > self.usual, 0
        while (waiting := self.tasks.qsize()) >= self.limit and thread._state == RUN:
            if is_stalled and waiting != weighed and waiting < _MAX_TASKS:
                weighed = waiting
                if sum(itertools.islice(self.sizes, waiting)) < _MAX_BYTES:
                    self.limit = waiting + self.usual
                    return
            is_stalled = not self.answered.acquire(timeout=_STALL_SECONDS)
