"""Who holds how much shared memory, and who waits on what."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from . import _native


class Waiting(NamedTuple):
    """What a process is asleep in."""

    channel: int
    """The `id` of a channel of the same heap. Events and locks have one too, but are not listed."""
    operation: str
    """One of "get", "put", "join", "call", "event", "lock", "semaphore", "condition", "barrier"."""


class ProcessStats(NamedTuple):
    """One process. Memory that several hold counts for each."""

    pid: int
    """As the process itself sees it, which in a container is not as the host does."""
    host_bytes: int
    device_bytes: int
    waiting: Waiting | None


class SubscriberStats(NamedTuple):
    """One subscription of a `Topic`."""

    pid: int
    depth: int
    """The messages that wait for it."""
    bytes: int
    """What those count for."""
    maxsize: int
    maxbytes: int
    drops_oldest: bool
    """If not, it holds publishers back while it is full."""
    dropped: int


class ChannelStats(NamedTuple):
    """One `Queue`, `Topic`, `Latest`, `Store`, `Service` or frozen container."""

    id: int
    kind: Literal["queue", "topic", "latest", "store", "service", "frozen"]
    name: str | None
    depth: int
    """The messages, values or items in it now, or the calls that wait for a server."""
    maxsize: int
    """0 is no limit."""
    puts: int
    """The messages ever put, or the versions, values or calls."""
    dropped: int
    """To make room."""
    host_bytes: int
    """Held by what is in it."""
    device_bytes: int
    subscribers: tuple[SubscriberStats, ...]
    """A topic's. The one that lags most comes first."""


class HeapStats(NamedTuple):
    """One heap: the memory that a family of processes shares."""

    id: str
    budget_bytes: int
    """The most host memory that it may take."""
    committed_bytes: int
    """Taken from the system: in use, kept warm for the next message, or about to go back."""
    used_bytes: int
    """Held by a process or a message. What several hold counts once."""
    device_pool_bytes: int
    """Taken from the CUDA driver, in use or not. Loans are not part of it."""
    in_transit_host_bytes: int
    """In pipes, or on the way to a child or to another heap."""
    in_transit_device_bytes: int
    processes: tuple[ProcessStats, ...]
    channels: tuple[ChannelStats, ...]


class Stats(NamedTuple):
    """What `stats` returns."""

    heaps: tuple[HeapStats, ...]
    errors: tuple[str, ...]
    """This process's latest errors that no call could raise. Each was logged once, too."""
    table_bytes: int
    """The heaps' records of blocks and their holders, which come on top of the budgets."""

    @property
    def used_bytes(self) -> int:
        """The host memory in use, over all heaps."""
        return sum(heap.used_bytes for heap in self.heaps)

    @property
    def committed_bytes(self) -> int:
        """The host memory taken from the system, over all heaps."""
        return sum(heap.committed_bytes for heap in self.heaps)


# The waits that are not on anything in the heap.
_ELSEWHERE = ("recv", "send", "select", "process", "memory")


def waiting_of(process: dict[str, Any]) -> Waiting | None:
    for wait in process["waits"]:
        if wait["operation"] not in _ELSEWHERE:
            return Waiting(wait["target"], wait["operation"].removesuffix("_async"))
    return None


def _picker(cls: Any) -> Callable[[dict[str, Any]], Any]:
    fields_of = operator.itemgetter(*cls._fields)
    return lambda record: tuple.__new__(cls, fields_of(record))


_to_process, _to_channel, _to_heap = map(_picker, (ProcessStats, ChannelStats, HeapStats))
_to_subscriber = _picker(SubscriberStats)


def stats() -> Stats:
    """Return the figures of every heap that this process belongs to.

    It first gives back what can be, such as the memory of dead processes.
    """
    heaps, table_bytes = [], 0
    for heap in _native.census(False):
        for process in heap["processes"]:
            process["waiting"] = waiting_of(process)
        for channel in heap["channels"]:
            channel["subscribers"] = tuple(map(_to_subscriber, channel["subscribers"]))
        heap["processes"] = tuple(map(_to_process, heap["processes"]))
        heap["channels"] = tuple(map(_to_channel, heap["channels"]))
        heaps.append(_to_heap(heap))
        table_bytes += heap["table_bytes"]
    return Stats(tuple(heaps), tuple(_native.reports()), table_bytes)
