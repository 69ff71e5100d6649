"""As Python starts: has tensorhop installed once `multiprocessing` or `torch` is imported.

There are two ways here. With `TENSORHOP=1`, `tensorhop_startup.pth` imports this; its name sorts
after the `tensorhop.pth` that leads to an editable install. `pip install --target` leaves `.pth`
files unread, so `run` and `install` also put a `sitecustomize` on `PYTHONPATH`, which imports it.

This lies outside the package, since importing that would take every Python 20 ms.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "tensorhop")


def _is_wanted() -> bool:
    # Unset, only `PYTHONPATH` can have led here, past a launcher that dropped the variable.
    value = os.environ.get("TENSORHOP", "1")
    if value not in ("1", "0", "") and sys.stderr:
        print(f"TENSORHOP is {value!r}, so tensorhop is off: set it to 1 or 0", file=sys.stderr)
    return value == "1"


def _would_import_this_copy() -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found = next(filter(None, (finder.find_spec("tensorhop", None) for finder in finders)), None)
    origin = found and found.origin
    return bool(origin and os.path.dirname(os.path.realpath(origin)) == os.path.realpath(_PACKAGE))


def _load_alone(module: str) -> "Any":
    """A module of the package, without the package."""
    name, path = f"tensorhop.{module}", os.path.join(_PACKAGE, f"{module}.py")
    if name not in sys.modules:
        spec = sys.modules["_frozen_importlib_external"].spec_from_file_location(name, path)
        sys.modules[name] = sys.modules["_frozen_importlib"].module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _wait_for_imports() -> None:
    imports = _load_alone("_imports")

    def install(module: object) -> None:
        try:
            installer = imports.load("_patch.install")
        except Exception:  # noqa: BLE001 - as in a subinterpreter. The program runs without it.
            return
        installer.install_in(module)

    imports.when_imported("multiprocessing", install)
    imports.when_imported("torch", install)


IS_ON = _is_wanted() and _would_import_this_copy()
if IS_ON:
    _wait_for_imports()
    if "TENSORHOP_JOURNAL" in os.environ:
        _load_alone("_journal").join()
