"""The first child: really spawned, it writes down what it imports, for a template to follow."""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from .. import _imports
from .._patch.registry import PREPARATION
from . import libraries, settings
from .fast_exit import FastExit
from .import_log import ImportLog
from .watch import Snapshot, Watch, attributes_of, hide_frames

# A real child has these too, whatever the program's folder holds.
_BEFORE_OURS = [*itertools.takewhile(lambda name: name != "tensorhop", sys.modules)]


def _start_up_problem() -> str | None:
    """A template starts only once, so nothing may count on running as each interpreter starts."""
    if sys.gettrace() or sys.getprofile() or threading.active_count() > 1:
        return "a tracer, a profiler or a thread starts with each interpreter"
    for name in ("sitecustomize", "usercustomize"):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and ("-packages/" in file or not libraries.is_installed(file)):
            return f"{file} runs as each interpreter starts"
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if name in libraries.HEAVY or (file and not libraries.is_installed(file)):
            return f"{name} is imported as each interpreter starts"
    return None


class _FirstChild(Watch):
    def __init__(self, log: ImportLog) -> None:
        super().__init__()
        self.log, self.began = log, time.monotonic()
        self.fast_exit: FastExit | None = None
        self._identity = os.fstat(log.fd)

    def begin(self) -> None:
        # All that a template has too.
        self.known = dict(sys.modules)
        self._remember()
        if own := _imports.uncover_own_modules(sys.modules.keys() - _BEFORE_OURS):
            self.fall_back(
                f"the program has a module named {min(own)}, as the standard library has"
            )
        if reason := _start_up_problem():
            self.fall_back(reason)

    def _remember(self) -> None:
        self.snapshot, self.state = Snapshot(*attributes_of(self.known)), libraries.state()

    def _change(self) -> str | None:
        for name, module in self.known.items():
            if sys.modules.get(name) is not module and name not in ("__main__", "__mp_main__"):
                return f"sys.modules[{name!r}]"
        return self.snapshot.change() or ("a seed" if libraries.state() != self.state else None)

    def fall_back(self, reason: str) -> None:
        if not self.is_over:
            self.is_over = True
            self.log.write("seconds", time.monotonic() - self.began)
            self.log.write("end", reason)
            os.close(self.log.fd)
            self.known.clear()

    def _note(self, *record: object) -> None:
        if not self.is_over and not self.log.write(*record):
            self.fall_back("the settings cannot be written down")

    @hide_frames
    def reach(self, name: str, really_import: Callable[[], Any]) -> Any:
        if not libraries.is_vetted(name):
            return really_import()
        if change := self._change():
            self.fall_back(f"the program changes {change} before it imports {name}")
        if is_shadowed(name):
            self.fall_back(f"{name} is not an installed package")
        before = dict(sys.modules)
        foreign = sorted(before.keys() - self.known.keys())
        self._note("step", name, settings.current(), foreign, self.is_in_main)
        try:
            with libraries.without_collections():
                module = self.import_unwatched(name)
        except BaseException as error:
            if not isinstance(error, ModuleNotFoundError) or loaded_since(before):
                self.fall_back(f"importing {name} fails")
            self._note("result", None)
            raise
        loaded = sorted(loaded_since(before))
        self._note("result", (settings.current(), loaded, libraries.seeds()) if loaded else None)
        if threading.active_count() > 1 or sys.getprofile() or before.keys() - sys.modules.keys():
            self.fall_back(f"importing {name} starts a thread or a profiler, or removes a module")
        if not self.is_over:
            self.known.update({each: sys.modules[each] for each in loaded})
            self._remember()
            # Whatever it registers from here on is run at exit, as in a warm child.
            if self.fast_exit:
                self.fast_exit.modules = {}
            self.fast_exit = FastExit(dict(self.known))
        return module

    def has_warm_siblings(self) -> bool:
        """Whether a template has found all of this child's imports sound."""
        with contextlib.suppress(OSError):
            path = f"/proc/{self.log.owner}/fd/{self.log.fd}"
            if os.path.samestat(os.stat(path), self._identity):
                with open(path, "rb") as file:
                    log = ImportLog(file.fileno()).read()
                return log.status == "warm" and log.limit is None
        return False


def loaded_since(before: dict[str, Any]) -> dict[str, Any]:
    """The new entries of `sys.modules`, and the replaced ones: transformers replaces itself."""
    modules = {name: it for name, it in sys.modules.items() if before.get(name, before) is not it}
    # Each child has its own. `libraries.py` repeats what `multiprocess` does to it.
    modules.pop("__mp_main__", None)
    return modules


def is_shadowed(name: str) -> bool:
    """Whether importing it would run code that is the program's own."""
    if (top := libraries.top_level(name)) in (*sys.builtin_module_names, "tensorhop"):
        return False
    if top in sys.modules:
        file = getattr(sys.modules[top], "__file__", None)
    else:
        spec = _imports.search_finders(top)
        file = spec.origin if spec and spec.has_location else None
    return bool(file and not libraries.is_installed(file))


def log_imports(fd: int, is_spawned: bool = True) -> None:
    """Call this before the standard code prepares the child."""
    os.set_inheritable(fd, False)
    child = _FirstChild(ImportLog(fd).read())
    standard, standard_main = spawn.prepare, spawn._main

    def prepare(data: dict[str, Any]) -> None:
        PREPARATION.apply({"prepare": standard})
        try:
            child.prepare(data, child.log.target_modules)
        finally:
            with contextlib.suppress(OSError):
                child.fall_back("")

    def main(*args: Any) -> int:
        PREPARATION.apply({"_main": standard_main})
        status: int = standard_main(*args)
        # A loader waits for its slowest worker, so this one exits as the others do.
        if child.fast_exit and child.has_warm_siblings():
            child.fast_exit.plan(status)
        elif child.fast_exit:
            child.fast_exit.modules = {}
        return status

    PREPARATION.apply({"prepare": prepare, **({"_main": main} if is_spawned else {})})
