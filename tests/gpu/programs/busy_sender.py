"""In the drop-in, a queue that is not empty gives its message, though the sender's kernels run."""

import tensorhop.multiprocessing as mp
import torch
from support.gpu import LONG, warm_up

warm_up()
queue, tensor = mp.Queue(), torch.zeros(1 << 20, device="cuda")
for get in queue.get_nowait, lambda: queue.get(timeout=0.01):
    torch.cuda._sleep(LONG // 2)
    queue.put(tensor.fill_(7))
    assert not queue.empty() and get().min().item() == 7
