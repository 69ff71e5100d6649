"""The report as one screen of text."""

import os
import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from .. import display
from ..display import plain
from ..sizes import size
from .findings import duration, signal_name, title
from .job import Record

_WIDEST, _BAR = 100, 10
_MOST_WORKERS, _MOST_CHANNELS, _MOST_ASIDES = 3, 4, 3
# Ranks whose waits differ more than this are named.
_UNEVEN = 0.1


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"


def _rows(*rows: tuple[Text | str, Text]) -> Table:
    """Text that wraps beside its mark."""
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"))
    for row in rows:
        grid.add_row(*row)
    return grid


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _heading(report: Record, width: int) -> Iterator[RenderableType]:
    program, *arguments = report["command"]
    command = shlex.join([os.path.basename(program), *arguments])
    yield plain(_cut(f"tensorhop report: {command}", width), "bold")
    status, ranks = report["status"], len(report["ranks"])
    facts = [
        duration(report["seconds"]),
        f"ended by {signal_name(-status)}" if status < 0 else f"exit status {status}",
        _count(report["processes"], "Python process", "es"),
        *[_count(ranks, "rank")] * (ranks > 1),
        _count(report["cores"], "core"),
    ]
    yield ", ".join(facts)
    if not report["is_complete"]:
        yield Text("A part of the job could not be recorded, and is missing here.", "yellow")


def _workers(groups: list[Record]) -> Iterator[RenderableType]:
    figures = map(display.figure, ("started", "starting", "ending"))
    table = display.table(Column("Workers", overflow="fold"), *figures)
    for group in groups:
        kinds = (it for it in ("warm", "forked", "cold", "never_ready") if group[it])
        how = ", ".join(f"{group[it]:,} {it.replace('_', ' ')}" for it in kinds)
        ending = duration(group["ending_seconds"]) if group["ending_seconds"] else "-"
        table.add_row(plain(title(group)), how, duration(group["starting_seconds"]), ending)
    yield table
    causes = [(it, group) for group in groups for it in group["cold_because"]]
    for it, group in sorted(causes, key=lambda pair: -pair[0]["starting_seconds"])[:_MOST_WORKERS]:
        whose = f" of {title(group)}" * (len(groups) > 1)
        text = f"{it['workers']:,} cold{whose}, in {duration(it['starting_seconds'])}: {it['why']}"
        yield _rows(("  ", plain(text, "dim")))


def _wait(wait: Record, marks: str) -> tuple[Text, Text]:
    filled = round(_BAR * wait["share"])
    figures = f" {wait['share']:4.0%} {duration(wait['seconds_each']):>7}  "
    bar = Text.assemble("  ", (marks[0] * filled, "cyan"), (marks[1] * (_BAR - filled), "dim"))
    many = f" ({wait['processes']:,})" * (wait["processes"] > 1)
    words = f"{wait['who']}{many} waited for {wait['for']}"
    shares = wait["share_by_rank"]
    if shares and max(shares.values()) - min(shares.values()) > _UNEVEN:
        least, most = (pick(shares, key=shares.get) for pick in (min, max))
        words += f", from {shares[least]:.0%} (rank {least}) to {shares[most]:.0%} (rank {most})"
    return bar + figures, plain(words)


def _channels(channels: list[Record], marks: str) -> Iterator[RenderableType]:
    legend = " (the share of each process's life, and its time)"
    yield Text.assemble(("Who waited for whom", "bold"), (legend, "dim"))
    for channel in channels:
        nouns = {"loader": ("batch", "es"), "pool": ("task", "s"), "executor": ("task", "s")}
        facts = [_count(channel["messages"], *nouns.get(channel["kind"], ("message", "s")))]
        if channel.get("num_workers") == 0:
            facts.append("no workers")
        else:
            work = duration(channel["pickling_and_copying_seconds"])
            facts += [size(channel["bytes"]), f"{work} pickling and copying"]
        yield plain(f"{title(channel)}: {', '.join(facts)}")
        if channel["waits"]:
            yield _rows(*(_wait(wait, marks) for wait in channel["waits"]))


def _not_carried(asides: list[Record]) -> Iterator[RenderableType]:
    yield Text("Not carried by tensorhop", "bold")
    for aside in asides:
        what = " at ".join(filter(None, (_cut(aside["what"], 60), aside["where"])))
        yield _rows(("- ", plain(f"{what}: {aside['why']}")))


def _findings(findings: list[Record]) -> Iterator[RenderableType]:
    yield Text("Findings" if findings else "No findings.", "bold")
    for number, finding in enumerate(findings, 1):
        text, remedy = plain(finding["text"], "yellow"), plain(finding["remedy"])
        yield _rows((f"{number}. ", text), ("", remedy))


def _parts(report: Record, width: int, marks: str) -> Iterator[list[RenderableType]]:
    yield list(_heading(report, width))
    left_out = 0
    for key, most, draw in (
        ("workers", _MOST_WORKERS, _workers),
        ("channels", _MOST_CHANNELS, lambda some: _channels(some, marks)),
        ("not_carried", _MOST_ASIDES, _not_carried),
    ):
        left_out += len(report[key][most:])
        if report[key]:
            yield list(draw(report[key][:most]))
    if not report["processes"]:
        yield ["No Python of this job had tensorhop, so nothing was measured."]
    elif not report["workers"] and not report["channels"]:
        yield ["No loader, pool, queue or worker of multiprocessing was seen."]
    more = f"{_count(left_out, 'more row')} would not fit: --report=FILE has them all."
    yield [*_findings(report["findings"]), *[Text(more, "dim")] * bool(left_out)]


def show(report: Record) -> None:
    console = display.console(stderr=True)
    console.width = min(console.width, _WIDEST)
    for part in _parts(report, console.width, "█░" if console.encoding.startswith("utf") else "#."):
        console.print()
        for each in part:
            console.print(each)
