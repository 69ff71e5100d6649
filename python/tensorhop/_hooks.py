"""What the native module calls back into. Modules that are slow to import load on first use."""

import atexit
import functools
import os
import sys
import warnings
from typing import Any

from . import _frameworks, _imports, _native
from ._channels.base import prepare_to_send
from ._channels.frozen import of_segments
from ._patch import fork_warning

channel_was_made, frozen = prepare_to_send, of_segments


@functools.lru_cache(4096)
def reader(cls: type) -> Any:
    """How to read objects of exactly this type, or None if pickle has to."""
    adapter = _frameworks.for_type(cls)
    return adapter and adapter.reader(cls)


def builder(framework: int) -> Any:
    """How to build a framework's tensors."""
    # From now on there may be shared tensors, which PyTorch's own pickling would move away.
    _imports.loaded("_pickle.tickets").install()
    _imports.loaded("_patch.captures")
    _imports.loaded("_activity").start()
    return _frameworks.for_number(framework).builder


def usual_entries(subject: object) -> Any:
    # Python sets this as it turns to the modules, after the finalizers of the first garbage.
    if sys.meta_path is None:
        return []  # The modules that would tell are gone, and so are those that a pickle names.
    return _imports.loaded("_patch.own_pickling").usual_entries(subject)


def dumps(obj: object, policy: _native.SendPolicy) -> Any:
    return _imports.loaded("_pickle.pickler").dumps(obj, policy)


def loads(data: bytes, tensors: list[Any]) -> Any:
    return _imports.loaded("_pickle.pickler").loads(data, tensors)


def remote_error(account: dict[str, Any]) -> Any:
    return _imports.loaded("_channels.service.errors").rebuild(account)


def dumps_from_device(obj: object, policy: _native.SendPolicy) -> Any:
    return _imports.loaded("_pickle.pickler").dumps(obj, policy, from_device=True)


def log(text: str) -> None:
    # Not sooner: importing it registers an exit handler, whose place among the others matters.
    _imports.import_safely("logging").getLogger("tensorhop").error("%s", text)


def lock_has_passed_on() -> None:
    """Warn at the program's own line, however many wrappers lie between that and the lock."""
    frame, level = sys._getframe(1), 2
    # The properties of a shared value are compiled with no module's name.
    wrappers = ("multiprocessing", "tensorhop", "")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in wrappers:
        frame, level = frame.f_back, level + 1
    warnings.warn(
        "the process that held this lock was killed, so the lock has passed on: what it guards may "
        "be half changed",
        RuntimeWarning,
        stacklevel=level,
    )


@functools.cache
def before_cuda_send() -> None:
    """See to it that what this process sends does not depend on it after a clean exit."""
    util = _imports.import_safely("multiprocessing.util")
    # A child of multiprocessing skips atexit. A negative priority runs after its own children.
    util.Finalize(None, _native.finish_cuda, exitpriority=-100)
    util.register_after_fork(_native, _register_again)
    atexit.register(_native.finish_cuda)


def _register_again(_module: object) -> None:
    """A starting process drops its finalizers, those from importing `__main__` included."""
    if before_cuda_send.cache_info().currsize:
        before_cuda_send.__wrapped__()


# Asking for the reports logs those that are waiting.
os.register_at_fork(after_in_child=before_cuda_send.cache_clear, after_in_parent=_native.reports)
atexit.register(_native.reports)
atexit.register(_native.forget_usual_entries)
fork_warning.register()
