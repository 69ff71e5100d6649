"""What a `ProcessPoolExecutor`, or the standard `Pool`, gets when its context is tensorhop's."""

import contextlib
import functools
import signal
import sys
import traceback
from multiprocessing import queues as standard
from typing import Any

from .. import _activity
from .._patch.registry import EXECUTORS, PIPES
from .._pickle import by_value
from .._tracebacks import without_frames
from . import connection, queues
from ._parent_death import ParentPipe


def tie_if_worker(process: Any) -> None:
    """Left alone, one would wait for ever once its parent is killed, and keep its tensors."""
    target = getattr(process, "_target", None)
    if target is not None and target is EXECUTORS.original("_process_worker") and EXECUTORS.fits():
        pipe = ParentPipe.for_child()
        pipe.hold_for(process)
        process._target = functools.partial(_die_with_parent, pipe, target)


def _die_with_parent(pipe: ParentPipe, work: Any, /, *args: Any, **kwargs: Any) -> None:
    # The worker's loop swallows every exception, and a forked one has its parent's handlers.
    pipe.follow(signal.SIGKILL)
    work(*args, **kwargs)


class CallQueue(queues.Queue):
    """Carries the tasks. The executor's manager thread puts them, and must never raise or stall."""

    _ignore_epipe = True

    def __init__(self, executor: Any) -> None:
        super().__init__(executor._call_queue._maxsize, ctx=executor._mp_context)
        self._send_by_value(by_value.for_tasks(executor._mp_context))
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

    def _on_queue_feeder_error(self, error: Exception, obj: Any) -> None:
        self._fail(obj.work_id, error)

    def _fail(self, work_id: int, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            text = "".join(traceback.format_exception(error))
            error.__cause__ = sys.modules[EXECUTORS.module]._RemoteTraceback(f'\n"""\n{text}"""')
        work = self.pending_work_items.pop(work_id, None)
        # This may have been the last task before a shutdown. A full pipe would block its reader.
        if not self.thread_wakeup._reader.poll():
            self.thread_wakeup._writer.send_bytes(b"")
        if work is not None:
            work.future.set_exception(without_frames(error))


class PipeQueue(standard.SimpleQueue[Any]):
    """The standard pool needs a real pipe.

    A full one holds `imap` back, a closed one ends the workers, and `terminate` locks the other
    readers out while it empties it.
    """

    def __init__(self, *, ctx: Any, is_for_tasks: bool) -> None:
        self._reader, self._writer = connection.pipe_for(ctx, duplex=False)
        if is_for_tasks:
            self._writer._by_value = by_value.for_tasks(ctx)
        self._rlock, self._wlock, self._poll = ctx.Lock(), ctx.Lock(), self._reader.poll

    def put(self, obj: object) -> None:
        connection.send_under(self._writer, obj, self._wlock)

    def get(self) -> Any:
        return connection.recv_under(self._reader, self._rlock)


def simple_queue_for(ctx: Any) -> Any:
    """Nothing but the caller tells the queues of a standard pool or an executor from any other."""
    frame = _activity.caller()
    if frame and frame.f_code.co_qualname == "Pool._setup_queues":
        if not PIPES.fits():
            return standard.SimpleQueue(ctx=ctx)
        return PipeQueue(ctx=ctx, is_for_tasks=not hasattr(frame.f_locals["self"], "_inqueue"))
    if frame and frame.f_globals.get("__name__") == EXECUTORS.module and EXECUTORS.fits():
        frame.f_locals["self"]._call_queue = CallQueue(frame.f_locals["self"])
    return queues.SimpleQueue(ctx=ctx)
