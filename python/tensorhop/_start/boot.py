"""A new interpreter runs this by its path, since tensorhop may not be on its `sys.path` yet."""

import importlib
import importlib.machinery
import os
import sys
from types import ModuleType


def load(name: str) -> ModuleType:
    """Import a module of this folder, from this very copy of tensorhop."""
    # `python -c` puts the working folder first, whose files must not pass for standard modules.
    path, sys.path = sys.path, [folder for folder in sys.path if folder]
    if "tensorhop" not in sys.modules:
        folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        spec = importlib.machinery.PathFinder.find_spec("tensorhop", [folder])
        assert spec and spec.loader
        sys.modules["tensorhop"] = importlib.import_module("importlib.util").module_from_spec(spec)
        spec.loader.exec_module(sys.modules["tensorhop"])
    # A first child and its template must begin with the same modules.
    for each in ("first_child", "template"):
        importlib.import_module(f"tensorhop._start.{each}")
    module, sys.path = importlib.import_module(f"tensorhop._start.{name}"), path
    return module
