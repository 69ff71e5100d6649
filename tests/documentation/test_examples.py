"""The examples that join separate programs. Each checks its own results."""

import os
import subprocess
import sys

from support import DEADLINE, ROOT

pytest_plugins = ["support.rust_examples"]


def run(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    # PyTorch's threads spin while they wait for each other, which takes minutes on a busy machine.
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, env=env, text=True, timeout=2 * DEADLINE)


def test_frame_consumer(rust_examples):
    assert "300 frames from Rust" in run("frame_consumer.py", rust_examples / "frame_producer")


def test_inference_server():
    assert "answered 800 requests of 4 clients" in run("inference_server.py")


def test_learner_and_actors():
    assert "in 150 versions" in run("learner_and_actors.py")


def test_stream_weights():
    assert "100 rounds" in run("stream_weights.py")


def test_shared_loader():
    assert run("shared_loader.py").count("48 steps") == 2
