"""One DataLoader feeds two training processes, as in a search over learning rates.

    python examples/shared_loader.py [--device cuda]

Each batch is loaded once and copied once, to the GPU too. Afterwards each model is trained again on
a loader of its own, to show that the losses are the same. Needs torch.
"""

import argparse
import multiprocessing
from collections.abc import Iterable, Iterator

import tensorhop
import torch
from torch.utils.data import DataLoader, TensorDataset

RATES, EPOCHS = (0.01, 0.1), 3

Batch = list[torch.Tensor]


def load(device: str) -> Iterator[Batch]:
    chance = torch.Generator().manual_seed(0)
    inputs = torch.randn(1024, 32, generator=chance)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(dataset, batch_size=64, shuffle=True, generator=chance)
    for _ in range(EPOCHS):
        for batch in loader:
            yield [tensor.to(device) for tensor in batch]


def train(batches: Iterable[Batch], rate: float, device: str) -> list[float]:
    torch.manual_seed(0)
    model, losses = torch.nn.Linear(32, 1).to(device), []
    for inputs, targets in batches:
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.sub_(weight.grad, alpha=rate)
        losses.append(loss.item())
    return losses


def trainer(topic: tensorhop.Topic, rate: float, device: str, results: tensorhop.Queue) -> None:
    # The loader runs at most four batches ahead of the slower trainer.
    with topic.subscribe(maxsize=4) as batches:
        results.put((rate, train(batches, rate, device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    topic, results = tensorhop.Topic(), tensorhop.Queue()
    # A fork is safe here, since nothing has used CUDA or started PyTorch's threads yet.
    fork = multiprocessing.get_context("fork")
    for rate in RATES:
        fork.Process(target=trainer, args=(topic, rate, device, results), daemon=True).start()
    topic.wait_for_subscribers(len(RATES), timeout=60)
    for batch in load(device):
        if topic.publish(batch) < len(RATES):
            raise SystemExit("a trainer has died")
    topic.shutdown()
    for rate, losses in sorted(results.get(timeout=60) for _ in RATES):
        if losses != train(load(device), rate, device):
            raise SystemExit(f"with a rate of {rate}, the losses differ from those of a run alone")
        print(f"rate {rate}: {len(losses)} steps to a loss of {losses[-1]:.3g}, as if alone")


if __name__ == "__main__":
    main()
