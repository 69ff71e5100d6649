"""The report, as the records that `--report=FILE` writes. docs/report.md describes them."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ... import __version__
from .job import Job, Process, Record, Use

_FIRST_CHILD = "the first always is, to learn what the others need imported"


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """For how long at least one of them lasted."""
    total, reached = 0.0, 0.0
    for began, ended in sorted(spans):
        total += max(0, ended - max(began, reached))
        reached = max(reached, ended)
    return total


def starts(workers: Iterable[Process]) -> list[tuple[float, float]]:
    """From the call of `start` until the child begins its work."""
    return [(it.began, it.ready) for it in workers if it.ready]


def ends(workers: Iterable[Process]) -> list[tuple[float, float]]:
    """While a parent waited for a child whose work was done."""
    return [(max(it.done, it.joined[0]), it.joined[1]) for it in workers if it.done and it.joined]


def _short(file: str) -> str:
    """Within the working folder if it lies there, or within its package."""
    inner = file.rpartition("-packages/")[2]
    try:
        return inner.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return inner


def _where(record: Record) -> Record:
    file, line = record.get("file") or None, record.get("line") or None
    return {"file": file, "line": line, "where": file and f"{_short(file)}:{line}"}


def describe(job: Job, site: str, uses: Sequence[Use] = ()) -> Record:
    # A channel that was made outside the job has no record of its own.
    record = job.sites.get(site) or uses[0].record
    names = {it.record.get("channel_name") for it in uses}
    name = names.pop() if len(names) == 1 else None
    return {"kind": record["kind"], **_where(record), "name": name}


def workers_by_site(job: Job) -> dict[str, list[Process]]:
    """A pool's workers belong to the pool, whichever line or thread has started them."""
    pools = {
        use.process: use.site
        for use in job.uses
        if use.role == "server" and job.sites.get(use.site, {}).get("kind") in ("pool", "executor")
    }
    # One that never got to serve was started by the pool's line, or by the same as its siblings.
    heirs = {(it.parent, it.site): site for it, site in pools.items()}
    found = defaultdict(list)
    for it in job.processes:
        if it.site:
            found[pools.get(it) or heirs.get((it.parent, it.site), it.site)].append(it)
    return found


def _workers(job: Job, site: str, workers: list[Process]) -> Record:
    how = Counter(it.how for it in workers)
    causes = defaultdict(list)
    for it in (it for it in workers if it.how == "cold"):
        causes[it.why or _FIRST_CHILD].append(it)
    return {
        **describe(job, site),
        "started": len(workers),
        **{name: how[name] for name in ("forked", "warm", "cold")},
        "never_ready": how[""],
        "cold_because": [
            {"why": why, "workers": len(cold), "starting_seconds": covered(starts(cold))}
            for why, cold in causes.items()
        ],
        "starting_seconds": covered(starts(workers)),
        "ending_seconds": covered(ends(workers)),
    }


def _rank(process: Process) -> int | None:
    return _rank(process.parent) if process.rank is None and process.parent else process.rank


def _names(uses: list[Use], otherwise: str) -> str:
    names = Counter(it.process.name or "python" for it in uses)
    return otherwise if len(names) != 1 else next(iter(names))


def _wait(who: str, whom: str, uses: list[Use], seconds: Callable[[Use], float]) -> Record:
    def share(some: list[Use]) -> float:
        # Several threads of a process can wait at once.
        waited = sum(min(seconds(it), it.process.seconds) for it in some)
        return waited / (sum(it.process.seconds for it in some) or 1)

    ranks = sorted({rank for it in uses if (rank := _rank(it.process)) is not None})
    return {
        "who": who,
        "for": whom,
        "processes": len(uses),
        "seconds_each": sum(map(seconds, uses)) / len(uses),
        "share": share(uses),
        "share_by_rank": {
            str(rank): share([it for it in uses if _rank(it.process) == rank]) for rank in ranks
        },
    }


def _to_receive(use: Use) -> float:
    return use.received.wait_seconds


def _to_send(use: Use) -> float:
    return use.sent.wait_seconds


def _in_all(use: Use) -> float:
    return _to_receive(use) + _to_send(use)


Wait = tuple[str, str, list[Use], Callable[[Use], float]]


