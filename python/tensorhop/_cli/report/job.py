"""What is known of a job: what its processes wrote in the journal, and what was seen of them."""

import os
import struct
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import _journal
from ..._waiting import attempts

Record = dict[str, Any]
# Two of the native `Side`, without the words that are its own business.
_METER = struct.Struct("5Q24x5Q24x")
_NANOS = 1e9
_LAST_WRITE_SECONDS = 0.2


@dataclass(eq=False)
class Process:
    """Times are on the monotonic clock, and None if they were not measured."""

    pid: int
    began: float
    ended: float | None = None
    name: str = ""
    rank: int | None = None
    # For a child of `multiprocessing`: the site that started it, and its parent.
    site: str | None = None
    parent: "Process | None" = None
    # "forked", "warm" or "cold", and why cold. Both are empty if it never got to its work.
    how: str = ""
    why: str = ""
    ready: float | None = None
    done: float | None = None
    # While its parent waited for its end.
    joined: tuple[float, float] | None = None
    status: int | None = None
    was_killed_by_parent: bool = False
    pickled_bytes: int = 0
    # Its parent's private memory at a fork, and the most of that which it was seen to have copied.
    inherited_bytes: int = 0
    copied_bytes: int = 0
    has_cuda_context: bool = False

    @property
    def seconds(self) -> float:
        return (self.ended or self.began) - self.began


class Side(NamedTuple):
    messages: int
    bytes: int
    work_seconds: float
    wait_seconds: float


class Use(NamedTuple):
    """One process's use of one site, as a "user", a "server", or a loader's "loop"."""

    process: Process
    site: str
    role: str
    sent: Side
    received: Side
    record: Record


class Load(NamedTuple):
    """The threads that were running or waited for a core, and how many processes they were in."""

    threads: int
    processes: int


@dataclass
class Job:
    journal: int
    began: float
    ended: float = 0.0
    status: int = 0
    cores: int = 0
    is_complete: bool = True
    processes: list[Process] = field(default_factory=list)
    # The latest process of each pid.
    by_pid: dict[int, Process] = field(default_factory=dict)
    living: set[Process] = field(default_factory=set)
    sites: dict[str, Record] = field(default_factory=dict)
    asides: list[Record] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    # For how long each was seen, and how often the job was looked at.
    loads: defaultdict[Load, float] = field(default_factory=lambda: defaultdict(float))
    looks: int = 0
    # The command lines of the Pythons in which tensorhop was off.
    strangers: set[str] = field(default_factory=set)
    # Each with where its counters lie.
    _meters: list[tuple[Process, Record, int]] = field(default_factory=list)
    # Where processes count the records that they could not write.
    _losses: list[int] = field(default_factory=list)
    _offset: int = 0

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def catch_up(self) -> None:
        for record, counters, end in _journal.read(self.journal, self._offset):
            self._take(record, counters)
            self._offset = end

    def note_end(self, process: Process, when: float) -> None:
        process.ended = min(process.ended or when, when)
        self.living.discard(process)

    def finish(self, status: int) -> None:
        self.status, self.ended = status, time.monotonic()
        # A process that outlives the job, as a resource tracker does, may be writing still.
        size = os.lseek(self.journal, 0, os.SEEK_END)
        for _ in attempts(_LAST_WRITE_SECONDS, 0.001):
            self.catch_up()
            if self._offset >= size:
                break
        has_lost = any(self._counters(offset)[0] for offset in self._losses)
        self.is_complete &= size <= min(self._offset, _journal.MOST_BYTES) and not has_lost
        for process in list(self.living):
            self.note_end(process, self.ended)
        self._explain_repeated_firsts()
        for process, record, offset in self._meters:
            words = self._counters(offset)
            sent, received = (_side(process, *words[at : at + 5]) for at in (0, 5))
            self.uses.append(Use(process, record["site"], record["role"], sent, received, record))

    def _counters(self, offset: int) -> tuple[int, ...]:
        return _METER.unpack(os.pread(self.journal, _METER.size, offset))

    def _explain_repeated_firsts(self) -> None:
        """A child knows only that it is the first of its kind. One line should have one kind."""
        seen = set()
        for it in self.processes:
            if it.how == "cold" and not it.why:
                if (it.parent, it.site) in seen:
                    it.why = "the parent's environment, folder, limits or signals had changed"
                seen.add((it.parent, it.site))

    def _process(self, pid: int, when: float, may_be_new: bool = False) -> Process:
        found = self.by_pid.get(pid)
        # Pids are used again. A parent's record of a start may come after the child has ended.
        if not found or (may_be_new and found.ended and found.ended < when):
            self.processes.append(found := Process(pid, when))
            self.by_pid[pid] = found
            self.living.add(found)
        return found

    def _take(self, record: Record, counters: int) -> None:
        event, when = record["event"], record["time"]
        process = self._process(record["pid"], when, event in ("python", "ready"))
        process.name = process.name or record.get("name", "")
        if record.get("rank") is not None:
            process.rank = record["rank"]
        if "child" in record:
            child = self._process(record["child"], record.get("began") or when, event == "start")
        match event:
            case "site":
                self.sites.setdefault(record["site"], record)
            case "aside":
                self.asides.append(record)
            case "meter":
                self._meters.append((process, record, counters))
            case "losses":
                self._losses.append(counters)
            case "ready":
                process.ready, process.how, process.why = when, record["how"], record.get("why", "")
                process.inherited_bytes = record.get("inherited_bytes", 0)
                process.name = record["name"]
            case "done":
                process.done = when
                self.note_end(process, when)
            case "exit":
                self.note_end(process, when)
            case "start":
                child.began, child.site, child.parent = record["began"], record["site"], process
                child.pickled_bytes = record["pickled_bytes"]
            case "kill":
                child.was_killed_by_parent = True
            case "end":
                child.status = record["status"]
                self.note_end(child, when)
            case "join" if child.joined is None:
                child.joined, child.status = (record["began"], when), record["status"]
                self.note_end(child, when)


def _side(process: Process, messages: int, size: int, work: int, waited: int, since: int) -> Side:
    unfinished = max(0, (process.ended or 0) - since / _NANOS) if since else 0
    return Side(messages, size, work / _NANOS, waited / _NANOS + unfinished)
