"""Turn an installed tensorhop on in each way, in an empty folder: python turn_on.py [--target]

`tensorhop` and `python` on PATH must be that installation's. `pip install --target` leaves `.pth`
files unread, so with that option only `run` is tried.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

JOB = """\
import multiprocessing, sys, time, numpy

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    for _ in range(2):
        (child := context.Process(target=queue.put, args=(numpy.ones(9),))).start()
        assert queue.get().sum() == 9
        child.join()
    print(type(queue).__module__.partition(".")[0], flush=True)
    time.sleep(60 * len(sys.argv[1:]))
"""
ON, OFF = "tensorhop\n", "multiprocessing\n"


def run(*command, status=0, **env):
    options = {"capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run(command, env=os.environ | env, check=False, **options)
    assert done.returncode == status, done
    return done


def script(name, line):
    Path(name).write_text(f"#!/bin/sh\n{line}\n")
    Path(name).chmod(0o755)
    return f"./{name}"


def commands():
    assert run("python", "job.py").stdout == OFF
    for command in (["job.py"], ["python", "job.py"], [script("train.sh", "python job.py")]):
        assert run("tensorhop", "run", *command).stdout == ON
    assert "no command" in run("tensorhop", "run", "torchrum", status=127).stderr


def reports():
    screen = run("tensorhop", "run", "--report", "./train.sh").stderr
    assert "1 warm, 1 cold" in screen and "queue job.py:5: 2 messages" in screen, screen
    command = ["tensorhop", "run", "--report=report.json", "job.py", "wait"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGINT)
    report = json.loads(Path("report.json").read_text())
    assert job.returncode == report["status"] == -signal.SIGINT
    assert report["channels"][0]["messages"] == 2


def variable():
    assert "tensorhop" not in run("python", "-c", "import sys; print(*sys.modules)").stdout
    assert run("python", "job.py", TENSORHOP="1", PYTHONPATH=".").stdout == ON
    launcher = script("launch.sh", "PYTHONPATH=. python job.py")
    assert run("tensorhop", "run", launcher).stdout == ON


if __name__ == "__main__":
    Path("job.py").write_text(JOB)
    for check in (commands, reports, *[variable] * ("--target" not in sys.argv)):
        check()
        print(f"{check.__name__}: ok")
