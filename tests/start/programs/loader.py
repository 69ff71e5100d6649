import gc
import glob
import multiprocessing
import os

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

FIRST_SEED = torch.initial_seed()
WORKERS = 3


class Records:
    pickled = 0

    def __init__(self, lock=None):
        self.marks, self.lock = torch.zeros(WORKERS).share_memory_(), lock
        self.large = np.arange(100_000.0)
        self.names = [f"{number:020}" for number in range(60_000)]
        self.same = self.large

    def __getstate__(self):
        Records.pickled += 1
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state, unpickled_by=os.getpid())

    def __len__(self):
        return WORKERS

    def __getitem__(self, index):
        self.marks[index] += 1
        # Each worker's copy is its own.
        self.large[-1] += 1
        assert self.same[-1] == 100_000 and self.unpickled_by == os.getpid()
        assert int(self.names[-1]) == 59_999
        return gc.get_freeze_count() > 1000, FIRST_SEED

    def collate(self, samples):
        assert get_worker_info().dataset is self and gc.isenabled()
        return samples[0]


def epoch(records):
    Records.pickled = 0
    options = {"collate_fn": records.collate, "multiprocessing_context": "spawn"}
    is_warm, seeds = zip(*DataLoader(records, num_workers=WORKERS, **options), strict=True)
    assert len(set(seeds)) == WORKERS
    return sum(is_warm), Records.pickled


if __name__ == "__main__":
    records = Records()
    assert [epoch(records), epoch(records)] == [(WORKERS - 1, 1), (WORKERS, 1)]
    assert records.marks.tolist() == [2] * WORKERS
    assert not any("dataset" in os.path.realpath(fd) for fd in glob.glob("/proc/self/fd/*"))
    # A lock is passed to each worker anew.
    assert epoch(Records(multiprocessing.get_context("spawn").Lock())) == (WORKERS, WORKERS)
