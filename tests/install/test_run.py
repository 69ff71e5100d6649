import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import DEADLINE
from support.command import RUN, tensorhop

MIRROR = Path(__file__).parent / "programs/mirror.py"


def both(folder, arguments, options=(), env=None):
    """How a program fares under `python`, and under `tensorhop run`."""
    outcomes = []
    for launcher in ((), RUN):
        done = subprocess.run(
            [sys.executable, *options, *launcher, *arguments],
            cwd=folder,
            env={**os.environ, **(env or {})},
            input="typed",
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            check=False,
        )
        outcomes.append((done.returncode, done.stderr, json.loads(done.stdout or "null")))
    return outcomes


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job").mkdir()
    for name in ("mirror.py", "job/__main__.py", "job/part.py"):
        shutil.copy(MIRROR, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("program", ["mirror.py", "job/part.py", "job", "-m job", "-m job.part"])
def test_a_program_starts_as_under_python(folder, program):
    plain, ours = both(
        folder, [*program.split(), "pass", "--help", "-E", "", "a b", "--", "\udcff"]
    )
    assert ours == plain and plain[2]["input"] == "typed"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("sys.exit('words')", 1),
        ("1 / 0", 1),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    ],
)
def test_it_ends_as_under_python(folder, ending, status):
    plain, ours = both(folder, ["mirror.py", ending])
    assert ours == plain and plain[0] == status


def test_a_missing_script_is_python_s_error(folder):
    plain, ours = both(folder, ["missing.py"])
    assert ours == plain and "missing.py" in plain[1]


def test_the_interpreter_s_options_hold(folder):
    plain, ours = both(folder, ["mirror.py", "pass"], ["-O", "-W", "ignore::UserWarning"])
    assert ours == plain and plain[2]["warnings"] == ["ignore::UserWarning"]
    plain, ours = both(folder, ["-B", "-WignorE", "-X", "utf8", "mirror.py", "pass"])
    assert ours[2] == plain[2]


def test_another_sitecustomize_still_runs(folder):
    (folder / "job/sitecustomize.py").write_text("MARK = 'theirs'")
    paths = os.pathsep.join(filter(None, [str(folder / "job"), os.environ.get("PYTHONPATH")]))
    plain, ours = both(folder, ["mirror.py", "pass"], env={"PYTHONPATH": paths})
    assert ours == plain and plain[2]["customized"] == "theirs"


def test_a_python_without_tensorhop_is_left_alone(folder):
    venv.create(folder / "other")
    command = [
        str(folder / "other/bin/python"),
        "-c",
        "import sys; print('tensorhop' in sys.modules)",
    ]
    only_ours = "os.environ['PYTHONPATH'] = os.environ['PYTHONPATH'].split(os.pathsep)[0]"
    done = tensorhop("run", "-c", f"import os; {only_ours}; os.execv({command[0]!r}, {command})")
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize("options", ["-S", "-uS", "-W ignore -S"])
def test_options_that_would_leave_tensorhop_out_are_refused(options):
    assert "tensorhop.install()" in tensorhop("run", *options.split(), MIRROR, status=2).stderr


def test_it_asks_for_a_program():
    assert "SCRIPT" in tensorhop("run", status=2).stderr
    assert "-m MODULE" in tensorhop("run", "--help").stdout
