"""Turns all the recording on, as a process imports `multiprocessing`."""

import atexit

from .. import _imports, _journal, _native
from .._patch.registry import TIMED_LOADERS
from . import asides, callers, channels, loaders, workers


def _note_exit() -> None:
    asides.note_patches()
    _journal.note("exit")


def _count_losses(fd: int, offset: int) -> None:
    _journal.on_loss = _native.Meter(fd, offset).count


def start() -> None:
    _journal.note("losses", _native.Meter.BYTES, _count_losses)
    channels.start()
    workers.watch()
    callers.watch()
    asides.watch()
    _imports.when_imported(TIMED_LOADERS.module, loaders.watch)
    atexit.register(_note_exit)
