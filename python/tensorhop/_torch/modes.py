"""PyTorch's modes, which each hold for one thread and change the tensors that it makes."""

import sys
from typing import Any


def has_a_mode() -> bool:
    """Whether this thread is in inference mode, has a default device, or the like."""
    core: Any = sys.modules.get("torch._C")
    return core is not None and bool(
        core.is_inference_mode_enabled()
        or core._len_torch_function_stack()
        or core._len_torch_dispatch_stack()
    )
