"""One value with many readers. Its `publish` and `get` are native."""

from typing import Any, Self

from .. import _imports, _native
from . import base
from .base import Name, title


class Latest(_native.Latest, base.Handle):
    """One value with many readers, such as model weights or a camera's newest frame.

    A reader never sees a mix of two versions, keeps its own for as long as it likes, and never
    blocks the publisher. Children get it as they get a `Queue`, and `name` and `with`
    work the same.
    """

    __module__ = "tensorhop"

    def __init__(self, *, name: Name | None = None) -> None:
        base.create(self, name, {})

    @classmethod
    def open(cls, name: Name, timeout: float | None = None, *, create: bool = False) -> Self:
        """Join the one that has this name, or with `create` make it, as `Queue.open` does."""
        opened: Self = base.open_as(cls, name, timeout, create, dict, {})
        return opened

    def __repr__(self) -> str:
        if (figures := self._figures()) is None:
            return f"<{type(self).__name__} closed>"
        number, name, _, version = figures
        return f"<{title(self, number, name)}: version {version}>"

    async def get_async(self, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """Await a version after `newer_than`, and return `(version, obj)`."""
        _aio = _imports.loaded("_channels.aio")
        newest: tuple[int, Any] = await _aio.retry(
            self,
            None,
            lambda: self.get(newer_than, 0),
            timeout,
            lambda: self._version() > newer_than,
        )
        return newest

    def __reduce__(self) -> tuple[Any, ...]:
        from .._pickle import spawning

        return spawning.reduce_channel(self, vars(self))
