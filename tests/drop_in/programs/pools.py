"""The programs of test_pool.py."""

import tensorhop.multiprocessing as mp


def tasks_wait_for_memory():
    """A tensor takes only a handle in a pipe, so many are sent ahead."""
    import torch

    class Large:
        def __reduce__(self):
            if vars(self).setdefault("attempts", []):
                go.set()
            self.attempts.append(1)
            return torch.detach, (torch.empty(6 << 20, dtype=torch.uint8),)

    go = mp.Event()
    with mp.get_context("fork").Pool(1, go.wait) as pool:
        assert pool.map_async(len, [Large() for _ in range(8)], 1).get(60) == [6 << 20] * 8


def task_larger_than_the_budget():
    import pytest
    import tensorhop

    with mp.get_context("fork").Pool(1) as pool:
        with pytest.raises(tensorhop.OutOfMemoryError):
            pool.map_async(len, [b"", bytes(40 << 20)], 1).get(60)
        with pytest.raises(tensorhop.OutOfMemoryError):
            pool.apply_async(bytes, (40 << 20,)).get(60)
        assert pool.apply(len, (b"",)) == 0
