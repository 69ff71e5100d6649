"""How many tasks a pool sends ahead of its workers: as many as a pipe holds, and one more.

Programs depend on that both ways. A small task is pickled soon after it is submitted, however busy
the workers are. And `imap` reads large items no faster than its workers take them.
"""

import collections
from typing import Any

from ..._tracebacks import with_frames_as_notes
from ._tasks import Caller

# Twice what a pipe holds, since the sizes are estimates and too few tasks could hang a program.
_MAX_BYTES = 128 << 10


class ReadAhead:
    """Stands between a pool's task thread and its calls."""

    def __init__(self, caller: Caller) -> None:
        self.caller, self.tasks = caller, caller.tasks
        # What the latest tasks would take in a pipe, as far back as all would fit, and the sum.
        self.sizes: collections.deque[int] = collections.deque()
        self.total = 0

    def put(self, task: Any) -> None:
        try:
            self.caller.send(task)
        except Exception as error:
            # The pool keeps the error, whose traceback must not keep the task.
            del task
            with_frames_as_notes(error)
            raise
        if task is None:
            return
        self.sizes.append(self.tasks._last_pipe_bytes)
        self.total += self.sizes[-1]
        while self.total > _MAX_BYTES:
            self.total -= self.sizes.popleft()
        self.tasks._await_backlog(len(self.sizes))
