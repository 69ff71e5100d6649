"""A template's imports: following the import log, checking each step, and hiding the modules."""

import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from multiprocessing import process, spawn
from types import ModuleType
from typing import Any, NamedTuple

from .. import _imports, _native, _proc
from .._waiting import attempts
from . import libraries, settings
from .draws import Draws
from .first_child import is_shadowed, loaded_since
from .import_log import ImportLog, Step
from .watch import attributes_of

_POLL_SECONDS = 0.002
# What every child imports as it is unpickled, and what it needs for tensors if it has that library.
_OURS = {
    "tensorhop.multiprocessing": "multiprocessing",
    "tensorhop._start.datasets": "torch",
    "tensorhop._torch.adapter": "torch",
    "tensorhop._frameworks.numpy": "numpy",
    "tensorhop._frameworks.buffer": "numpy",
}


class Refused(BaseException):
    """A step that no template may take. No library's `except Exception` can swallow it."""


class Taken(NamedTuple):
    """A step, as a child is handed it."""

    number: int
    name: str
    before: Any
    # None if the settings are as before.
    after: Any
    filters: list[Any]
    modules: dict[str, Any]
    # The attributes that older packages got for these modules.
    attributes: list[tuple[dict[str, Any], str, Any]]
    # The top-level names that it looked for, whether it found them or not.
    sought: frozenset[str]


class _Spy:
    """A finder that finds nothing, and sees to it that none of the program's code is run."""

    def __init__(self) -> None:
        self.sought: set[str] = set()
        self.foreign: list[str] = []
        self.problem: str | None = None

    def find_spec(self, name: str, path: Any, _target: Any = None) -> None:
        if name in self.foreign:
            self.problem = f"it needs {name}, which is not vetted and which the program imported"
        elif path is None and name not in self.sought:
            self.sought.add(name)
            if is_shadowed(name):
                self.problem = f"it looks for {name}, which is not an installed package"
        if self.problem:
            raise Refused(self.problem)


