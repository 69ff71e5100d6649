"""The Rust sources use each other in one direction."""

import functools
import graphlib
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import ROOT

LIBRARY = ROOT / "crates/tensorhop/src"
BINDING = ROOT / "crates/tensorhop-python/src"
# The files and folders at the top of each crate. Each may use only those before it.
ORDERS = {
    LIBRARY: "error deadline sys report shm heap cuda waiting tensor message link channel sync "
    "stats raw lib",
    BINDING: "runtime arrays torch codec transport sync channel lib",
}
each_crate = pytest.mark.parametrize("crate", ORDERS, ids=["library", "binding"])

Graph = dict[str, set[str]]

_COMMENT_OR_TEXT = re.compile(r"""(?s)//[^\n]*|/\*.*?\*/|'(?:\\.|[^\\'])'|"(?:\\.|[^\\"])*\"""")
# Neither makes a use in the library as it is shipped.
_VISIBILITY_OR_TEST_HOOK = re.compile(r"pub\(in [^)]*\)|#\[cfg\(all\(test\b.*\n.*;")
_TOKEN = re.compile(r"\w+|::|\S")


def take_paths(tokens: list[str], prefix: list[str]) -> Iterator[list[str]]:
    """Take a path such as `a::{b, c::d}` off a stack of tokens, and give each one that it names."""
    token = tokens.pop()
    if token == "{":
        while tokens[-1] != "}":
            yield from take_paths(tokens, prefix)
            while tokens[-1] not in ",}":
                tokens.pop()  # It is `as`, or the name after that.
            if tokens[-1] == ",":
                tokens.pop()
        tokens.pop()
    elif tokens[-1] == "::":
        tokens.pop()
        yield from take_paths(tokens, [*prefix, token])
    else:
        yield [*prefix, token]


def paths_in(source: str, module: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Each path in a module's source, in a `use` or not, taken from the root of the crate."""
    code = _VISIBILITY_OR_TEST_HOOK.sub(" ", _COMMENT_OR_TEXT.sub(" ", source))
    tokens = [";", *reversed(_TOKEN.findall(code))]
    # For each open brace, the module that the code inside it is in.
    scopes = [module]
    while len(tokens) > 2:
        if tokens[-1] == "mod" and tokens[-3] == "{":
            scopes.append((*scopes[-1], tokens[-2]))
            del tokens[-3:]
        elif tokens[-1].isidentifier() and tokens[-2] == "::":
            for path in take_paths(tokens, []):
                whole = scopes[-1]
                for name in path:
                    moves = {"crate": (), "super": whole[:-1], "self": whole}
                    whole = moves.get(name, (*whole, name))
                yield whole
        elif (token := tokens.pop()) == "{":
            scopes.append(scopes[-1])
        elif token == "}":
            scopes.pop()


@functools.cache
def uses(crate: Path) -> Graph:
    """For each file of a crate, the other files that it uses."""
    files = {}
    for file in crate.rglob("*.rs"):
        parts = file.relative_to(crate).with_suffix("").parts
        files[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = str(file.relative_to(crate))
    paths = {
        module: list(paths_in((crate / file).read_text(), module)) for module, file in files.items()
    }
    # `crate::Tensor` is a use of the file that the root takes it from.
    exported = {path[-1:]: path for path in paths[()] if path[:1] in files and path not in files}

    def file_of(path: tuple[str, ...]) -> str:
        path = exported.get(path[:1], path)
        return next(files[path[:end]] for end in range(len(path), -1, -1) if path[:end] in files)

    return {file: set(map(file_of, paths[module])) - {file} for module, file in files.items()}


def circle(graph: Graph) -> list[str]:
    """Nodes of which each uses the next, and the last is the first; or none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def top_of(file: str) -> str:
    return file.removesuffix(".rs").partition("/")[0]


@each_crate
def test_everything_has_a_place_in_the_order(crate: Path) -> None:
    assert set(map(top_of, uses(crate))) - {"tests"} == set(ORDERS[crate].split())


@each_crate
def test_nothing_uses_what_comes_later(crate: Path) -> None:
    place = [*ORDERS[crate].split(), "tests"].index
    assert not [
        (file, other)
        for file, used in uses(crate).items()
        for other in used
        if place(top_of(other)) > place(top_of(file))
    ]


@each_crate
def test_no_files_use_each_other_in_a_circle(crate: Path) -> None:
    assert not circle(uses(crate))


@pytest.mark.parametrize(
    ("source", "is_use"),
    [
        ("use crate::top::Thing;", True),
        ("use crate::{low::{self, a as other}, top::{Thing as It}};", True),
        ("use super::super::top::*;", True),
        ("fn f() { g('\"'); crate::top::make::<u8>(); }", True),
        ("use crate::Thing;", True),
        ("pub(in crate::top) fn f() {}", False),
        ("mod tests { use super::super::super::top; }", True),
        ("mod tests { use super::super::top; }", False),
        ('// crate::top\nconst TEXT: &str = "crate::top";', False),
    ],
)
def test_each_way_to_write_a_use_is_seen(tmp_path: Path, source: str, is_use: bool) -> None:
    (tmp_path / "low").mkdir()
    (tmp_path / "lib.rs").write_text("mod low; mod top; pub use top::Thing;")
    (tmp_path / "top.rs").write_text("use crate::low::a;")
    (tmp_path / "low/mod.rs").write_text("pub mod a;")
    (tmp_path / "low/a.rs").write_text(source)
    assert set(circle(uses(tmp_path))) == ({"top.rs", "low/a.rs"} if is_use else set())
