import sys

import torch
from torch.utils.data import DataLoader
from transformers import DefaultDataCollator

if __name__ == "__main__":
    torch.manual_seed(0)
    rows = [
        {"input_ids": ids, "label": ids[0] % 2} for ids in torch.randint(512, (4096, 32)).tolist()
    ]
    loader = DataLoader(
        rows,
        32,
        shuffle=True,
        collate_fn=DefaultDataCollator(),
        num_workers=int(sys.argv[1]),
        multiprocessing_context="spawn",
    )
    print([sum(batch["input_ids"][0].sum().item() for batch in loader) for _ in range(6)])
