"""The one pickler, for all that is more than plain containers. An `Output` takes its tensors.

The outputs for messages on the heap are here. That for pipes and children is in `tickets.py`.
"""

import copyreg
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _frameworks, _imports, _native
from .._native import ByValue, InspectLevel, SendPolicy
from .._patch.registry import CONTEXTS
from . import Call, by_value, purity, same

# A pickler passes an object of this size to `write` as it is, apart from its frames.
UNFRAMED_BYTES = 64 << 10
# A smaller buffer costs less inside the pickle.
_LEAST_BUFFER = 4 << 10
# It is writable, or the unpickler would ask for a read-only view of the tensor in its place.
_GAP = pickle.PickleBuffer(bytearray())
# What multiprocessing can send beyond pickle: connections, sockets, CUDA events.
_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_is_usual = _native.pickles_as_usual
_PICKLERS_OWN = vars(ForkingPickler)
_FUNCTIONS = types.FunctionType, by_value.CachedFunction

_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")

# The classes that have travelled by value, and whether each was defined in this process. Any
# message may carry one, so that a worker can return what it was sent.
_is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_harmless(code: object) -> bool:
    home = str(getattr(code, "__module__", None)).partition(".")[0]
    # The second has the types of compiled functions, which pandas and Arrow name in their pickles.
    return home in by_value.KNOWN_LIBRARIES or home.startswith("_cython_")


@functools.lru_cache(4096)
def _runs_own_code(cls: type) -> bool:
    """Whether pickling an instance runs code of the program's, which may refill a buffer."""
    names = [*_PICKLING, *(("items", "__iter__") if issubclass(cls, dict | list) else ())]
    names += ["__getattr__"] * any(vars(base).get("__slots__") is not None for base in cls.__mro__)
    found = ((base, vars(base).get(name)) for base in cls.__mro__ for name in names)
    # The standard library writes some methods of the program's classes, as for a named tuple.
    authors = (it if type(it) is types.FunctionType else base for base, it in found if it)
    return not all(map(is_harmless, authors))


class OwnCodeError(pickle.PicklingError):
    """Pickling would run code of the program's own, which the policy rules out."""


def _allow_own_code(policy: SendPolicy) -> None:
    if policy.runs_no_own_code:
        raise OwnCodeError


@functools.lru_cache(4096)
def _unless_ordinary(cls: type) -> object:
    return _frameworks.for_type(cls) or _runs_own_code(cls) or None


class Output(_frameworks.Sending, list[Any]):
    """One pickle, as the pieces that its pickler wrote. Those refer to large objects, uncopied.

    A subclass says where the tensors and the buffers go.
    """

    write = list.append
    # Whether the native filter may put a private NumPy array in the pickle, without asking.
    inlines_arrays = False
    # How many pieces `settle` has seen.
    settled = 0

    def reduce_tensor(self, adapter: _frameworks.Adapter, obj: Any) -> Any:
        """The reduction of a framework's object, or `NotImplemented` for the usual one."""
        raise NotImplementedError

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raise NotImplementedError

    def settle(self) -> None:
        """Copy the buffers so far. They are read at the end, and code is about to run that may
        write to them."""
        for index in range(self.settled, len(self)):
            if type(piece := self[index]) is pickle.PickleBuffer:
                self[index] = pickle.PickleBuffer(bytearray(piece.raw()))
            elif type(piece) is not bytes:
                self[index] = bytes(piece)
        self.settled = len(self)

    def dump(self, obj: object, wanted: ByValue) -> Any:
        """Returns the pickler's memo."""
        pickler = _Pickler(self, 5, True, self.is_in_band)
        pickler.output, self.root = self, obj
        if wanted:
            pickler.wanted, pickler.inspect_level = wanted, InspectLevel.CODE
            pickler.unchecked = []
        if "reducer_override" in _PICKLERS_OWN:
            pickler.own_override = ForkingPickler(io.BytesIO()).reducer_override
            pickler.inspect_level = InspectLevel.EVERYTHING
        pickler.dump(obj)
        if pickler.unnamed:
            purity.check(pickler.unnamed, pickler.unchecked)
        return pickler.memo


