"""The globals of a function that goes by value: the receiver's own, as for one that goes by name.

So a lambda sees what an initializer has set. The sender's values come along only for the names that
the receiver lacks, such as those set after a fork, or under `if __name__ == "__main__":`.

A program that was not written for tensorhop may run the task itself if it cannot be pickled, and so
with the sender's values. There a task fails as it does in pickle, rather than use an outdated one.
"""

import contextlib
import functools
import gc
import importlib
import io
import pickle
import sys
import types
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _frameworks
from .._tracebacks import add_note, without_frames
from . import Call, lazy, notebooks, purity

_MAIN = "__main__", "__mp_main__"
# In the receiver: each value that was set for a sender, by the id of its namespace and its name.
_brought: dict[tuple[int, str], object] = {}


def _receivers(names: dict[str, Any]) -> Call:
    """Pickled, this arrives as the receiver's counterpart of a namespace."""
    return Call(_find, names["__name__"], names.get("__file__"), names.get("__package__"))


@functools.cache
def _find(name: str, file: str | None, package: str | None) -> dict[str, Any]:
    if name not in _MAIN:
        with contextlib.suppress(ImportError):
            return vars(importlib.import_module(name))
    main = vars(sys.modules["__main__"])
    if name in _MAIN and main["__name__"] == "__main__" and main.get("__file__") == file:
        return main
    # A spawned child's `__main__` is only a copy of its functions' globals. And a profiler runs a
    # script in a dictionary that is no module's.
    names = _MAIN if name in _MAIN else (name,)
    for candidates in (main.copy().values, gc.get_objects):
        for found in (it.__globals__ for it in candidates() if type(it) is types.FunctionType):
            if found.get("__name__") in names and _is_same_file(found.get("__file__"), file):
                return found
    if name in _MAIN and _is_same_file(main.get("__file__"), file):
        return main
    return {"__name__": name, "__file__": file, "__package__": package}


def _checked(function: Any, reads: list[purity.Read], used: Any, creation: Any) -> tuple[Any, ...]:
    """The reduction of a task that counts on the values of the globals that it `reads`."""
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError) as error:
        # It brings those that it has `used` itself, for a receiver that lacks them.
        own = function.__globals__
        expected = [
            (
                _receivers(names),
                name,
                purity.fingerprint(names[name]),
                names is own and name in used,
            )
            for names, name in reads
            if "__file__" in names or names is own
        ]
        return _create_if_current, (*creation, expected, without_frames(error))
    return tuple(creation)


def _create_if_current(create: Any, arguments: Any, expected: list[Any], error: Exception) -> Any:
    """Otherwise the task raises when it is called. An executor would break if its loading did."""
    for namespace, name, fingerprint, is_brought in expected:
        if is_brought and not _is_own(namespace, name):
            continue
        if name not in namespace or (
            purity.fingerprint(namespace[name]) != fingerprint
            and not purity.may_assign(namespace, name)
        ):
            add_note(
                error,
                f"It reads the global {name!r}, which has another value in the worker. Pass that "
                "as an argument.",
            )
            return functools.partial(_raise, error)
    return create(*arguments)


def _raise(error: Exception, /, *_args: object, **_kwargs: object) -> None:
    raise error


def _is_own(namespace: dict[str, Any], name: str) -> bool:
    """Whether the receiver has a value that no sender has brought."""
    key = id(namespace), name
    return name in namespace and not (key in _brought and _brought[key] is namespace[name])


def _is_same_file(first: object, second: object) -> bool:
    """One of them may be relative."""
    return str(first).rpartition("/")[2] == str(second).rpartition("/")[2]


class _Trial(lazy.Pickler):
    """Pickles to nowhere, and skips what would share a tensor or duplicate a descriptor."""

    def reducer_override(self, obj: Any) -> Any:
        is_skipped = (
            isinstance(obj, types.FunctionType | type)
            or type(obj) in ForkingPickler._extra_reducers  # type: ignore[attr-defined]
            or _frameworks.for_object(obj)
        )
        return (tuple, ()) if is_skipped and obj is not tuple else super().reducer_override(obj)


def _can_travel(value: object) -> bool:
    """One that cannot, such as a lock, may be for an initializer to set."""
    try:
        _Trial(io.BytesIO()).dump(value)
    except Exception:  # noqa: BLE001 - an object's own pickling may raise anything
        return False
    return True


def reduce(function: Any, cloud: Any, defined: set[str] | None, reads: list[purity.Read]) -> Any:
    """`defined` is for a receiver that gets `__main__` from its messages: see `notebooks.py`."""
    namespace = function.__globals__
    is_main = namespace is vars(sys.modules["__main__"])
    # What `exec` ran in a dictionary of its own has no counterpart, and keeps a copy.
    if not (is_main or {"__name__", "__file__"} <= namespace.keys()):
        return cloud.reducer_override(function)
    cloud.globals_ref.setdefault(id(namespace), _receivers(namespace))
    if (reduced := cloud.reducer_override(function)) is NotImplemented:
        return reduced
    slots, filler = reduced[2][1], functools.partial(_fill, reduced[5])
    used, slots["__globals__"] = slots["__globals__"], {}
    if is_main and defined is not None:
        state: Any = reduced[2], {}, notebooks.setter_of(used, defined)
        return *reduced[:2], state, None, None, filler
    if reads:
        reduced = *_checked(function, reads, used, reduced[:2]), *reduced[2:]
    # Locks and queues do pickle for a child, but must do so only once.
    if context.get_spawning_popen() is None:
        used = {name: value for name, value in used.items() if _can_travel(value)}
    return *reduced[:2], (reduced[2], used, None), None, None, filler


def _fill(fill: Any, function: Any, state: tuple[Any, dict[str, Any], None]) -> None:
    if type(function) is functools.partial:  # It only raises.
        return
    namespace = function.__globals__
    builtins = namespace.get("__builtins__")
    fill(function, state[0])
    if builtins is not None:
        namespace["__builtins__"] = builtins
    for name, value in state[1].items():
        if not _is_own(namespace, name):
            namespace[name] = _brought[id(namespace), name] = value
