"""The `tensorhop` command. `import tensorhop` loads nothing of this package."""

import argparse
import importlib
import io
import math
import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence

from .. import __version__
from . import run as runner
from .bench.catalogue import TRANSPORTS, WORKLOADS

_OWN_OPTIONS = ("-h", "--help", "--version")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, up to 3600")
    return seconds


def _pid(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and os.path.exists(f"/proc/{text}")):
        raise argparse.ArgumentTypeError(f"there is no process {text!r}: give a running one's pid")
    return int(text)


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"there is no {name!r}: give {', '.join(known)}")
        return names

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorhop",
        description="Speed up a program, watch running ones, check this machine, measure speed.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, more: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{name}: {summary}. {more}")
        added.add_argument(
            "--json", action="store_true", dest="as_json", help="print JSON instead of a table"
        )
        return added

    summary = "run a program or any command, with tensorhop in place of multiprocessing"
    run = commands.add_parser(
        "run",
        help=summary,
        usage="%(prog)s [--report[=FILE]] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]",
        description=f"run: {summary}. It takes what python takes, or a command such as torchrun, "
        "pytest or ./train.sh. Every Python process of the job uses tensorhop, as it does with "
        "TENSORHOP=1 in its environment.",
    )
    run.add_argument("SCRIPT", help="the program, followed by its own arguments")
    run.add_argument(
        "--report",
        action="store_true",
        help="when the job ends, show where its time went; with =FILE, write that as JSON",
    )
    doctor = command(
        "doctor",
        "try everything that tensorhop needs of this machine",
        "It exits with 1 if a check fails. Having no GPU is not a failure. CUDA is tried on the "
        "first visible device.",
    )
    top = command(
        "top",
        "show your running heaps: queues, who holds memory, who waits",
        "It only reads, and cannot stall a program. With --json, each frame is one line.",
    )
    top.add_argument(
        "pid", nargs="?", type=_pid, help="show only this process's job, and those that it started"
    )
    top.add_argument("--once", action="store_true", help="print one frame and exit")
    top.add_argument(
        "--interval",
        type=_seconds,
        default=0.5,
        metavar="SECONDS",
        help="the time that rates are taken over (default: %(default)s)",
    )
    summary = "hold a name and its contents until this is ended"
    keep = commands.add_parser(
        "keep",
        help=summary,
        description=f"keep: {summary}. The name must come from open(name, create=True), and is "
        "waited for. It holds memory on a GPU without a CUDA context.",
    )
    keep.add_argument(
        "name", metavar="NAME", help="that of a Queue, Topic, Latest, Store or Service"
    )
    bench = command(
        "bench",
        "compare tensorhop with the alternatives that are installed",
        "It exits with 1 if a transport fails or delivers a wrong value.",
    )
    bench.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="cuda needs PyTorch (default: cpu)"
    )
    for option, known in (("--transports", TRANSPORTS), ("--workloads", WORKLOADS)):
        bench.add_argument(
            option, type=_some_of(known), metavar="A,B", help=f"some of: {', '.join(known)}"
        )
    bench.add_argument(
        "--seconds",
        type=_seconds,
        default=0.1,
        help="the time spent on each figure (default: %(default)s)",
    )
    for each in (parser, run, doctor, top, keep, bench):
        each.add_argument("--version", action="version", version=f"tensorhop {__version__}")
    return parser


def _turn_off() -> None:
    """Start again without tensorhop in `multiprocessing`, for a command that needs the real one."""
    if getattr(sys.modules.get("_tensorhop_startup"), "IS_ON", False):
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"TENSORHOP": "0"}
        )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:2]) == ["run", "--report"] and set(arguments[2:3]) & set(_OWN_OPTIONS):
        arguments = ["run", arguments[2]]
    # What follows is for Python and the program to read.
    if len(arguments) > 1 and arguments[0] == "run" and arguments[1] not in _OWN_OPTIONS:
        return runner.run(arguments[1:])
    # Other programs' names, and the tables' own marks, may lie outside the locale's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(_parser().parse_args(arguments))
    module = {"bench": "bench.report"}.get(command := options.pop("command"), command)
    if command in ("bench", "doctor"):
        _turn_off()
    # Leave through the `finally` clauses that end child processes and restore the terminal.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run = importlib.import_module(f"{__name__}.{module}").run
        status: int = run(**options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
