"""Refusing a task whose side effects would vanish, in a program that was not written for tensorhop.

Such a program may catch the pickling error and run the task itself. The task then changes the
objects that it has captured, where a worker would change only its copies.
"""

import collections
import dis
import enum
import functools
import numbers
import pickle
import types
from collections.abc import Iterator
from typing import Any

from .._tracebacks import add_note
from . import by_value

_ATOMS = (str, bytes, range, type(None), numbers.Number, enum.Enum, types.ModuleType)
_CONTAINERS = (list, dict, set, bytearray, collections.deque)
_WRITES = {"STORE_DEREF", "DELETE_DEREF", "STORE_GLOBAL", "DELETE_GLOBAL"}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(256)
def _uses(code: types.CodeType) -> tuple[set[str], bool]:
    """The globals that it reads, and whether it assigns to a variable that is not its own."""
    steps = list(_instructions(code))
    writes = (it for it in steps if it.opname in _WRITES)
    return (
        {it.argval for it in steps if it.opname == "LOAD_GLOBAL"},
        any("GLOBAL" in it.opname or it.argval in code.co_freevars for it in writes),
    )


@functools.lru_cache(256)
def _attributes(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The names of those that it reads, and of those that it sets, on any object."""
    steps = [it for it in _instructions(code) if it.opname.endswith(("_ATTR", "_METHOD"))]
    reads = {it.argval for it in steps if it.opname.startswith("LOAD")}
    return reads, {it.argval for it in steps if not it.opname.startswith("LOAD")}


def _has_state(holder: object, code: types.CodeType) -> bool:
    """Whether `code` may change a class or function that it uses, as in `Stats.calls += 1`."""
    if not isinstance(holder, type | types.FunctionType):
        return False
    reads, sets = _attributes(code)
    own = vars(holder)
    return any(name in own for name in sets) or any(
        isinstance(own.get(name), _CONTAINERS) for name in reads
    )


def _is_mutable(obj: Any, seen: set[int]) -> bool:
    if id(obj) in seen or isinstance(obj, _ATOMS):
        return False
    seen.add(id(obj))
    if isinstance(obj, tuple | frozenset):
        parts = list(obj)
    elif isinstance(obj, types.MethodType | types.BuiltinFunctionType):
        parts = [obj.__self__]
    elif type(obj) is functools.partial:
        parts = [obj.func, *obj.args, *obj.keywords.values()]
    elif isinstance(obj, type):
        return by_value.is_unnamed(obj) and any("__call__" in vars(it) for it in obj.__mro__)
    elif type(obj) is by_value.CachedFunction:
        parts = [vars(obj)["__wrapped__"]] if by_value.is_unnamed(obj) else []
    elif not isinstance(obj, types.FunctionType):
        return not by_value.is_found_by_name(obj)
    elif not by_value.is_unnamed(obj):
        return False
    else:
        parts = [*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()]
        parts += [cell.cell_contents for cell in obj.__closure__ or () if cell != types.CellType()]
        # A profiler hides a script's own functions from pickle, but those are no closures.
        if "<" in obj.__code__.co_qualname:
            names, writes = _uses(obj.__code__)
            if writes:
                return True
            parts += [obj.__globals__.get(name) for name in names]
            if any(_has_state(part, obj.__code__) for part in parts):
                return True
    return any(_is_mutable(part, seen) for part in parts)


def check(obj: Any) -> None:
    """Raise what pickle does, if that fails on `obj` and it captures something mutable."""
    code = obj
    if type(obj) is functools.partial:
        code = obj.func
    elif isinstance(obj, types.MethodType):
        code = type(obj.__self__)
    if not (
        hasattr(code, "__qualname__") and by_value.is_unnamed(code) and _is_mutable(obj, set())
    ):
        return
    try:
        pickle.dumps(code)
    except Exception as error:
        add_note(
            error,
            "It captures something mutable, and a worker would change only a copy of that. If that "
            "is what you want, make the pool or executor with tensorhop.get_context().",
        )
        raise


def fingerprint(value: Any) -> object:
    """What tells one immutable value from another, and is the same in every process."""
    if isinstance(value, tuple):
        return tuple(map(fingerprint, value))
    if isinstance(value, frozenset):
        return frozenset(map(fingerprint, value))
    if type(value) in (str, bytes, int):
        return value
    if isinstance(value, _ATOMS):
        return repr(value)
    return type(value).__name__, getattr(value, "__qualname__", None)


def may_assign(namespace: dict[str, Any], name: str) -> bool:
    """Whether one of a module's functions, such as an initializer, can set that global."""
    values = list(namespace.values())
    values += [it for cls in values if isinstance(cls, type) for it in vars(cls).values()]
    functions = (it.__func__ if type(it) in (staticmethod, classmethod) else it for it in values)
    return any(
        not _assigned(it.__code__).isdisjoint((name, "globals"))
        for it in functions
        if type(it) is types.FunctionType and it.__globals__ is namespace
    )


@functools.lru_cache(1024)
def _assigned(code: types.CodeType) -> set[str]:
    """The globals that it sets, and "globals" if it uses that function."""
    steps = _instructions(code)
    return {it.argval for it in steps if it.opname == "STORE_GLOBAL" or it.argval == "globals"}
