"""However a job ends, there is a report, and the job cannot tell that it had one."""

import json
import os
import select
import signal
import subprocess

import psutil
import pytest
from support import DEADLINE, wait_until
from support.command import COMMAND, RUN, tensorhop
from support.processes import is_running

from .conftest import PROGRAMS


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("sys.exit(7)", 7),
        ("1 / 0", 1),
        ("ctypes.string_at(0)", -signal.SIGSEGV),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
    ],
)
def test_it_ends_as_the_job_did_and_keeps_the_figures(report, statement, status):
    (queue,) = report("plain.py", "job_ends", repr(statement), status=status)["channels"]
    assert queue["messages"] == 3


def test_a_killed_worker_s_figures_are_kept(report):
    assert report("plain.py", "worker_ends", "'SIGKILL'")["channels"][0]["messages"] == 3


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job(start, finish, send, number):
    job = start("plain.py", "waits")
    job.stdout.readline()
    send(job.pid, number)
    assert finish(job, -number)["channels"][0]["messages"] == 1


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1", "SIGXCPU"])
def test_the_job_gets_each_signal_once(start, finish, send, name):
    job = start("plain.py", "counts_signals", repr(name))
    assert job.stdout.readline() == "ready\n"
    # Stopped, the command cannot pass a signal on so soon that the two would merge.
    os.kill(job.pid, signal.SIGSTOP)
    send(job.pid, getattr(signal, name))
    if send is os.killpg:
        assert job.stdout.readline() == "got it\n"
    os.kill(job.pid, signal.SIGCONT)
    if send is os.kill:
        assert job.stdout.readline() == "got it\n"
    os.kill(job.pid, signal.SIGRTMIN)
    finish(job, status=1)


def test_killing_the_command_leaves_nothing(start):
    job = start("plain.py", "waits")
    job.stdout.readline()
    children = psutil.Process(job.pid).children()
    job.kill()
    job.communicate(timeout=DEADLINE)
    wait_until(lambda: not any(is_running(it.pid) for it in children), "the end of its children")


def test_a_program_starts_as_without_it(programs, tmp_path):
    mirror = str(PROGRAMS.parents[1] / "install/programs/mirror.py")
    seen = []
    for option in ((), (f"--report={tmp_path}/r.json",)):
        ending = "print(signal.pthread_sigmask(0, []))"
        job = programs.start(mirror, ending, launcher=(*RUN, *option))
        seen.append(job.communicate("typed", timeout=DEADLINE))
    assert seen[0] == seen[1] and "typed" in seen[0][0]


def test_a_file_is_tried_first_and_replaced_last(tmp_path):
    done = tensorhop("run", f"--report={tmp_path}/no/r.json", "echo", "ran", status=2)
    assert "cannot write the report" in done.stderr and not done.stdout
    (file := tmp_path / "r.json").write_text("old" * 1000)
    assert tensorhop("run", f"--report={file}", "head", "-c3", file).stdout == "old"
    assert json.loads(file.read_text())["processes"] == 0


def test_a_file_is_not_there_until_the_job_has_ended(tmp_path):
    (folder := tmp_path / "out").mkdir()
    tensorhop("run", f"--report={folder}/r.json", "sh", "-c", 'rmdir "$0" && mkdir "$0"', folder)
    assert json.loads((folder / "r.json").read_text())["status"] == 0


def test_a_log_keeps_what_the_job_wrote(tmp_path):
    with open(log := tmp_path / "log", "w") as file:
        command = [*COMMAND, "run", "--report=/dev/stdout", "echo", "ran"]
        subprocess.run(command, stdout=file, timeout=DEADLINE, check=True)
    assert json.loads(log.read_text().removeprefix("ran\n"))["command"] == ["echo", "ran"]


def test_a_report_that_cannot_be_written_leaves_the_status_alone():
    assert "No space left" in tensorhop("run", "--report=/dev/full", "true").stderr
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as broken:
        subprocess.run(
            [*COMMAND, "run", "--report", "true"], stderr=broken, timeout=DEADLINE, check=True
        )


def test_a_report_that_fails_leaves_the_job_alone():
    source = "import sys, time; sys.modules['tensorhop._journal'].note('ready'); time.sleep(0.5)"
    command = [*COMMAND, "run", "--report", "-c", f"{source}; sys.exit(7)"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert done.returncode == 7 and "its report failed" in done.stderr


def test_a_pipe_that_the_job_closes_is_closed():
    command = [*COMMAND, "run", "--report=/dev/null", "sh", "-c", "exec >&-; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert select.select([job.stdout], [], [], DEADLINE)[0] and job.poll() is None


def test_a_program_s_own_hooks_and_mocks_are_not_called(report):
    found = report("plain.py", "odd_children")
    assert found["output"] == "ran\nran\n" and found["workers"][0]["forked"] == 2


def test_it_says_if_a_part_could_not_be_recorded():
    shown = tensorhop("run", "--report", PROGRAMS / "plain.py", "loses_its_way").stderr
    assert "could not be recorded" in shown


def test_a_daemon_thread_may_be_inside_a_timed_call_at_exit(report):
    assert report("daemons.py")["output"] == ""


def test_bad_arguments_are_explained():
    assert "SCRIPT" in tensorhop("run", "--report", status=2).stderr
    assert "--report=r.json" in tensorhop("run", "--report", "r.json", "true", status=2).stderr
    assert "no command" in tensorhop("run", "--report", "torchrum", status=127).stderr
    assert "=FILE" in tensorhop("run", "--report", "--help").stdout
