"""PyTorch's sharing strategy. It is one setting, whichever of the two modules is asked.

tensorhop's heap does not depend on it. It still decides how the tensors travel that PyTorch had
shared before the import.
"""

from typing import Any

from .. import _imports

_STRATEGIES = frozenset({"file_descriptor", "file_system"})
# Stands in for PyTorch's setting until that is imported.
_chosen = "file_descriptor"
_original: Any = None


def get_all_sharing_strategies() -> set[str]:
    """Return the strategies that PyTorch has."""
    return set(_STRATEGIES)


def get_sharing_strategy() -> str:
    """Return the strategy that was last set, here or in `torch.multiprocessing`."""
    return _chosen if _original is None else str(_original.get_sharing_strategy())


def set_sharing_strategy(new_strategy: str) -> None:
    """Set PyTorch's strategy. tensorhop's own sharing uses no file or descriptor with either."""
    global _chosen
    if new_strategy not in _STRATEGIES:
        # As in PyTorch.
        raise AssertionError(
            f"there is no sharing strategy {new_strategy!r}: give one of {sorted(_STRATEGIES)}"
        )
    _chosen = new_strategy
    if _original is not None:
        _original.set_sharing_strategy(new_strategy)


def _hand_over(original: Any) -> None:
    global _original
    _original = original
    if _chosen != "file_descriptor":
        original.set_sharing_strategy(_chosen)


_imports.when_imported("torch.multiprocessing", _hand_over)
