"""`tensorhop top`: the heaps of this user's running programs."""

import itertools
import json
import os
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from . import display, snapshot
from .sizes import size
from .snapshot import Record

# A pid, two sizes, and the gaps between columns.
_FIGURES_WIDTH = 35
_NAME_WIDTH = 24
# How each wait reads, but for those on a channel.
_PHRASES = {
    "event": "event {target}",
    "lock": "lock {target}",
    "semaphore": "semaphore {target}",
    "condition": "condition {target}",
    "barrier": "barrier {target}",
    "recv": "recv on {file}",
    "send": "send on {file}",
    "select": "any of {target} pipes or processes",
    "process": "the end of process {target}",
    "memory": "room in the heap",
}


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _title(channel: Record) -> str:
    name = "" if channel["name"] is None else f' "{channel["name"]}"'
    return f"{channel['kind']} {channel['id']}{name}"


def _describe(wait: Record, channels: dict[int, Record]) -> str:
    if phrase := _PHRASES.get(wait["operation"]):
        text = phrase.format_map({"file": "a pipe", **wait})
    elif channel := channels.get(wait["target"]):
        owner = f" ({channel['belongs_to']})" if channel["belongs_to"] else ""
        text = f"{wait['operation']} on {_title(channel)}{owner}"
    else:
        text = wait["operation"]
    holder = f", held by {wait['holder']}" if wait.get("holder") else ""
    return f"{text}{holder}, {_duration(wait['seconds'])}"


def _activity(process: Record, channels: dict[int, Record]) -> Text:
    lines = [display.plain(_describe(wait, channels), "yellow") for wait in process["waits"]]
    if process["state"] != "alive":
        lines.insert(0, Text(process["state"] + (": killed" if process["killed"] else ""), "red"))
    return Text("\n").join(lines or [Text("-")])


def _draw_ending(ending: Record) -> Text:
    how = "was killed, or called os._exit or exec" if ending["killed"] else "exited"
    who = " ".join(filter(None, (str(ending["pid"]), ending["name"])))
    text = f"{who} {how}; noticed {_duration(ending['seconds_ago'])} ago"
    return display.plain(text, "red" if ending["killed"] else "dim")


def _depth(channel: Record) -> str:
    depth = f"{channel['depth']}/{channel['maxsize']}" if channel["maxsize"] else channel["depth"]
    return f"{depth}, up to {size(channel['maxbytes'])}" if channel["maxbytes"] else str(depth)


def _draw_subscribers(topic: Record) -> Iterator[Text]:
    yield display.plain(f"{_title(topic)}: {len(topic['subscribers'])} subscribers")
    for place, each in enumerate(topic["subscribers"]):
        missed = f", missed {each['dropped']}" if each["drops_oldest"] else ""
        lags = ", lags most" if place == 0 and each["depth"] else ""
        text = f"  process {each['pid']}: waiting {_depth(each)}{missed}{lags}"
        yield display.plain(text, "yellow" if lags else "")


def _held(holder: Record) -> list[str]:
    return [
        size(count) if count else "-" for count in (holder["host_bytes"], holder["device_bytes"])
    ]


def _draw_heap(heap: Record, width: int) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"heap {heap['id']}", "bold"),
        f"  {size(heap['used_bytes'])} used, {size(heap['committed_bytes'])} committed, "
        f"budget {size(heap['budget_bytes'])}",
    )
    for key, label in (
        ("device_pool_bytes", "device pool"),
        ("in_transit_host_bytes", "host memory in pipes or on the way"),
        ("in_transit_device_bytes", "device memory in pipes or on the way"),
    ):
        if heap[key]:
            yield f"{label}: {size(heap[key])}"
    by_id = {channel["id"]: channel for channel in heap["channels"]}
    figures = ("depth", "puts/s", "dropped", "host", "device")
    words = (Column(header, overflow="fold") for header in ("channel", "belongs to"))
    channels = display.table(*words, *map(display.figure, figures))
    for channel in heap["channels"]:
        rate = channel["puts_per_second"]
        channels.add_row(
            display.plain(_title(channel)),
            display.plain(channel["belongs_to"] or "-"),
            _depth(channel),
            "-" if rate is None else f"{rate:,.0f}",
            str(channel["dropped"]),
            *_held(channel),
        )
    if by_id:
        yield channels
    for channel in (each for each in heap["channels"] if "servers" in each):
        counts = "{callers} callers, {servers} servers, {running} calls running, {depth} waiting"
        yield display.plain(f"{_title(channel)}: {counts.format_map(channel)}")
    for channel in (each for each in heap["channels"] if each["kind"] == "topic"):
        yield from _draw_subscribers(channel)
    activities = [_activity(process, by_id) for process in heap["processes"]]
    lines = [line.cell_len for each in activities for line in each.split()]
    waits_width = min(width // 3, max([len("waits for"), *lines]))
    name_width = min(_NAME_WIDTH, width // 6)
    command_width = max(10, width - _FIGURES_WIDTH - waits_width - name_width)
    # On a narrow terminal it is the command that gives way, not a figure.
    processes = display.table(
        display.figure("pid"),
        Column("name", max_width=name_width, no_wrap=True),
        *map(display.figure, ("host", "device")),
        Column("waits for", width=waits_width, overflow="fold"),
        Column("command", max_width=command_width, no_wrap=True),
    )
    for process, activity in zip(heap["processes"], activities, strict=True):
        # The interpreter's folder would push out the part that tells programs apart.
        program, space, arguments = process["command"].partition(" ")
        command = display.plain(os.path.basename(program) + space + arguments)
        name = display.plain(process["name"] or "-")
        processes.add_row(str(process["pid"]), name, *_held(process), activity, command)
    yield processes
    for process in (each for each in heap["processes"] if each["children"]):
        yield display.plain(f"children of {process['pid']} start {process['children']}", "dim")
    yield from map(_draw_ending, heap["ended"])
    yield ""


def _draw(heaps: list[Record], width: int, pid: int | None) -> RenderableType:
    if not heaps and pid is not None:
        return f"Neither process {pid} nor any that it started has a tensorhop heap open."
    if not heaps:
        return "No program of this user has a tensorhop heap open."
    return Group(*(part for heap in heaps for part in _draw_heap(heap, width)))


def run(as_json: bool, once: bool, interval: float, pid: int | None) -> int:
    frames = itertools.islice(snapshot.frames(interval, pid), 1 if once else None)
    console = display.console()
    if as_json:
        for heaps in frames:
            print(json.dumps({"heaps": heaps}), flush=True)
    elif once or not console.is_interactive:
        for heaps in frames:
            console.print(_draw(heaps, console.width, pid))
    else:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for heaps in frames:
                heading = Text("tensorhop top: Ctrl-C leaves\n", "dim")
                live.update(Group(heading, _draw(heaps, console.width, pid)), refresh=True)
    return 0
