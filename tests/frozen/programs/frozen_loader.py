"""A loader that knows nothing of tensorhop, over a frozen dataset."""

import sys

import tensorhop
import torch
from support.heap_probes import MIB, used
from torch.utils.data import DataLoader


def collate(samples):
    return [(type(sample["row"]), int(sample["row"][-1])) for sample in samples], used()


if __name__ == "__main__":
    records = tensorhop.freeze({"row": torch.full((MIB // 8,), number)} for number in range(16))
    options = {"num_workers": 2, "multiprocessing_context": sys.argv[1], "collate_fn": collate}
    batches, in_use = zip(*DataLoader(records, 8, **options), strict=True)
    assert [*batches[0], *batches[1]] == [(torch.Tensor, number) for number in range(16)]
    assert all(16 * MIB < each < 18 * MIB for each in in_use), in_use
