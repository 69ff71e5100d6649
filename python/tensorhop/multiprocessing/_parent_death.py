"""Having the kernel signal a child when its parent process ends.

The parent holds the only write end of a pipe, and never writes. The child asks for a signal on any
change of the read end (`O_ASYNC`), and the only change is the parent's end. The usual ways fall
short:

- `PR_SET_PDEATHSIG` fires when the *thread* that started the child ends, and follows the server
  under forkserver.
- `parent_process().sentinel` stays open in every process that the parent forks later.
- A thread that waits would have Python 3.12 and later warn whenever the child forks.

Children share one pipe, to spare their parent's descriptors, and each opens it anew to get a signal
of its own. But that takes /proc, and before Linux 5.6 one reader's end signals the others. Without
either, none is shared. Once the parent has gone, each reader's end signals the others again. So a
child that must get only one signal, as to clean up after a KeyboardInterrupt, has a pipe to itself.
"""

import fcntl
import os
import re
import threading
import weakref
from multiprocessing import reduction
from typing import Any

from .. import _forks
from .._on_drop import OnDrop
from .._patch.standing_aside import has_proc

# Each under a key of its own, since a forked child reuses the numbers that it has closed.
_write_ends: dict[object, int] = {}
# Keeps another thread from forking with a write end that is not listed yet.
_listing = threading.RLock()
# The pipe by which this process follows its parent.
_followed: int | None = None
_CAN_SHARE = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 6]
# The one that this process's children share, while it has any.
_shared: "weakref.WeakSet[ParentPipe]" = weakref.WeakSet()


def _close_write_end(key: object) -> None:
    if (fd := _write_ends.pop(key, None)) is not None:
        os.close(fd)


def _end_fork() -> None:
    # The fork may have begun before this module was imported.
    if _listing._is_owned():  # type: ignore[attr-defined]
        _listing.release()


def _after_fork() -> None:
    global _followed
    _followed = None
    _shared.clear()
    for key in list(_write_ends):
        _close_write_end(key)


os.register_at_fork(before=_listing.acquire, after_in_parent=_end_fork, after_in_child=_end_fork)
_watch_forks = _forks.in_children(_after_fork)


class _WriteEnd:
    def __init__(self, fd: int) -> None:
        key = object()
        _write_ends[key] = fd
        OnDrop(self, _close_write_end, key)


class ParentPipe:
    """Pass one in the child's target or arguments, and call `hold_for`.

    `Process.start` drops those, which closes the parent's read end unless the pipe is shared.
    """

    def __init__(self) -> None:
        _watch_forks()
        with _listing:
            self._read_end, write_end = os.pipe()
            self._write_end = _WriteEnd(write_end)
        self._closing = OnDrop(self, os.close, self._read_end)
        self._is_shared = False

    @classmethod
    def for_child(cls) -> "ParentPipe":
        """The one that children share, where they can."""
        can_share = _CAN_SHARE and has_proc()
        with _listing:
            for pipe in _shared if can_share else ():
                return pipe
            pipe = cls()
            if can_share:
                pipe._is_shared = True
                # A child may be of another user by the time that it opens the pipe.
                os.fchmod(pipe._read_end, 0o444)
                _shared.add(pipe)
        return pipe

    def __getstate__(self) -> Any:
        return reduction.DupFd(self._read_end), self._is_shared

    def __setstate__(self, state: Any) -> None:
        self._read_end, self._is_shared = state[0].detach(), state[1]
        self._closing = OnDrop(self, os.close, self._read_end)

    def hold_for(self, process: object) -> None:
        """In the parent: keep it open while `process` lives. A running child's always does."""
        OnDrop(process, id, self if self._is_shared else self._write_end)

    def follow(self, number: int) -> None:
        """In the child: get this signal when the parent ends, or now if it has ended already."""
        global _followed
        _watch_forks()
        if self._is_shared and has_proc():
            _followed = os.open(f"/proc/self/fd/{self._read_end}", os.O_RDONLY | os.O_NONBLOCK)
            self._closing()
        else:
            _followed = self._read_end
            self._closing.detach()
        # So that the pipe also holds a program which this process executes.
        os.set_inheritable(_followed, True)
        fcntl.fcntl(_followed, fcntl.F_SETOWN, os.getpid())
        change_signal(number)


def change_signal(number: int) -> bool:
    """Get this signal instead, or none for 0. Returns False if this process follows no parent."""
    if _followed is None:
        return False
    if number:
        fcntl.fcntl(_followed, fcntl.F_SETSIG, number)
    fcntl.fcntl(_followed, fcntl.F_SETFL, os.O_NONBLOCK | (os.O_ASYNC if number else 0))
    if number and parent_has_ended():
        os.kill(os.getpid(), number)
    return True


def parent_has_ended() -> bool:
    """Whether the parent that this process follows has ended."""
    try:
        return _followed is not None and os.read(_followed, 1) == b""
    except OSError:  # There is a writer, or the program has closed the descriptor.
        return False
