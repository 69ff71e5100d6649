"""What the owner of a pool or an executor and its workers have in common."""

from collections.abc import Callable, Iterator
from typing import Any

from ... import _native
from ..._native import SendPolicy
from ..._patch.registry import CONTEXTS
from ..._pickle import by_value, spawning, tickets
from ..._waiting import attempts

# Other messages wait meanwhile, so a run of errors is waited out for only this long in all.
_LONGEST_WAIT = 4.0
RETRY_SECONDS = 0.05


class Tasks(_native.Service):
    """The service. A request is `(function, args, kwargs)`, and a reply `(succeeded, value)`."""

    def __init__(self, ctx: Any, origin: str) -> None:
        pins = getattr(ctx, "_pin_memory", False)
        self._create(pin_memory=pins)
        policy = SendPolicy.DROP_IN_PINNED if pins else SendPolicy.DROP_IN
        self._send_as(policy, by_value.for_tasks(ctx))
        self._set_origin(origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return spawning.reduce_channel(self)


def keeps_to_budget(is_executor: bool) -> bool:
    """Whether a message that the heap cannot take is an error. A standard class knows of none."""
    return not (is_executor or CONTEXTS.is_applied)


class Opener:
    """Waits out a transient error, such as a lack of GPU memory, to save the message."""

    def __init__(self) -> None:
        # The tries that are left for the current run of errors.
        self.retries: Iterator[None] | None = None

    def open(self, attempt: Callable[[], Any]) -> Any:
        while True:
            try:
                opened = attempt()
            except Exception as error:
                if not tickets.is_transient(error):
                    raise
                self.retries = self.retries or attempts(_LONGEST_WAIT, RETRY_SECONDS)
                if next(self.retries, True):
                    raise
            else:
                self.retries = None
                return opened
