"""Watching the program's own code between its imports.

That code may define things, read files and change the `settings`. On anything else the child falls
back to a real spawn. Another process could notice it, and then the child could not start again; or
a library could while it is imported, and then the template's copy is not what the child would get.

Effects are caught before they happen, as a call of a C function or an audit event that is not known
to be harmless. Assignments are found afterwards, by a `Snapshot`.
"""

import functools
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable
from multiprocessing import spawn
from types import FrameType, ModuleType
from typing import Any

from .. import _native
from .._patch.registry import IMPORTS
from . import libraries

MAIN_KEYS = ("init_main_from_name", "init_main_from_path")
# Calls and returns between two imports. More is real work, which siblings must not wait for.
_MOST_EVENTS = 400_000

# C modules whose functions change only their arguments, or raise an audit event.
_PURE = frozenset(
    """builtins sys time math marshal itertools collections re functools operator datetime decimal
    typing types array binascii unicodedata zlib _abc _codecs _collections _contextvars _datetime
    _functools _imp _json _operator _sre _stat _string _struct _thread _typing _warnings _weakref
    _bisect _heapq _hashlib""".split()  # noqa: SIM905
)
_IMPURE = frozenset(
    """print input breakpoint sleep tzset register register_error setrecursionlimit stack_size
    setswitchinterval setdlopenflags set_int_max_str_digits getprofile setprofile
    _setprofileallthreads""".split()  # noqa: SIM905
)
_QUERIES = frozenset(
    """fspath stat lstat fstat access listdir scandir readlink getcwd getcwdb getpid getppid getuid
    geteuid getgid getegid uname cpu_count sched_getaffinity sysconf confstr isatty urandom putenv
    unsetenv is_dir is_file is_symlink get_terminal_size __enter__ __exit__ _path_normpath
    _path_splitroot_ex""".split()  # noqa: SIM905
)
_READS = frozenset(
    """open open_code text_encoding read readall readinto readline readlines peek seek tell close
    fileno isatty readable writable seekable __enter__ __exit__""".split()  # noqa: SIM905
)
_CONSTRUCTORS = ("array", "asarray", "arange", "empty", "zeros", "reshape", "astype")
_HARMLESS_EVENTS = (
    *("exec", "compile", "marshal.", "builtins.id", "sys._getframe", "object.", "code.__new__"),
    *("function.__new__", "array.__new__", "os.listdir", "os.scandir", "os.walk", "os.putenv"),
    *("os.unsetenv", "glob.", "pathlib.Path.glob", "pathlib.Path.rglob"),
)

# A metaclass may have an attribute of this name.
_base_of = vars(type)["__base__"].__get__


def _is_harmless_call(function: Any) -> bool:
    name, owner = function.__name__, function.__self__
    if isinstance(owner, ModuleType):
        home = owner.__name__
    else:
        classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        home = next((cls.__module__ for cls in classes if name in vars(cls)), "")
        if owner is None:
            home = function.__module__ or ("builtins" if name == "maketrans" else "")
    if home.startswith("numpy"):
        return name in _CONSTRUCTORS
    if home in ("_io", "io"):
        if isinstance(owner, io.StringIO | io.BytesIO):
            return True
        is_shared = any(owner is it or owner is getattr(it, "buffer", it) for it in _streams())
        return name in (("isatty", "fileno") if is_shared else _READS)
    return name in _QUERIES if home == "posix" else home in _PURE and name not in _IMPURE


def _streams() -> tuple[Any, ...]:
    return sys.__stdin__, sys.__stdout__, sys.__stderr__


def _is_harmless_event(event: str, args: Any) -> bool:
    if event == "open":
        path, _, flags = args
        is_read = not flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) and not isinstance(path, int)
        return is_read and (os.path.isfile(path) or not os.path.exists(path))
    return event.startswith(_HARMLESS_EVENTS)


def _is_importlibs(frame: FrameType) -> bool:
    """It writes cached bytecode, which may as well happen twice."""
    return frame.f_code.co_filename.startswith("<frozen importlib")


class Snapshot:
    """The attributes of modules and classes, and other state that imports are known to read."""

    def __init__(self, names: list[str], dicts: list[dict[str, Any]]) -> None:
        self._names, self._dicts = names, dicts
        self._digests, self._rest = _native.digests(dicts), self._other_state()
        self._places_by_name: dict[str, list[int]] = {}

    @staticmethod
    def _other_state() -> dict[str, object]:
        return {
            "the import hooks": [*map(id, sys.meta_path), *map(id, sys.path_hooks)],
            "the warning hooks": id(sys.modules["warnings"].filters),
            "logging": _logging_state(),
        }

    def _places(self, name: str) -> list[int]:
        """They are kept, since a loop may ask a module for a lazy attribute again and again."""
        if name not in self._places_by_name:
            self._places_by_name[name] = [at for at, it in enumerate(self._names) if it == name]
        return self._places_by_name[name]

    def is_intact(self, name: str) -> bool:
        places = self._places(name)
        now = _native.digests([self._dicts[at] for at in places])
        return now == [self._digests[at] for at in places]

    def accept(self, name: str) -> None:
        """The module of this name, and its classes, may be as they are now."""
        for at in self._places(name):
            (self._digests[at],) = _native.digests([self._dicts[at]])

    def change(self) -> str | None:
        """What is no longer as it was."""
        if (digests := _native.digests(self._dicts)) != self._digests:
            pairs = zip(self._names, digests, self._digests, strict=True)
            return next(f"the module {name}" for name, new, old in pairs if new != old)
        return next((k for k, now in self._other_state().items() if now != self._rest[k]), None)


