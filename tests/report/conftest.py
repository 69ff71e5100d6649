import json
from pathlib import Path

import pytest
from support import DEADLINE
from support.command import RUN

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def start(programs, tmp_path):
    """Starts a program of `programs/` with a report, which `finish` reads."""

    def start(program, *args, **options):
        launcher = (*RUN, f"--report={tmp_path / 'report.json'}")
        return programs.start(program, *args, launcher=launcher, **options)

    return start


@pytest.fixture
def finish(tmp_path):
    def finish(job, status=0):
        output, _ = job.communicate(timeout=2 * DEADLINE)
        assert job.returncode == status, output
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["status"] == status and report["is_complete"]
        return report | {"output": output}

    return finish


@pytest.fixture
def report(start, finish):
    return lambda *args, status=0, **options: finish(start(*args, **options), status)
