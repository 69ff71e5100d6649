"""The standard library's submodules, for those that this package does not replace."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_UNCHANGED = {
    "dummy",
    "forkserver",
    "heap",
    "managers",
    "popen_fork",
    "popen_forkserver",
    "popen_spawn_posix",
    "process",
    "reduction",
    "resource_sharer",
    "resource_tracker",
    "shared_memory",
    "util",
}


class Finder:
    """Makes `import tensorhop.multiprocessing.util`, and the like, give the standard module."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == self.package and last in _UNCHANGED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        last = module.__name__.rpartition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(f"multiprocessing.{last}")


def fallback(module: str) -> Any:
    """A module's `__getattr__`, which gives what it does not define from a standard module."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(module), name)

    return find
