"""Which attributes of a tensor can travel, where tensorhop stands in for PyTorch's reducers.

Those drop the attributes of a `Tensor` or a `Parameter`, so libraries hang weak references and
closures there, and their programs work. tensorhop sends attributes, and so must leave those behind.
And one that pickles may not load, as when its class is defined only in the sender. So one that
names any code goes in a pickle of its own, and is dropped on arrival if need be.
"""

import contextlib
import functools
import pickle
import types
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._frameworks import Sending, for_object

_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
# Their reducers only name what they hold. The others duplicate a descriptor or share memory.
_HOLDERS = (types.MethodType, functools.partial)
# The oldest that a transport uses.
_PROTOCOL = 4
# Pickle recurses, so in a chain of tensors that name each other it would run out of stack.
_LONGEST_CHAIN = 16
_PLAIN = (type(None), bool, int, float, str, bytes, tuple, list, dict, set)


class _Nowhere:
    def write(self, data: bytes) -> None:
        pass


class _Trial(pickle.Pickler):
    """Pickles to nowhere, and skips what would share a tensor or duplicate a descriptor."""

    def __init__(self) -> None:
        super().__init__(_Nowhere(), _PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        # How often it has met code, and anything that only the message's own pickler can send.
        self.named = self.skipped = 0

    def reducer_override(self, obj: Any) -> Any:
        self.named += 1
        if type(obj) not in _HOLDERS and (type(obj) in _REDUCERS or for_object(obj)):
            self.skipped += 1
        if type(obj) in (torch.Tensor, torch.nn.Parameter):
            if obj.requires_grad and not obj.is_leaf:
                raise pickle.PicklingError("autograd does not cross processes")
            self.tensors.append(obj)
            return tuple, ()
        if isinstance(obj, torch.Tensor):
            return tuple, (), (type(obj), vars(obj))
        if type(obj) in _HOLDERS:
            return _REDUCERS[type(obj)](obj)
        if isinstance(obj, Connection):
            obj.fileno()  # This raises for one that is closed.
        if type(obj) in _REDUCERS or (for_object(obj) and not _has_objects(obj)):
            return tuple, ()
        return NotImplemented


def _has_objects(array: Any) -> bool:
    return bool(getattr(getattr(array, "dtype", None), "hasobject", False))


class _Lost:
    pass


class _Apart:
    """Pickled, this arrives as its value, or as `_Lost`."""

    def __init__(self, value: object) -> None:
        self.data = pickle.dumps(value, _PROTOCOL)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.data,)


def _apart(value: object) -> object:
    """The value itself if it leads to a tensor or the like, which only the message can carry."""
    trial = _Trial()
    trial.dump(value)
    with contextlib.suppress(Exception):
        return value if trial.skipped else _Apart(value)
    return value


def _load(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)
    return _Lost


def arrived(state: Any) -> Any:
    """A tensor's state, without the attributes that could not be loaded."""
    if type(state) is not dict:
        return state
    return {name: value for name, value in state.items() if value is not _Lost}


class Attributes:
    """Decides for a whole message, so that a model which all its parameters name is tried once."""

    def __init__(self) -> None:
        self.trial = _Trial()
        # By id: through how many tensors' attributes a tensor was reached.
        self.depths: dict[int, int] = {}
        # By id: each value that has been tried, and what goes in its place.
        self.sent_as: dict[int, tuple[object, object]] = {}

    @classmethod
    def of(cls, sending: Sending) -> "Attributes":
        if "attributes" not in sending.notes:
            sending.notes["attributes"] = cls()
        attributes: Attributes = sending.notes["attributes"]
        return attributes

    def pickles(self, obj: object) -> bool:
        try:
            self.trial.dump(obj)
        except Exception:  # noqa: BLE001 - an object's own pickling may raise anything
            # It would take whatever it had begun for done.
            self.trial.clear_memo()
            return False
        return True

    def _sent_as(self, value: object) -> object:
        if id(value) not in self.sent_as:
            named, skipped = self.trial.named, self.trial.skipped
            sent = value if self.pickles(value) else _Lost
            # The trial passes over what it has met before, so `_apart` looks again.
            is_plain = type(value) in _PLAIN and self.trial.named == named
            if sent is value and not is_plain and self.trial.skipped == skipped:
                sent = _apart(value)
            self.sent_as[id(value)] = value, sent
        return self.sent_as[id(value)][1]

    def sendable(self, tensor: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
        depth = self.depths.setdefault(id(tensor), 0)
        if depth >= _LONGEST_CHAIN:
            return {}
        tried = {name: self._sent_as(value) for name, value in list(state.items())}
        kept: dict[str, Any] = arrived(tried)
        while self.trial.tensors:
            self.depths.setdefault(id(self.trial.tensors.pop()), depth + 1)
        return kept
