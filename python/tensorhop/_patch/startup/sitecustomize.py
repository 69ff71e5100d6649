"""Python imports this as it starts, because `tensorhop.install()` put its folder in `PYTHONPATH`.

It installs tensorhop if this interpreter has the very same copy, and then steps aside for the
`sitecustomize` that it hides, if there is one. Any other Python gets only the latter.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]

try:
    if sys.version_info >= (3, 11):  # noqa: UP036
        import importlib.util

        _found = importlib.util.find_spec("tensorhop")
        _package = _found and _found.origin and os.path.dirname(os.path.realpath(_found.origin))
        if _package == os.path.realpath(os.path.dirname(os.path.dirname(_folder))):
            importlib.import_module("tensorhop._patch.install").install_here()
finally:
    # If there is no other, `site` takes the error to mean what it says, and goes on.
    _this = sys.modules.pop("sitecustomize")
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
