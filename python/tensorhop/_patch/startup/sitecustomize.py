"""Python imports this as it starts, because `run` or `install` put its folder in `PYTHONPATH`.

It turns tensorhop on if this Python has it, and then steps aside for the `sitecustomize` that it
hides, if there is one. Any Python may come here, however old.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]


def _turn_on():  # type: ignore[no-untyped-def]
    try:
        return sys.version_info >= (3, 11) and __import__("_tensorhop_startup")
    except ImportError:
        return False


try:
    # Only the command itself is told. Other Pythons that a job starts may have their own business.
    if not _turn_on() and os.environ.get("TENSORHOP_COMMAND_PID") == str(os.getpid()):  # type: ignore[no-untyped-call]
        sys.stderr.write(
            "tensorhop run: " + sys.executable + " has no tensorhop, so it runs without. "
            "Install tensorhop in that Python's environment.\n"
        )
finally:
    # If there is no other, `site` takes the error to mean what it says, and goes on.
    _this = sys.modules.pop("sitecustomize")
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
