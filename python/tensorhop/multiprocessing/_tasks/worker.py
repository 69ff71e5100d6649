"""A worker's end: taking tasks, and answering them."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from ... import _native
from ..._errors import OutOfMemoryError
from ..._native import SendPolicy
from .._parcels import Parcel
from . import repeated
from .service import RETRY_SECONDS, Opener, Tasks


class Worker:
    def __init__(self, tasks: Tasks, keeps_to_budget: bool) -> None:
        self.server: _native.Server = tasks._server(SendPolicy.DROP_IN)
        self.keeps_to_budget, self.opener = keeps_to_budget, Opener()

    def serve(self, run_one: Callable[["Worker"], None], most: int | None) -> bool:
        """Returns True after `most` tasks, and False once there are no more."""
        for _ in itertools.count() if most is None else range(most):
            if not self.server.take():
                return False
            run_one(self)
        return True

    def request(self) -> tuple[Any, Any, Any]:
        """The function, args and kwargs of the task that it has taken."""
        request = self.opener.open(self.server.open)
        return repeated.unpack(*request) if type(request) is list else request

    def answer(self, outcome: tuple[bool, Any]) -> None:
        """Send it, and wait as the writer of a full pipe would. An error leaves it unanswered."""
        parcel = None
        try:
            self.server.answer(0, outcome)
        except OutOfMemoryError as error:
            unsent = None if self.keeps_to_budget else Parcel(outcome)
            # The standard worker would send the result's `repr`, which is no smaller.
            with contextlib.suppress(OutOfMemoryError):
                self.server.answer(0, unsent or (False, error))
                parcel = unsent
        self.server.deliver_and_wait()
        while parcel and not (parcel.wait(RETRY_SECONDS) or _native.parent_has_ended()):
            pass
