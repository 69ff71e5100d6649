"""Read-only containers that are held once. Reading an item is native."""

import functools
import itertools
import operator
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, Sized, ValuesView
from typing import Any, Self, TypeVar, overload

from .. import _imports, _native
from .._tracebacks import add_note
from .base import prepare_to_send

K = TypeVar("K")
T = TypeVar("T")


class _Frozen:
    """Plain `pickle` and `deepcopy` give values, which need no tensorhop to be read again."""

    __slots__ = ()

    def __new__(cls, *_args: object, **_options: object) -> Self:
        raise TypeError(f"a {cls.__name__} is made by tensorhop.freeze")

    def __copy__(self) -> Self:
        return self

    def __repr__(self: Any) -> str:
        return f"<{type(self).__name__}: {len(self):,} items, {self._size():,} bytes>"


class FrozenList(_Frozen, _native.FrozenList, Sequence[T]):
    """A read-only sequence from `freeze`. It equals a list of its items, and a slice is one."""

    __module__, __slots__ = "tensorhop", ()

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | FrozenList):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class _Items(ItemsView[K, T]):
    _mapping: "FrozenDict[K, T]"

    def __iter__(self) -> Iterator[tuple[K, T]]:
        return zip(self._mapping, self._mapping.values(), strict=True)


class _Values(ValuesView[T]):
    _mapping: "FrozenDict[Any, T]"

    def __iter__(self) -> Iterator[T]:
        return map(self._mapping._item, range(len(self)))


class FrozenDict(_Frozen, _native.FrozenDict, Mapping[K, T]):
    """A read-only mapping from `freeze`, in the order of the original.

    Keys that are made of text, numbers, `None` and tuples are held once, like the values. Each
    process makes its own index of any others, such as paths, which must equal their copies.
    """

    __module__, __slots__ = "tensorhop", ()

    def __iter__(self) -> Iterator[K]:
        return map(self._key, range(len(self)))

    def __reversed__(self) -> Iterator[K]:
        return map(self._key, reversed(range(len(self))))

    def items(self) -> ItemsView[K, T]:
        """Return a view of the keys and values."""
        return _Items(self)

    def values(self) -> ValuesView[T]:
        """Return a view of the values."""
        return _Values(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _by_reference(frozen: _native.Segments) -> tuple[Any, ...]:
    return of_segments, (frozen._segments(),)


@functools.cache
def _prepare() -> None:
    """From now on, the picklers of `multiprocessing` may meet a container."""
    reduction = _imports.import_safely("multiprocessing.reduction")
    prepare_to_send()
    _imports.load("_pickle.tickets").install()
    for cls in (FrozenList, FrozenDict):
        reduction.ForkingPickler.register(cls, _by_reference)


def of_segments(segments: list[Any]) -> Any:
    """The container that has these segments, once they have arrived."""
    _prepare()
    if _native.Segments._is_map(segments[0]):
        return _native.FrozenDict.__new__(FrozenDict, segments)
    return _native.FrozenList.__new__(FrozenList, segments)


def _refuse_if_lossy(source: Any) -> None:
    """Raise if iterating over it leaves out part of what it holds."""
    cls, name = type(source), type(source).__name__
    if isinstance(source, str | bytes | bytearray):
        raise TypeError(
            f"freeze would take a {name} apart: give [value] to keep it whole, or list(value)"
        )
    if hasattr(cls, "columns") and (hasattr(cls, "shape") or hasattr(cls, "__dataframe__")):
        raise TypeError(
            f"iterating over a {name} does not give its rows: give freeze a list of them, such as "
            "frame.to_dict('records'), or keep the table whole with tensorhop.share(frame)"
        )
    if hasattr(cls, "iloc") and not _are_same(source.index, range(len(source))):
        raise TypeError(
            f"freeze would drop this {name}'s index: give series.to_dict() to find values by "
            "their labels, or series.tolist() to find them by position"
        )


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    pairs = itertools.zip_longest(first, second, fillvalue=object())
    return all(a is b or (type(a) is type(b) and (a == b) is True) for a, b in pairs)


def _is_mapping(source: Any) -> bool:
    """Many do not say so, such as PyTorch's `ParameterDict` or a `dbm` file."""
    cls = type(source)
    if isinstance(source, Mapping | Sequence | Iterator) or hasattr(cls, "iloc"):
        return isinstance(source, Mapping)
    if not (callable(getattr(cls, "keys", None)) and hasattr(cls, "__getitem__")):
        return False
    if issubclass(cls, Iterable):
        return _are_same(source, source.keys())
    # A dataset may have keys too, but it also goes by position.
    try:
        source[0]
    except (LookupError, TypeError) as error:
        return not isinstance(error, IndexError)
    return False


def _overrides_lookup(source: Any, *bases: Any) -> bool:
    """Iteration over a built-in container passes by the `__getitem__` of its subclass."""
    lookup = getattr(type(source), "__getitem__", None)
    return any(isinstance(source, base) and lookup is not base.__getitem__ for base in bases)


def _entries_of(source: Any) -> Iterator[tuple[Any, Any]]:
    if type(source) is dict:
        return iter(source.items())
    keys = list(source if isinstance(source, Iterable) else source.keys())
    # Web frameworks' mappings repeat such a key, or give all its values through `getlist`.
    values_of = getattr(type(source), "getlist", None)
    if len(set(keys)) < len(keys) or (values_of and any(values_of(source, k)[1:] for k in keys)):
        raise TypeError(
            f"this {type(source).__name__} has several values for one key, and freeze would keep "
            "one: give it a dict of lists, or a list of pairs"
        )
    if isinstance(source, Mapping) and not _overrides_lookup(source, dict):
        return iter(source.items())
    return ((key, source[key]) for key in keys)


def _items_of(source: Any) -> Any:
    iterate = getattr(type(source), "__iter__", None)
    is_bypassed = iterate in (list.__iter__, tuple.__iter__) and _overrides_lookup(
        source, list, tuple
    )
    # A dataset need not raise IndexError past its end.
    if is_bypassed or (isinstance(source, Sized) and not isinstance(source, Iterable)):
        return map(source.__getitem__, range(len(source)))
    return iter(source)


@overload
def freeze(items: Mapping[K, T]) -> FrozenDict[K, T]: ...  # type: ignore[overload-overlap]
@overload
def freeze(items: Iterable[T]) -> FrozenList[T]: ...
def freeze(items: Any) -> Any:
    """Pack the items of an iterable into a `FrozenList`, or those of a mapping into a `FrozenDict`.

    The items may be anything that pickles, arrays and tensors included. They are held once, however
    many processes read them, and a generator's are not kept meanwhile. Each read gives a fresh
    object, whose changes nobody else sees. So an object that several items have in common is packed
    for each: freeze it too, or keep it apart.

    It raises `TypeError` for what iteration would keep only part of: a table, a series with labels,
    a mapping with several values for a key, or one text.

    The container goes to other processes by reference, on every transport. Plain `pickle` and
    `deepcopy` give a list or a dict. CUDA tensors are held on the host, and each read uploads one.
    """
    if isinstance(items, _Frozen):
        return items
    _refuse_if_lossy(items)
    _prepare()
    is_map = _is_mapping(items)
    source, freezer = (_entries_of if is_map else _items_of)(items), _native.Freezer(is_map)
    add = freezer.add_entry if is_map else freezer.add
    try:
        for number, item in enumerate(source):
            try:
                add(item)
            except Exception as error:
                add_note(error, f"This happened in freezing item {number}.")
                raise
        return of_segments(freezer.finish())
    finally:
        freezer.abandon()