def _loader(site: str, uses: list[Use]) -> tuple[Record, list[Wait]]:
    loops = [it for it in uses if it.role == "loop"]
    workers = [it for it in uses if it.role == "user" and it.process.site == site]
    figures = {
        "messages": sum(it.received.messages for it in loops),
        "bytes": sum(it.sent.bytes for it in workers),
        "epochs": max((it.sent.messages for it in loops), default=0),
        "num_workers": max((it.record.get("workers", 0) for it in loops), default=0),
    }
    return figures, [
        ("the loop", "batches", loops, _to_receive),
        ("the loop", "epochs to start and end", loops, _to_send),
        ("workers", "the loop", workers, _in_all),
    ]


def _called(kind: str, uses: list[Use]) -> tuple[Record, list[Wait]]:
    callers, servers = ([it for it in uses if it.role == role] for role in ("user", "server"))
    figures = {
        "messages": max(
            sum(it.sent.messages for it in callers), sum(it.received.messages for it in servers)
        ),
        "bytes": sum(it.sent.bytes + it.received.bytes for it in servers or callers),
    }
    caller = _names(callers, "callers")
    server, task = ("servers", "calls") if kind == "service" else ("workers", "tasks")
    return figures, [
        # One that uses callbacks or asyncio has no waits to measure.
        (caller, server, [it for it in callers if _to_receive(it)], _to_receive),
        (server, task, servers, _to_receive),
        (server, f"{caller} to take results", [it for it in servers if _to_send(it)], _to_send),
    ]


def _stream(uses: list[Use]) -> tuple[Record, list[Wait]]:
    senders = [it for it in uses if it.sent.messages or _to_send(it)]
    receivers = [it for it in uses if it.received.messages or _to_receive(it)]
    # The senders may belong to another job.
    sides = [it.sent for it in senders] or [it.received for it in receivers]
    figures = {"messages": sum(it.messages for it in sides), "bytes": sum(it.bytes for it in sides)}
    sender, receiver = _names(senders, "senders"), _names(receivers, "receivers")
    return figures, [
        (receiver, f"{sender} to send", receivers, _to_receive),
        (sender, f"{receiver} to receive", senders, _to_send),
    ]


def _use(use: Use) -> Record:
    about = {"pid": use.process.pid, "name": use.process.name, "rank": _rank(use.process)}
    sides = {"sent": use.sent._asdict(), "received": use.received._asdict()}
    return {**about, "role": use.role, "seconds": use.process.seconds, **sides}


def _channel(job: Job, site: str, uses: list[Use]) -> Record:
    kind = (about := describe(job, site, uses))["kind"]
    if kind == "loader":
        figures, waits = _loader(site, uses)
    elif kind == "service" or any(it.role == "server" for it in uses):
        figures, waits = _called(kind, uses)
    else:
        figures, waits = _stream(uses)
    return {
        **about,
        **figures,
        "pickling_and_copying_seconds": sum(map(work, uses)),
        "waits": [_wait(*wait) for wait in waits if wait[2]],
        "uses": list(map(_use, uses)),
    }


def work(use: Use) -> float:
    return use.sent.work_seconds + use.received.work_seconds


def _weight(channel: Record) -> Any:
    waits = (it["seconds_each"] for it in channel["waits"])
    return channel["messages"] > 0, channel["pickling_and_copying_seconds"] + max(waits, default=0)


def _not_carried(job: Job) -> Iterator[Record]:
    for record in {
        (it["what"], it["why"], it["file"], it["line"]): it for it in job.asides
    }.values():
        yield {"what": record["what"], "why": record["why"], **_where(record)}
    why = "tensorhop was off there, or is not installed, or could not reach this report"
    for command in sorted(job.strangers):
        yield {"what": command, "why": why, **_where({})}


def of(job: Job, command: Sequence[str]) -> Record:
    uses = defaultdict(list)
    for use in job.uses:
        uses[use.site].append(use)
    workers = [_workers(job, *group) for group in workers_by_site(job).items()]
    channels = [_channel(job, *group) for group in uses.items()]
    return {
        "tensorhop": __version__,
        "command": list(command),
        "status": job.status,
        "seconds": job.seconds,
        "cores": job.cores,
        "processes": len(job.processes),
        "ranks": sorted({it.rank for it in job.processes if it.rank is not None}),
        "is_complete": job.is_complete,
        "workers": sorted(workers, key=lambda it: -it["starting_seconds"] - it["ending_seconds"]),
        "channels": sorted(channels, key=_weight, reverse=True),
        "not_carried": list(_not_carried(job)),
    }