def _descriptors() -> set[str]:
    return {fd for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


def listing(folder: str, names: frozenset[str]) -> object:
    """What decides which of these modules are found in an entry of `sys.path`."""
    try:
        if libraries.is_installed(folder) or not os.path.isdir(folder or "."):
            return os.stat(folder).st_mtime_ns
        return {it for it in os.listdir(folder or ".") if libraries.top_level(it) in names}
    except OSError:
        return None


class Preloaded:
    def __init__(self, log: ImportLog) -> None:
        self.log, self.draws = log, Draws()
        self.steps: list[Taken] = []
        # What the imports printed, which each child prints in its turn.
        self.output: list[tuple[int, bytes]] = []
        self.ours: dict[str, Any] = {}
        self.index = 0

    def import_all(self) -> None:
        """Take every step, or raise `Refused` for the one at `index`."""
        spawn.prepare(self.log.preparation)
        process.current_process()._inheriting = True  # type: ignore[attr-defined]
        self._first_modules = set(sys.modules)
        self._fds, first = _descriptors(), settings.current()
        filters = list(warnings.filters)
        with libraries.without_collections(), self.draws.noticed(), self._output_kept():
            while self._wait_for("steps"):
                self._take(self.log.steps[self.index])
                self.index += 1
            self._import_ours()
        # The program's code can reach no others before it has them all.
        unseen = {*self.ours, *(self.steps[-1].modules if self.steps else ())}
        self.names, self.dicts = attributes_of(name for name in sys.modules if name not in unseen)
        self.modules = dict(sys.modules)
        self.sought = frozenset().union(*(step.sought for step in self.steps))
        folders = {folder for step in self.steps for folder in step.before[2]}
        self.listings = {folder: listing(folder, self.sought) for folder in folders}
        for folder in folders:
            if not libraries.is_installed(folder):
                sys.path_importer_cache.pop(folder, None)
        self._hide()
        settings.apply(first, filters)

    def _wait_for(self, records: str) -> bool:
        """Whether the log has the step at `index`, or its result."""
        while self.index >= len(getattr(self.log.read(), records)) and not self.log.is_over:
            time.sleep(_POLL_SECONDS)
            if self.log.first_pid and _proc.stat(self.log.first_pid)[0] in b"ZX":
                self.log.write("end", "the first child ended while it imported")
        return self.index < self.log.length

    def _take(self, step: Step) -> None:
        before, spy = dict(sys.modules), _Spy()
        spy.foreign = step.foreign
        try:
            settings.apply(step.settings, settings.filters_of(step.settings))
            sys.meta_path.insert(0, spy)
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(step.name)
            sys.meta_path.remove(spy)
        except Exception as error:  # noqa: BLE001 - a real child will raise it, if it is real
            raise Refused(f"it raised {error!r}") from None
        modules = loaded_since(before)
        after = settings.current()
        if before.keys() - sys.modules.keys() or modules.keys() & self._first_modules:
            raise Refused("it removes or replaces a module")
        if problem := spy.problem or self._problem(modules):
            raise Refused(problem)
        if not self._wait_for("results"):
            raise Refused("the first child did not finish it")
        result = self.log.results[self.index]
        if (result and result[:2]) != ((after, sorted(modules)) if modules else None):
            odd = sorted(modules.keys() ^ set(result[1] if result else ()))
            raise Refused(
                f"a real child got other {f'modules, such as {odd[0]}' if odd else 'settings'}"
            )
        if modules:
            if any(a and a == b for a, b in zip(result[2], libraries.seeds(), strict=True)):
                raise Refused("it seeds a generator")
            changed = after if after != step.settings else None
            fields = (
                list(warnings.filters),
                modules,
                _attributes(modules),
                frozenset(spy.sought - before.keys()),
            )
            self.steps.append(Taken(self.index, step.name, step.settings, changed, *fields))

    def _import_ours(self) -> None:
        before = set(sys.modules)
        # The drop-in adapts to PyTorch, which a child may yet import for itself.
        is_too_early = self.log.reason and "torch" not in before
        for name, needed in () if is_too_early else _OURS.items():
            if needed in before:
                with contextlib.suppress(Exception):
                    _imports.import_safely(name)
        self.ours = {name: it for name, it in sys.modules.items() if name not in before}
        self.index = 0
        if problem := self._problem(self.ours):
            raise Refused(problem)

    def _problem(self, modules: dict[str, Any]) -> str | None:
        if _native.cuda_is_initialised():
            return "it initialises CUDA"
        if _descriptors() != self._fds:
            gc.collect()
            if _descriptors() != self._fds:
                return "it leaves a file open"
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return "it leaves a process"
        if threading.active_count() > 1 or _has_threads():
            return "it leaves a thread"
        return self.draws.problem(modules)

    @contextlib.contextmanager
    def _output_kept(self) -> Iterator[None]:
        """The streams stay what they are, since a library may ask whether they are terminals."""

        def keep(fd: int, data: bytes) -> int:
            self.output.append((fd, bytes(data)))
            return len(data)

        streams: Any = (sys.__stdout__, sys.__stderr__)
        files = [getattr(stream.buffer, "raw", stream.buffer) for stream in streams]
        for file in files:
            file.write = functools.partial(keep, file.fileno())
        yield
        for stream, file in zip(streams, files, strict=True):
            stream.flush()
            del file.write

    def _hide(self) -> None:
        for name in (*self.ours, *(name for step in self.steps for name in step.modules)):
            sys.modules.pop(name, None)
        for step in self.steps:
            for names, name, _ in step.attributes:
                names.pop(name, None)


def _has_threads() -> bool:
    """Whether any is left that its library does not stop before a fork."""

    def others() -> bool:
        names = _proc.thread_names()
        names.pop(threading.get_native_id(), None)
        return any(name not in libraries.HARMLESS_THREADS for name in names.values())

    if not others():
        return False
    _native.rehearse_fork()
    # The kernel lists a thread for a moment after it has been joined.
    return all(others() for _ in attempts(0.1, _POLL_SECONDS))


def _attributes(modules: dict[str, Any]) -> list[tuple[dict[str, Any], str, Any]]:
    found = []
    for name, module in modules.items():
        package, _, attribute = name.rpartition(".")
        owner = None if package in modules else sys.modules.get(package)
        if isinstance(owner, ModuleType) and vars(owner).get(attribute) is module:
            found.append((vars(owner), attribute, module))
    return found
