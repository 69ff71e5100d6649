"""Applying the report's patches, none of which may import its module."""

from typing import Any

from .. import _imports
from .._patch.registry import Patch


def wrap_when_imported(patch: Patch, wrapper: Any) -> None:
    """Give each of the patch's functions to the same wrapper."""

    def wrap(_module: object) -> None:
        patch.surround(dict.fromkeys(patch.changes, wrapper))

    _imports.when_imported(patch.module, wrap)
