"""Replacing parts of the standard library, and finding what was there before."""

import gc
from typing import Any

_originals: dict[tuple[Any, str], Any] = {}
_replacements: dict[tuple[Any, str], Any] = {}


def original(owner: Any, name: str) -> Any:
    """An attribute of a class or a module, as it was before any `replace`."""
    return _originals.get((owner, name)) or getattr(owner, name)


def replace(owner: Any, name: str, new: object) -> None:
    _originals.setdefault((owner, name), getattr(owner, name, None))
    _replacements[owner, name] = new
    setattr(owner, name, new)


def is_standard(cls: type, name: str) -> bool:
    """False for a method of a standard class that the program has replaced by its own."""
    method = getattr(cls, name, None)
    module = getattr(method, "__globals__", {}).get("__name__", cls.__module__)
    return bool(module == cls.__module__ or method is _replacements.get((cls, name)))


def rebind(pairs: list[tuple[object, object]]) -> None:
    """In every module, replace the globals that are the first of a pair by the second.

    That reaches the names which `from multiprocessing import Pool` has bound already.
    """
    new_for = {id(old): new for old, new in pairs}
    for names in gc.get_referrers(*(old for old, _ in pairs)):
        is_globals = type(names) is dict and "__builtins__" in names
        if is_globals and names.get("__package__") != "tensorhop.multiprocessing":
            found = {key: value for key, value in names.copy().items() if id(value) in new_for}
            names.update({key: new_for[id(value)] for key, value in found.items()})
