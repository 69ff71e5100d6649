"""Pickling a map's function once, with all that it brings along. Each chunk gets a fresh copy.

One pickle of both would keep what a chunk and the function share as one object, such as an item
that is a key in the function's table. So a chunk that shares anything mutable goes with it.
"""

import itertools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Sized
from typing import Any

from ..._native import SendPolicy
from ..._pickle import by_value, pickler

_ATOMS = frozenset((int, float, complex, bool, str, bytes, type(None)))
# A copy of one of these is as good as the object itself. What a tuple has in it counts by itself.
_VALUES = (str, bytes, tuple, frozenset, type, types.FunctionType, types.BuiltinFunctionType)
# What can be unpickled only once: a descriptor, a ticket, or whatever another pickler has made.
_SINGLE_USE = re.compile(rb"resource_sharer|torch\.multiprocessing|_redeem|_load_standard")


def _sharing() -> Any:
    """The module that sends descriptors, once it is in use. It would slow down every fork."""
    return sys.modules.get("multiprocessing.resource_sharer")


def _is_immutable(items: Iterable[Any]) -> bool:
    items = list(items)
    others = set(map(type, items)) - _ATOMS
    inner = itertools.chain.from_iterable(it for it in items if type(it) is tuple)
    return not others or (others == {tuple} and _is_immutable(inner))


class _Pickle:
    def __init__(self, obj: object, policy: SendPolicy) -> None:
        self.memos: list[Any] = []
        self._earlier_key = getattr(getattr(_sharing(), "_resource_sharer", None), "_key", 0)
        self.message = data, tensors = pickler.dumps(obj, policy, memos=self.memos)
        pieces = [it.owner for it in tensors[-int(data) :]] if data.isdigit() else [data]
        self.size = sum(map(len, pieces))
        self.is_reusable = not any(map(_SINGLE_USE.search, pieces))
        self._mutable: set[int] | None = None

    def _objects(self) -> Iterable[Any]:
        return (it for memo in self.memos for _, it in memo.copy().values())

    def discard(self) -> None:
        """For one that is never sent. A copy of a pipe's end would keep that pipe open for good."""
        for it in () if self.is_reusable else self._objects():
            # One that the program has made itself is still to be sent.
            if type(it) is getattr(_sharing(), "DupFd", None) and self._has_made(*vars(it)["_id"]):
                os.close(it.detach())

    def _has_made(self, address: object, key: int) -> bool:
        return bool(address == _sharing()._resource_sharer._address and key > self._earlier_key)

    def mutable(self) -> set[int]:
        """The ids of such objects in it. The memo keeps them alive."""
        if self._mutable is None:
            self._mutable = {id(it) for it in self._objects() if not isinstance(it, _VALUES)}
        return self._mutable


class Repeated:
    """As a task's function, it stands for `run(*leading, function, *args)`."""

    def __init__(self, function: Any, run: Callable[..., Any], *leading: Any) -> None:
        self.function, self.run, self.leading = function, run, leading
        self.pickled: _Pickle | None = None
        self.goes_apart = True

    def request(self, args: tuple[Any, ...], policy: SendPolicy) -> Any:
        """That of one chunk. A list is for `unpack`."""
        if self.goes_apart and self.pickled is None:
            self.pickled = _Pickle(self.function, policy)
        request = self.pickled and self._apart(self.pickled, args, policy)
        if not (request and self.pickled and self.pickled.is_reusable):
            self.goes_apart, self.pickled = False, None
        return request or self.together(args)

    def together(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.run, (*self.leading, self.function, *args), {}

    def _apart(self, function: _Pickle, args: tuple[Any, ...], policy: SendPolicy) -> Any:
        head = [self.run, self.leading, function.message]
        if _is_immutable(args):
            return [*head, args, None]
        chunk = _Pickle(args, policy)
        # Comparing the two costs more than pickling a smaller function again.
        is_worthwhile = chunk.memos and chunk.size <= function.size
        if is_worthwhile and chunk.mutable().isdisjoint(function.mutable()):
            return [*head, None, chunk.message]
        chunk.discard()
        function.discard()
        return None


def unpack(run: Any, leading: Any, function: Any, args: Any, pickled_args: Any) -> tuple[Any, ...]:
    """The request that such a list stands for."""
    function = pickler.loads(*function)
    return run, (*leading, function, *(pickler.loads(*pickled_args) if pickled_args else args)), {}


def _is_plain(iterable: Any) -> bool:
    """A length does not show that it runs no code: a progress bar gives a generator one."""
    is_native = type(getattr(type(iterable), "__iter__", None)) is types.WrapperDescriptorType
    return is_native and isinstance(iterable, Sized | itertools.repeat)


def is_worth_repeating(function: Any, policy: SendPolicy, *iterables: Any) -> bool:
    """Not for a mere name. Nor if a generator might change the function between two items."""
    if not all(map(_is_plain, iterables)):
        return False
    if type(function) is types.BuiltinFunctionType:
        return not isinstance(function.__self__, types.ModuleType)
    if type(function) in (types.FunctionType, type):
        is_typed_in = policy.by_value.interactive and by_value.is_named_in_main(function)
        return is_typed_in or by_value.is_unnamed(function)
    return True
