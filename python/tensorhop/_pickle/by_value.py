"""Which functions and classes go by value, through cloudpickle, since pickle cannot name them.

That happens on the way to a worker alone. In any other message a lambda is more likely a mistake,
and programs count on the error.
"""

import copyreg
import functools
import multiprocessing
import sys
from typing import Any

from .._native import ByValue

NOTHING = ByValue()
CachedFunction: type = type(functools.cache(len))
# Their code is not the program's: it changes no global of that, and refills no buffer.
KNOWN_LIBRARIES = {
    "numpy",
    "pandas",
    "pyarrow",
    "scipy",
    "tensorhop",
    "torch",
    *sys.stdlib_module_names,
}
_IS_HEAP_TYPE = 1 << 9


def for_messages(ctx: Any) -> ByValue:
    """In a context's queues and pipes: what `__main__` defines, if its children lack that."""
    if ctx is None or _children_import_main():
        return NOTHING
    method = ctx.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return ByValue(interactive=method != "fork")


def for_tasks(ctx: Any) -> ByValue:
    """After `install`, a standard context has them too, but its program may count on the error."""
    is_asked_for = any(cls.__module__.startswith("tensorhop.") for cls in type(ctx).__mro__)
    interactive = for_messages(ctx).interactive
    return ByValue(unnamed=True, interactive=interactive, only_pure=not is_asked_for)


def for_child() -> ByValue:
    """For one that is not forked."""
    return ByValue(unnamed=True, interactive=not _children_import_main())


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


def is_built_in_type(obj: object) -> bool:
    return isinstance(obj, type) and not obj.__flags__ & _IS_HEAP_TYPE


def is_unnamed(obj: Any) -> bool:
    """Whether pickle is sure to fail on it. It may still import a module that is not loaded."""
    if is_built_in_type(obj):
        return False
    module = sys.modules.get(obj.__module__)
    return "<" in obj.__qualname__ if module is None else find(module, obj.__qualname__) is not obj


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
