"""`tensorhop run`: this process becomes `python ARGS`, with tensorhop installed as that starts."""

import os
import re
import sys
from collections.abc import Sequence

from .._patch import install


def _interpreter_options(arguments: Sequence[str]) -> list[str]:
    """Those in `python OPTIONS -m tensorhop run`. The `tensorhop` script's are not the user's."""
    before = sys.orig_argv[1 : -len(arguments) - 1]
    return before[:-2] if before[-2:] == ["-m", "tensorhop"] else []


def _ignores_pythonpath(options: Sequence[str]) -> bool:
    """Whether Python's leading options have -E, -I or -S."""
    words = iter(options)
    for word in words:
        if not (letters := re.match(r"-([bBdEiIOPqRsSuvx]*)([WX]?)(.*)", word)):
            break
        if set(letters[1]) & set("EIS"):
            return True
        if letters[2] and not letters[3]:
            next(words, None)
        elif not letters[2] and (letters[3] or not letters[1]):
            break
    return False


def run(arguments: Sequence[str]) -> int:
    """Return only if it cannot be done."""
    arguments = [*_interpreter_options(arguments), *arguments]
    if _ignores_pythonpath(arguments):
        print(
            "tensorhop run: with -E, -I or -S, Python would not load tensorhop. Leave that option "
            "out, or call tensorhop.install() in the program.",
            file=sys.stderr,
        )
        return 2
    install.pass_to_children()
    os.execv(sys.executable, [sys.executable, *arguments])
