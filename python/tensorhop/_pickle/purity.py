"""Refusing a task whose side effects would vanish, in a program that was not written for tensorhop.

Such a program may catch the pickling error and run the task itself. The task then changes the
objects that it can reach, where a worker would change only its copies. So this follows a task
through all the code that it names, and gives up at the first thing that could change.
"""

import dis
import enum
import functools
import inspect
import itertools
import numbers
import pickle
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._tracebacks import add_note
from . import by_value

# A namespace, and the name of a global in it.
Read = tuple[dict[str, Any], str]

_ATOMS = (str, bytes, range, type(None), numbers.Number, enum.Enum, re.Pattern)
# The attributes through which these call other code.
_WRAPPERS = {
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    by_value.CachedFunction: ("__wrapped__",),
}
# Their code is taken to change only its arguments, but for the functions with these names.
_TRUSTED = {*by_value.KNOWN_LIBRARIES, "cloudpickle"} - {"logging"}
_CHANGES_A_SETTING = re.compile("rand|set_|register|chdir|.*seed$")
# Code that uses one of these can reach anything.
_REFLECTION = {"globals", "vars", "eval", "exec", "setattr", "delattr", "__import__"}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


class _Uses(NamedTuple):
    globals: set[str]
    imports: set[str]
    # The attributes that it reads, and those that it sets on anything but `self`.
    reads: set[str]
    sets: set[str]
    # Whether it assigns to a variable that is not its own, or to an attribute of one.
    writes: bool


