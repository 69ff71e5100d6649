"""`tensorhop run --report`: runs the job as a child, and then says where its time went.

`supervisor` runs it, `samples` looks at it from outside, and `job` reads what it tells of itself.
`summary` and `findings` make the report, which `screen` draws.
"""

import contextlib
import os
import sys
import time
import traceback
import uuid
from typing import NoReturn

from ... import _journal, _libc
from ..command import Command, Refusal
from . import findings, summary, supervisor
from .file import ReportFile
from .job import Job
from .samples import Sampler

_FOR_GOOD = 86400.0


def _tell(job: Job, command: Command, file: ReportFile | None) -> None:
    report = summary.of(job, command.arguments)
    report["findings"] = findings.of(job, report)
    try:
        if file:
            file.write(report)
        elif sys.stderr:
            from . import screen

            screen.show(report)
    except OSError as error:
        Refusal(f"cannot write the report: {error.strerror}").tell()


def run(command: Command, path: str | None) -> NoReturn:
    """End as the job does, whatever becomes of its report."""
    file = None if path is None else ReportFile(path)
    try:
        journal = _libc.memfd_create(f"tensorhop-journal-{uuid.uuid4().hex}")
        os.environ[_journal.VARIABLE] = _journal.address(journal)
    except OSError as error:
        raise Refusal(f"--report needs /proc and memfd_create: {error}") from None
    job = Job(journal, began=time.monotonic())
    sampler = Sampler(job)

    def look(pid: int) -> float:
        with contextlib.suppress(Exception):  # The job would die with this process.
            return sampler.look(pid)
        job.is_complete = False
        return _FOR_GOOD

    status = supervisor.run(command, look)
    try:
        job.finish(status)
        _tell(job, command, file)
    except Exception:  # noqa: BLE001
        print("tensorhop run: the job has ended, but its report failed:", file=sys.stderr)
        traceback.print_exc()
    finally:
        supervisor.end_as(status)
