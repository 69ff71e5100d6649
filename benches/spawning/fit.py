import sys
from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)

    def training_step(self, batch: Any) -> Any:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01)


def loader(length: int) -> Any:
    rows = torch.randn(length, 32)
    data = TensorDataset(rows, rows.sum(1, keepdim=True))
    return DataLoader(data, 32, num_workers=int(sys.argv[1]), multiprocessing_context="spawn")


if __name__ == "__main__":
    lightning.seed_everything(0)
    quiet: Any = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, **quiet)
    trainer.fit(Regression(), loader(2048), loader(512))
    print(trainer.callback_metrics["loss"].item())