class _Pickler(pickle.Pickler):
    output: Output
    wanted, inspect_level = by_value.NOTHING, InspectLevel.TENSORS
    # cloudpickle's pickler, once something has needed it. It only lends its reducers.
    cloud: Any = None
    # The globals of `__main__` that this pickle has defined so far.
    defined: set[str] | None = None
    # The one that the program has set on `ForkingPickler`.
    own_override: Any = None
    # For `only_pure`: what the standard pickler would have failed on, and the code that has come
    # along. A program that then runs the task itself runs that too.
    unnamed: Any = None
    unchecked: list[Any]

    # It calls `reduce`, but not for what is sure to be ordinary.
    reducer_override: Any = _native.ReducerFilter(
        _unless_ordinary, (_REDUCERS, copyreg.dispatch_table), _FUNCTIONS
    )

    def reduce(self, obj: Any) -> Any:
        cls: Any = type(obj)
        reducer = _REDUCERS.get(cls) or copyreg.dispatch_table.get(cls)
        runs_own_code = not is_harmless(reducer) if reducer else _runs_own_code(cls)
        if runs_own_code or self.own_override:
            _allow_own_code(self.output.policy)
            self.output.settle()
        if self.own_override and (reduced := self.own_override(obj)) is not NotImplemented:
            return reduced
        if adapter := _frameworks.for_object(obj):
            reduced = self.output.reduce_tensor(adapter, obj)
            if reduced is not NotImplemented:
                return reduced
        if reducer := _REDUCERS.get(cls):
            if self.wanted.only_pure and cls in (functools.partial, types.MethodType):
                self.unchecked.append(obj)
            return reducer(obj)
        if cls in _FUNCTIONS or issubclass(cls, type):
            return self._reduce_code(obj)
        if self.cloud and cls is functools.cached_property:
            return by_value.reduce_property(obj)
        if runs_own_code and cls not in copyreg.dispatch_table:
            return self._reduce_own(obj)
        if not self.cloud:
            return NotImplemented
        return (self.cloud.dispatch_table.get(cls) or self.cloud.reducer_override)(obj)

    def _reduce_own(self, obj: Any) -> Any:
        # A program that was not written for tensorhop gets the protocol and the types it knows.
        is_unedited = CONTEXTS.is_applied and self.output.policy.replaces_torch_reducers
        reduced = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL if is_unedited else 5)
        if type(reduced) is not tuple or len(reduced) < 2 or type(reduced[1]) is not tuple:
            return reduced
        if is_unedited and pickle.PickleBuffer in map(type, reduced[1]):
            reduced = reduced[0], tuple(map(_as_in_band, reduced[1])), *reduced[2:]
        if len(reduced) < 4 or reduced[3:5] == (None, None):
            return reduced
        iterators = (it if it is None else self._settling(it) for it in reduced[3:5])
        return *reduced[:3], *iterators, *reduced[5:]

    def _settling(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.output.settle()

    def _reduce_code(self, obj: Any) -> Any:
        if type(obj) in copyreg.dispatch_table or not hasattr(obj, "__qualname__"):
            return NotImplemented
        if self.wanted.interactive and by_value.is_named_in_main(obj):
            self.defined = set() if self.defined is None else self.defined
            return _imports.load("_pickle.notebooks").reduce(obj, self.defined)
        is_hashable_class = isinstance(obj, type) and isinstance(obj, Hashable)
        has_travelled = is_hashable_class and obj in _is_original
        if has_travelled or ((self.wanted.unnamed or self.cloud) and by_value.is_unnamed(obj)):
            return self._reduce_by_value(obj)
        if self.wanted.only_pure:
            self.unchecked.append(obj)
        # Code refers to types, such as that of a cell, which are not found under their names.
        if self.cloud and by_value.is_built_in_type(obj):
            return self.cloud.reducer_override(obj)
        return NotImplemented

    def _reduce_by_value(self, obj: Any) -> Any:
        if type(obj) is by_value.CachedFunction:
            return by_value.reduce_cached(obj)
        reads = []
        if self.wanted.only_pure and purity.is_refused_by_pickle(obj):
            reads, self.unnamed, self.unchecked = purity.check(obj, self.unchecked), obj, []
        self.cloud = self.cloud or _imports.load("_pickle.notebooks").lend_reducers()
        self.inspect_level = InspectLevel.EVERYTHING
        if not isinstance(obj, type):
            if self.wanted.interactive and self.defined is None:
                self.defined = set()
            namespaces = _imports.load("_pickle.namespaces")
            return namespaces.reduce(obj, self.cloud, self.defined, reads)
        reduced = self.cloud.reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        _note_travel(obj, True)
        return *reduced[:5], functools.partial(_fill_class, reduced[5])


def _as_in_band(obj: object) -> object:
    if type(obj) is not pickle.PickleBuffer:
        return obj
    return Call(bytes if obj.raw().readonly else bytearray, obj)


def _note_travel(cls: type, is_original: bool) -> bool:
    """Return whether it was defined here. From now on, every pickler must look at classes."""
    _Pickler.inspect_level = InspectLevel.CODE
    return _is_original.setdefault(cls, is_original)


def _fill_class(fill: Any, cls: type, state: object) -> None:
    """cloudpickle finds a class that has come home, and would replace its methods with copies."""
    if not _note_travel(cls, False):
        fill(cls, state)


class MessageOutput(Output):
    """Leaves the tensors out, and other libraries' out-of-band buffers with them.

    Each leaves an out-of-band buffer in its place, and the unpickler takes the next object that it
    is given for each. So no state outside the two calls says which message a tensor belongs to.
    """

    tensors: list[Any]
    least_buffer: int
    # What each tensor was when `settle` first saw it. None for one that needs no copy.
    copies: list[Any]

    def reduce_tensor(self, adapter: _frameworks.Adapter, obj: Any) -> Any:
        return _frameworks.reduce(adapter, obj, self, self.leave_out)

    def settle(self) -> None:
        if self:
            super().settle()
        if self.tensors:
            self.copies += map(self._copy, self.tensors[len(self.copies) :])

    def _copy(self, tensor: Any) -> Any:
        policy, adapter = self.policy, _frameworks.for_object(tensor)
        if type(tensor) is _native.View and type(flat := tensor.owner) is memoryview:
            if policy.copies_shared_tensors or not _native.is_shared_buffer(flat, policy):
                return _native.View.of_bytes((bytes if flat.readonly else bytearray)(flat))
        elif hasattr(adapter, "copy_of") and (
            policy.copies_shared_tensors or not _native.is_shared(tensor, policy)
        ):
            return adapter.copy_of(tensor, policy)  # type: ignore[union-attr]
        return None

    def dump(self, obj: object, wanted: ByValue) -> Any:
        self.tensors, self.copies = [], []
        memo = Output.dump(self, obj, wanted)
        for index, copy in enumerate(self.copies):
            # tensorhop's own API keeps the overlaps among a message's tensors, which copies lose.
            if copy is not None and (
                self.policy.shares_only_on_request or not _are_equal(self.tensors[index], copy)
            ):
                self.tensors[index] = copy
        return memo

    def leave_out(self, tensor: Any) -> Any:
        self.tensors.append(tensor)
        return same, (_GAP,)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer is _GAP:
            return False
        flat = buffer.raw()
        if len(flat) < self.least_buffer and not _native.is_shared_buffer(flat, self.policy):
            return True
        self.tensors.append(_native.View.of_bytes(flat))
        return False


class _HostOutput(MessageOutput):
    """For what must lie in host memory. Each unpickling uploads a CUDA tensor anew."""

    def leave_out(self, tensor: Any) -> Any:
        if getattr(tensor, "is_cuda", False):
            # PyTorch's own pickling would write the whole storage for each view of it.
            return _upload, (tensor.cpu(), tensor.device)
        is_on_device = hasattr(tensor, "__cuda_array_interface__")
        return NotImplemented if is_on_device else super().leave_out(tensor)


def _are_equal(tensor: Any, copy: Any) -> bool:
    if type(copy) is _native.View:
        # Only a `bytearray` compares with any buffer as fast as memory can be read.
        return bool(copy.owner.obj == tensor.owner) if type(copy.owner.obj) is bytearray else False
    return bool(_frameworks.for_object(tensor).has_same_bits(tensor, copy))  # type: ignore[union-attr]


def _upload(tensor: Any, device: Any) -> Any:
    return tensor.to(device)


def _queues_pickler() -> Any:
    return getattr(sys.modules.get("multiprocessing.queues"), "_ForkingPickler", ForkingPickler)


def _load_standard(data: bytes) -> Any:
    """The program has changed the standard queues' pickler, so that has made the message."""
    return _queues_pickler().loads(data)


def dumps(
    obj: object,
    policy: SendPolicy,
    least_buffer: int = _LEAST_BUFFER,
    from_device: bool = False,
    memos: list[Any] | None = None,
) -> tuple[bytes, list[Any]]:
    """The pickle and the tensors. A long pickle is a count of its pieces, which come last."""
    if policy.replaces_torch_reducers and not (_is_usual(None) and _is_usual(object)):
        _allow_own_code(policy)
        return pickle.dumps(Call(_load_standard, bytes(_queues_pickler().dumps(obj)))), []
    output = (_HostOutput if from_device else MessageOutput)(policy)
    output.least_buffer = least_buffer
    memo = output.dump(obj, policy.by_value)
    if memos is not None:
        memos.append(memo)
    if len(output) == 1:
        return output[0], output.tensors
    return b"%d" % len(output), [*output.tensors, *map(_native.View.of_bytes, output)]


def loads(data: bytes, tensors: list[Any]) -> Any:
    if data.startswith(pickle.PROTO):
        return pickle.loads(data, buffers=tensors)
    return load_pieces(tensors[-int(data) :], tensors)


class _PieceReader(io.RawIOBase):
    def __init__(self, pieces: list[Any]) -> None:
        self.unread = [memoryview(piece) for piece in reversed(pieces)]

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> int:
        if not self.unread:
            return 0
        piece = self.unread.pop()
        size = min(len(piece), len(room))
        room[:size] = piece[:size]
        if size < len(piece):
            self.unread.append(piece[size:])
        return size


def load_pieces(pieces: list[Any], buffers: Iterable[Any]) -> Any:
    """Unpickle pieces that are not empty, with one copy of each large `bytes`."""
    if sum(map(len, pieces)) < UNFRAMED_BYTES:
        return pickle.loads(b"".join(pieces), buffers=buffers)
    return pickle.load(io.BufferedReader(_PieceReader(pieces)), buffers=buffers)
