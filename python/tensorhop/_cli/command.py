"""What the words after `tensorhop run` mean: a program for Python, or any other command."""

import errno
import os
import re
import shutil
import signal
import site
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")
_SHELL_SUFFIXES = (".sh", ".bash")
# Python may also be started by one of these, as by the shell lines that pip writes.
_LAUNCHERS = re.compile(rb"\b(\w*sh|uvx?|pipx|pixi|poetry|hatch|pdm|conda|pypy\d*)\b")
_LARGEST_SCRIPT = 16 << 20
# As a shell has them.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


class Refusal(Exception):
    """The job cannot be started, for the reason given."""

    def __init__(self, reason: str, status: int = 2) -> None:
        super().__init__(reason)
        self.status = status

    def tell(self) -> int:
        print(f"tensorhop run: {self}", file=sys.stderr, flush=True)
        return self.status


class Command(NamedTuple):
    program: str
    arguments: list[str]
    is_python: bool = False

    def become(self) -> NoReturn:
        if not self.is_python:
            # Python ignores these, and `yes | head` in a script would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.environ["TENSORHOP_COMMAND_PID"] = str(os.getpid())
        try:
            try:
                os.execv(self.program, self.arguments)
            except OSError as error:
                if error.errno != errno.ENOEXEC or _head(self.program).startswith(b"\x7fELF"):
                    raise
                # A shell runs a script that has no `#!` itself.
                os.execv("/bin/sh", ["sh", self.program, *self.arguments[1:]])
        except OSError as error:
            is_missing = error.errno == errno.ENOENT
            why = "the interpreter that it names does not exist" if is_missing else error.strerror
            raise Refusal(f"cannot execute {self.program!r}: {why}", _CANNOT_EXECUTE) from None


def _has_pth() -> bool:
    """Whether this Python reads the `.pth` file that `TENSORHOP=1` needs."""
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    return any(os.path.exists(os.path.join(it, "tensorhop_startup.pth")) for it in folders)


def _flags(options: Sequence[str]) -> set[str]:
    """The letters of Python's leading options."""
    words, found = iter(options), set[str]()
    for word in words:
        if not (letters := re.match(r"-([bBdEiIOPqRsSuvx]*)([WX]?)(.*)", word)):
            break
        found.update(letters[1])
        if letters[2] and not letters[3]:
            next(words, None)
        elif not letters[2] and (letters[3] or not letters[1]):
            break
    return found


def _python(arguments: list[str]) -> Command:
    flags = _flags(arguments)
    if left_out := flags & set("S" if _has_pth() else "EIS"):
        raise Refusal(
            f"with -{min(left_out)}, Python would not load tensorhop. Leave that option out, or "
            "call tensorhop.install() in the program."
        )
    return Command(sys.executable, [sys.executable, *arguments], is_python=True)


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(512)
    except OSError:
        return b""


def _imports_a_module(path: str) -> bool:
    """Whether it is Python with an `import`. Some shell scripts are valid Python, but none such."""
    import ast
    import warnings

    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read(_LARGEST_SCRIPT))
    except (OSError, SyntaxError, ValueError, MemoryError, RecursionError):
        return False
    return any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(tree))


def _is_another_language(path: str) -> bool:
    """Whether it is a file that Python cannot be meant to run."""
    if path.endswith(_PYTHON_SUFFIXES) or not os.path.isfile(path):
        return False
    head = _head(path)
    if head.startswith(b"#!"):
        return b"python" not in head and not (_LAUNCHERS.search(head) and _imports_a_module(path))
    return head.startswith(b"\x7fELF") or path.endswith(_SHELL_SUFFIXES)


def _python_can_run(path: str) -> bool:
    if os.path.isdir(path):
        return any(os.path.exists(f"{path}/__main__.{suffix}") for suffix in ("py", "pyc"))
    # It may be a folder in a zip file.
    return os.path.exists(path) or os.path.isfile(os.path.dirname(path))


def resolve(words: Sequence[str], options: Sequence[str]) -> Command:
    """What `python` can run is Python's, with its `options`. Anything else is a command."""
    command = list(words[1:] if words[:1] == ["--"] else words)
    if not command:
        raise Refusal("give it something to run: a SCRIPT, -m MODULE, or a COMMAND")
    name = command[0]
    if _is_another_language(name):
        if not os.access(name, os.X_OK):
            raise Refusal(
                f"{name!r} is not executable, nor is it Python: chmod +x it, or put its "
                "interpreter first, as in `tensorhop run bash train.sh`",
                _CANNOT_EXECUTE,
            )
        return Command(os.path.join(os.curdir, name) if "/" not in name else name, command)
    if not name.startswith("-") and not _python_can_run(name):
        # This environment's own commands are found even if it has not been activated.
        if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
            # Python finds its environment through its first argument.
            return Command(found, [name if shutil.which(name) else found, *command[1:]])
        if not name.endswith(_PYTHON_SUFFIXES) and not os.path.isdir(name):
            raise Refusal(
                f"there is no file {name!r}, and no command of that name on PATH", _NOT_FOUND
            )
    return _python([*options, *words])
