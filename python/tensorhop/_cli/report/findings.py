"""What is worth changing in a job, with the measurement that shows it and the remedy."""

import signal
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ... import cuda
from ..._start.import_log import NOTHING_HEAVY
from ..sizes import size
from . import summary
from .job import Job, Process, Record
from .samples import LARGE_BYTES

_MOST = 3
# Less time than this is not worth anybody's attention, whatever its share.
_LEAST_SECONDS = 0.5
# Of the job's time, or of a process's.
_NOTABLE, _LARGE = 0.1, 0.25
# So that one look cannot make up a large share.
_LEAST_LOOKS = 5
# Below this, most of a message's cost is that of being a message.
_SMALL_MESSAGE_SECONDS = 50e-6
# Any other signal is somebody's way to end a worker.
_FATAL = (
    signal.SIGKILL,
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGABRT,
    signal.SIGFPE,
    signal.SIGILL,
)


class Finding(NamedTuple):
    # The share of the time that it concerns. Faults that cost no time have a fixed place.
    weight: float
    id: str
    text: str
    remedy: str


def title(site: Record) -> str:
    """As in "loader train.py:31"."""
    name = site["name"] and f'"{site["name"]}"'
    return " ".join(filter(None, (site["kind"], name, site["where"])))


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:.0f} min"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _at_once(workers: list[Process]) -> int:
    changes = sorted(step for it in workers for step in ((it.began, 1), (it.ended or 0, -1)))
    most = now = 0
    for _, step in changes:
        most = max(most, now := now + step)
    return most


def _killed(site: Record, workers: list[Process]) -> Iterator[Finding]:
    statuses = (-(it.status or 0) for it in workers if not it.was_killed_by_parent)
    signals = Counter(number for number in statuses if number in _FATAL)
    for number, count in signals.most_common(1):
        yield Finding(
            2,
            "killed_worker",
            f"{signal_name(number)} ended {count} of the workers of {title(site)}.",
            "Unless the program sent it, see `dmesg`: the kernel does when memory runs out."
            if number == signal.SIGKILL
            else "Run with PYTHONFAULTHANDLER=1 to see where.",
        )


def _copies(site: Record, workers: list[Process]) -> Iterator[Finding]:
    most, count = max(max(it.pickled_bytes, it.copied_bytes) for it in workers), _at_once(workers)
    if most >= LARGE_BYTES and count > 1:
        is_pickled = any(it.pickled_bytes == most for it in workers)
        how = "was sent a pickle of" if is_pickled else "has copied, after its fork,"
        yield Finding(
            0.3,
            "copied_dataset",
            f"A worker of {title(site)} {how} {size(most)}, and {count} run at once.",
            "Hold the data once: tensorhop.freeze(records), or tensorhop.share(array).",
        )


def _contexts(site: Record, workers: list[Process]) -> Iterator[Finding]:
    count = _at_once([it for it in workers if it.has_cuda_context])
    # A process for each GPU needs its context.
    if count > 1 and (site["kind"] == "loader" or count > max(1, cuda.device_count())):
        yield Finding(
            0.3,
            "cuda_in_workers",
            f"{count} workers of {title(site)} each hold a CUDA context, which takes GPU memory.",
            "Keep workers on the CPU, and move batches to the GPU in the process that uses them.",
        )


def _starts(job: Job, site: Record, workers: list[Process]) -> Iterator[Finding]:
    def is_notable(seconds: float) -> bool:
        return seconds >= max(_LEAST_SECONDS, _NOTABLE * job.seconds)

    cold = [it for it in workers if it.how == "cold" and it.why not in ("", NOTHING_HEAVY)]
    if len(cold) > 1 and is_notable(seconds := summary.covered(summary.starts(cold))):
        ((why, _),) = Counter(it.why for it in cold).most_common(1)
        yield Finding(
            seconds / job.seconds,
            "cold_starts",
            f"{len(cold)} workers of {title(site)} started cold, in {duration(seconds)}: {why}.",
            "Put imports first and work under `if __name__ == '__main__'`, and pass what differs "
            'as arguments. "Warm starts" in docs/unedited.md has each cause.',
        )
        return
    first_end = min(it.ended or job.ended for it in workers)
    again = [it for it in workers if it.began > first_end]
    seconds = summary.covered(summary.starts(again) + summary.ends(again))
    if len(again) > 1 and is_notable(seconds):
        yield Finding(
            seconds / job.seconds,
            "restarted_workers",
            f"Starting and ending the workers of {title(site)} again took {duration(seconds)}.",
            "Give the loader persistent_workers=True."
            if site["kind"] == "loader"
            else "Keep the workers for longer: make one pool, and use it for all the work.",
        )


