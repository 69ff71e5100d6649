"""The examples of one copy on each host. Each checks its own results."""

import subprocess
import sys

import pytest
from support import DEADLINE, ROOT


def run(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=3 * DEADLINE)


def test_a_cached_dataset_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    output = run(*torchrun, ROOT / "examples" / "cached_dataset.py")
    assert output.count("reads the annotations") == 1
    assert "epoch 0: 512 decoded" in output and "epoch 2: 0 decoded" in output


def test_a_warm_restart():
    pytest.importorskip("transformers")
    assert run(ROOT / "examples" / "warm_restart.py").count("loading the weights") == 1