@functools.lru_cache(1024)
def _uses(code: types.CodeType) -> _Uses:
    steps = list(_instructions(code))

    def named(*operations: str) -> set[str]:
        return {it.argval for it in steps if it.opname in operations}

    def is_outer(step: dis.Instruction) -> bool:
        return "GLOBAL" in step.opname or step.argval in code.co_freevars

    sets, writes = set(), False
    for before, step in itertools.pairwise(steps):
        if step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            # One instruction may load two variables.
            owner = before.argval[-1] if before.opname.count("FAST") == 2 else before.argval
            sets |= set() if owner == "self" else {step.argval}
            writes |= owner == "cls" or is_outer(before)
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF", "STORE_GLOBAL", "DELETE_GLOBAL"):
            writes |= is_outer(step)
    reads = named("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
    return _Uses(named("LOAD_GLOBAL"), named("IMPORT_NAME"), reads, sets, writes)


def _is_trusted(module: object) -> bool:
    return str(module).partition(".")[0] in _TRUSTED


def _has_own_methods(cls: type) -> bool:
    """Whether any is Python that is not trusted, and so may change the instance."""
    bases = (it for it in cls.__mro__ if not _is_trusted(it.__module__))
    return any(type(it) is types.FunctionType for base in bases for it in vars(base).values())


def _is_method(member: object) -> bool:
    cls = type(member)
    if cls in (types.FunctionType, functools.partialmethod, *_WRAPPERS):
        return True
    return hasattr(cls, "__get__") and _has_own_methods(cls)


class _Mutable(Exception):
    pass


class _Reach:
    """All that some objects lead to. Raises `_Mutable` if any of that is, or may be."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.globals: list[Read] = []
        # Modules, classes and functions. Any attribute that any of the code names may be theirs.
        self.holders: list[Any] = []
        self.reads: set[str] = set()
        self.sets: set[str] = set()
        pending, seen = list(roots), {}
        while pending:
            if id(obj := pending.pop()) not in seen:
                seen[id(obj)] = obj
                pending += self._parts_of(obj)
            pending = pending or [it for it in self._attributes() if id(it) not in seen]
        for module in self.holders:
            if isinstance(module, types.ModuleType) and not _is_trusted(module.__name__):
                names = vars(module)
                used = (it for it in self.reads & names.keys() if not inspect.ismodule(names[it]))
                self.globals += ((names, name) for name in used)

    def _attributes(self) -> Iterator[Any]:
        for own in map(vars, self.holders):
            if any(name in own for name in self.sets):
                raise _Mutable
            yield from (own[name] for name in self.reads if name in own and name[:2] != "__")

    def _parts_of(self, obj: Any) -> list[Any]:
        cls = type(obj)
        if isinstance(obj, _ATOMS):
            return []
        if isinstance(obj, tuple | frozenset):
            return list(obj)
        if cls in _WRAPPERS:
            return [getattr(obj, name) for name in _WRAPPERS[cls]]
        if cls in (functools.partial, functools.partialmethod):
            return [obj.func, *obj.args, *obj.keywords.values()]
        if isinstance(obj, types.ModuleType):
            # A lazy one does not show what it has.
            if not _is_trusted(obj.__name__) and (
                cls is not types.ModuleType or "__getattr__" in vars(obj)
            ):
                raise _Mutable
            self.holders.append(obj)
            return []
        if isinstance(obj, type):
            return self._parts_of_class(obj)
        if cls is types.FunctionType and not _is_trusted(obj.__globals__.get("__name__")):
            return self._parts_of_function(obj)
        return self._parts_of_other(obj)

    def _parts_of_class(self, cls: type) -> list[Any]:
        # An instance is a task, and may have any state.
        if by_value.is_unnamed(cls) and any("__call__" in vars(it) for it in cls.__mro__):
            raise _Mutable
        bases = [it for it in cls.__mro__ if not _is_trusted(it.__module__)]
        self.holders += bases
        # A library may call any method. The function that gives the annotations is none.
        named = (pair for base in bases for pair in vars(base).items())
        return [it for name, it in named if not name.startswith("__annotate") and _is_method(it)]

    def _parts_of_function(self, function: Any) -> list[Any]:
        uses, namespace = _uses(function.__code__), function.__globals__
        unknown = (it for it in uses.imports if it not in sys.modules and not _is_trusted(it))
        if uses.writes or any(unknown) or "" in uses.imports or uses.globals & _REFLECTION:
            raise _Mutable
        self.holders.append(function)
        self.reads |= uses.reads
        self.sets |= uses.sets
        self.globals += ((namespace, name) for name in uses.globals if name in namespace)
        return [
            *_captured(function),
            *map(namespace.get, uses.globals),
            *map(sys.modules.get, uses.imports),
        ]

    def _parts_of_other(self, obj: Any) -> list[Any]:
        """A library's function, a field of a class, a constant such as a dtype, or data."""
        if _has_own_methods(type(obj)) or not (
            inspect.isroutine(obj)
            or inspect.isdatadescriptor(obj)
            or by_value.is_found_by_name(obj)
        ):
            raise _Mutable
        if callable(obj) and _CHANGES_A_SETTING.match(getattr(obj, "__name__", "")):
            raise _Mutable
        owner = getattr(obj, "__self__", None)
        # A library's decorator calls the program's function.
        parts = [getattr(obj, "__wrapped__", None), None if inspect.ismodule(owner) else owner]
        if type(registry := getattr(obj, "registry", None)) is types.MappingProxyType:
            parts += registry.values()  # Those of `functools.singledispatch`.
        is_closure = type(obj) is types.FunctionType and "<" in obj.__code__.co_qualname
        return parts + _captured(obj) if is_closure and "__wrapped__" not in vars(obj) else parts


def _captured(function: Any) -> list[Any]:
    cells = (cell for cell in function.__closure__ or () if cell != types.CellType())
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*defaults, *(cell.cell_contents for cell in cells)]


def is_refused_by_pickle(code: Any) -> bool:
    """Not so a script's own function that a profiler hides from pickle: that counts as named."""
    if not (hasattr(code, "__qualname__") and by_value.is_unnamed(code)):
        return False
    return (
        type(code) is not types.FunctionType
        or "<" in code.__code__.co_qualname
        or bool(code.__closure__)
    )


def check(code: Any, others: Iterable[Any]) -> list[Read]:
    """Raise what pickle does for `code` if that, or the `others` in its task, can change anything.

    Returns the globals that they read.
    """
    try:
        return _Reach([code, *others]).globals
    except _Mutable:
        pass
    try:
        pickle.dumps(code)
    except Exception as error:
        add_note(
            error,
            "It can reach something mutable, and a worker would change only a copy of that. If "
            "that is what you want, make the pool or executor with tensorhop.get_context().",
        )
        raise
    return []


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
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, type) and not _is_trusted(value.__module__):
        own = vars(value).items()
        constants = {name: it for name, it in own if isinstance(it, _ATOMS) and name[:2] != "__"}
        return value.__qualname__, fingerprint(frozenset(constants.items()))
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
