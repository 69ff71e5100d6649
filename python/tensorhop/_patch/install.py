"""Making `multiprocessing` hand out tensorhop's objects, in this process and its descendants.

Nothing of `multiprocessing` is imported before the program itself would have. The moment matters:
`multiprocessing.util` registers an exit handler that joins the children, and its place among the
program's own handlers decides whether their clean-up comes before that or after. So this module
only plants stubs, and the first call of one loads `multiprocessing/_installed.py`.
"""

import functools
import os
import sys
from typing import Any

from .. import _imports
from .._torch import patches
from .registry import is_standard, original, rebind, replace

# Python imports the `sitecustomize` in there as it starts.
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_FACTORIES = (
    *("Queue", "JoinableQueue", "SimpleQueue", "Pipe", "Pool", "Event", "Lock", "RLock", "Barrier"),
    *("Semaphore", "BoundedSemaphore", "Condition", "Value", "Array", "RawValue", "RawArray"),
)
_is_installed = False


def install() -> None:
    """Have `multiprocessing`, `torch.multiprocessing` and `concurrent.futures` use tensorhop.

    From now on they hand out its queues, pipes, pools and locks, to this program and to every
    library in it. That also holds in the Python processes that it starts, for which this adds a
    folder to `PYTHONPATH`. It cannot be undone, and a second call does nothing more.
    """
    pass_to_children()
    install_here()


def is_installed() -> bool:
    return _is_installed


def pass_to_children() -> None:
    paths = os.environ.get("PYTHONPATH")
    if _STARTUP not in (paths or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = f"{_STARTUP}{os.pathsep}{paths}" if paths else _STARTUP


def install_here() -> None:
    global _is_installed
    if not _is_installed:
        _is_installed = True
        _imports.when_imported("multiprocessing", _plant_in_contexts)
        _imports.when_imported("multiprocessing.connection", _plant_in_connection)
        patches.apply_when_imported()


@functools.cache
def _installed() -> Any:
    return _imports.load("multiprocessing._installed")


def _plant(owner: Any, name: str, group: str) -> None:
    """Replace a function by a stub that calls the one of that name in `_installed.<group>`."""

    standard, load, is_finalizing = original(owner, name), _installed, sys.is_finalizing

    @functools.wraps(standard)
    def stub(*args: Any, **kwargs: Any) -> Any:
        # A destructor can call it when nothing can be imported any more.
        if is_finalizing() and not load.cache_info().currsize:
            return standard(*args, **kwargs)
        return getattr(getattr(load(), group), name)(*args, **kwargs)

    replace(owner, name, stub)


def _plant_in_contexts(multiprocessing: Any) -> None:
    context = multiprocessing.context
    before = [getattr(multiprocessing, name) for name in _FACTORIES]
    # Not in their base class: a context of another library may have its own way to start a child.
    for cls in {
        type(ctx) for ctx in (context._default_context, *context._concrete_contexts.values())
    }:
        for name in _FACTORIES:
            _plant(cls, name, "BaseContext")
    after = [getattr(context._default_context, name) for name in _FACTORIES]
    # One that the program has replaced itself stays.
    pairs = zip(before, after, strict=True)
    rebind(
        [pair for pair in pairs if getattr(pair[0], "__self__", None) is context._default_context]
    )
    _plant(multiprocessing.process.BaseProcess, "start", "Process")


def _plant_in_connection(connection: Any) -> None:
    for name in ("send", "recv"):
        if is_standard(connection.Connection, name):
            _plant(connection.Connection, name, "Connection")
    before = connection.wait
    _plant(connection, "wait", "connection")
    rebind([(before, connection.wait)])
