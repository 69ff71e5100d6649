"""A loader's next workers fill the pinned memory that the last epoch's batches have left."""

import tensorhop.multiprocessing  # noqa: F401 - the import alone
import torch
from pinning_loader import stand_in_for_cuda
from support.fake_cuda import calls
from torch.utils.data import DataLoader

# Each batch has a chunk to itself.
BATCHES, WIDTH = 6, 3 << 20


class Rows:
    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        return torch.full((WIDTH,), float(index))


if __name__ == "__main__":
    stand_in_for_cuda()
    context = torch.multiprocessing.get_context("fork")
    loader = DataLoader(Rows(), pin_memory=True, num_workers=3, multiprocessing_context=context)
    for _epoch in range(4):
        batches = list(loader)
        assert [batch[0, -1] for batch in batches] == [*range(BATCHES)]
        del batches
    assert calls("cuMemHostRegister_v2") <= BATCHES, calls("cuMemHostRegister_v2")
