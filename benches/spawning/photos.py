import io
import sys

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader


class Photos:
    def __init__(self) -> None:
        pixels = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(np.array(Image.open(io.BytesIO(self.jpeg)).resize((64, 64))))


if __name__ == "__main__":
    loader = DataLoader(Photos(), 32, num_workers=int(sys.argv[1]), multiprocessing_context="fork")
    print([sum(batch.sum().item() for batch in loader) for _ in range(2)])
