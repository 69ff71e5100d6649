"""What `tensorhop top` knows of the running programs, as the records that --json prints."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from .. import _native, _proc
from .._start.import_log import import_logs_of
from .._stats import waiting_of

Record = dict[str, Any]

_STATES = {b"T": "stopped", b"t": "stopped", b"Z": "ended", b"X": "ended"}
# An ending that is older than this is unlikely to explain anything.
_RECENT_SECONDS = 3600


def _descends_from(pid: int, ancestor: int) -> bool:
    while pid not in (ancestor, 0):
        pid = int(_proc.stat(pid)[1])
    return pid == ancestor


def _children(pid: int) -> str | None:
    """Whether the children that a process spawns start warm, and if not, why."""
    return next((it.describe() for it in import_logs_of(pid)), None)


def _servers(pid: int) -> list[int]:
    """Its fork servers, which start its children for it."""
    return [it for it in _proc.children(pid) if b"'fork_server'" in _proc.read(f"{it}/cmdline")]


def _add_to_process(process: Record) -> None:
    pid, waiting = process["pid"], waiting_of(process)
    state = _STATES.get(_proc.stat(pid)[0], "alive")
    words = _proc.read(f"{pid}/cmdline").rstrip(b"\0")
    for wait in process["waits"]:
        if wait["operation"] != "lock":
            del wait["holder"]
        if wait["operation"] in ("recv", "send"):
            with contextlib.suppress(OSError):
                wait["file"] = os.readlink(f"/proc/{pid}/fd/{wait['target']}")
    process |= {
        "waiting": waiting and waiting._asdict(),
        "waits": [] if state == "ended" else process["waits"],
        "state": state,
        "killed": not process.pop("has_exited") and state == "ended",
        "children": _children(pid) or next(filter(None, map(_children, _servers(pid))), None),
        "command": words.replace(b"\0", b" ").decode(errors="backslashreplace"),
    }


def _largest_first(holder: Record) -> Any:
    return -(holder["host_bytes"] + holder["device_bytes"])


def _heaps(pid: int | None) -> list[Record]:
    for heap in (heaps := _native.census(True)):
        for process in heap["processes"]:
            _add_to_process(process)
        heap["processes"].sort(key=_largest_first)
        heap["channels"].sort(key=_largest_first)
        recent = (each for each in heap["ended"] if each["seconds_ago"] < _RECENT_SECONDS)
        heap["ended"] = sorted(recent, key=lambda ending: ending["seconds_ago"])
    return [
        heap
        for heap in heaps
        if pid is None or any(_descends_from(each["pid"], pid) for each in heap["processes"])
    ]


def _add_rates(heaps: list[Record], earlier: list[Record], seconds: float) -> None:
    known = {(heap["id"], each["id"]): each for heap in earlier for each in heap["channels"]}
    for heap in heaps:
        for channel in heap["channels"]:
            channel["puts_per_second"] = None
            before = known.get((heap["id"], channel["id"]))
            # A channel that is new may have the id of one that is gone.
            if before and before["puts"] <= channel["puts"] and before["name"] == channel["name"]:
                channel["puts_per_second"] = (channel["puts"] - before["puts"]) / seconds


def frames(interval: float, pid: int | None) -> Iterator[list[Record]]:
    """The heaps, again and again. With a `pid`, only those of that process and its descendants."""
    then, earlier = time.monotonic(), _heaps(pid)
    while True:
        time.sleep(interval)
        now, heaps = time.monotonic(), _heaps(pid)
        _add_rates(heaps, earlier, now - then)
        yield heaps
        then, earlier = now, heaps
