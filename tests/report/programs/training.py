"""`training.py WORKERS ITEM_SECONDS STEP_SECONDS`. Only the last rank has slow items."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader

IS_SLOW = int(os.environ.get("RANK", "0")) == int(os.environ.get("WORLD_SIZE", "1")) - 1


class Items:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(float(sys.argv[2]) * IS_SLOW)
        return torch.zeros(250)


if __name__ == "__main__":
    loader = DataLoader(Items(), 2, num_workers=int(sys.argv[1]))  # the loader
    # For as long as the imports took, so that the loop is half of the job on any machine.
    began, epochs = time.monotonic(), 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(
        open("/proc/self/stat").read().rpartition(") ")[2].split()[19]  # noqa: SIM115
    ) / os.sysconf("SC_CLK_TCK")
    while epochs < 2 or time.monotonic() < began + age:
        for _ in loader:
            time.sleep(float(sys.argv[3]))
        epochs += 1
    print("epochs", epochs)
