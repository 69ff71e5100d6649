"""Runs CPython's suites under `tensorhop run`, but for the tests in docs/internals/cpython.md."""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs/internals/cpython.md"
METHODS = ("fork", "spawn", "forkserver")
SUITES = (*METHODS, "main_handling", "concurrent_futures")
# These releases left the folder of `test_concurrent_futures` out of their installation.
WITHOUT_FUTURES = ((3, 11, 7), (3, 12, 1))
PROOFS = ("Installed.test_here_and_in_children", "Installed.test_in_the_scripts_that_tests_run")
# No suite takes this long. Each test has a shorter deadline of its own.
DEADLINE = 1800


def module_of(suite):
    """The module with a suite's tests, or None if this Python has none."""
    if suite in METHODS:
        return f"multiprocessing_{suite}"
    if suite == "main_handling":
        return "test.test_multiprocessing_main_handling"
    name = "test.test_concurrent_futures"
    return name if importlib.util.find_spec(name) else None


def listed(suite):
    """The page's tests for this suite, and whether this Python is new enough to have each."""
    names = {}
    for row in re.findall(r"^\| `\w+\.test_.*", PAGE.read_text(), re.MULTILINE):
        tests, suites, since, reason = (cell.strip() for cell in row.strip("|").split("|"))
        assert reason and set(suites.split(", ")) <= set(SUITES), row
        if suite in suites.split(", "):
            is_due = sys.version_info >= tuple(map(int, since.split(".")))
            names |= dict.fromkeys(re.findall(r"`([^`]+)`", tests), is_due)
    return names


def run_once(command, left_out, folder, log):
    """Run `suite.py`, and end whatever it leaves behind."""
    pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
    with subprocess.Popen(command, cwd=folder, text=True, process_group=0, **pipes) as process:
        try:
            process.communicate("\n".join(left_out), DEADLINE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode


def outcomes_of(module, left_out, launcher):
    """Each test's outcome and details. After a hang or a crash, a new process runs the rest."""
    outcomes = {}
    while True:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
            journal = Path(folder, "journal")
            journal.touch()
            command = [sys.executable, *launcher, HERE / "suite.py", module, journal]
            status = run_once(command, {*left_out, *outcomes}, folder, log)
            lines = [json.loads(line) for line in journal.read_text().splitlines()]
            log.seek(0)
            ending = f"the process ended with {status}:\n{log.read()[-6000:]}"
        outcomes = {name: tuple(rest) for name, *rest in lines if name} | outcomes
        name, outcome, _ = lines[-1] if lines else ("", "", "")
        if outcome == "started":
            outcomes[name] = "failed", ending
            continue
        if outcome != "finished" or status:
            outcomes["the suite's process"] = "failed", ending
        return outcomes


def run(suite, options):
    """Print a suite's failures and counts, and return whether all was well."""
    if (module := module_of(suite)) is None:
        print(f"{suite}: NOT RUN, as this Python lacks them. See docs/internals/cpython.md.")
        return sys.version_info[:3] in WITHOUT_FUTURES
    excused = listed(suite)
    left_out = {*(() if options.listed else excused), *(PROOFS if options.plain else ())}
    outcomes = outcomes_of(module, left_out, [] if options.plain else ["-m", "tensorhop", "run"])
    proofs = [outcomes.pop(name, ("missing", "")) for name in PROOFS]
    failures = {name: why for name, (outcome, why) in outcomes.items() if outcome == "failed"}
    for name, why in failures.items():
        print(f"== {suite}: {name} failed{' (listed)' * (name in excused)}\n{why}")
    faults = [
        f"{name} is listed, but there is no such test"
        for name, is_due in excused.items()
        if is_due and name not in outcomes
    ]
    faults += [
        f"there is no proof that tensorhop was installed\n{why}"
        for outcome, why in proofs
        if outcome != "passed" and not options.plain
    ]
    for fault in faults:
        print(f"== {suite}: {fault}")
    counts = collections.Counter(outcome for outcome, _ in outcomes.values())
    print(
        f"{suite}: {counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['skipped']} skipped by CPython, {len(excused.keys() & outcomes)} listed",
        flush=True,
    )
    return counts["passed"] > 0 and not faults and failures.keys() <= excused.keys()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
    parser.add_argument("--listed", action="store_true", help="show how the listed tests fail")
    parser.add_argument("--plain", action="store_true", help="run without tensorhop, to compare")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    # A shell starts a background job with SIGINT ignored, and tests that send it would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit([run(suite, options) for suite in options.suites or SUITES].count(False))


if __name__ == "__main__":
    main()
