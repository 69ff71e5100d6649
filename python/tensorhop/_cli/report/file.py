"""The FILE of `--report=FILE`."""

import contextlib
import json
import os
import stat
from typing import TextIO

from ..command import Refusal
from .job import Record


def _is_a_stream(file: TextIO) -> bool:
    """As a pipe is, or with /dev/stdout the job's own log."""
    status = os.fstat(file.fileno())
    for fd in {1, 2} - {file.fileno()}:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(fd)):
                return True
    return not stat.S_ISREG(status.st_mode)


class ReportFile:
    """It is tried at once, so that no job runs in vain, and is then left as it was until the end.

    The job may read an earlier report, or make the folder anew.
    """

    def __init__(self, path: str) -> None:
        try:
            is_new = not os.path.exists(path)
            file = open(path, "a")  # noqa: SIM115
            self.path = os.path.realpath(path)
            # A file that has no name, as /dev/fd/3 may not, cannot be opened again either.
            self.stream = file if _is_a_stream(file) or not os.path.exists(self.path) else None
            if not self.stream:
                file.close()
                if is_new:
                    # The ranks of a job may all have been given the same.
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(self.path)
        except OSError as error:
            raise Refusal(f"cannot write the report to {path!r}: {error.strerror}") from None

    def write(self, report: Record) -> None:
        with self.stream or open(self.path, "w") as file:
            print(json.dumps(report, indent=2), file=file)
