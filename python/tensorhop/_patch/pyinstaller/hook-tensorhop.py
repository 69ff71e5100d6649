"""Tells PyInstaller of the modules that tensorhop imports by name, which it would miss."""  # noqa: N999

from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_LEFT_OUT = {"_cli", "__main__", "pyinstaller", "startup"}
_MODULES = (file.relative_to(_PACKAGE).with_suffix("").parts for file in _PACKAGE.rglob("*.py"))

hiddenimports = [
    ".".join(("tensorhop", *parts)).removesuffix(".__init__")
    for parts in _MODULES
    if _LEFT_OUT.isdisjoint(parts)
]
# A program that uses one of these imports it itself.
excludedimports = ["cupy", "gevent", "jax", "ml_dtypes", "numba", "numpy", "torch"]
