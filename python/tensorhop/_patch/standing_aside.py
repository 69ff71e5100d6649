"""When a program that was not written for tensorhop gets the standard library's own objects."""

import os
import resource

from .. import _native


def has_proc() -> bool:
    """A process needs it to make or join a heap, unless it is forked. After `chroot` it is gone."""
    return os.path.exists("/proc/self/fd")


def heap_serves() -> bool:
    """False under a `ulimit -f` that would shrink the heap, which is one file, and without /proc.

    A heap that exists has its size already, so a later change does not matter.
    """
    if _native.has_heap():
        return True
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # The file has room for twice the budget, and for its tables.
    return has_proc() and (limit == resource.RLIM_INFINITY or limit >= 4 * _native.budget())
