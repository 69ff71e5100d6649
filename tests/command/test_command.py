"""What the subcommands have in common."""

import os
import signal
import time

import pytest
import tensorhop as package
from support import DEADLINE, wait_until
from support.command import tensorhop
from support.processes import is_running
from tensorhop._cli.isolation import Call, Failure, isolated


def test_the_version_is_the_package_s():
    assert tensorhop("--version").stdout == f"tensorhop {package.__version__}\n"


@pytest.mark.parametrize("name", ["doctor", "top", "bench"])
def test_each_subcommand_has_help(name):
    assert "--json" in tensorhop(name, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "doctor,top,keep,bench"),
        (["top", "--interval", "0"], "seconds above 0"),
        (["top", "--interval", "nan"], "seconds above 0"),
        (["bench", "--seconds", "soon"], "seconds above 0"),
        (["bench", "--workloads", "4KiB,1GiB"], "there is no '1GiB': give 4KiB"),
        (["bench", "--transports", ""], "there is no '': give tensorhop"),
    ],
)
def test_bad_arguments_are_explained(arguments, says):
    assert says in tensorhop(*arguments, status=2).stderr


def test_importing_the_package_loads_nothing_of_the_command(programs):
    modules = programs.run_source("import sys, tensorhop; print(*sys.modules)").split()
    assert "tensorhop" in modules
    assert not {"tensorhop._cli", "rich", "argparse"} & set(modules)


def test_an_isolated_call_returns_raises_or_crashes():
    assert isolated(DEADLINE, os.getpgrp) != os.getpgrp()
    with pytest.raises(Failure, match="ValueError: invalid literal"):
        isolated(DEADLINE, int, "x")
    with pytest.raises(Failure, match="ended with signal 9"):
        isolated(DEADLINE, signal.raise_signal, signal.SIGKILL)


def test_an_isolated_call_that_hangs_is_ended():
    with pytest.raises(Failure, match="no answer within 1 s"):
        isolated(1, time.sleep, 3600)


def test_an_isolated_call_leaves_no_descendant():
    pid = isolated(DEADLINE, os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "600")
    wait_until(lambda: not is_running(pid), "the descendant's end")


def test_a_partner_s_failure_ends_the_wait():
    with (
        Call("spawn", time.sleep, 3600) as waiting,
        Call("spawn", int, "x") as partner,
        pytest.raises(Failure, match="invalid literal"),
    ):
        waiting.result(DEADLINE, partner)
