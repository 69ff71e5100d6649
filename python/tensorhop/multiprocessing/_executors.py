"""What a `ProcessPoolExecutor` gets when its context is tensorhop's."""

import contextlib
import functools
import signal
import sys
import traceback
from typing import Any

from .._pickle import by_value
from .._tracebacks import without_frames
from . import queues
from ._lifeline import Lifeline

_MODULE = "concurrent.futures.process"


def tie_if_worker(process: Any) -> None:
    """Left alone, one would wait for ever once its parent is killed, and keep its tensors."""
    target = getattr(process, "_target", None)
    if target is not None and target is getattr(sys.modules.get(_MODULE), "_process_worker", None):
        line = Lifeline()
        line.hold_for(process)
        process._target = functools.partial(_die_with_parent, line, target)


def _die_with_parent(line: Lifeline, work: Any, /, *args: Any, **kwargs: Any) -> None:
    # The worker's loop swallows every exception, and a forked one has its parent's handlers.
    line.follow(signal.SIGKILL)
    work(*args, **kwargs)


class CallQueue(queues.Queue):
    """Carries the tasks. The executor's manager thread puts them, and must never raise or stall."""

    def __init__(self, executor: Any) -> None:
        super().__init__(executor._call_queue._maxsize, ctx=executor._mp_context)
        self._send_code(by_value.UNNAMED | by_value.interactive_for(executor._mp_context))
        self._set_origin("an executor's tasks")
        self.pending_work_items = executor._pending_work_items
        self.thread_wakeup = executor._executor_manager_thread_wakeup

    def __getstate__(self) -> Any:
        return ({},)

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if obj is None:
            return super().put(obj, block, timeout)
        try:
            super().put(obj, block, timeout)
        except BaseException as error:  # noqa: BLE001 - whoever waits for the task gets it
            self._fail(obj.work_id, error)

    def _fail(self, work_id: int, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            text = "".join(traceback.format_exception(error))
            error.__cause__ = sys.modules[_MODULE]._RemoteTraceback(f'\n"""\n{text}"""')
        work = self.pending_work_items.pop(work_id, None)
        # This may have been the last task before a shutdown. A full pipe would block its reader.
        if not self.thread_wakeup._reader.poll():
            self.thread_wakeup._writer.send_bytes(b"")
        if work is not None:
            work.future.set_exception(without_frames(error))


def replace_call_queue(executor: Any) -> None:
    """The executor makes a standard queue for its tasks, whatever its context."""
    executor._call_queue = CallQueue(executor)
