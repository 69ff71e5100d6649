"""Which attributes of a tensor can travel, where tensorhop stands in for PyTorch's reducers.

Those drop the attributes of a `Tensor` or a `Parameter`, so libraries hang weak references and
closures there, and their programs work. tensorhop sends attributes, and so must leave those behind.
And one that pickles may not load, as when its class is defined only in the sender. So one that
names any code goes in a pickle of its own, and is dropped on arrival if need be.

If it also leads to a tensor, only the message can carry that. Such attributes often have much in
common, as the bound methods of a model's layers do, so their pickles form a series with one memo.
"""

import contextlib
import functools
import gc
import io
import pickle
import types
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .. import _native
from .._frameworks import Sending, for_object
from . import private

_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
# Their reducers only name what they hold. The others duplicate a descriptor or share memory.
_HOLDERS = (types.MethodType, functools.partial)
# The oldest that a transport uses.
_PROTOCOL = 4
# Pickle recurses, so in a chain of tensors that name each other it would run out of stack.
_LONGEST_CHAIN = 16
_CODE = type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType


def _needs_the_message(obj: object) -> bool:
    """Whether only the message's own pickler can send it."""
    if type(obj) in _REDUCERS:
        return type(obj) not in _HOLDERS
    return for_object(obj) is not None and not _has_objects(obj)


class _Nowhere:
    def write(self, data: bytes) -> None:
        pass


class _Trial(pickle.Pickler):
    """Pickles to nowhere, and skips what would share a tensor or duplicate a descriptor."""

    def __init__(self) -> None:
        super().__init__(_Nowhere(), _PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, obj: Any) -> Any:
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
        return (tuple, ()) if _needs_the_message(obj) else NotImplemented


def _has_objects(array: Any) -> bool:
    return bool(getattr(getattr(array, "dtype", None), "hasobject", False))


class _Lost:
    pass


class _Apart(pickle.Pickler):
    """Pickled, this arrives as its value, or as `_Lost`. It raises for one that needs a series."""

    def __init__(self, value: object) -> None:
        self.file, self.names_code, self.needs_the_message = io.BytesIO(), False, False
        super().__init__(self.file, _PROTOCOL)
        self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        is_skipped = _needs_the_message(obj)
        self.needs_the_message |= is_skipped
        self.names_code |= not is_skipped and obj is not tuple
        if self.names_code and self.needs_the_message:
            raise pickle.PicklingError
        return (tuple, ()) if is_skipped else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.file.getvalue(),)


def _load(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)
    return _Lost


def _referents(obj: object) -> list[Any]:
    return [] if isinstance(obj, _CODE) or _needs_the_message(obj) else gc.get_referents(obj)


class _Series(pickle.Pickler):
    """It leaves out tensors, and what the message has anyway. It arrives as a `_Loader`."""

    def __init__(self, root: object) -> None:
        self.file, self.count = io.BytesIO(), 0
        super().__init__(self.file, _PROTOCOL)
        self.in_message = _native.Graph(root, _referents).apart_from([])
        self.left_out: dict[int, object] = {}

    def persistent_id(self, obj: object) -> int | None:
        if (id(obj) in self.in_message and not isinstance(obj, _CODE)) or _needs_the_message(obj):
            self.left_out[id(obj)] = obj
            return id(obj)
        return None

    def add(self, value: object) -> "_Part":
        self.left_out = {}
        self.file.truncate(self.file.seek(0))
        self.dump(value)
        self.count += 1
        return _Part((self, self.count, self.file.getvalue(), self.left_out))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, ()


class _Part:
    """One pickle of a series. The tensors in it may have later ones, which arrive before it."""

    def __init__(self, state: object = None) -> None:
        self.state = state
        # In the receiver: its value once that is loaded, and the attributes that wait for that.
        self.loaded: list[object] = []
        self.waiting: list[tuple[torch.Tensor, str]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Part, (), self.state

    def __setstate__(self, state: Any) -> None:
        loader, *fields = state
        loader.take(self, *fields)


class _Loader(pickle.Unpickler):
    def __init__(self) -> None:
        self.file, self.next, self.has_failed = io.BytesIO(), 1, False
        super().__init__(self.file)
        self.early: dict[int, tuple[_Part, bytes]] = {}
        self.left_out: dict[int, object] = {}

    def persistent_load(self, key: int) -> object:
        return self.left_out[key]

    def take(self, part: _Part, number: int, data: bytes, left_out: dict[int, object]) -> None:
        self.early[number] = part, data
        self.left_out |= left_out
        while self.next in self.early:
            part, data = self.early.pop(self.next)
            self.next += 1
            part.loaded.append(self._load(data))
            for tensor, name in part.waiting:
                set_state(tensor, {name: part})

    def _load(self, data: bytes) -> object:
        # After a failure, the memo lacks some objects and has half of others.
        if not self.has_failed:
            self.file.__init__(data)  # type: ignore[misc]
            try:
                return self.load()
            except Exception:  # noqa: BLE001 - an object's own unpickling may raise anything
                self.has_failed = True
        return _Lost


def set_state(tensor: torch.Tensor, state: Any) -> None:
    """Give an arriving tensor its attributes, but for those that could not be loaded."""
    if type(state) is not dict:
        return private.set_state(tensor, state)  # type: ignore[no-any-return]
    arrived = {}
    for name, value in state.items():
        if type(value) is _Part and not value.loaded:
            value.waiting.append((tensor, name))
        elif (value := value.loaded[0] if type(value) is _Part else value) is not _Lost:
            arrived[name] = value
    private.set_state(tensor, arrived)


class Attributes:
    """Decides for a whole message, so that a model which all its parameters name is tried once."""

    def __init__(self, root: object) -> None:
        self.trial, self.root = _Trial(), root
        self.series: _Series | None = None
        # By id: through how many tensors' attributes a tensor was reached.
        self.depths: dict[int, int] = {}
        # By id: each value that has been tried, and what goes in its place.
        self.sent_as: dict[int, tuple[object, object]] = {}

    @classmethod
    def of(cls, sending: Sending) -> "Attributes":
        if "attributes" not in sending.notes:
            sending.notes["attributes"] = cls(sending.root)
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

    def _try(self, value: object) -> object:
        known = len(self.trial.tensors)
        if not self.pickles(value):
            return _Lost
        # An instance that leads to a tensor needs a series, which spares pickling it once more.
        is_instance = type(value) not in (list, tuple, dict) and not _needs_the_message(value)
        if not (is_instance and len(self.trial.tensors) > known):
            with contextlib.suppress(Exception):
                return apart if (apart := _Apart(value)).names_code else value
        self.series = self.series or _Series(self.root)
        with contextlib.suppress(Exception):
            return value if id(value) in self.series.in_message else self.series.add(value)
        self.series = None
        return value

    def _sent_as(self, value: object) -> object:
        if id(value) not in self.sent_as:
            self.sent_as[id(value)] = value, self._try(value)
        return self.sent_as[id(value)][1]

    def sendable(self, tensor: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
        depth = self.depths.setdefault(id(tensor), 0)
        if depth >= _LONGEST_CHAIN:
            return {}
        tried = {name: self._sent_as(value) for name, value in list(state.items())}
        while self.trial.tensors:
            self.depths.setdefault(id(self.trial.tensors.pop()), depth + 1)
        return {name: sent for name, sent in tried.items() if sent is not _Lost}
