"""What this process tells the heap about itself: its name, its channels' owners, and a clean exit.

`tensorhop top` shows them. After a clean exit, the locks that a process has taken stay taken. The
native module sees the C library's `exit`. A child of `multiprocessing` may end with `os._exit`
instead, so there the last of its finalizers says it.
"""

import functools
import os
import sys
import threading
from multiprocessing import current_process, parent_process
from types import FrameType
from typing import Any

from . import _imports, _native
from ._patch.registry import CHILDS_END, CLEAN_EXIT

# By the module whose code makes the channel.
_OWNERS = {
    "torch.utils.data.dataloader": "a DataLoader",
    "concurrent.futures.process": "an executor",
    "multiprocessing.pool": "a pool",
}


def show_name() -> None:
    _native.set_name(current_process().name)


def _mark_after_threads() -> None:
    def join_and_mark(join_threads: Any) -> None:
        join_threads()
        _native.mark_exiting()

    # A child may run its finalizers before it joins its threads, and be killed while those work.
    others = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
    has_threads = any(thread.is_alive() and not thread.daemon for thread in others)
    if not (has_threads and CLEAN_EXIT.surround({"_shutdown": join_and_mark})):
        _native.mark_exiting()


def _follow_children(util: Any) -> None:
    """A child copies each page that it touches, so this reads attributes and calls little."""
    if not CHILDS_END.fits():
        return
    set_name, mark_exiting, last = _native.set_name, _native.mark_exiting, -sys.maxsize

    def begin_child(_module: object = None) -> None:
        set_name(util.process._current_process._name)
        util.Finalize(None, end_child, (), None, last)

    def end_child() -> None:
        if len(util.threading._active) > 1:
            return _mark_after_threads()
        mark_exiting()

    # A forked child drops the finalizers that it inherits.
    util.register_after_fork(_native, begin_child)
    if parent_process() is not None:
        begin_child()


@functools.cache
def start() -> None:
    """Name this process and its forked children, and have those say when they exit cleanly."""
    show_name()
    _imports.when_imported("multiprocessing.util", _follow_children)


def caller() -> FrameType | None:
    """The innermost frame that is not tensorhop's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == __package__:
        frame = frame.f_back
    return frame


def note_origin(channel: _native.Channel) -> None:
    """For a channel that is being made: a well-known owner, or else the line that makes it."""
    if frame := caller():
        line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        origin = _OWNERS.get(str(frame.f_globals.get("__name__")), line)
        _native.Channel._set_origin(channel, origin.encode(errors="replace").decode())
