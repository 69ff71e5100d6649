"""A graph goes on seeing the tensors that it has captured. Argument: "lent" or "refused"."""

import sys

import pytest
import tensorhop
import tensorhop.multiprocessing as mp
import torch
from support import finish


def add_one(inbox):
    for tensor in inbox.get(timeout=60):
        tensor += 1
    torch.cuda.synchronize()


def send_copy(outbox):
    outbox.put(torch.ones(1000, device="cuda"))


if __name__ == "__main__":
    spawn = mp.get_context("spawn")
    copies, inbox = tensorhop.Queue(), spawn.Queue()
    children = [
        spawn.Process(target=it, args=(q,)) for it, q in ((send_copy, copies), (add_one, inbox))
    ]
    for child in children:
        child.start()
    weights = [torch.ones(size, device="cuda") for size in (7, 1 << 18, 50 << 20)]
    received = copies.get(timeout=60)
    inputs = [*weights, received]
    [tensor * 10 for tensor in inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [tensor * 10 for tensor in inputs]
    graph.replay()
    later, addresses = torch.ones(5, device="cuda"), [it.data_ptr() for it in inputs + outputs]
    sent = [*inputs, outputs[0]] if sys.argv[1] == "lent" else [received]
    if sys.argv[1] == "refused":
        for tensor in weights[0], outputs[0]:
            for send in inbox.put, tensorhop.share:
                with pytest.raises(tensorhop.TensorhopError, match="graph may have captured"):
                    send(tensor)
    inbox.put([*sent, later])
    finish(*children)
    graph.replay()
    assert [it.data_ptr() for it in inputs + outputs] == addresses and later.eq(2).all()
    for tensor, output in zip(inputs, outputs, strict=True):
        assert output.eq(20 if any(tensor is it for it in sent) else 10).all()
