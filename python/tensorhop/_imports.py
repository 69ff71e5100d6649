"""Importing on first use, safely beside `fork`; and acting when the program imports a library.

Under `tensorhop run` this is all that every Python loads as it starts, without the package. So it
imports only what the interpreter has already.
"""

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_LIBRARY = os.path.dirname(getattr(os, "__file__", ""))
# An import may need a lock that the forking thread has.
_FORK_WAITS_SECONDS = 5
# The thread of each import under way.
_importers: dict[object, int] = {}
# The standard modules that tensorhop uses, and in whose place the program has its own.
_hidden: "dict[str, ModuleType]" = {}
# The modules that were first imported for tensorhop's sake.
_brought: set[str] = set()
# A fork runs the newest handler first.
_IS_AHEAD_OF_LOGGING = "logging" in sys.modules


def _others_import() -> bool:
    return bool(set(_importers.values()) - {_thread.get_ident()})


def _lock_of_logging() -> "Any":
    """Many imports need it. None if logging's fork handler, which takes it, is yet to run."""
    return None if _IS_AHEAD_OF_LOGGING else getattr(sys.modules.get("logging"), "_lock", None)


def _await_imports() -> None:
    """A child that is forked during another thread's import would wait for that import for ever."""
    if not (_importers and _others_import()):
        return
    if (lock := _lock_of_logging()) and lock._is_owned():
        lock.release()
    deadline = time.monotonic() + _FORK_WAITS_SECONDS
    try:
        while _others_import() and time.monotonic() < deadline:
            time.sleep(0.001)
    finally:
        # Even if logging's handler is too new to have run, it releases this after the fork.
        if lock := _lock_of_logging():
            lock.acquire()


os.register_at_fork(before=_await_imports, after_in_child=_importers.clear)


def _import(name: str) -> "ModuleType":
    __import__(name)
    return sys.modules[name]


def _shadowed(folders: list[str]) -> set[str]:
    """The standard modules whose names the program uses for its own, as in a `random.py`."""
    names = set()
    for folder in folders:
        try:
            files = os.listdir(folder or ".")
        except (OSError, TypeError):
            continue
        for name in sys.stdlib_module_names.intersection(it.removesuffix(".py") for it in files):
            path = os.path.join(folder, name)
            if os.path.isfile(f"{path}.py") or os.path.isfile(f"{path}/__init__.py"):
                names.add(name)
    return names


def _take_out(names: set[str]) -> "dict[str, ModuleType]":
    found = [name for name in list(sys.modules) if name.partition(".")[0] in names]
    return {name: sys.modules.pop(name) for name in found}


def _is_standard(name: str) -> bool:
    """Whether what has been imported under that name is from the library."""
    return str(getattr(sys.modules.get(name), "__file__", "")).startswith(f"{_LIBRARY}/")


def _before_library() -> list[str]:
    return sys.path[: sys.path.index(_LIBRARY)] if _LIBRARY in sys.path else []


def uncover_own_modules(others: "Iterable[str]" = ()) -> set[str]:
    """After `sys.path` has changed: hide the standard modules that would pass for the program's.

    Those are the ones that were imported here, and any `others` that only tensorhop needs.
    """
    names = _shadowed(_before_library()).intersection(_brought.union(others), sys.modules)
    names = set(filter(_is_standard, names))
    _hidden.update(_take_out(names))
    return names


def _import_past_shadows(name: str) -> "ModuleType":
    """tensorhop gets the standard modules, and the program goes on getting its own."""
    # One that was imported from the library anyway is not hidden.
    shadowed = _shadowed(_before_library()).difference(sys.builtin_module_names)
    names = {it for it in shadowed if not _is_standard(it)}
    if not names:
        return _import(name)
    own = _take_out(names)
    sys.modules.update(_hidden)
    # Those that are written in C have a folder of their own.
    standard = [_LIBRARY, *(it for it in sys.path if str(it).endswith("/lib-dynload"))]
    sys.path[:0] = standard
    try:
        return _import(name)
    finally:
        for folder in standard:
            sys.path.remove(folder)
        _hidden.update(_take_out(names))
        sys.modules.update(own)


def import_safely(name: str) -> "ModuleType":
    """Import a module while forks on other threads wait. This never waits for a fork."""
    # Inside another of these imports, all is arranged already.
    if name in sys.modules or _thread.get_ident() in _importers.values():
        return _import(name)
    key, before = object(), set(sys.modules)
    try:
        _importers[key] = _thread.get_ident()
        return _import_past_shadows(name)
    finally:
        # No call, at which a signal handler could raise first.
        _importers.pop(key, None)
        _brought.update(set(sys.modules) - before)


def load(name: str) -> "ModuleType":
    """The same for a module of this package."""
    return import_safely(f"{__package__}.{name}")


class _Loaded(dict[str, object]):
    def __missing__(self, name: str) -> object:
        return self.setdefault(name, load(name))


# For calls that are made often.
loaded: "Any" = _Loaded().__getitem__


def search_finders(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
    """What an import would find. Unlike `importlib.util.find_spec`, it needs no import itself."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)


class _AfterImport:
    """A finder that finds what the others do, and adds actions to the end of that import."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}
        # The thread and name of each search under way, which must not come back to this finder.
        self.searches: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in self.actions or (search := (_thread.get_ident(), name)) in self.searches:
            return None
        self.searches.add(search)
        try:
            spec = search_finders(name, path, target)
        finally:
            self.searches.remove(search)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: "ModuleType") -> None:
                execute(module)
                # One loader can serve many modules.
                self.act(module.__name__, module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec

    def act(self, name: str, module: "ModuleType") -> None:
        for action in self.actions.pop(name, ()):
            action(module)


_after_import = _AfterImport()


def is_imported(name: str) -> bool:
    """False while its import is under way. Nothing may wait for that: in a forked child, the
    thread that began it is gone."""
    module = sys.modules.get(name)
    is_under_way = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return module is not None and not is_under_way


def _act_at_end(name: str, spec: "Any") -> None:
    """For an import that has passed the finders. Its last step clears `_initializing`."""
    cls: Any = type(spec)

    class Ending(cls):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            if attribute != "_initializing":
                return super().__setattr__(attribute, value)  # type: ignore[no-any-return]
            self.__class__ = cls
            try:
                if module := sys.modules.get(name):
                    _after_import.act(name, module)
            finally:
                self._initializing = value

    spec.__class__ = Ending


def when_imported(name: str, action: "Callable[[Any], None]") -> None:
    """Call `action` with a module, now or as its import ends. A program without it pays nothing."""
    if is_imported(name):
        return action(sys.modules[name])
    _after_import.actions.setdefault(name, []).append(action)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        _act_at_end(name, spec)
    # It may have ended meanwhile.
    if is_imported(name):
        _after_import.act(name, sys.modules[name])
