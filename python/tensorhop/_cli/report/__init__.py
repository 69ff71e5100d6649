"""`tensorhop run --report`: runs the job as a child, and then says where its time went.

`supervisor` runs it, `samples` looks at it from outside, and `job` reads what it tells of itself.
`summary` and `findings` make the report, which `screen` draws.
"""

import contextlib
import json
import os
import stat
import sys
import time
import uuid
from typing import Any, TextIO

from ... import _journal, _libc
from ..command import Command, Refusal
from . import findings, summary, supervisor
from .job import Job
from .samples import Sampler


def _open(path: str) -> TextIO:
    """Now, so that no job runs in vain. What is in it stays until there is something new."""
    try:
        return open(path, "a")
    except OSError as error:
        raise Refusal(f"cannot write the report to {path!r}: {error.strerror}") from None


def _write(report: dict[str, Any], file: TextIO) -> None:
    with file:
        # With /dev/stdout it may be the job's log.
        status, streams = os.fstat(file.fileno()), (sys.stdout, sys.stderr)
        is_log = any(it and os.path.samestat(status, os.fstat(it.fileno())) for it in streams)
        if stat.S_ISREG(status.st_mode) and not is_log:
            file.truncate(0)
        print(json.dumps(report, indent=2), file=file)


def run(command: Command, path: str | None) -> int:
    """Return the job's exit status, or end by the signal that ended it."""
    file = None if path is None else _open(path)
    try:
        journal = _libc.memfd_create(f"tensorhop-journal-{uuid.uuid4().hex}")
        os.environ[_journal.VARIABLE] = _journal.address(journal)
    except OSError as error:
        raise Refusal(f"--report needs /proc and memfd_create: {error}") from None
    job = Job(journal, began=time.monotonic())
    sampler = Sampler(job)
    status = supervisor.run(command, sampler.look)
    job.finish(status)
    report = summary.of(job, command.arguments)
    report["findings"] = findings.of(job, report)
    try:
        if file:
            _write(report, file)
        elif sys.stderr:
            from . import screen

            screen.show(report)
    except OSError as error:
        with contextlib.suppress(OSError):
            Refusal(f"cannot write the report: {error.strerror}").tell()
        status = status or 1
    return supervisor.end_as(status)
