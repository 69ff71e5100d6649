"""How long a loop waits for its `DataLoader`.

The receiving side of a loop's meter has its batches. The sending side has its epochs, and the time
between them: making the iterator, waiting for the first batch, and learning that there is no more.
"""

import os
import weakref
from typing import Any

from .. import _native
from .._on_drop import OnDrop
from .._patch.registry import TIMED_LOADERS
from . import channels, places

_PLACE = "_tensorhop_place"
_NEXT = "_BaseDataLoaderIter.__next__"
# The ids of the iterators that are timed. An attribute would go along in a fork.
_timed: set[int] = set()
# By the id of its dataset.
_latest: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _noting_its_line(standard: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        standard(self, *args, **kwargs)
        place, is_direct = places.here()
        # Lightning and Accelerate make the program's loader again, with their own sampler.
        original = None if is_direct else _latest.get(id(self.dataset))
        vars(self)[_PLACE] = place if original is None else vars(original)[_PLACE]
        if original is None:
            _latest[id(self.dataset)] = self

    return __init__


def _timing_the_start(standard: Any) -> Any:
    def __iter__(self: Any) -> Any:
        place = vars(self).get(_PLACE) or places.here()[0]
        site, outer = channels.site("loader", place), places.loading.place
        if not (meter := channels.meter_for(site, "loop", workers=int(self.num_workers))):
            return standard(self)
        places.loading.place, began = place, meter.begin()
        try:
            iterator = standard(self)
        finally:
            places.loading.place = outer
            meter.end(began)
            meter.count()
        # A subclass may have a generator instead.
        if isinstance(iterator, TIMED_LOADERS.original("_BaseDataLoaderIter")):
            if id(iterator) not in _timed:
                _timed.add(id(iterator))
                OnDrop(iterator, _forget, id(iterator))
            _native.time_epoch(id(iterator), meter)
        return iterator

    return __iter__


def _forget(iterator: int) -> None:
    _timed.discard(iterator)
    _native.time_epoch(iterator, None)


def watch(module: Any) -> None:
    if TIMED_LOADERS.wrap(
        {"DataLoader.__init__": _noting_its_line, "DataLoader.__iter__": _timing_the_start}
    ):
        timed = _native.timed_next(module._BaseDataLoaderIter, TIMED_LOADERS.original(_NEXT))
        TIMED_LOADERS.apply({_NEXT: timed})
        os.register_at_fork(after_in_child=_native.forget_epochs)
