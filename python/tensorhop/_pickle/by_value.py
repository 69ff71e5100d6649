"""Functions and classes that pickle cannot name. They go by value, through cloudpickle.

That happens on the way to a worker alone. In any other message a lambda is more likely a mistake,
and programs count on the error.
"""

import copyreg
import functools
import multiprocessing
import pickle
import sys
import types
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _frameworks, _imports, _native

# What a pickler sends by value: lambdas, closures and local classes; and what a notebook or a
# prompt has defined, for a receiver that cannot import it.
UNNAMED, INTERACTIVE = 1, 2

# The classes that have travelled by value, and whether each was defined in this process. Any
# message may carry one, so that a worker can return what it was sent.
_is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
CachedFunction: type = type(functools.cache(len))
_IS_HEAP_TYPE = 1 << 9
# What multiprocessing can send beyond pickle: connections, sockets, CUDA events.
REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
# The values of a pickler's `attention`: see the binding's `reducer_filter.rs`.
_CODE, _EVERYTHING = 1, 2


def interactive_for(ctx: Any) -> int:
    """`INTERACTIVE` if this context's children lack what `__main__` defines, and otherwise 0."""
    if ctx is None or _children_import_main():
        return 0
    method = ctx.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return 0 if method == "fork" else INTERACTIVE


def for_child() -> int:
    """What goes by value to a child that is not forked."""
    return UNNAMED if _children_import_main() else UNNAMED | INTERACTIVE


def _children_import_main() -> bool:
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return bool(name.rpartition(".")[2] != "__main__")
    return hasattr(main, "__file__")


def find(module: object, qualname: str) -> Any:
    """What has that name in the module, or None."""
    for name in qualname.split("."):
        module = getattr(module, name, None)
    return module


def is_named_in_main(obj: Any) -> bool:
    return obj.__module__ == "__main__" and find(sys.modules["__main__"], obj.__qualname__) is obj


def _is_unnamed(obj: Any) -> bool:
    """Whether pickle is sure to fail on it. It may still import a module that is not loaded."""
    if isinstance(obj, type) and not obj.__flags__ & _IS_HEAP_TYPE:
        return False
    module = sys.modules.get(obj.__module__)
    return "<" in obj.__qualname__ if module is None else find(module, obj.__qualname__) is not obj


def _note_travel(cls: type, is_original: bool) -> bool:
    """Return whether it was defined here. From now on, every pickler must look at classes."""
    Pickler.attention = _CODE
    return _is_original.setdefault(cls, is_original)


def _fill_class(fill: Any, cls: type, state: object) -> None:
    """cloudpickle finds a class that has come home, and would replace its methods with copies."""
    if not _note_travel(cls, False):
        fill(cls, state)


def _cache(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def reduce_cached(function: Any) -> tuple[Any, ...]:
    return _cache, (function.__wrapped__, function.cache_parameters())


def reduce_property(cached: Any) -> tuple[Any, ...]:
    """In Python 3.11 a `cached_property` has a lock."""
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


def is_found_by_name(obj: object) -> bool:
    """Whether it is a constant of some library, such as a dtype, which pickle gives by its name."""
    cls = type(obj)
    if cls.__reduce__ is object.__reduce__ and cls not in copyreg.dispatch_table:
        return False
    try:
        return isinstance((copyreg.dispatch_table.get(cls) or cls.__reduce__)(obj), str)
    except Exception:  # noqa: BLE001 - only cloudpickle knows how, so it is not by name
        return False


def sieve(*, reduces_arrays: bool = False) -> Any:
    """A `reducer_override` that calls `reduce`, but not for what is sure to be ordinary."""
    tables, functions = (REDUCERS, copyreg.dispatch_table), (types.FunctionType, CachedFunction)
    return _native.Sieve(_frameworks.for_type, tables, functions, reduces_arrays)


class Pickler(pickle.Pickler):
    """A subclass has a `sieve`, and a `reduce` that ends with `reduce_code`."""

    code = attention = 0
    # cloudpickle's pickler, once something has needed it. It only lends its reducers.
    cloud: Any = None
    # The globals of `__main__` that this pickle has defined so far.
    defined: set[str] | None = None

    def send_code(self, code: int) -> None:
        self.code, self.attention = code, _CODE

    def reduce_code(self, obj: Any) -> Any:
        cls = type(obj)
        if not (cls is types.FunctionType or cls is CachedFunction or issubclass(cls, type)):
            if self.cloud and cls is functools.cached_property:
                return reduce_property(obj)
            reducer = self.cloud and self.cloud.dispatch_table.get(cls)
            return reducer(obj) if reducer else NotImplemented
        if cls in copyreg.dispatch_table or not hasattr(obj, "__qualname__"):
            return NotImplemented
        if self.code & INTERACTIVE and is_named_in_main(obj):
            self.defined = self.defined or set()
            return _imports.load("_pickle.notebooks").reduce(obj, self.defined)
        if _has_travelled(obj) or ((self.code & UNNAMED or self.cloud) and _is_unnamed(obj)):
            return self._by_value(obj)
        return NotImplemented if self.cloud is None else self._built_in(obj)

    def _built_in(self, obj: Any) -> Any:
        """Code refers to types, such as that of a cell, which are not found under their names."""
        is_built_in = isinstance(obj, type) and not obj.__flags__ & _IS_HEAP_TYPE
        return self.cloud.reducer_override(obj) if is_built_in else NotImplemented

    def _by_value(self, obj: Any) -> Any:
        if type(obj) is CachedFunction:
            return reduce_cached(obj)
        self.cloud = self.cloud or _imports.load("_pickle.notebooks").lend_reducers()
        self.attention = _EVERYTHING
        reduced = self.cloud.reducer_override(obj)
        if not isinstance(obj, type) or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        _note_travel(obj, True)
        return *reduced[:5], functools.partial(_fill_class, reduced[5])


def _has_travelled(obj: object) -> bool:
    return bool(_is_original) and isinstance(obj, type) and obj in _is_original
