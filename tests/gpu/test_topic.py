"""CUDA tensors on a topic."""

import subprocess
import sys

import pytest
from support import DEADLINE, ROOT


def test_subscribers_share_one_read_only_copy_that_goes_with_the_last(on_fake):
    on_fake("topic_on_fake:one_copy")


def test_a_message_waits_for_its_stream_and_a_timeout_loses_nothing(on_fake):
    on_fake("topic_on_fake:pending")


def test_a_publisher_killed_before_its_stream_has_run_reaches_nobody(on_fake):
    on_fake("topic_on_fake:killed")


@pytest.mark.gpu
def test_torch_tensors_reach_every_subscriber(programs):
    programs.run("published_tensors.py")


@pytest.mark.gpu
def test_two_trainers_on_one_loader():
    command = [sys.executable, ROOT / "examples" / "shared_loader.py", "--device", "cuda"]
    assert "as if alone" in subprocess.check_output(command, text=True, timeout=4 * DEADLINE)
