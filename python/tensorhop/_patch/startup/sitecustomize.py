"""Python imports this as it starts, because `tensorhop.install()` put its folder in `PYTHONPATH`.

If this interpreter has the very same copy of tensorhop, that will be installed when the program
imports `multiprocessing` or `torch`. This then steps aside for the `sitecustomize` that it hides,
if there is one. Any other Python gets only the latter.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]
_package = os.path.dirname(os.path.dirname(_folder))


def _has_this_copy() -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, (finder.find_spec("tensorhop", None) for finder in finders)), None)
    origin = found and found.origin
    return bool(origin and os.path.dirname(os.path.realpath(origin)) == os.path.realpath(_package))


def _wait_for_imports() -> None:
    # Only this one module, since importing the package would take every Python 20 ms.
    name, path = "tensorhop._imports", os.path.join(_package, "_imports.py")
    machinery = sys.modules["_frozen_importlib_external"]
    spec = machinery.spec_from_file_location(name, path)
    imports = sys.modules["_frozen_importlib"].module_from_spec(spec)
    if sys.modules.setdefault(name, imports) is imports:
        spec.loader.exec_module(imports)
    imports = sys.modules[name]

    def install(module: object) -> None:
        try:
            installer = imports.load("_patch.install")
        except Exception:  # noqa: BLE001 - as in a subinterpreter. The program runs without it.
            return
        installer.install_in(module)

    imports.when_imported("multiprocessing", install)
    imports.when_imported("torch", install)


try:
    if sys.version_info >= (3, 11) and _has_this_copy():
        _wait_for_imports()
finally:
    # If there is no other, `site` takes the error to mean what it says, and goes on.
    _this = sys.modules.pop("sitecustomize")
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
