"""When a program that was not written for tensorhop gets the standard library's own objects."""

import resource

from .. import _native


def heap_serves() -> bool:
    """False under a `ulimit -f` that would shrink the heap, which is one file, or rule it out.

    A heap that exists has its size already, so a later limit does not matter.
    """
    if _native.has_heap():
        return True
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # The file has room for twice the budget, and for its tables.
    return limit == resource.RLIM_INFINITY or limit >= 4 * _native.budget()
