"""The package's modules import each other in one direction, lazily or not."""

import ast
import graphlib
import importlib.util

from support import ROOT

PACKAGE = ROOT / "python/tensorhop"
# Each may use those before it. A module belongs to the longest name that it starts with.
ORDER = [
    *(
        "_native",
        "_errors",
        "_tracebacks",
        "_forks",
        "_imports",
        "_journal",
        "_libc",
        "_on_drop",
        "_proc",
        "_waiting",
        "cuda",
        "_stats",
    ),
    *("_patch", "_activity", "_frameworks", "_torch", "_pickle", "_share", "_channels", "_hooks"),
    *("_start", "_report", "multiprocessing", "distributed"),
    *("_patch.standard_classes", "_patch.install", ""),
    *("_cli", "__main__"),
]


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__")


MODULES = {
    name_of(file).rstrip("."): file for file in PACKAGE.rglob("*.py*") if file.suffix != ".pyc"
}


def imports_of(file):
    package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.ImportFrom(level=1 | 2 | 3 | 4 as level, module=module, names=names):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                base = base.partition(".")[2]
                for name in names:
                    inner = f"{base}.{name.name}".lstrip(".")
                    yield inner if inner in MODULES else base
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id="_imports"), attr="load" | "loaded"),
                args=[ast.Constant(value=name)],
            ):
                yield name


GRAPH = {name: set(imports_of(file)) for name, file in MODULES.items()}


def rank(module):
    matches = [name for name in ORDER if f"{module}.".startswith(f"{name}.")]
    assert matches, f"give {module} a place in ORDER"
    return ORDER.index(max(matches, key=len))


def test_the_graph_is_whole():
    assert set().union(*GRAPH.values()) <= set(GRAPH)
    assert {"_native", "_channels.aio"} <= GRAPH["_channels.queue"]


def test_nothing_imports_from_above():
    assert [(a, b) for a, used in GRAPH.items() for b in used if rank(b) > rank(a)] == []


def test_there_is_no_circle():
    graphlib.TopologicalSorter(GRAPH).prepare()
