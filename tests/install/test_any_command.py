"""`tensorhop run COMMAND`, and `TENSORHOP=1`."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import tensorhop as package
from support import DEADLINE, ROOT
from support.command import tensorhop

WHOSE_LOCK = "import multiprocessing as mp; print(type(mp.Lock()).__module__.partition('.')[0])"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("whose.py").write_text(WHOSE_LOCK)


def script(name, text, mode=0o755):
    Path(name).write_text(text)
    Path(name).chmod(mode)


def environment(folder, with_pth):
    """A Python that finds this package as it finds an editable install."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    paths = Path(package.__file__).parents[1], Path(pytest.__file__).parents[1]
    (site / "tensorhop.pth").write_text("\n".join(map(str, paths)))
    if with_pth:
        shutil.copy(ROOT / "python/tensorhop.data/platlib/tensorhop_startup.pth", site)
    return str(folder / "bin/python")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("installed"), with_pth=True)


def outputs(*command, **env):
    inherited = {name: it for name, it in os.environ.items() if name != "PYTHONPATH"}
    options = {"capture_output": True, "text": True, "timeout": DEADLINE, "check": True}
    done = subprocess.run(command, env=inherited | env, **options)  # noqa: PLW1510
    return done.stdout, done.stderr


@pytest.mark.parametrize("command", ["./train.sh", "train.sh", "-- ./train.sh", "sh train.sh"])
@pytest.mark.parametrize("first_line", ["#!/bin/sh", ""])
def test_a_shell_script_gets_its_arguments_and_its_pythons_get_tensorhop(command, first_line):
    script("train.sh", f'{first_line}\n{sys.executable} whose.py; printf "<%s>" "$@"; exit 7')
    done = tensorhop("run", *command.split(), "a b", "--help", "", status=7)
    assert (done.stdout, done.stderr) == ("tensorhop\n<a b><--help><>", "")


def test_a_command_is_found_on_path_or_else_beside_python():
    path = {"PATH": sysconfig.get_path("scripts")}
    assert tensorhop("run", "python", "whose.py", env=path).stdout == "tensorhop\n"
    assert tensorhop("run", "python", "whose.py", env={"PATH": "/none"}).stdout == "tensorhop\n"


def test_a_command_has_the_signals_that_a_shell_would_give_it():
    command = ["grep", "SigIgn", "/proc/self/status"]
    assert tensorhop("run", *command).stdout == outputs(*command)[0]


def test_what_python_can_run_stays_python_s():
    script("true", WHOSE_LOCK, mode=0o644)
    script("tool", f"#!/no/such/python\n{WHOSE_LOCK}")
    script("odd.py", f"#!/bin/sh\n{WHOSE_LOCK}")
    script("uv-tool", f"#!/usr/bin/env -S uv run --script\n{WHOSE_LOCK}", mode=0o644)
    script("pip-tool", f"#!/bin/sh\n'''exec' /no/python $0\n' '''\n{WHOSE_LOCK}")
    for name in ("true", "./tool", "./odd.py", "uv-tool", "./pip-tool"):
        assert tensorhop("run", name).stdout == "tensorhop\n"


def test_another_languages_import_does_not_make_it_python():
    script("job", "#!/bin/cat\nimport Pkg\n")
    assert "import Pkg" in tensorhop("run", "./job").stdout


def test_a_folder_hides_a_command_only_if_it_is_a_program():
    Path("echo").mkdir()
    assert tensorhop("run", "echo", "a").stdout == "a\n"
    Path("echo/__main__.py").write_text(WHOSE_LOCK)
    assert tensorhop("run", "echo", "a").stdout == "tensorhop\n"


def test_what_cannot_be_run_is_explained():
    script("plain.sh", "#!/bin/sh\n", mode=0o644)
    script("orphan", "#!/no/such/shell\n")
    assert "no command of that name" in tensorhop("run", "torchrum", status=127).stderr
    assert "no file './gone.sh'" in tensorhop("run", "./gone.sh", status=127).stderr
    assert "chmod +x" in tensorhop("run", "./plain.sh", status=126).stderr
    assert "interpreter that it names" in tensorhop("run", "./orphan", status=126).stderr


