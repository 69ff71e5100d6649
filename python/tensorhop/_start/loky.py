"""Where joblib's default backend launches a worker: its way in for templates."""

import contextlib
import os
import sys
from collections.abc import Callable
from multiprocessing import process, resource_tracker
from typing import Any

from .. import _native
from .._patch.registry import LOKY_LAUNCH
from . import libraries, spawning
from .starter import Order

_PROGRAM = f"{LOKY_LAUNCH.module.rpartition('.')[0]}.popen_loky_posix"


def _target_modules(worker: Any) -> list[str]:
    """joblib, and the library that a worker would import first of all for the task that waits."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        calls, _, initializer, *_ = worker._args
        batch = next(iter(calls.pending_work_items.copy().values()), None)
        # An initializer runs before that import, and may prepare for it.
        if batch and initializer is None:
            function = batch.fn.items[0][0]
            # A wrapper may have taken on the name of what it wraps.
            name = (
                function if type(function) is type(_target_modules) else type(function)
            ).__module__
            if libraries.top_level(name) in libraries.HEAVY and name in sys.modules:
                return ["joblib", name]
    return ["joblib"]


def _launch(standard: Callable[..., int], cmd: list[str], keep_fds: Any, env: Any = None) -> int:
    worker = spawning.being_started()
    preparation = {
        "sys_path": [folder or process.ORIGINAL_DIR for folder in sys.path],  # type: ignore[attr-defined]
        "sys_argv": sys.argv,
        "dir": os.getcwd(),
        "orig_dir": process.ORIGINAL_DIR,  # type: ignore[attr-defined]
        "start_method": None,
    }
    if (
        cmd[:3] != [sys.executable, "-m", _PROGRAM]
        or getattr(worker, "init_main_module", True)
        or len(keep_fds) > spawning.MOST_FDS
        or not spawning.is_plain(preparation, cmd, env)
        # loky gives a worker what Python knows of the environment.
        or _native.environment() != dict(os.environb)
    ):
        return standard(cmd, keep_fds, env=env)
    variables = {os.fsencode(name): os.fsencode(f"{it}") for name, it in (env or {}).items()}
    tracker_fd = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
    details = cmd, {**os.environb, **variables}, None, tracker_fd
    order = Order(preparation, _target_modules(worker), sorted({*map(int, keep_fds)}), details)

    def launch(program: str, fds: Any) -> int:
        return standard([cmd[0], "-c", program], fds, env=env)

    def first(log_fd: int) -> str:
        return spawning.statement("loky_worker", "first", log_fd, preparation, cmd)

    pid = spawning.launch_warm(order, (_PROGRAM, variables), launch, first, "loky_worker")
    return pid or standard(cmd, keep_fds, env=env)


def patch(_module: object) -> None:
    LOKY_LAUNCH.surround({"fork_exec": _launch})
