"""PyTorch's modes hold for one thread, and a standard pool opens its results on another."""

import pytest
import torch
from support.routes import fork


class MadeOnArrival:
    def __reduce__(self):
        return torch.ones, (1,)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_a_callers_mode_does_not_change_a_pools_results(mode):
    with fork.Pool(1) as pool, mode():
        results = [pool.apply(MadeOnArrival) for _ in range(20)]
        results += [pool.apply(torch.ones, (1,)) for _ in range(20)]
    assert not any(it.is_inference() or it.is_meta for it in results)
