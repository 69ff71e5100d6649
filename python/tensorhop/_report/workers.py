"""When each child of `multiprocessing` starts, is ready, is done and is joined."""

import mmap
import os
import sys
import traceback
from typing import Any

from .. import _imports, _journal, _proc
from .._patch.registry import FORK_SERVERS_ENDS, FORKS_ENDS, TIMED_WORKERS
from .._start.import_log import NOTHING_HEAVY, import_logs_of
from .._start.libraries import HEAVY
from . import asides, channels, places
from .patching import wrap_when_imported

_FORK, _FORK_SERVER = "multiprocessing.popen_fork", "multiprocessing.forkserver"
_TEMPLATE = "tensorhop._start.child"
_libraries_at_fork: list[str] = []


def _timing_start(standard: Any, self: Any) -> None:
    began = _journal.now()
    standard(self)
    loader, popen = places.loading.place, self._popen
    site = channels.site("loader" if loader else "process", loader or places.here()[0])
    pickled = getattr(popen, _imports.loaded("_pickle.tickets").PICKLED_BYTES, 0)
    fields = {"method": str(getattr(popen, "method", "")), "pickled_bytes": pickled}
    _journal.note("start", child=self.pid, began=began, site=site, **fields, **places.who())
    asides.note_patches()


def _timing_join(standard: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    began, popen = _journal.now(), self._popen
    standard(self, *args, **kwargs)
    if (status := getattr(popen, "returncode", None)) is not None:
        _journal.note("join", child=popen.pid, began=began, status=status)


def _noting_the_end(standard: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    was_running, status = self.returncode is None, standard(self, *args, **kwargs)
    if was_running and status is not None:
        _journal.note("end", child=self.pid, status=status)
    return status


def _noting_kill(standard: Any, self: Any) -> None:
    standard(self)
    _journal.note("kill", child=self.pid)


def _timing_work(standard: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    _journal.note("ready", name=places.name_of(self), **_how_it_began())
    try:
        return standard(self, *args, **kwargs)
    finally:
        _journal.note("done")


def _how_it_began() -> dict[str, object]:
    """Only the child knows, since a warm one may have started again as a real one."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)]
    # A forked child has its parent's frames too, above that of the fork.
    if next((it for it in modules if it in (_FORK, _TEMPLATE)), None) == _TEMPLATE:
        return {"how": "warm"}
    # A fork server may have imported the libraries, as newer Pythons' do with the main module.
    if _FORK in modules or (_FORK_SERVER in modules and _libraries() == _libraries_at_fork):
        return {"how": "forked", "inherited_bytes": _anonymous_bytes()}
    return {"how": "cold", "why": _why_cold()}


def _libraries() -> list[str]:
    return [name for name in HEAVY if name in sys.modules]


def _note_fork() -> None:
    _libraries_at_fork[:] = _libraries()


def _anonymous_bytes() -> int:
    fields = _proc.read("self/statm").split()
    return (int(fields[1]) - int(fields[2])) * mmap.PAGESIZE if fields else 0


def _why_cold() -> str:
    """Nothing, for the first child of its kind, which has to be cold."""
    logs = import_logs_of(os.getppid())
    own = next((it for it in logs if it.first_pid == os.getpid()), None)
    if own and not own.is_useless:
        return ""
    if not (log := own or next(iter(logs), None)):
        if _libraries():
            return "their parent had not imported their libraries, or launches them its own way"
        return NOTHING_HEAVY
    if log.reason and (log.is_useless or log.status == "warm"):
        return log.reason
    if log.status == "warm":
        return "the template was out of date"
    return log.describe().removeprefix("cold: ")


def watch() -> None:
    os.register_at_fork(after_in_child=_note_fork)
    for patch in (FORKS_ENDS, FORK_SERVERS_ENDS):
        wrap_when_imported(patch, _noting_the_end)
    TIMED_WORKERS.surround(
        {
            "BaseProcess.start": _timing_start,
            "BaseProcess.join": _timing_join,
            "BaseProcess.kill": _noting_kill,
            "BaseProcess._bootstrap": _timing_work,
        }
    )
