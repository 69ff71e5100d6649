"""What the processes of a job tell `tensorhop run --report`: records in one memory file.

The command owns the file, and each process appends to it through /proc, one record to a write. So
what a process has said outlives a kill, no process keeps a descriptor, and nothing is left behind.

A record is two lengths, a marshalled dict, and perhaps zeroes in which the process goes on
counting. Under `--report` every Python loads this as it starts, so it imports next to nothing.
"""

import marshal
import os
from time import CLOCK_MONOTONIC, clock_gettime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

VARIABLE = "TENSORHOP_JOURNAL"
# Nothing is appended past this, which is about half a million workers.
MOST_BYTES = 256 << 20
# Each record has cache lines of its own.
_ALIGNMENT, _LENGTHS = 64, 8
# The job's Python need not be the command's.
_MARSHAL_VERSION = 2

is_on = False
_path = _name = ""
# It counts in memory that is mapped already, which still works after `setuid` or `chroot`.
on_loss: "Callable[[], object]" = int


def now() -> float:
    """`time.monotonic`, which a job's tests may have replaced."""
    return clock_gettime(CLOCK_MONOTONIC)


def join() -> None:
    """Call this as Python starts. A job on another host, or of another user, cannot reach it."""
    global is_on, _path, _name
    _path, _, _name = os.environ[VARIABLE].partition(" ")
    is_on = True
    is_on = note("python", parent=os.getppid())


def address(fd: int) -> str:
    """The value of the variable that leads to this process's file."""
    path = f"/proc/{os.getpid()}/fd/{fd}"
    return f"{path} {os.readlink(path)}"


def _padded(length: int) -> int:
    return length + -length % _ALIGNMENT


def note(
    event: str,
    zeroes: int = 0,
    use: "Callable[[int, int], object] | None" = None,
    /,
    **fields: object,
) -> bool:
    """Append a record if that can be done. `use` gets the file, and where the `zeroes` are."""
    if not is_on:
        return False
    try:
        if _append(fields | {"event": event, "pid": os.getpid(), "time": now()}, zeroes, use):
            return True
    except TimeoutError:
        raise  # It is a signal handler's, and so the program's.
    except (OSError, ValueError):
        pass
    on_loss()
    return False


def _append(
    fields: "dict[str, object]", zeroes: int, use: "Callable[[int, int], object] | None"
) -> bool:
    data = marshal.dumps(fields, _MARSHAL_VERSION)
    start = _padded(_LENGTHS + len(data))
    size = _padded(start + zeroes)
    record = (size.to_bytes(4) + start.to_bytes(4) + data).ljust(size, b"\0")
    # Once the command has gone, its pid may be another program's.
    if os.readlink(_path) != _name:
        return False
    fd = os.open(_path, os.O_RDWR | os.O_APPEND)
    try:
        if os.lseek(fd, 0, os.SEEK_END) > MOST_BYTES or os.write(fd, record) != size:
            return False
        if use:
            use(fd, os.lseek(fd, 0, os.SEEK_CUR) - size + start)
        return True
    finally:
        os.close(fd)


def read(fd: int, offset: int) -> "Iterator[tuple[dict[str, Any], int, int]]":
    """The whole records from `offset` on, each with where its zeroes are and where it ends."""
    data = memoryview(os.pread(fd, os.fstat(fd).st_size - offset, offset))
    while _ALIGNMENT <= (size := int.from_bytes(data[:4])) <= len(data):
        start = int.from_bytes(data[4:_LENGTHS])
        try:
            record = marshal.loads(data[_LENGTHS:start])
        except (EOFError, ValueError, TypeError):
            return  # Its writer was stopped halfway, as by `ulimit -f`.
        yield record, offset + start, offset + size
        data, offset = data[size:], offset + size
