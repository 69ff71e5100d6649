"""What an executor gets that stays off the engine, since the program starts its workers."""

import pickle
from concurrent.futures import process
from multiprocessing import queues
from typing import Any

from .._native import ByValue
from .._patch import own_pickling
from .._pickle import by_value, tickets

_standard: Any = process


class _Task:
    """It is pickled by our pickler, inside the standard queue's pickle."""

    def __init__(self, item: Any, wanted: ByValue) -> None:
        self.item, self.wanted = item, wanted

    def __reduce__(self) -> tuple[Any, ...]:
        output = tickets.TicketOutput()
        try:
            output.dump_whole(self.item, self.wanted)
        except BaseException:
            output.cancel()
            raise
        return pickle.loads, (output.joined(),)


class _CallQueue(_standard._SafeQueue):  # type: ignore[misc]
    wanted: ByValue

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        is_task = type(obj) is _standard._CallItem and own_pickling.is_usual_in(queues)
        super().put(_Task(obj, self.wanted) if is_task else obj, block, timeout)

    def _on_queue_feeder_error(self, error: Exception, obj: Any) -> None:
        super()._on_queue_feeder_error(error, obj.item if type(obj) is _Task else obj)


def send_by_value(executor: Any) -> None:
    """Let it be given lambdas. Its workers may have its queue already, so that has to stay."""
    executor._call_queue.wanted = by_value.for_tasks(executor._mp_context)
    executor._call_queue.__class__ = _CallQueue
