"""Having `torch.cuda.ipc_collect` and `empty_cache` get back the memory of finished loans.

In PyTorch a receiver lets go of a tensor as it drops it, waiting for its stream. tensorhop does
that later and without waiting, so a sender that wants the memory at once has to ask for it.
"""

import functools
from typing import Any

from .. import _native
from .._patch.registry import COLLECTING


def _calling_in_loans(original: Any) -> Any:
    _native.call_in_loans()
    return original()


@functools.cache
def apply() -> None:
    paths = filter(COLLECTING.original, COLLECTING.changes)
    COLLECTING.surround(dict.fromkeys(paths, _calling_in_loans))
