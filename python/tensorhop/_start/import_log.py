"""What a real child imports as it prepares, and what became of that: records in a memory file.

The parent, the first child, the template and its children all append to it, each record in one
write. `tensorhop top` reads it too.
"""

import contextlib
import fcntl
import marshal
import os
from typing import Any, NamedTuple

from . import libraries

FILE_NAME = "tensorhop-import-log"
NOTHING_HEAVY = "they import no vetted library as they start"
_LENGTH_BYTES = 4


class Step(NamedTuple):
    """One import of a vetted or standard module, with all the imports that it causes."""

    name: str
    settings: Any
    # The top-level modules that the program had imported itself, with nobody's help.
    foreign: list[str]
    is_in_main: bool


class ImportLog:
    def __init__(self, fd: int) -> None:
        self.fd, self._offset = fd, 0
        # The pid of the parent, or of the fork server, and how long its templates wait for work.
        self.owner, self.idle_seconds = 0, 0.0
        # The preparation data that all these children share, and the modules of the first's target.
        self.preparation: dict[str, Any] = {}
        self.target_modules: list[str] = []
        # The first child's pid, and how long it took.
        self.first_pid, self.seconds = 0, 0.0
        self.steps: list[Step] = []
        # For each step: the settings after it, its modules, and the seeds. None if it failed.
        self.results: list[Any] = []
        self.is_over = False
        # Why there are no more steps, unless the child simply imported no more.
        self.reason = ""
        # A "cut": from then on, templates stop before this step.
        self.limit: int | None = None
        # How many children have found that the files on `sys.path` had changed.
        self.stale = 0
        self.status = ""

    @classmethod
    def create(cls, fd: int, *beginning: object) -> "ImportLog":
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        (log := cls(fd)).write("begin", *beginning)
        return log.read()

    def write(self, *record: Any) -> bool:
        """Returns False if the record could not be written."""
        with contextlib.suppress(OSError, ValueError):
            data = marshal.dumps(record)
            data = len(data).to_bytes(_LENGTH_BYTES) + data
            return os.write(self.fd, data) == len(data)
        return False

    def read(self) -> "ImportLog":
        """Catch up with the file."""
        size = os.fstat(self.fd).st_size
        data = memoryview(os.pread(self.fd, size - self._offset, self._offset))
        while len(data) >= (end := _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])):
            self._take(marshal.loads(data[_LENGTH_BYTES:end]))
            data, self._offset = data[end:], self._offset + end
        return self

    def _take(self, record: Any) -> None:
        match record:
            case "begin", *fields:
                self.owner, self.idle_seconds, self.preparation, self.target_modules = fields
            case "first_pid", pid:
                self.first_pid = pid
            case "step", *fields:
                self.steps.append(Step(*fields))
            case "result", result:
                self.results.append(result)
            case "end", reason if not self.is_over:
                self.is_over, self.reason = True, reason
            case "cut", index, reason if self.limit is None or index < self.limit:
                self.is_over, self.limit, self.reason = True, index, reason
            case "seconds", seconds:
                self.seconds = seconds
            case ("stale",):
                self.stale += 1
            case "status", text:
                self.status = text

    @property
    def length(self) -> int:
        """How many steps a template is to take, as far as is known."""
        known = len(self.results if self.is_over else self.steps)
        return known if self.limit is None else min(known, self.limit)

    @property
    def libraries(self) -> list[str]:
        """Those that make a template worth having."""
        results = filter(None, self.results[: self.length])
        loaded = {name for _, names, _ in results for name in names}
        return [name for name in libraries.HEAVY if name in loaded]

    @property
    def is_useless(self) -> bool:
        return self.is_over and not self.libraries

    def suits(self, target_modules: list[str]) -> bool:
        """Whether it may hold for a child whose class and target are in these modules."""
        if target_modules == self.target_modules:
            return True
        in_main = all(step.is_in_main for step in self.steps[: self.length])
        return in_main and not self.is_useless

    def describe(self) -> str:
        """Whether children start warm, and if not, why."""
        if self.is_useless:
            return f"cold: {self.reason or NOTHING_HEAVY}"
        if self.status != "warm":
            return f"cold: {self.status or 'only one has started with these settings'}"
        rest = f"; not with later imports: {self.reason}" if self.reason else ""
        return f"warm, with {', '.join(self.libraries)}{rest}"


def import_logs_of(pid: int) -> list[ImportLog]:
    """Those of any process, as they are now. The one that was written last is first."""
    found: list[tuple[int, ImportLog]] = []
    with contextlib.suppress(OSError):
        for link in (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
                if os.readlink(link).startswith(f"/memfd:{FILE_NAME}"):
                    with open(link, "rb") as file:
                        log = ImportLog(file.fileno()).read()
                        found.append((os.fstat(file.fileno()).st_mtime_ns, log))
    return [log for _, log in sorted(found, key=lambda it: -it[0]) if log.owner == pid]
