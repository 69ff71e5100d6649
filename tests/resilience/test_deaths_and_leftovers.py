"""Killed processes harm nobody, and nothing piles up or stays behind."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import DEADLINE, ROOT, wait_until
from support.heap_probes import descriptors

SOAK = ROOT / "tests/soaks/soak.py"


@pytest.mark.parametrize("name", ["soak", "soak_locks", "soak_pool"])
def test_a_short_soak(name):
    command = [sys.executable, SOAK.with_stem(name), "--kills", "150", "--seed", "3"]
    report = subprocess.check_output(command, text=True, timeout=2 * DEADLINE)
    assert "150 kills" in report and "back at its baseline" in report


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("lost", "are missing"),
        ("duplicated", "twice|out of order"),
        ("torn", "is torn"),
    ],
    ids=["lost", "duplicated", "torn"],
)
def test_the_soak_notices_a_faulty_queue(programs, fault, complaint):
    program = programs.start("faulty_soak.py", SOAK, fault)
    output, _ = program.communicate(timeout=DEADLINE)
    assert program.returncode == 1 and "FAILED" in output and re.search(complaint, output), output


def test_the_soak_notices_a_faulty_lock(programs):
    program = programs.start("faulty_soak_of_locks.py", SOAK.parent)
    output, _ = program.communicate(timeout=DEADLINE)
    assert program.returncode == 1 and "FAILED" in output and "had lock 0" in output, output


def test_messages_outlive_a_sender_that_is_killed_as_soon_as_put_returns(programs):
    programs.run("deaths:sender_killed_after_put")


def test_a_killed_receiver_loses_only_what_it_took(programs):
    programs.run("deaths:receiver_killed")


def test_a_dead_process_that_nobody_has_waited_for_counts_as_dead(programs):
    programs.run("deaths:zombie")


def test_the_others_go_on_when_the_heap_s_creator_is_killed(programs):
    output = programs.run("killed_creator.py")
    assert output.startswith("went on\n")


def test_memory_is_not_reused_while_any_view_reaches_it(programs):
    pytest.importorskip("torch")
    programs.run("deaths:views_keep_memory")


def test_a_queue_s_messages_go_with_its_last_user(programs):
    programs.run("deaths:last_user_of_a_queue")


def test_a_child_that_never_starts_leaves_nothing_held(programs):
    programs.run("deaths:child_that_never_starts")


def test_descriptors_and_mappings_do_not_grow_with_tensors_or_queues(programs):
    programs.run("deaths:many_tensors_and_queues")


def test_descriptors_do_not_grow_with_finished_children(programs):
    programs.run("deaths:many_finished_children")


def _holders_of(inode):
    """The processes that have this memfd open or mapped."""
    found = []
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            lines = maps.read_text().splitlines()
        except OSError:
            continue
        found += [maps for line in lines if "tensorhop-heap" in line and f" {inode} " in line]
    return found


@pytest.mark.parametrize("ending", ["exit", "kill"])
@pytest.mark.real_kernel
def test_nothing_is_left_behind(programs, tmp_path, ending):
    folder = tmp_path / "empty"
    folder.mkdir()
    env = {"TMPDIR": str(folder), "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
    program = programs.start("family_with_a_backlog.py", env=env)
    children = sorted(map(int, program.stdout.readline().split()))
    assert sorted(p.pid for p in psutil.Process(program.pid).children(recursive=True)) == children
    opened = descriptors(program.pid)
    assert not [name for name in opened.values() if name.startswith(("/dev/shm", "/tmp"))]
    assert "/dev/shm" not in Path(f"/proc/{program.pid}/maps").read_text()
    (heap,) = (fd for fd, name in opened.items() if "tensorhop-heap" in name)
    file = os.stat(f"/proc/{program.pid}/fd/{heap}")
    assert file.st_nlink == 0 and _holders_of(file.st_ino)

    if ending == "kill":
        os.killpg(program.pid, signal.SIGKILL)
    assert program.communicate("\n", timeout=DEADLINE)[0] == ""
    wait_until(lambda: not _holders_of(file.st_ino), "the end of the heap")
    assert list(folder.iterdir()) == []
    wait_until(lambda: f"leftover-{program.pid}" not in Path("/proc/net/unix").read_text())
