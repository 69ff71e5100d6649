"""Having `torch.cuda.ipc_collect` and `empty_cache` get back the memory of finished loans.

In PyTorch a receiver lets go of a tensor as it drops it, waiting for its stream. tensorhop does
that later and without waiting, so a sender that wants the memory at once has to ask for it.
"""

import functools
from typing import Any

from .. import _native
from .._patch.registry import COLLECTING


def _calling_in_loans(original: Any) -> Any:
    def function() -> Any:
        _native.call_in_loans()
        return original()

    return function


@functools.cache
def apply() -> None:
    COLLECTING.wrap({it: _calling_in_loans for it in COLLECTING.changes if COLLECTING.original(it)})
