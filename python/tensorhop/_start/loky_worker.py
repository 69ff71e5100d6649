"""A worker of joblib's default backend: it imports its libraries as any child does, and then runs
loky's own program, as `python -m` would have."""

import os
import runpy
import sys
from multiprocessing import spawn
from typing import Any, NoReturn

from . import first_child, template


def _run(command: list[str]) -> int:
    _, _, module, *sys.argv[1:] = sys.orig_argv = command
    try:
        runpy._run_module_as_main(module)  # type: ignore[attr-defined]
    except SystemExit as ending:
        if type(ending.code) is not int:
            raise
        return ending.code
    return 0


def first(log_fd: int, preparation: dict[str, Any], command: list[str]) -> NoReturn:
    """The program of the one that is really started."""
    first_child.log_imports(log_fd, is_spawned=False)
    spawn.prepare(preparation)
    sys.exit(_run(command))


class _Warm(template.Spawn):
    def finish(self) -> int:
        status = _run([*map(os.fsdecode, self.command)])
        self.fast_exit.plan(status)
        return status


def main(control_fd: int, log_fd: int, mask: list[int]) -> NoReturn:
    """The keeper's program."""
    sys.exit(template.serve(control_fd, log_fd, mask, _Warm).run())
