"""Looking at a job's processes through /proc: their threads, memory and CUDA contexts."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable

from ... import _native, _proc
from .job import Job, Load

_SHORTEST_PAUSE = 0.1
# After each look, this many times as long passes before the next of its kind.
_RESTS = 250
# The driver starts one for each context.
_CUDA_THREAD = b"cuda-EvtHandlr"
# A smaller parent has no large dataset for a fork to copy.
LARGE_BYTES = 64 << 20


class Sampler:
    def __init__(self, job: Job) -> None:
        self.job, self.last_load = job, job.began
        self.due: dict[Callable[[int], None], float] = dict.fromkeys(
            (self._look_at_threads, self._look_at_memory), job.began + _SHORTEST_PAUSE
        )
        self.most_cores = job.cores = _native.cores()
        self.cores: set[int] = set()
        # How often each Python has been seen that the journal does not know.
        self.unknown: Counter[int] = Counter()

    def look(self, pid: int) -> float:
        """Take the looks that are due, and return the time until the next."""
        for look, due in self.due.items():
            if time.monotonic() >= due:
                self.job.catch_up()
                began = time.process_time()
                look(pid)
                pause = max(_SHORTEST_PAUSE, _RESTS * (time.process_time() - began))
                self.due[look] = time.monotonic() + pause
        return max(0, min(self.due.values()) - time.monotonic())

    def _look_at_threads(self, root: int) -> None:
        job, now, running = self.job, time.monotonic(), Counter[int]()
        # Each with its parent. One that has lost its parent is still known from the journal.
        parents = dict.fromkeys((root, *(it.pid for it in job.living)), 0)
        for pid in (pending := list(parents)):
            is_alive, process = False, job.by_pid.get(pid)
            for thread in _proc.threads(pid):
                stat = _proc.read(f"{pid}/task/{thread}/stat").partition(b" (")[2]
                name, _, state = stat.rpartition(b") ")
                is_alive |= state[:1] not in b"ZX"
                running[pid] += state[:1] == b"R"
                if process and name == _CUDA_THREAD:
                    process.has_cuda_context = True
                children = set(_proc.children(pid, thread))
                pending += (new := children - parents.keys())
                parents |= dict.fromkeys(new, pid)
            if process in job.living and not is_alive:
                job.note_end(process, now)
            elif not process:
                self._note_if_stranger(pid, parents[pid])
            if running[pid]:
                with contextlib.suppress(OSError):
                    self.cores |= os.sched_getaffinity(pid)
        job.cores = min(self.most_cores, len(self.cores) or self.most_cores)
        job.loads[Load(running.total(), len(+running))] += now - self.last_load
        job.looks += 1
        self.last_load = now

    def _note_if_stranger(self, pid: int, parent: int) -> None:
        with contextlib.suppress(OSError):
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python"):
                words = _proc.read(f"{pid}/cmdline")
                # A bare fork writes nothing, and a new Python needs a moment.
                self.unknown[pid] += bool(words) and words != _proc.read(f"{parent}/cmdline")
                if self.unknown[pid] == 3:
                    self.job.strangers.add(os.fsdecode(words.replace(b"\0", b" ")).strip())

    def _look_at_memory(self, _root: int) -> None:
        """At one forked worker of each site, the oldest, since the kernel walks all its pages."""
        forks = [it for it in self.job.living if it.inherited_bytes >= LARGE_BYTES]
        for process in {it.site: it for it in sorted(forks, key=lambda it: -it.began)}.values():
            rows = map(bytes.split, _proc.read(f"{process.pid}/smaps_rollup").splitlines()[1:])
            sizes = Counter({row[0]: int(row[1]) << 10 for row in rows if len(row) == 3})
            # A copied page is private, but unlike a new one it does not add to the total.
            new = max(0, sizes[b"Anonymous:"] - process.inherited_bytes)
            copied = sizes[b"Private_Dirty:"] - sizes[b"Pss_Shmem:"] - new
            process.copied_bytes = max(process.copied_bytes, copied)
