"""Readers of stored and published weights take no copy, and their writes reach nobody."""

import pytest
import tensorhop
import torch
from support import finish


def attach(source):
    weights = source["model"] if isinstance(source, tensorhop.Store) else source.get()[1]
    model = torch.nn.Linear(1024, 1024, device="meta")
    model.load_state_dict(weights, assign=True)
    assert model.weight.data_ptr() and torch.cuda.memory_allocated() == 0, "a reader took a copy"
    return model


def train(source):
    model = attach(source)
    model(torch.ones(1024, device="cuda")).sum().backward()
    with pytest.raises(RuntimeError, match="invalid argument"):
        model.weight.data.copy_(model.weight.grad)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.optim.SGD(model.parameters(), lr=1).step()
        torch.cuda.synchronize()


if __name__ == "__main__":
    store, latest, spawn = tensorhop.Store(), tensorhop.Latest(), tensorhop.get_context("spawn")
    store["model"] = weights = torch.nn.Linear(1024, 1024, device="cuda").state_dict()
    latest.publish(weights)
    writers = [spawn.Process(target=train, args=(source,)) for source in (store, latest)]
    for writer in writers:
        writer.start()
    finish(*writers)
    for read in store["model"], latest.get()[1]:
        torch.testing.assert_close(read, weights, rtol=0, atol=0)

    # The drop-in sends a copy, and leaves the stored tensor where it is. `share` moves it.
    stored, queue = store["model"]["weight"], spawn.Queue()
    address = stored.data_ptr()
    queue.put(stored)
    assert queue.get().zero_().sum() == 0 and stored.data_ptr() == address
    assert tensorhop.share(stored).zero_().sum() == 0
    torch.testing.assert_close(store["model"], weights, rtol=0, atol=0)
