"""Refusing a task whose side effects would vanish, in a program that was not written for tensorhop.

Such a program may catch the pickling error and run the task itself. The task then changes the
objects that it has captured, where a worker would change only its copies.
"""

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
        if "<" in obj.__qualname__:
            names, writes = _uses(obj.__code__)
            if writes:
                return True
            parts += [obj.__globals__.get(name) for name in names]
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
