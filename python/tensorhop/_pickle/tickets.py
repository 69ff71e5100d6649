"""Tensors on other transports: pipes, managers, `Process` arguments and standard queues.

Those carry bytes, so a shared tensor becomes a ticket of a few bytes, with our pickler or with
`ForkingPickler`. Plain `pickle` and `torch.save` are left alone, and write values.
"""

import contextlib
import pickle
import sys
import threading
from collections.abc import Callable
from multiprocessing import context
from typing import Any, TypeVar

from .. import _frameworks, _journal, _native
from .._errors import OutOfMemoryError
from .._native import SendPolicy
from .._patch.registry import CONTEXTS, TICKETS
from .._patch.standing_aside import heap_serves
from . import Call, by_value, pickler, spawning

T = TypeVar("T")
# Where a `Popen` has the size of its child's pickles.
PICKLED_BYTES = "_tensorhop_pickled_bytes"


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
    TICKETS.wrap({"ForkingPickler.dump": _with_tickets})


class TicketOutput(pickler.Output):
    """An ordinary pickle, which any Python can load unless it has tickets for shared tensors.

    A pipe's `anchor` keeps the tickets.
    """

    inlines_arrays = True

    def __init__(self, anchor: _native.Anchor | None = None) -> None:
        self.policy, self.notes, self.anchor = _policy, {}, anchor
        self.issued: list[bytes] = []
        self.shared_buffers: list[_native.View] = []

    def reduce_shared(self, adapter: _frameworks.Adapter, obj: object) -> Any:
        # A ticket with no keeper ends with its sender, which a pickled value would have outlived.
        is_kept = self.anchor is not None or context.get_spawning_popen() is not None
        is_wanted = adapter.NUMBER == _frameworks.TORCH or (
            is_kept and adapter.NUMBER != _frameworks.NUMPY
        )
        is_moved = _policy.shares_torch_tensors and is_wanted and heap_serves()
        if is_moved or adapter.lies_in_shared_memory(obj, _policy):
            try:
                return _frameworks.reduce(adapter, obj, self, self._issue)
            except OutOfMemoryError:
                # PyTorch's own sharing has no budget.
                if not (is_moved and CONTEXTS.is_applied):
                    raise
        if _policy.shares_only_on_request and adapter.NUMBER == _frameworks.NUMPY:
            return _frameworks.reduce(adapter, obj, self, lambda _: NotImplemented)
        return NotImplemented

    def reduce_tensor(self, adapter: _frameworks.Adapter, obj: Any) -> Any:
        reduced, cls = self.reduce_shared(adapter, obj), type(obj)
        is_left = reduced is NotImplemented and not _frameworks.has_own_reducer(cls)
        is_array = cls is getattr(sys.modules.get("numpy"), "ndarray", None)
        return _reduce_array(obj) if is_left and is_array else reduced

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if is_shared := _native.is_shared_buffer(flat := buffer.raw(), SendPolicy.DROP_IN):
            self.shared_buffers.append(_native.View.of_bytes(flat))
        return not is_shared

    def dump_whole(self, obj: object, wanted: _native.ByValue) -> None:
        """A plain `loads` is given no buffers. So an outer pickle brings them, as tickets."""
        self.dump(obj, wanted)
        if self.shared_buffers:
            outer = Call(pickler.load_pieces, [self.joined()], self.shared_buffers)
            self.clear()
            self.settled = 0
            self.dump(outer, by_value.NOTHING)

    def joined(self) -> bytes:
        return b"".join(it.raw() if type(it) is pickle.PickleBuffer else it for it in self)

    def _issue(self, obj: object) -> tuple[Any, ...]:
        to_child = spawning.heap_for_child(_native.home())
        self.issued.append(_native.send(obj, to_child.keeper if to_child else self.anchor, _policy))
        return _redeem, (to_child, self.issued[-1])

    def cancel(self) -> None:
        """For a pickle that will never be read."""
        for ticket in self.issued:
            _native.spend(ticket)


def _reduce_array(array: Any) -> Any:
    """An array arrives as it does with the default protocol: writable, and dense."""
    if array.nbytes < pickler.UNFRAMED_BYTES or array.dtype.hasobject:
        return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    # `flags.writeable` is true, and warns, for a broadcast array whose buffer is read-only.
    is_ready = array.flags.forc and not array.__array_interface__["data"][1]
    return (array if is_ready else array.copy("A")).__reduce_ex__(5)


def _with_tickets(dump: Any) -> Any:
    """The class's `reducer_override` is the program's to set, so ours is on the pickler itself."""

    def dump_with_tickets(standard: Any, obj: object) -> Any:
        attributes, own = vars(standard), getattr(standard, "reducer_override", None)
        had_own, output = "reducer_override" in attributes, TicketOutput()
        output.root = obj

        def override(obj: object) -> Any:
            if own and (reduced := own(obj)) is not NotImplemented:
                return reduced
            adapter = _frameworks.for_object(obj)
            return output.reduce_shared(adapter, obj) if adapter else NotImplemented

        attributes["reducer_override"] = override
        try:
            return dump(standard, obj)
        finally:
            del attributes["reducer_override"]
            if had_own:
                attributes["reducer_override"] = own

    return dump_with_tickets


def reduce_for_child(obj: object, popen: object) -> tuple[Any, ...]:
    """Nest its pickle in the standard one. That sends lambdas, and a large one through the heap."""
    (output := TicketOutput()).dump_whole(obj, by_value.for_child())
    note_size(output, popen)
    inner = None
    with contextlib.suppress(OutOfMemoryError):
        to_child = heap_serves() and spawning.heap_for_child(_native.home())
        if to_child and (ticket := _native.send_pickle(output, to_child.keeper)):
            inner = Call(_native.HeapPickle, Call(_redeem, to_child, ticket))
    return _load_in_child, (spawning.heaps_for_child(popen), inner or output.joined())


def note_size(output: TicketOutput, popen: object) -> None:
    """For the report: a child will unpickle this."""
    if _journal.is_on:
        size = sum(memoryview(piece).nbytes for piece in output)
        vars(popen)[PICKLED_BYTES] = vars(popen).get(PICKLED_BYTES, 0) + size


def _load_in_child(_arrivals: object, inner: bytes | _native.HeapPickle) -> Any:
    """The arrivals keep their descriptors until every pickle inside this one has been loaded."""
    return unpickle(inner)


def unpickle(message: bytes | _native.HeapPickle) -> Any:
    if isinstance(message, bytes):
        return pickle.loads(message)
    return pickler.load_pieces(message.pieces, message.buffers)


def is_transient(error: BaseException) -> bool:
    """Whether unpickling failed through no fault of the message, as for a lack of memory."""
    return isinstance(error, KeyboardInterrupt) or "_tensorhop_is_transient" in vars(error)


def load(read: Callable[[T], Any], message: T) -> Any:
    """Return `read(message)`. After a transient error, its tickets are all still good."""
    outer, opened = _unpickling.opened, list[bytes]()
    _unpickling.opened = opened
    try:
        return read(message)
    except BaseException as error:
        if is_transient(error):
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
