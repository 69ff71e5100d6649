"""Reading /proc. What a kernel lacks, or a process that has gone, reads as empty."""

import contextlib
import os


def read(name: str) -> bytes:
    with contextlib.suppress(OSError):
        fd = os.open(f"/proc/{name}", os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
        finally:
            os.close(fd)
    return b""


def stat(pid: int) -> list[bytes]:
    """A process's state, its parent's pid, and so on. The state is "X" once it has gone."""
    # They follow the program's name, which is in brackets and may contain some.
    return read(f"{pid}/stat").rpartition(b") ")[2].split() or [b"X", b"0"]


def children(pid: int, thread: str | None = None) -> list[int]:
    """Those that one of its threads has started, by default the first."""
    return [*map(int, read(f"{pid}/task/{thread or pid}/children").split())]


def threads(pid: int | str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(f"/proc/{pid}/task")
    return []


def thread_names() -> dict[int, bytes]:
    """This process's, by their ids."""
    names = {int(thread): read(f"self/task/{thread}/comm") for thread in threads("self")}
    return {thread: name.strip() for thread, name in names.items() if name}
