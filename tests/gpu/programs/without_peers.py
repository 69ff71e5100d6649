"""What tensorhop does to PyTorch's allocator where GPUs are not peers, as far as one GPU shows."""

import tensorhop
import torch
from tensorhop._cli import cuda_probes
from tensorhop._torch import peers, private

peers._has_only_peers = lambda index: False
# Every stream that it could take has cached memory.
for _ in range(64):
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        torch.empty(1, device="cuda")
settings = private.allocator_settings()
tensorhop.empty(1, torch.uint8, "cuda")
assert private.allocator_settings() == settings
ordinary = torch.empty(1, device="cuda")
torch.cuda.empty_cache()
segments = sorted((it["is_expandable"], it["total_size"]) for it in torch.cuda.memory_snapshot())
assert segments == [(False, 2 << 20), (True, 2 << 20)], segments

cuda_probes._round_trip(0, 0)
cuda_probes._round_trip_in_torch(torch, 0, 0)
