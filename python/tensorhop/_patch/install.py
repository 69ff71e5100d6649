"""Making `multiprocessing` hand out tensorhop's objects, in this process and its descendants.

Nothing of `multiprocessing` is imported before the program itself would have. The moment matters:
`multiprocessing.util` registers an exit handler that joins the children, and its place among the
program's own handlers decides whether their clean-up comes before that or after. So this module
only plants stubs, and the first call of one loads `standard_classes.py`.
"""

import functools
import gc
import operator
import os
import sys
from typing import Any

from .. import _imports, _journal
from .._torch import patches
from .registry import CONTEXTS, LOKY_RESULTS, OWN_MODULES, PIPES, POOLS, PROCESSES, Patch

# Python imports the `sitecustomize` in there as it starts.
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Have `multiprocessing`, `torch.multiprocessing` and `concurrent.futures` use tensorhop.

    From now on they hand out its queues, pipes, pools and locks, to this program and to every
    library in it. That also holds in the Python processes that it starts, for which this sets
    `TENSORHOP=1` and adds a folder to `PYTHONPATH`. It cannot be undone, and a second call does
    nothing more.
    """
    pass_to_children()
    _imports.when_imported("multiprocessing", install_in)
    patches.apply_when_imported()


def pass_to_children() -> None:
    """In both of the ways that `_tensorhop_startup.py` describes."""
    os.environ["TENSORHOP"] = "1"
    paths = os.environ.get("PYTHONPATH")
    if _STARTUP not in (paths or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = f"{_STARTUP}{os.pathsep}{paths}" if paths else _STARTUP


def install_in(module: Any) -> None:
    """For `multiprocessing` or `torch`, once it has been imported."""
    if module.__name__ == "torch":
        patches.apply_when_imported()
    else:
        _plant_everywhere(module)


@functools.cache
def _plant_everywhere(multiprocessing: Any) -> None:
    if _journal.is_on:
        _imports.load("_report.recording").start()
    _plant_in_contexts(multiprocessing)
    _imports.when_imported("multiprocessing.connection", _plant_in_connection)
    _imports.when_imported("multiprocessing.pool", _plant_in_pool)
    _imports.when_imported("joblib", _plant_in_joblib)
    _imports.when_imported(OWN_MODULES.module, _uncover_before_main)


def _uncover_before_main(_spawn: object) -> None:
    def uncovering(import_main: Any) -> Any:
        return lambda where: (_imports.uncover_own_modules(), import_main(where))[1]

    OWN_MODULES.wrap(dict.fromkeys(OWN_MODULES.changes, uncovering))


class _Installer:
    """Installs tensorhop in a child that ignores `PYTHONPATH`, or has been given another."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


@functools.cache
def _standard_classes() -> Any:
    """None if it can no longer be imported, as after `chroot` or `setuid`."""
    try:
        module: Any = _imports.load("_patch.standard_classes")
    except (ImportError, OSError):
        return None
    module.CHILDREN_CONFIG["tensorhop_installer"] = _Installer()
    return module


def _plant(patch: Patch, targets: dict[str, str]) -> None:
    """Replace functions by stubs, each of which calls what has a path in `standard_classes`."""

    def stub_for(path: str, standard: Any) -> Any:
        find, load, is_finalizing = operator.attrgetter(path), _standard_classes, sys.is_finalizing

        def stub(*args: Any, **kwargs: Any) -> Any:
            # A destructor can call it when nothing can be imported any more.
            module = None if is_finalizing() and not load.cache_info().currsize else load()
            return (find(module) if module else standard)(*args, **kwargs)

        return stub

    patch.wrap({path: functools.partial(stub_for, ours) for path, ours in targets.items()})


def _plant_in_contexts(multiprocessing: Any) -> None:
    _plant(PROCESSES, {"BaseProcess.start": "start"})
    if not CONTEXTS.fits():
        return
    names = {path: path.partition(".")[2] for path in CONTEXTS.changes}
    default = multiprocessing.context._default_context
    before = {name: getattr(multiprocessing, name) for name in names.values()}
    _plant(CONTEXTS, {path: f"BaseContext.{name}" for path, name in names.items()})
    # One that the program has replaced itself stays.
    bound = {name: old for name, old in before.items() if getattr(old, "__self__", None) is default}
    _rebind([(old, getattr(default, name)) for name, old in bound.items()])


def _plant_in_connection(connection: Any) -> None:
    methods = filter(PIPES.is_standard, ("Connection.send", "Connection.recv"))
    _plant(PIPES, {"wait": "connection.wait", **{path: f"connection.{path}" for path in methods}})
    if PIPES.is_applied:
        _rebind([(PIPES.original("wait"), connection.wait)])


def _plant_in_pool(_pool: Any) -> None:
    if POOLS.is_standard("Pool._setup_queues") and not POOLS.is_applied:
        _plant(POOLS, {"Pool._setup_queues": "setup_queues"})


def _plant_in_joblib(_joblib: Any) -> None:
    if all(map(LOKY_RESULTS.is_standard, LOKY_RESULTS.changes)):
        _plant(LOKY_RESULTS, dict.fromkeys(LOKY_RESULTS.changes, "_joblib.put"))


def _rebind(pairs: list[tuple[object, object]]) -> None:
    """In every module, replace the globals that are the first of a pair by the second.

    That reaches the names which `from multiprocessing import Pool` has bound already.
    """
    new_for = {id(old): new for old, new in pairs}
    for names in gc.get_referrers(*(old for old, _ in pairs)):
        is_globals = type(names) is dict and "__builtins__" in names
        if is_globals and not str(names.get("__package__")).startswith("tensorhop."):
            found = {key: value for key, value in names.copy().items() if id(value) in new_for}
            names.update({key: new_for[id(value)] for key, value in found.items()})
