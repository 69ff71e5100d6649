"""`tensorhop run`: this process becomes the command, with tensorhop turned on."""

import sys
from collections.abc import Sequence

from .._patch import install
from .command import Refusal, resolve


def _interpreter_options(arguments: Sequence[str]) -> list[str]:
    """Those in `python OPTIONS -m tensorhop run`. The `tensorhop` script's are not the user's."""
    before = sys.orig_argv[1 : -len(arguments) - 1]
    return before[:-2] if before[-2:] == ["-m", "tensorhop"] else []


def run(arguments: Sequence[str]) -> int:
    """Without `--report`, this returns only if it cannot be done."""
    option, has_file, file = arguments[0].partition("=")
    words = list(arguments[option == "--report" :])
    try:
        if option == "--report" and not has_file and words[:1] and words[0].endswith(".json"):
            raise Refusal(f"write --report={words[0]}, with no space")
        command = resolve(words, _interpreter_options(arguments))
        install.pass_to_children()
        if option != "--report":
            command.become()
        from . import report

        return report.run(command, file if has_file else None)
    except Refusal as refusal:
        return refusal.tell()