def test_a_python_that_lacks_tensorhop_says_so_if_it_is_the_command(monkeypatch):
    venv.create("other")
    script("inner.sh", "#!/bin/sh\nother/bin/python whose.py; true")
    monkeypatch.setenv("PYTHONPATH", str(Path(package.__file__).parents[1]))
    # Only the folder that `run` adds is kept.
    script("clean", '#!/bin/sh\nexport PYTHONPATH="${PYTHONPATH%%:*}"; exec "$@"')
    done = tensorhop("run", "./clean", "other/bin/python", "whose.py")
    assert done.stdout == "multiprocessing\n" and "has no tensorhop" in done.stderr
    done = tensorhop("run", "./clean", "./inner.sh")
    assert (done.stdout, done.stderr) == ("multiprocessing\n", "")


@pytest.mark.parametrize("options", [(), ("-I",)])
def test_the_variable_turns_it_on(python, options):
    assert outputs(python, *options, "whose.py", TENSORHOP="1") == ("tensorhop\n", "")


def test_without_the_variable_nothing_is_imported(python, tmp_path):
    program = "import sys; print(sorted(sys.modules))"
    never_installed = outputs(environment(tmp_path / "bare", with_pth=False), "-c", program)
    for env in ({}, {"TENSORHOP": ""}, {"TENSORHOP": "0"}):
        assert outputs(python, "-c", program, **env) == never_installed


def test_another_value_is_explained_once(python):
    output, errors = outputs(
        python, "-c", WHOSE_LOCK.replace("mp.Lock", "mp.get_context('fork').Lock"), TENSORHOP="true"
    )
    assert output == "multiprocessing\n" and errors.count("set it to 1 or 0") == 1


def test_run_survives_a_launcher_that_replaces_pythonpath(python):
    script("launch", f"#!/bin/sh\nPYTHONPATH=. {python} whose.py; TENSORHOP=0 {python} whose.py")
    assert (
        outputs(python, "-m", "tensorhop", "run", "./launch")[0] == "tensorhop\nmultiprocessing\n"
    )


def test_run_needs_no_pth_file(tmp_path):
    """`pip install --target` leaves it unread."""
    python = environment(tmp_path / "target", with_pth=False)
    assert outputs(python, "-m", "tensorhop", "run", "whose.py")[0] == "tensorhop\n"
    command = [python, "-m", "tensorhop"]
    for options in ("-I", "-uE"):
        refusal = tensorhop("run", options, "whose.py", command=command, status=2)
        assert "tensorhop.install()" in refusal.stderr


def test_children_start_warm_with_the_variable(python):
    Path("warm.py").write_text(
        "import multiprocessing as mp, numpy\n"
        "if __name__ == '__main__':\n"
        "    for _ in range(2):\n"
        "        (child := mp.get_context('spawn').Process()).start(); child.join()\n"
        "    from tensorhop._start import starter; print(starter.describe())"
    )
    assert outputs(python, "warm.py", TENSORHOP="1") == ("warm, with numpy\n", "")


def test_bench_compares_with_the_real_standard_library(python):
    """Its processes start again with the variable off, which `-X importtime` shows."""
    command = [python, "-X", "importtime", "-m", "tensorhop"]
    arguments = ["--transports", "stdlib", "--workloads", "4KiB", "--seconds", "0.01"]
    done = tensorhop("bench", *arguments, command=command, env={"TENSORHOP": "1"})
    assert done.stderr.count("_tensorhop_startup") == 1


def test_doctor_tries_the_variable(python, tmp_path):
    program = "from tensorhop._cli import probes; print(probes.variable()[0])"
    assert outputs(python, "-c", program)[0] == "ok\n"
    assert outputs(environment(tmp_path / "target", False), "-c", program)[0] == "warning\n"


def test_pytest_s_tests_have_it():
    Path("test_it.py").write_text(f"def test_it():\n    {WHOSE_LOCK}")
    env = {"PATH": "/none", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    assert tensorhop("run", "pytest", "-sq", env=env).stdout.startswith("tensorhop\n")
