"""Names of channels."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Self

from .. import _imports, _native

Name = str | os.PathLike[str]


def name_text(name: Name) -> str:
    """A path object is always a path, even without a folder."""
    return name if isinstance(name, str) else os.path.abspath(name)


def title(channel: _native.Channel, number: int, name: str | None) -> str:
    """How a `repr` starts. The number is the one that `stats` and `top` show."""
    return f"{type(channel).__name__} {number}" + ("" if name is None else f" {name!r}")


# The open handles that have a lasting name, by id: a twin that keeps it, and what sees the drop.
_LASTING: dict[int, tuple[_native.Channel, "weakref.finalize[..., Any]"]] = {}
# For each lasting name, the twin of a handle that was dropped without being closed.
_DROPPED: dict[str, _native.Channel] = {}


def _note_drop(handle_id: int, name: str) -> None:
    _DROPPED[name] = _LASTING.pop(handle_id)[0]


def _keep_until_closed(handle: _native.Channel, name: str) -> None:
    twin, watcher = handle._twin(), weakref.finalize(handle, _note_drop, id(handle), name)
    watcher.atexit = False
    _LASTING[id(handle)] = twin, watcher
    vars(handle)["_lasting_name"] = name
    _free_name_at_exit(twin, name)


class Handle:
    """The base of the public channels. A lasting name outlives a handle that is only dropped."""

    def close(self: Any) -> None:
        """Let go of it in this process, and of its name. What was received stays valid."""
        self._close(True)
        if lasting := _LASTING.pop(id(self), None):
            lasting[1].detach()
        # Even this handle's twin may be there, if a destructor in its cycle is closing it.
        _DROPPED.pop(vars(self).pop("_lasting_name", None), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _free_name_at_exit(channel: _native.Channel, name: Name | None) -> None:
    """A name that is a path is a file, which must go even if the channel is never collected."""
    if name is None or "/" not in name_text(name):
        return
    util = _imports.import_safely("multiprocessing.util")
    reference = weakref.ref(channel)

    def close() -> None:
        if (alive := reference()) is not None:
            alive._close(True)

    util.Finalize(channel, close, exitpriority=-100)


def create(channel: Any, name: Name | None, settings: dict[str, Any]) -> None:
    """Bind a new handle to a new channel. `settings` are those of its `_create`."""
    channel._create(name=None if name is None else name_text(name), **settings)
    _free_name_at_exit(channel, name)
    _imports.load("_activity").note_origin(channel)


def open_as(
    cls: Any,
    name: Name,
    timeout: float | None,
    may_create: bool,
    settings_of: Callable[..., dict[str, Any]],
    options: dict[str, Any],
) -> Any:
    """What each class's `open` does. `settings_of` checks its `options`."""
    if options and not may_create:
        raise TypeError(f"{', '.join(options)} is for a new {cls.__name__}: add create=True")
    for option in options:
        if option not in settings_of.__annotations__:
            raise TypeError(f"{cls.__name__} has no option {option!r}")
    opened = cls.__new__(cls)
    if may_create:
        settings = settings_of(**options) | {"lasting": True, "timeout": timeout}
        create(opened, name_text(name), settings)
    else:
        opened._open(name_text(name), timeout)
        _free_name_at_exit(opened, name if opened._has_lasting_name() else None)
    if opened._has_lasting_name():
        _keep_until_closed(opened, name_text(name))
    return opened
