"""How long a loop waits for its `DataLoader`.

The receiving side of a loop's meter has its batches. The sending side has its epochs, and the time
between them: making the iterator, waiting for the first batch, and learning that there is no more.
"""

import os
import weakref
from typing import Any

from .. import _native
from .._patch.registry import TIMED_LOADERS
from . import channels, places

_PLACE = "_tensorhop_place"
# By the id of the iterator. An attribute would go along in a fork.
_meters: dict[int, _native.Meter] = {}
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
            meter.end(began, True, 1)
        # A subclass may have a generator instead.
        if hasattr(iterator, "_num_yielded"):
            if id(iterator) not in _meters:
                weakref.finalize(iterator, _meters.pop, id(iterator), None).atexit = False
            _meters[id(iterator)] = meter
        return iterator

    return __iter__


def _timing_each_batch(standard: Any) -> Any:
    def __next__(self: Any) -> Any:
        if (meter := _meters.get(id(self))) is None:
            return standard(self)
        is_between_epochs, began = not self._num_yielded, meter.begin()
        try:
            batch = standard(self)
        except BaseException as error:
            meter.end(began, is_between_epochs or isinstance(error, StopIteration), 0)
            raise
        if is_between_epochs:
            meter.end(began, True, 0)
            began = meter.begin()
        meter.end(began, False, 1)
        return batch

    return __next__


def watch(_module: object) -> None:
    os.register_at_fork(after_in_child=_meters.clear)
    TIMED_LOADERS.wrap(
        {
            "DataLoader.__init__": _noting_its_line,
            "DataLoader.__iter__": _timing_the_start,
            "_BaseDataLoaderIter.__next__": _timing_each_batch,
        }
    )
