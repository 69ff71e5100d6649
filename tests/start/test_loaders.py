"""PyTorch's loader. One program does it all, since importing torch is slow."""

from support.command import RUN


def test_an_epoch_pickles_its_dataset_once_and_its_workers_start_warm(programs):
    programs.run("loader.py", launcher=RUN)
