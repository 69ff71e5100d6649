"""A loader whose workers use the GPU, or only ask whether there is one."""

import sys
import time

import torch
from torch.utils.data import DataLoader


class Items:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        assert torch.cuda.is_available()
        item = torch.zeros(1, device=sys.argv[1]).cpu()
        time.sleep(3)
        return item


if __name__ == "__main__":
    list(DataLoader(Items(), num_workers=2))
