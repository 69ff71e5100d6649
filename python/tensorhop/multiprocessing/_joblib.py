"""The results of joblib's default backend, loky: its own pickler, and then the heap."""

import pickle
import sys
import types
from typing import Any

from .. import _native
from .._patch.registry import LOKY_RESULTS
from .._pickle import pickler
from . import connection

# Pickling one of these runs no code that could write to an array which has been pickled already.
_INERT = (type, types.FunctionType, types.BuiltinFunctionType)


def _in_place(own: Any, numpy: Any) -> Any:
    """joblib's reducer nests a pickle of each array in the result's, which makes three copies."""

    def reduce(array: Any) -> Any:
        owner = array
        while type(owner) is numpy.ndarray and owner.base is not None:
            owner = owner.base
        # Any other may lie in a file, which joblib sends by its name.
        is_private = type(owner) in (numpy.ndarray, bytes, bytearray)
        is_large = array.nbytes >= pickler.UNFRAMED_BYTES and not array.dtype.hasobject
        return (
            array.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if is_private and is_large else own(array)
        )

    return reduce


def put(queue: Any, obj: object) -> None:
    """For loky's `SimpleQueue`."""
    end, reducers, numpy = queue._writer, dict(queue._reducers or {}), sys.modules.get("numpy")
    if queue._wlock is None or not connection.has_usual_bytes(end):
        return LOKY_RESULTS.original("queues.SimpleQueue.put")(queue, obj)  # type: ignore[no-any-return]
    inert: tuple[type, ...] = _INERT
    own = numpy and reducers.get(numpy.ndarray)
    if numpy and getattr(own, "__name__", None) == "reduce_array_memmap_backward":
        reducers[numpy.ndarray], inert = _in_place(own, numpy), (*inert, numpy.dtype)
    pieces = pickler.Output(_native.SendPolicy.DROP_IN)
    lokys = LOKY_RESULTS.original("reduction.get_loky_pickler")()(pieces, reducers=reducers)
    override = getattr(lokys, "reducer_override", lambda _: NotImplemented)

    def settle_first(part: Any) -> Any:
        is_array = inert is not _INERT and type(part) is numpy.ndarray  # type: ignore[union-attr]
        if not (isinstance(part, inert) or (is_array and not part.dtype.hasobject)):
            pieces.settle()
        return override(part)

    lokys.reducer_override = settle_first
    try:
        lokys.dump(obj)
    finally:
        del lokys.reducer_override
    with queue._wlock:
        end._check_closed()
        _native.write_pickle(end._handle, pieces, None)
