"""Giving heaps, and what is in them, to a child that is spawned rather than forked."""

import os
import weakref
from multiprocessing import context, reduction
from typing import Any, Protocol

from .. import _native

_CHILD_HEAPS = "_tensorhop_heaps"


class ChildHeap:
    """One heap's way to one child. Pickled before a ticket, it has the child join the heap."""

    def __init__(self, heap: _native.Heap) -> None:
        self.keeper = _native.ChildKeeper(heap)
        self.is_home = heap.key == _native.home().key
        self.fds = [reduction.DupFd(fd) for fd in self.keeper.fds()]
        self.key = heap.key

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.key, self.fds, self.is_home)


class _Arrival:
    """Keeps the child's tickets until it has unpickled them all, and the unpickler drops this."""

    def __init__(self, fds: list[Any], is_home: bool) -> None:
        self.fds = [fd.detach() for fd in fds]
        self.heap = _native.inherit(self.fds, is_home)

    def __del__(self) -> None:
        for fd in self.fds:
            os.close(fd)


# A pickle inside another names the same heap again, whose descriptors must be closed only once.
_arrivals: weakref.WeakValueDictionary[int, _Arrival] = weakref.WeakValueDictionary()


def _arrive(key: int, fds: list[Any], is_home: bool) -> _Arrival:
    return _arrivals.get(key) or _arrivals.setdefault(key, _Arrival(fds, is_home))


def heap_for_child(heap: _native.Heap) -> ChildHeap | None:
    """What takes `heap` to the child that is being started, if one is."""
    popen = context.get_spawning_popen()
    if popen is None:
        return None
    made: dict[int, ChildHeap] = vars(popen).setdefault(_CHILD_HEAPS, {})
    if heap.key not in made:
        made[heap.key] = ChildHeap(heap)
    return made[heap.key]


class _Held(Protocol):
    def _heap(self) -> _native.Heap: ...
    def _ticket(self, keeper: _native.ChildKeeper | None) -> bytes: ...


class Ticketed:
    """Pickled, this arrives as what it holds, whose class gets a ticket and then `args`."""

    def __init__(self, held: _Held, *args: object) -> None:
        self.held, self.args = held, args

    def __reduce__(self) -> tuple[Any, ...]:
        to_child = heap_for_child(self.held._heap())
        ticket = self.held._ticket(to_child.keeper if to_child else None)
        return _redeem, (type(self.held), to_child, ticket, *self.args)


def _redeem(cls: Any, _arrival: _Arrival | None, ticket: bytes, *args: object) -> Any:
    return cls(ticket, *args)


def heaps_for_child(popen: object) -> list[ChildHeap]:
    """All that have been made for one child so far."""
    return list(vars(popen).get(_CHILD_HEAPS, {}).values())


def child_has_started(popen: object) -> None:
    """Leave the tickets to the child alone. Otherwise they last as long as its `Process` does."""
    vars(popen).pop(_CHILD_HEAPS, None)


def reduce_channel(channel: _native.Channel, state: object = None) -> tuple[Any, ...]:
    """Pickle a channel or an event for a child that is being started."""
    to_child = heap_for_child(_native.Channel._heap(channel))
    if to_child is None:
        raise RuntimeError(
            f"{type(channel).__name__} objects should only be shared between processes through "
            "inheritance: pass it to Process or to a Pool's initializer, or use a name"
        )
    return (
        _rebuild_channel,
        (type(channel), to_child, _native.Channel._ticket(channel, to_child.keeper)),
        state,
    )


def _rebuild_channel(cls: Any, _arrival: _Arrival, ticket: bytes) -> Any:
    channel = cls.__new__(cls)
    channel._redeem(ticket)
    return channel
