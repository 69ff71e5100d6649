"""Importing on first use, safely beside `fork`; and acting when the program imports a library."""

import functools
import importlib

# A fork runs the newest handler first, and logging's takes a lock that many imports need. So it
# must be older than ours, or a fork would hold that lock while it waits for such an import.
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LOCK_TIMEOUT_SECONDS = 2
# A child that is forked during another thread's import would wait for that import for ever.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
)


def import_safely(name: str) -> ModuleType:
    """Import a module while forks on other threads wait.

    The caller may have a lock that a fork or another import needs, such as logging's or a module's.
    Rather than deadlock, it then goes on unprotected, as any other import does.
    """
    outcome: list[bool] = []
    try:
        if name not in sys.modules:
            # In one call, so that no signal handler raises between taking the lock and noting that.
            outcome.extend(map(_importing.acquire, [True], [_LOCK_TIMEOUT_SECONDS]))
        return importlib.import_module(name)
    finally:
        if outcome and outcome[0]:
            _importing.release()


def load(name: str) -> ModuleType:
    """The same for a module of this package."""
    return import_safely(f"{__package__}.{name}")


# For calls that are made often.
loaded: Any = functools.cache(load)


class _AfterImport:
    """A finder that finds what the others do, and adds actions to the end of that import."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}
        # The thread and name of each search under way, which must not come back to this finder.
        self.searches: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions or (search := (threading.get_ident(), name)) in self.searches:
            return None
        self.searches.add(search)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.searches.remove(search)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                # One loader can serve many modules.
                for action in self.actions.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_after_import = _AfterImport()


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module, now or as its import ends. A program without it pays nothing.

    The action must not use the functions above: another thread may be in there, waiting for this
    very import.
    """
    if sys.modules.get(name) is not None:
        # This waits for another thread that is still importing it.
        action(importlib.import_module(name))
        return
    _after_import.actions.setdefault(name, []).append(action)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
