"""What a program may change between its imports, since a template can do the same before each.

These are the environment, `sys.path`, `sys.argv` and the warning filters, as plain data.
"""

import operator
import os
import re
import sys
import warnings
from typing import Any

from .. import _native


def _text(pattern: Any) -> Any:
    return (pattern.pattern, pattern.flags) if isinstance(pattern, re.Pattern) else pattern


def _pattern(text: Any) -> Any:
    return re.compile(*text) if isinstance(text, tuple) else text


def current() -> Any:
    standard: Any = warnings.filters
    filters = [
        (action, _text(message), cls.__module__, cls.__qualname__, _text(module), line)
        for action, message, cls, module, line in standard
    ]
    seen_by_python = dict(os.environ._data)  # type: ignore[attr-defined]
    return _native.environment(), seen_by_python, list(sys.path), list(sys.argv), filters


def filters_of(settings: Any) -> list[Any]:
    """Raises `LookupError` or `AttributeError` for a category that this process lacks."""
    return [
        (
            action,
            _pattern(text),
            operator.attrgetter(cls)(sys.modules[home]),
            _pattern(module),
            line,
        )
        for action, text, home, cls, module, line in settings[-1]
    ]


def apply(settings: Any, filters: list[Any]) -> None:
    variables, seen_by_python, sys.path[:], sys.argv[:], _ = settings
    before = _native.environment()
    for name in before.keys() - variables.keys():
        os.unsetenv(name)
    for name, value in variables.items():
        if before.get(name) != value:
            os.putenv(name, value)
    os.environ._data.clear()  # type: ignore[attr-defined]
    os.environ._data.update(seen_by_python)  # type: ignore[attr-defined]
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]
