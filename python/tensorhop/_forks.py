"""Fork handlers that a program pays for only once it uses what they look after.

After a fork, each page that a handler touches is copied. One in Python touches about ten, and a
child that does nothing copies only some hundreds in all.
"""

import functools
import os
import time
from collections.abc import Callable


def in_children(handler: Callable[[], object]) -> Callable[[], None]:
    """Call the result before the state exists. Each later child then runs `handler`."""
    return functools.cache(functools.partial(os.register_at_fork, after_in_child=handler))


def stay_in(pid: int) -> None:
    """For a thread that has waited. Under gevent it is a greenlet, which outlives a fork, and its
    copy must not do the parent's work again. So this never returns in another process."""
    while os.getpid() != pid:
        time.sleep(3600)
