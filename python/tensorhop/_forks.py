"""Fork handlers that a program pays for only once it uses what they look after.

After a fork, each page that a handler touches is copied. One in Python touches about ten, and a
child that does nothing copies only some hundreds in all.
"""

import functools
import os
from collections.abc import Callable


def in_children(handler: Callable[[], object]) -> Callable[[], None]:
    """Call the result before the state exists. Each later child then runs `handler`."""
    return functools.cache(functools.partial(os.register_at_fork, after_in_child=handler))
