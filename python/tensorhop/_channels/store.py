"""Snapshots by key. Reading and writing one is native."""

from collections.abc import ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, Literal, Self

from .. import _native
from .base import Channel, Name, checked_maxbytes


class _Missing:
    def __repr__(self) -> str:
        return "<none>"


_MISSING: Any = _Missing()


def _store_options(maxbytes: int = 0, overflow: str = "raise") -> dict[str, Any]:
    if overflow not in ("raise", "evict"):
        raise ValueError(f"overflow is {overflow!r}: give 'raise' or 'evict'")
    return {"maxbytes": checked_maxbytes(maxbytes), "evicts": overflow == "evict"}


class _Items(ItemsView[Any, Any]):
    _mapping: "Store"

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        # Another process may remove a key before its turn.
        for key in self._mapping:
            if (value := self._mapping.get(key, _MISSING)) is not _MISSING:
                yield key, value


class _Values(ValuesView[Any]):
    _mapping: "Store"

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in _Items(self._mapping))

    def __contains__(self, wanted: object) -> bool:
        return wanted in iter(self)


class Store(_native.Store, Channel, MutableMapping[Any, Any]):
    """A mapping that any number of processes share, such as a cache of samples, or weights.

    A key is a `str`, an `int`, `bytes`, or a tuple of those. A value is a snapshot of anything that
    pickles: every tensor is copied, shared or not, and only a frozen container is not. A reader
    gets one whole value, and may keep it whatever becomes of the key. Nobody else sees its writes
    to that: host memory is copied on write, and CUDA tensors are read-only.

    `maxbytes` is the most that the values may come to, counted as in a `Queue`; 0 is no limit. Past
    it, a new value raises `OutOfMemoryError`. With `overflow="evict"`, values that were not read
    lately make room instead.

    Iteration goes over the keys that it had at the start, but may skip one that has been removed
    since. Children get a store as they get a `Queue`, and `name` and `with` work the same.
    """

    __module__ = "tensorhop"
    _settings_for = staticmethod(_store_options)

    def __init__(
        self,
        maxbytes: int = 0,
        *,
        name: Name | None = None,
        overflow: Literal["raise", "evict"] = "raise",
    ) -> None:
        self._bind_new(name, maxbytes, overflow)

    @property
    def maxbytes(self) -> int:
        """The most bytes that its values may come to; 0 is no limit."""
        return self._maxbytes()

    def items(self) -> ItemsView[Any, Any]:
        """Return a view of the keys and values. It skips a key that is removed before its turn."""
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        """Return a view of the values."""
        return _Values(self)

    def pop(self, key: Any, default: Any = _MISSING) -> Any:
        """Remove the key's value and return it. Of several callers, only one gets it."""
        if (value := self._take(key, default)) is _MISSING:
            raise KeyError(key)
        return value

    def popitem(self) -> tuple[Any, Any]:
        """Remove a key and its value, and return them."""
        while (key := self._first_key()) is not None:
            if (value := self._take(key, _MISSING)) is not _MISSING:
                return key, value
        raise KeyError("the store is empty")

    def _summary(self, depth: int, puts: int) -> str:
        used, maxbytes = self._bytes(), self._maxbytes()
        limit = f" of {maxbytes:,}" if maxbytes else ""
        return f"{depth:,} values, {used:,}{limit} bytes"

    def __deepcopy__(self, _memo: object) -> Self:
        """A copy of a dataset still has the same cache."""
        return self