def _logging_state() -> object:
    """Libraries look at the root logger, and set up their own."""
    loggers: Any = (logging.root, *logging.root.manager.loggerDict.values())
    return logging.root.manager.disable, [
        (it.name, it.level, it.propagate, it.disabled, *it.handlers, *it.filters)
        for it in loggers
        if isinstance(it, logging.Logger)
        and (it.level or it.handlers or it.filters or it.disabled or not it.propagate)
        and (it is logging.root or libraries.is_vetted(it.name))
    ]


def attributes_of(names: Iterable[str]) -> tuple[list[str], list[dict[str, Any]]]:
    """The dicts of these modules and of their classes, each with its module's name."""
    # A module of another class may be lazy, and fill its globals in use.
    plain = {
        name: vars(sys.modules[name])
        for name in names
        if type(sys.modules.get(name)) is ModuleType and name not in ("__main__", "__mp_main__")
    }
    homes, dicts = [*plain], [*plain.values()]
    classes: list[Any] = [object]
    for cls in classes:
        subclasses: list[Any] = type.__subclasses__(cls)
        classes += [it for it in subclasses if _base_of(it) is cls]
    for attributes in gc.get_referents(*map(vars(type)["__dict__"].__get__, classes)):
        if type(home := attributes.get("__module__")) is str and home in plain:
            homes.append(home)
            dicts.append(attributes)
    return homes, dicts


def hide_frames(function: Any) -> Any:
    """Pass it off as importlib's, so that a warning in an import is charged to the importer."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


class Watch:
    """Runs the program's main module, and then imports the modules of the child's target."""

    snapshot: Snapshot

    def __init__(self) -> None:
        self._lazy_lookups: set[FrameType] = set()
        self.is_on, self.is_over, self.is_in_main = False, False, True
        self._events = 0
        self._standard_import: Any = IMPORTS.original("_find_and_load")

    def reach(self, name: str, really_import: Callable[[], Any]) -> Any:
        """The program imports a module that is not loaded. Call `really_import` to watch that."""
        raise NotImplementedError

    def fall_back(self, reason: str) -> None:
        """No import from here on can come from a template."""
        raise NotImplementedError

    def begin(self) -> None:
        """The program's code is about to run."""

    def prepare(self, data: dict[str, Any], target_modules: list[str]) -> None:
        spawn.prepare({key: value for key, value in data.items() if key not in MAIN_KEYS})
        self._hook = self._import_hook()
        _native.set_audit_hook(self._audit)
        try:
            self.begin()
            self.resume()
            spawn.prepare({key: data[key] for key in MAIN_KEYS if key in data})
            self.is_in_main = False
            # Unpickling would import them first, but it also has effects.
            for name in target_modules:
                importlib.import_module(name)
        finally:
            self.pause()
            _native.set_audit_hook(None)

    def resume(self) -> None:
        if not self.is_over:
            IMPORTS.apply({"_find_and_load": self._hook})
            sys.setprofile(self._profile)
            self.is_on = True

    def pause(self) -> None:
        if self.is_on:
            self.is_on = False
            sys.setprofile(None)
            IMPORTS.apply({"_find_and_load": self._standard_import})

    def _import_hook(self) -> Any:
        @hide_frames
        def watched(name: str, import_: Any) -> Any:
            self.resume()
            try:
                return self._standard_import(name, import_)
            finally:
                self.pause()

        @hide_frames
        def find_and_load(name: str, import_: Any) -> Any:
            if name in sys.modules or not self.is_on:
                return self._standard_import(name, import_)
            self.pause()
            self._events = 0
            try:
                return self.reach(name, functools.partial(watched, name, import_))
            finally:
                self.resume()

        return find_and_load

    @hide_frames
    def import_unwatched(self, name: str) -> Any:
        return self._standard_import(name, importlib._bootstrap._gcd_import)  # type: ignore[attr-defined]

    def _stop(self, reason: str, frame: FrameType | None) -> None:
        self.pause()
        while frame and libraries.is_installed(frame.f_code.co_filename) and frame.f_back:
            if frame.f_code.co_name == "<module>":
                break
            frame = frame.f_back
        where = frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self.fall_back(f"{where} {reason}")

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if not self.is_on:
            return
        self._events += 1
        if self._events > _MOST_EVENTS:
            self._stop("computes at length", frame)
        elif event in ("call", "return") and frame.f_code.co_qualname == "__getattr__":
            self._follow_lazy_lookup(frame, event == "call")
        elif event == "c_call" and not _is_importlibs(frame):
            # What the check itself does is not the program's doing.
            self.is_on = False
            is_harmless = _is_harmless_call(function)
            self.is_on = True
            if not is_harmless:
                self._stop(f"calls {function.__name__}", frame)

    def _follow_lazy_lookup(self, frame: FrameType, has_begun: bool) -> None:
        """A module may keep what its `__getattr__` finds. That is no change of the program's."""
        name = frame.f_globals.get("__name__", "")
        if has_begun and self.snapshot.is_intact(name):
            self._lazy_lookups.add(frame)
        elif frame in self._lazy_lookups:
            self._lazy_lookups.remove(frame)
            self.snapshot.accept(name)

    def _audit(self, event: str, args: Any) -> None:
        if not self.is_on or event.startswith(_HARMLESS_EVENTS):
            return
        frame = sys._getframe(1)
        if event == "import":
            if args[1] is not None:
                self._stop(f"loads {args[0]}, an extension that is not vetted", frame)
        elif not _is_importlibs(frame) and not _is_harmless_event(event, args):
            self._stop(f"uses {event}", frame)
