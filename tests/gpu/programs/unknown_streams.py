"""A write after `put`, on a stream that the array does not name, does not reach the message."""

import tensorhop
import torch
from support.gpu import LONG, warm_up


class OnlyDlpack:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class OnlyInterface:
    def __init__(self, tensor):
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, "stream": None}


warm_up()
queue, tensor = tensorhop.Queue(), torch.ones(1 << 20, device="cuda")
for wrap in OnlyDlpack, OnlyInterface:
    for _ in range(2):
        tensor.fill_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG // 4)
        with torch.cuda.stream(torch.cuda.Stream()):
            queue.put(wrap(tensor))
            tensor.fill_(2)
        assert torch.from_dlpack(queue.get()).max().item() == 1, wrap
