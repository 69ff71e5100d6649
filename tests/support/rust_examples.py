"""The Rust example programs, as fixtures."""

import json
import os
import secrets
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import tensorhop

from support import DEADLINE, ROOT


@pytest.fixture(scope="session")
def rust_examples():
    """Their folder. TENSORHOP_EXAMPLES names one for a machine without cargo."""
    if folder := os.environ.get("TENSORHOP_EXAMPLES"):
        return Path(folder).absolute()
    # With the features of `make test-rust`, which has built them already.
    build = "cargo build --locked -p tensorhop --all-features"
    command = [
        *build.split(),
        "--example=echo",
        "--example=frame_producer",
        "--message-format=json-render-diagnostics",
    ]
    reports = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(Path(report["executable"]).parent for report in reports if report.get("executable"))


class Echo(NamedTuple):
    process: subprocess.Popen
    requests: tensorhop.Queue
    answers: tensorhop.Queue

    def ask(self, request):
        self.requests.put(request)
        return self.answers.get(timeout=DEADLINE)


@pytest.fixture
def echo(rust_examples):
    """A running `echo`."""
    names = [secrets.token_hex(8) for _ in range(2)]
    with subprocess.Popen([rust_examples / "echo", *names]) as process:
        yield Echo(process, *(tensorhop.Queue(name=name) for name in names))
        process.kill()
