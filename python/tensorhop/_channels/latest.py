"""One value with many readers. Its `publish` and `get` are native."""

from typing import Any

from .. import _imports, _native
from .base import Channel, Name


class Latest(_native.Latest, Channel):
    """One value with many readers, such as model weights or a camera's newest frame.

    A reader never sees a mix of two versions, keeps its own for as long as it likes, and never
    blocks the publisher. Children get it as they get a `Queue`, and `name` and `with`
    work the same.
    """

    __module__ = "tensorhop"

    def __init__(self, *, name: Name | None = None) -> None:
        self._bind_new(name)

    def _summary(self, depth: int, puts: int) -> str:
        return f"version {puts}"

    async def get_async(self, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """Await a version after `newer_than`, and return `(version, obj)`."""
        aio = _imports.loaded("_channels.aio")
        newest: tuple[int, Any] = await aio.retry(
            self,
            None,
            lambda: self.get(newer_than, 0),
            timeout,
            lambda: self._version() > newer_than,
        )
        return newest
