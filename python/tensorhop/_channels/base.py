"""What every channel has: making and opening one, its name, and its way to a child."""

import functools
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

from .. import _frameworks, _imports, _native
from .._on_drop import OnDrop

Name = str | os.PathLike[str]

LARGEST_COUNT = (1 << 31) - 1
_LARGEST_MAXBYTES = (1 << 63) - 1

# The open handles that have a lasting name, by id: a twin that keeps it, and what sees the drop.
_LASTING: dict[int, tuple[_native.Channel, OnDrop]] = {}
# For each lasting name, the twin of a handle that was dropped without being closed.
_DROPPED: dict[str, _native.Channel] = {}


def checked_maxsize(maxsize: int) -> int:
    """0 for no limit, which is also what a negative or an enormous one means."""
    return maxsize if 0 < operator.index(maxsize) <= LARGEST_COUNT else 0


def checked_maxbytes(maxbytes: int) -> int:
    if not hasattr(maxbytes, "__index__"):
        raise TypeError(f"maxbytes is {maxbytes!r}: give a whole number, such as 512 << 20")
    if (number := operator.index(maxbytes)) < 0:
        raise ValueError(f"maxbytes is {number}: give a number of bytes, or 0 for no limit")
    return min(number, _LARGEST_MAXBYTES)


def _no_options() -> dict[str, Any]:
    return {}


class Closing:
    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *error: object) -> None:
        self.close()


class Channel(Closing):
    """The base of the public channels. A lasting name outlives a handle that is only dropped."""

    # Checks the constructor's options, and gives the arguments of the native `_create`.
    _settings_for: ClassVar[Callable[..., dict[str, Any]]] = staticmethod(_no_options)

    @classmethod
    def open(
        cls, name: Name, timeout: float | None = None, *, create: bool = False, **options: Any
    ) -> Self:
        """Join the one that has this name.

        It waits for a name that does not exist yet, and raises `TimeoutError` after `timeout`
        seconds. Messages are pickles, so open only what you trust.

        With `create`, it makes one instead of waiting, with the constructor's `options`. One that
        exists keeps its own. A name that is made so lasts for as long as any process that opened
        it lives and has not closed it, so programs can start and restart in any order.
        """
        if options and not create:
            raise TypeError(f"{', '.join(options)} is for a new {cls.__name__}: add create=True")
        for option in options:
            if option not in cls._settings_for.__annotations__:
                raise TypeError(f"{cls.__name__} has no option {option!r}")
        opened: Any = cls.__new__(cls)
        if create:
            _create(
                opened, name, cls._settings_for(**options) | {"lasting": True, "timeout": timeout}
            )
        else:
            opened._open(_text_of(name), timeout)
            _free_name_at_exit(opened, name if opened._has_lasting_name() else None)
        if opened._has_lasting_name():
            _keep_until_closed(opened, _text_of(name))
        return opened  # type: ignore[no-any-return]

    def _bind_new(self, name: Name | None, *options: object) -> None:
        """Bind a new handle to a new channel."""
        _create(self, name, type(self)._settings_for(*options))

    def close(self: Any) -> None:
        """Let go of it in this process, and of its name. What was received stays valid."""
        self._close(True)
        if lasting := _LASTING.pop(id(self), None):
            lasting[1].detach()
        # Even this handle's twin may be there, if a destructor in its cycle is closing it.
        _DROPPED.pop(vars(self).pop("_lasting_name", None), None)

    def _summary(self, depth: int, puts: int) -> str:
        """What its `repr` says of its contents."""
        raise NotImplementedError

    def __repr__(self: Any) -> str:
        if (figures := self._figures()) is None:
            return f"<{type(self).__name__} closed>"
        # The number is the one that `stats` and `top` show.
        name = "" if figures.name is None else f" {figures.name!r}"
        summary = self._summary(figures.depth, figures.puts)
        return f"<{type(self).__name__} {figures.id}{name}: {summary}>"

    def __reduce__(self) -> Any:
        return _imports.load("_pickle.spawning").reduce_channel(self, vars(self))


def _text_of(name: Name) -> str:
    """A path object is always a path, even without a folder."""
    return name if isinstance(name, str) else os.path.abspath(name)


def _create(channel: Any, name: Name | None, settings: dict[str, Any]) -> None:
    channel._create(name=None if name is None else _text_of(name), **settings)
    _free_name_at_exit(channel, name)
    _imports.load("_activity").note_origin(channel)


def _note_drop(handle_id: int, name: str) -> None:
    _DROPPED[name] = _LASTING.pop(handle_id)[0]


def _keep_until_closed(handle: _native.Channel, name: str) -> None:
    twin = handle._twin()
    _LASTING[id(handle)] = twin, OnDrop(handle, _note_drop, id(handle), name)
    vars(handle)["_lasting_name"] = name
    _free_name_at_exit(twin, name)


def _free_name_at_exit(channel: _native.Channel, name: Name | None) -> None:
    """A name that is a path is a file, which must go even if the channel is never collected."""
    if name is None or "/" not in _text_of(name):
        return
    util = _imports.import_safely("multiprocessing.util")
    reference = weakref.ref(channel)

    def close() -> None:
        if (alive := reference()) is not None:
            alive._close(True)

    util.Finalize(channel, close, exitpriority=-100)


@functools.cache
def prepare_to_send() -> None:
    """Load what sending needs now, since a signal handler that sends cannot wait for an import."""
    _imports.loaded("_pickle.pickler")
    _imports.loaded("_pickle.tickets")
    _imports.loaded("_patch.own_pickling")
    _imports.loaded("_patch.captures")
    _imports.loaded("_activity").start()
    _frameworks.preload()
