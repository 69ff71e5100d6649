"""What tensorhop does not carry, or stands aside from."""

import functools
import sys
from typing import Any

from .. import _imports, _journal
from .._patch.registry import (
    MULTIPROCESS_QUEUES,
    PATCHES,
    SHARED_MEMORY,
    STANDARD_QUEUES,
    TORCHS_SHARING,
)
from .._patch.standing_aside import obstacle
from . import places
from .patching import wrap_when_imported

_noted: set[tuple[object, ...]] = set()


def _note(what: str, why: str, place: places.Place = ("", 0)) -> None:
    if (what, why, place) not in _noted:
        _noted.add((what, why, place))
        _journal.note("aside", what=what, why=why, file=place[0], line=place[1])


def note_here(what: str, why: str) -> None:
    _note(what, why, places.here()[0])


def note_patches() -> None:
    """Those that were needed, and did not fit."""
    for patch in PATCHES:
        was_needed = patch.mismatch.cache_info().currsize  # type: ignore[attr-defined]
        if was_needed and (mismatch := patch.mismatch()):
            _note(f"the patch {patch.name!r}", mismatch)


def _after(notice: Any, standard: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Show `notice` each object whose method has returned."""
    result = standard(self, *args, **kwargs)
    notice(self)
    return result


def _standard_queue(queue: object) -> None:
    package = type(queue).__module__.partition(".")[0]
    if lack := obstacle():
        why = lack
    elif not _imports.load("_patch.own_pickling").is_usual_in(sys.modules[STANDARD_QUEUES.module]):
        why = "the program has replaced or changed multiprocessing's pickler"
    elif package in ("concurrent", "tensorhop"):
        return  # An executor makes one, and then gets tensorhop's.
    elif package == "multiprocessing":
        why = "it was made from its class, and not by a context"
    else:
        why = f"{package} has a class of its own"
    note_here("a standard queue", why)


def _multiprocess_queue(_queue: object) -> None:
    note_here("a queue of `multiprocess`", "that is a separate package")


def _shared_memory(_block: object) -> None:
    note_here("SharedMemory", "it lies in /dev/shm, as without tensorhop")


def _torchs_sharing(_storage: object) -> None:
    why = "they were shared before tensorhop came, the heap was full, or this PyTorch is not served"
    _note("tensors in PyTorch's own shared memory", obstacle() or why)


def watch() -> None:
    for patch, notice in (
        (STANDARD_QUEUES, _standard_queue),
        (MULTIPROCESS_QUEUES, _multiprocess_queue),
        (SHARED_MEMORY, _shared_memory),
        (TORCHS_SHARING, _torchs_sharing),
    ):
        wrap_when_imported(patch, functools.partial(_after, notice))