def _starved(job: Job, loader: Record) -> Iterator[Finding]:
    wait = next((it for it in loader["waits"] if it["for"] == "batches"), None)
    if not wait:
        return
    # One rank that waits holds up all the others.
    shares = wait["share_by_rank"]
    rank = max(shares, key=shares.get) if len(shares) > 1 else None
    share, who = (shares[rank], f"Rank {rank}") if rank else (wait["share"], "The loop")
    if share < _LARGE or wait["seconds_each"] * wait["processes"] < _LEAST_SECONDS:
        return
    workers, cores = loader["num_workers"], job.cores // wait["processes"]
    if not workers:
        remedy = "It loads them itself: give the loader num_workers."
    elif workers < cores:
        remedy = f"Raise num_workers from {workers}, towards the {cores} cores that each loop has."
    else:
        remedy = (
            "Its workers have no core to spare: make __getitem__ cheaper, or cache its results."
        )
    text = f"{who} spent {share:.0%} of its time waiting for {title(loader)}."
    yield Finding(share, "waits_for_loader", text, remedy)


def _pickling(channel: Record) -> Iterator[Finding]:
    def work(use: Record) -> float:
        return float(use["sent"]["work_seconds"] + use["received"]["work_seconds"])

    busiest = max(channel["uses"], key=work)
    share = min(1, work(busiest) / (busiest["seconds"] or 1))
    if work(busiest) >= _LEAST_SECONDS and share >= _LARGE:
        each = channel["bytes"] / max(1, channel["messages"])
        yield Finding(
            share,
            "pickling",
            f"{busiest['name'] or 'A process'} spent {share:.0%} of its time pickling and copying "
            f"for {title(channel)}, at {size(each)} a message.",
            "Send fewer, larger messages: batch them, or give `map` a chunksize."
            if channel["pickling_and_copying_seconds"]
            < _SMALL_MESSAGE_SECONDS * channel["messages"]
            else "Send arrays, not many small objects, and tensorhop.share what is sent again.",
        )


def _threads(job: Job) -> Iterator[Finding]:
    # More processes than cores only take turns. It is teams of threads that wait for each other.
    loads = [it for it in job.loads if it.threads >= 1.5 * max(job.cores, it.processes)]
    seconds = sum(job.loads[it] for it in loads)
    if job.looks >= _LEAST_LOOKS and seconds >= max(_LEAST_SECONDS, _LARGE * job.seconds):
        threads = sum(it.threads * job.loads[it] for it in loads) / seconds
        processes = round(sum(it.processes * job.loads[it] for it in loads) / seconds)
        yield Finding(
            seconds / job.seconds,
            "too_many_threads",
            f"For {seconds / job.seconds:.0%} of the time, about {threads:.0f} threads competed "
            f"for {job.cores} core{'s' * (job.cores > 1)}.",
            f"Set OMP_NUM_THREADS={max(1, job.cores // processes)}, or limit each worker's threads "
            "as torch.set_num_threads does.",
        )


def _all(job: Job, report: Record) -> Iterator[Finding]:
    for name, workers in summary.workers_by_site(job).items():
        site = summary.describe(job, name)
        for find in (_killed, _copies, _contexts):
            yield from find(site, workers)
        yield from _starts(job, site, workers)
    for channel in report["channels"]:
        yield from _pickling(channel)
        if channel["kind"] == "loader":
            yield from _starved(job, channel)
    yield from _threads(job)


def of(job: Job, report: Record) -> list[Record]:
    """The weightiest, and only one of each kind."""
    chosen: dict[str, Record] = {}
    for it in sorted(_all(job, report), reverse=True):
        chosen.setdefault(it.id, {"id": it.id, "text": it.text, "remedy": it.remedy})
    return list(chosen.values())[:_MOST]
