"""The report in a terminal."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import termios
import uuid

import pytest
from support import DEADLINE
from support.command import COMMAND, tensorhop

from .conftest import PROGRAMS

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def on_a_terminal(columns, *arguments):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, columns))
    env = {name: it for name, it in os.environ.items() if name not in ("COLUMNS", "NO_COLOR")}
    env |= {"TERM": "xterm", "PYTHONUTF8": "1"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen([*COMMAND, "run", "--report", *arguments], env=env, **streams) as job:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 1 << 16):
                shown += data
        os.close(ours)
        assert job.communicate(timeout=DEADLINE) == (b"", None) and job.returncode == 0
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("columns", [80, 120])
def test_it_fits_and_has_bars(columns):
    shown = on_a_terminal(columns, PROGRAMS / "plain.py", "stream", "'fork'", "0.05", "0")
    lines = COLOUR.sub("", shown).splitlines()
    assert COLOUR.search(shown) and len(lines) <= 24 and max(map(len, lines)) <= columns
    assert any(
        re.search(r"█+░* +\d+% .*s  plain.py waited for produce to send", it) for it in lines
    )


def test_a_user_s_text_stays_text(tmp_path):
    script = shutil.copy(PROGRAMS / "plain.py", tmp_path / "[red]\x1b[2J\udcff:smile:.py")
    name = f"[bold]\x1b]0;\n{uuid.uuid4().hex[:8]}"
    shown = COLOUR.sub("", on_a_terminal(120, script, "named", repr(name)))
    assert "\x1b" not in shown
    joined = re.sub(r"\s", "", shown)
    assert r"[red]\x1b[2J\udcff:smile:.py" in joined and r'"[bold]\x1b]0;\n' in joined


def test_a_cause_of_cold_starts_names_its_row():
    source = """import multiprocessing as mp
(child := mp.get_context("spawn").Process()).start(); child.join()
(child := mp.get_context("fork").Process()).start(); child.join()"""
    assert "1 cold of process <string>:2" in tensorhop("run", "--report", "-c", source).stderr


def test_a_log_gets_no_colour_and_no_character_that_it_cannot_take():
    arguments = PROGRAMS / "plain.py", "stream", "'fork'", "0.05", "0"
    shown = tensorhop("run", "--report", *arguments, env={"PYTHONIOENCODING": "ascii"}).stderr
    assert "###" in shown and "\x1b" not in shown
