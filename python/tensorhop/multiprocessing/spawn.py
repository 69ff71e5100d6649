"""Starting a group of processes, and ending them all when one fails, as PyTorch's `spawn` does."""

import contextlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from multiprocessing import connection, util
from queue import Empty
from typing import Any

from .. import _imports, _native
from . import _standard, queues
from ._failures import ProcessException, ProcessExitedException, ProcessRaisedException
from ._prctl import _prctl_pr_set_pdeathsig
from .context import _default_context

__all__ = [
    "ProcessContext",
    "ProcessException",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SpawnContext",
    "spawn",
    "start_processes",
]
_from_standard = _standard.fallback("multiprocessing.spawn")

ENV_VAR_PARALLEL_START = "TORCH_MP_PARALLEL_START"

_SECONDS_TO_TERMINATE = 30.0


def _log() -> Any:
    """Programs configure this logger by its name, and match on its lines.

    Importing `logging` sooner would change the order of the program's exit handlers.
    """
    return _imports.import_safely("logging").getLogger("torch.multiprocessing.spawn")


def __getattr__(name: str) -> Any:
    return _log() if name == "log" else _from_standard(name)


def _new_error_file() -> str:
    """A name that nobody can guess. The file exists only once its process has raised."""
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError:  # No folder is writable, so the traceback will go through the heap.
        folder = "/tmp"
    return os.path.join(folder, f"pytorch-errorfile-{os.urandom(12).hex()}.pickle")


def _remove_all(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _report(index: int, error_file: str, spare: queues.Queue | None) -> None:
    """Leave the traceback in the file, which works on a full heap, or else in the queue."""
    trace = traceback.format_exc()
    try:
        with open(error_file, "wb") as file:
            pickle.dump(trace, file)
    except OSError:
        if spare is None:
            raise
        spare.put((index, trace))


def _wrap(
    fn: Callable[..., object],
    i: int,
    args: Iterable[Any],
    error_file: str,
    spare: queues.Queue | None = None,
    pipe: _native.ParentPipe | None = None,
) -> None:
    """What each process runs. Launchers that start their own pass the first four arguments."""
    parent = os.getppid()
    try:
        # If the parent is killed, its group gets a KeyboardInterrupt instead of running on.
        if pipe is None:
            _prctl_pr_set_pdeathsig(signal.SIGINT)
        else:
            pipe.follow(signal.SIGINT)
        fn(i, *args)
    except KeyboardInterrupt:
        if os.getppid() == parent and not _native.parent_has_ended():
            _report(i, error_file, spare)
            sys.exit(128 + signal.SIGINT)
    except Exception:  # noqa: BLE001 - the parent raises it
        _report(i, error_file, spare)
        sys.exit(1)


class ProcessContext:
    """A running group of processes. One that raises pickles its traceback to its error file."""

    def __init__(
        self, processes: list[Any], errors: Any = None, *, error_files: list[str] | None = None
    ) -> None:
        """`errors` is the files, as in PyTorch, or a queue of indices and tracebacks."""
        self._spare = errors if isinstance(errors, _native.Queue) else None
        if error_files is None:
            error_files = list(errors or ()) if self._spare is None else []
        self.processes, self.error_files = processes, error_files
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        self._spare_traces: dict[int, str] = {}

    def pids(self) -> list[int]:
        """Return the id of each process."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until some process ends, and return whether all have.

        If one failed, the others get `grace_period` seconds, are then ended, and this raises.
        """
        for sentinel in connection.wait(list(self.sentinels), timeout) if self.sentinels else ():
            index = self.sentinels.pop(sentinel)
            self.processes[index].join()
            if self.processes[index].exitcode != 0:
                self._end_all(grace_period)
                raise self._failure(index)
        return not self.sentinels

    def _join_procs_with_timeout(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0.0, deadline - time.monotonic()))

    def _running(self) -> list[Any]:
        return [process for process in self.processes if process.is_alive()]

    def _end_all(self, grace_period: float | None) -> None:
        self._join_procs_with_timeout(grace_period or 0.0)
        for process in self._running():
            _log().warning("Terminating process %s via signal SIGTERM", process.pid)
            process.terminate()
        self._join_procs_with_timeout(
            _SECONDS_TO_TERMINATE if grace_period is None else grace_period
        )
        for process in self._running():
            _log().warning(
                "Unable to shutdown process %s via SIGTERM , forcefully exiting via SIGKILL",
                process.pid,
            )
            process.kill()
        self._join_procs_with_timeout(_SECONDS_TO_TERMINATE)

    def _traceback(self, index: int) -> str | None:
        # A full disk or a kill can cut the file short.
        with (
            contextlib.suppress(IndexError, OSError, EOFError, pickle.UnpicklingError),
            open(self.error_files[index], "rb") as file,
        ):
            return str(pickle.load(file))
        if self._spare is not None:
            with contextlib.suppress(Empty):
                self._spare_traces.update(self._spare.get_many(len(self.processes), 0))
        return self._spare_traces.get(index)

    def _failure(self, index: int) -> ProcessException:
        pid, code = self.processes[index].pid, self.processes[index].exitcode
        if trace := self._traceback(index):
            text = f"\n\n-- Process {index} terminated with the following error:\n{trace}"
            return ProcessRaisedException(text, index, pid)
        if code > 0:
            text = f"process {index} terminated with exit code {code}"
            return ProcessExitedException(text, index, pid, code)
        name = (
            signal.Signals(-code).name
            if -code in set(signal.Signals)
            else f"<Unknown signal {-code}>"
        )
        return ProcessExitedException(
            f"process {index} terminated with signal {name}", index, pid, code, name
        )


SpawnContext = ProcessContext


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(index, *args)` in `nprocs` processes.

    With `join`, wait for them all, and raise if one fails. Otherwise return their `ProcessContext`.
    With "forkserver" and `TORCH_MP_PARALLEL_START=1`, they all start at the same time.
    """
    context, spare, args = _default_context.get_context(start_method), queues.Queue(), tuple(args)
    error_files = [_new_error_file() for _ in range(nprocs)]

    def start(index: int) -> Any:
        pipe = _native.ParentPipe(may_share=False)
        process = context.Process(
            target=_wrap, args=(fn, index, args, error_files[index], spare, pipe), daemon=daemon
        )
        pipe.hold_for(process)
        process.start()
        return process

    if start_method == "forkserver" and os.environ.get(ENV_VAR_PARALLEL_START) == "1":
        from concurrent.futures import ThreadPoolExecutor

        _log().info("Starting processes in parallel.")
        with ThreadPoolExecutor(max(nprocs, 1)) as threads:
            processes = list(threads.map(start, range(nprocs)))
    else:
        processes = [start(index) for index in range(nprocs)]
    group = ProcessContext(processes, spare, error_files=error_files)
    if not join:
        # The caller may read the files at any time. A negative priority runs after the children.
        util.Finalize(None, _remove_all, (error_files,), exitpriority=-1)
        return group
    try:
        while not group.join():
            pass
    finally:
        _remove_all(error_files)
    return None


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """The same as `start_processes`, by the "spawn" method whichever is named, as in PyTorch."""
    if start_method != "spawn":
        text = f"spawn() ignores start_method={start_method!r}: call start_processes() to use it"
        warnings.warn(text, FutureWarning, stacklevel=2)
    return start_processes(fn, args, nprocs, join, daemon, "spawn")
