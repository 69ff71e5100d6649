"""Tensors on other transports: pipes, managers, `Process` arguments and standard queues.

Those all pickle with `ForkingPickler`. There, a tensor becomes a ticket of a few bytes. Plain
`pickle` and `torch.save` are left alone, and write values.
"""

import threading
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from .. import _frameworks, _native
from .._native import SendPolicy
from .._patch.registry import TICKETS
from . import spawning

T = TypeVar("T")


class _Unpickling(threading.local):
    """The tickets that this thread has opened for a message that it may have to unpickle again."""

    opened: list[bytes] | None = None


_unpickling = _Unpickling()
_policy = SendPolicy.STANDARD_LIBRARY


def install(policy: SendPolicy | None = None) -> None:
    """Send shared tensors as tickets. A `policy` holds for the whole process from now on."""
    global _policy
    if policy is not None:
        _policy = policy
    TICKETS.apply({"ForkingPickler.reducer_override": _reduce})


class Issuer:
    """Makes the tickets of one pickle. A pipe's `anchor` keeps them."""

    def __init__(self, anchor: _native.Anchor | None = None) -> None:
        self.anchor, self.sending = anchor, _frameworks.Sending(_policy)
        self.issued: list[bytes] = []

    def reduce(self, adapter: _frameworks.Adapter, obj: object) -> Any:
        # A ticket with no keeper ends with its sender, which a pickled value would have outlived.
        is_kept = self.anchor is not None or context.get_spawning_popen() is not None
        is_wanted = adapter.NUMBER == _frameworks.TORCH or (
            is_kept and adapter.NUMBER != _frameworks.NUMPY
        )
        is_moved = _policy.shares_torch_tensors and is_wanted
        if is_moved or adapter.lies_in_shared_memory(obj, _policy):
            return _frameworks.reduce(adapter, obj, self.sending, self.issue)
        if _policy.shares_only_on_request and adapter.NUMBER == _frameworks.NUMPY:
            return _frameworks.reduce(adapter, obj, self.sending, lambda _: NotImplemented)
        return NotImplemented

    def issue(self, obj: object) -> tuple[Any, ...]:
        to_child = spawning.handover(_native.home())
        self.issued.append(_native.send(obj, to_child.keeper if to_child else self.anchor, _policy))
        return _redeem, (to_child, self.issued[-1])

    def cancel(self) -> None:
        """For a pickle that will never be read."""
        for ticket in self.issued:
            _native.spend(ticket)


def _reduce(pickler: ForkingPickler, obj: object) -> Any:
    adapter = _frameworks.for_object(obj)
    if adapter is None:
        return NotImplemented
    return vars(pickler).setdefault("_tensorhop_issuer", Issuer()).reduce(adapter, obj)


def may_pass(error: BaseException) -> bool:
    """Whether unpickling failed through no fault of the message, as for a lack of memory."""
    return isinstance(error, KeyboardInterrupt) or "_tensorhop_may_pass" in vars(error)


def load(read: Callable[[T], Any], message: T) -> Any:
    """Return `read(message)`. After an error that may pass, its tickets are all still good."""
    outer, opened = _unpickling.opened, list[bytes]()
    _unpickling.opened = opened
    try:
        return read(message)
    except BaseException as error:
        if may_pass(error):
            opened.clear()
        raise
    finally:
        _unpickling.opened = outer
        for ticket in opened:
            _native.spend(ticket)


def receive(ticket: bytes) -> Any:
    """The object that a ticket stands for. Inside `load`, the ticket is spent when that ends."""
    if _unpickling.opened is None:
        return load(receive, ticket)
    _unpickling.opened.append(ticket)
    return _native.receive(ticket)


def _redeem(_arrival: object, ticket: bytes) -> Any:
    return receive(ticket)
