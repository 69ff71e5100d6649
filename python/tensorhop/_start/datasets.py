"""Pickling a loader's dataset once for all the workers of an epoch.

Each worker still unpickles it, since `__setstate__` may open a file. Shared tensors need a ticket
for each worker, so they are left out of the common pickle, as large buffers are to spare a copy.
"""

import contextlib
import gc
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any

from .. import _frameworks, _libc
from .._patch.registry import WORKER_LOOP
from .._pickle import Call, by_value, pickler, tickets

# Where a child's `Popen` has the pickle, until the child has its descriptor.
KEPT_FOR_CHILD = "_tensorhop_dataset"
# Each is a frame of 64 KiB, or one larger object.
_FEW_PIECES = 16
# These go in one pickle, since the functions are often methods of the dataset.
_COMMON = (("dataset", "dataset_holder"), ("collate_fn",), ("init_fn",))
_OTHERS = (("data_queue",), ("worker_id",), ("num_workers",))
# By the queue for the results, which each epoch makes anew. None if each worker needs its own.
_epochs: weakref.WeakKeyDictionary[Any, "_Common | None"] = weakref.WeakKeyDictionary()


class _Ticket:
    """A shared tensor, which gets a new ticket each time that it is pickled."""

    def __init__(self, tensor: object) -> None:
        self.tensor = tensor

    def __reduce__(self) -> Any:
        return tickets.TicketOutput()._issue(self.tensor)


class _Common(tickets.TicketOutput, pickler.MessageOutput):
    is_reusable, least_buffer = True, pickler.UNFRAMED_BYTES
    fd: int | None = None
    is_in_band = pickler.MessageOutput.is_in_band

    def move_to_file(self) -> None:
        """A long pickle then lies in memory once, and is not copied for each worker."""
        if len(self) > _FEW_PIECES:
            with contextlib.suppress(OSError):
                self.fd = _libc.memfd_create("tensorhop-dataset")
                with open(self.fd, "wb", closefd=False) as file:
                    file.writelines(self)
                self.clear()

    def for_child(self) -> tuple[Any, list[Any]]:
        """The pickle, and what the worker's own must bring, in the order of the gaps."""
        left = [it if type(it) is _Ticket else pickle.PickleBuffer(it.owner) for it in self.tensors]
        return list(self) or reduction.DupFd(self.fd or 0), left

    def __del__(self, close: Any = os.close) -> None:
        if self.fd is not None:
            close(self.fd)

    def reduce_tensor(self, adapter: _frameworks.Adapter, obj: Any) -> Any:
        reduced = super().reduce_tensor(adapter, obj)
        # PyTorch's own reducers count on one receiver for each pickle.
        if reduced is NotImplemented and adapter.NUMBER != _frameworks.NUMPY:
            self.is_reusable = False
        return reduced

    def _issue(self, obj: object) -> Any:
        return self.leave_out(_Ticket(obj))


def _load(source: Any, left_out: list[Any]) -> Any:
    if isinstance(source, list):
        return pickler.load_pieces(source, left_out)
    with open(source.detach(), "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapping:
        return pickle.loads(mapping, buffers=left_out)


def _arguments(own: list[Any], places: list[int], source: Any, left_out: list[Any]) -> Any:
    # The collector would go through the growing dataset again and again, and find nothing.
    is_collecting = gc.isenabled()
    gc.disable()
    try:
        common = _load(source, left_out)
    finally:
        if is_collecting:
            gc.enable()
    for place, value in zip(places, common, strict=True):
        own[place] = value
    return tuple(own)


def _places(process: Any) -> list[int] | None:
    """Where those arguments are, if it is a loader's worker."""
    target = getattr(process, "_target", None)
    if WORKER_LOOP.module not in sys.modules or target is not WORKER_LOOP.original("_worker_loop"):
        return None
    names = target.__code__.co_varnames[: target.__code__.co_argcount] if WORKER_LOOP.fits() else ()
    places = [names.index(it) for each in (*_COMMON, *_OTHERS) for it in each if it in names]
    return places if len(places) == 6 and len(names) == len(process._args) else None


@contextlib.contextmanager
def pickled_once(process: Any, popen: Any) -> Iterator[None]:
    """While the process is pickled, before anything else has been for this child."""
    if not (places := _places(process)):
        yield
        return
    args, (*places, at_queue, at_id, at_count) = process._args, places
    epoch, count = args[at_queue], args[at_count]
    if args[at_id] == 0 and count > 1:
        passed = len(popen._fds)
        common: _Common | None = _Common()
        assert common is not None
        common.dump([args[place] for place in places], by_value.for_child())
        # A lock, a queue or a descriptor in there has been given to this child alone.
        _epochs[epoch] = common if common.is_reusable and len(popen._fds) == passed else None
        tickets.note_size(common, popen)
        common.move_to_file()
    else:
        common = _epochs.pop(epoch, None) if args[at_id] == count - 1 else _epochs.get(epoch)
    if common is not None:
        vars(popen)[KEPT_FOR_CHILD] = common
        own = [None if place in places else value for place, value in enumerate(args)]
        process._args = Call(_arguments, own, places, *common.for_child())
    try:
        yield
    finally:
        process._args = args
